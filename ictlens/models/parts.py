"""Finding the parts of a Hugging Face model, and reading its weights wherever and however they are stored."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from ictlens.core.errors import InputError
from ictlens.core.files import digest
from ictlens.models.families import ADDING_A_FAMILY

_LAYER_PARTS = (
    "input_layernorm",
    "post_attention_layernorm",
    *(f"self_attn.{name}_proj" for name in "qkvo"),
    *(f"mlp.{name}_proj" for name in ("gate", "up", "down")),
)


def require_vision(config: Any, name: str) -> None:
    if getattr(config, "vision_config", None) is None:
        raise InputError(f"{name} is not a vision-language model (its type is {config.model_type!r})")


@dataclass(frozen=True)
class Parts:
    """The modules that ictlens reaches into."""

    full: Any
    """The model with its vocabulary projection, out of any PEFT wrapper."""
    core: Any
    """Vision tower, projector and decoder."""
    decoder: Any

    @classmethod
    def of(cls, hf_model: Any) -> Parts:
        full = hf_model.get_base_model() if hasattr(hf_model, "get_base_model") else hf_model
        name = type(full).__name__
        if not hasattr(full, "get_decoder"):
            raise InputError(f"expected a transformers model, not a {name}")
        require_vision(full.config, name)
        if full.get_output_embeddings() is None:
            raise InputError(f"{name} has no vocabulary projection; load it with AutoModelForImageTextToText")
        if getattr(getattr(hf_model, "active_peft_config", None), "is_prompt_learning", False):
            raise InputError("PEFT prompt tuning adds tokens that ictlens cannot see; LoRA and its kin work")
        decoder = full.get_decoder()
        try:
            for path in ("embed_tokens", "rotary_emb", "norm", "layers"):
                decoder.get_submodule(path)
            for layer in decoder.layers:
                for path in _LAYER_PARTS:
                    layer.get_submodule(path)
        except AttributeError as error:
            raise InputError(f"{name} lacks the usual layout ({error}); {ADDING_A_FAMILY}") from None
        if (attention := decoder.config._attn_implementation) not in ("sdpa", "eager"):
            raise InputError(f"{attention} takes no custom mask; load with attn_implementation='sdpa'")
        return cls(full, full.base_model, decoder)

    @property
    def image_token(self) -> int:
        return int(self.full.config.image_token_id)

    @property
    def device(self) -> torch.device:
        """Where inputs go."""
        return device_of(self.decoder.embed_tokens)

    @property
    def dtype(self) -> torch.dtype:
        return self.decoder.embed_tokens.weight.dtype

    @torch.no_grad()
    def fingerprint(self) -> tuple[float, ...]:
        """A few numbers that tell these weights from others; empty on the meta device."""
        layers, values = self.decoder.layers, list[float]()
        for layer in (layers[0], layers[len(layers) // 2], layers[-1]):
            projection = layer.self_attn.o_proj
            signs = torch.arange(projection.in_features, dtype=torch.float64).square().cos().sign()
            output = projection.forward(signs[None].to(device_of(projection), self.dtype))
            values += [] if output.is_meta else output[0, :32].tolist()
        return tuple(values)


def device_of(module: nn.Module) -> torch.device:
    """Where a module computes, which for an offloaded one is not where its weights are."""
    for part in module.modules():
        if (device := getattr(getattr(part, "_hf_hook", None), "execution_device", None)) is not None:
            return torch.device(device)
    return next(module.parameters()).device


def matrix(linear: Any, dtype: torch.dtype) -> Float[Tensor, "d_in d_out"]:
    """What a linear module multiplies by. A quantised, offloaded or adapted one is run on the identity."""
    if type(linear) is nn.Linear and type(linear.weight) is nn.Parameter and not linear.weight.is_meta:
        return linear.weight.T
    with torch.no_grad():
        rows = torch.eye(linear.in_features + 1, linear.in_features, dtype=dtype, device=device_of(linear))
        output = linear.forward(rows)
    return output[:-1] - output[-1]


def bias(linear: Any, dtype: torch.dtype) -> Float[Tensor, "d_out"]:
    """What a linear module adds."""
    with torch.no_grad():
        return linear.forward(torch.zeros(1, linear.in_features, dtype=dtype, device=device_of(linear)))[0]


def gain(norm: Any, dtype: torch.dtype) -> Float[Tensor, "d_model"]:
    """What an RMS norm multiplies by after normalising (Gemma stores this less one)."""
    with torch.no_grad():
        return norm.forward(torch.full(norm.weight.shape, 128, dtype=dtype, device=device_of(norm)))


def checksum(module: nn.Module) -> str:
    """A hash of a module's weights that is the same on any machine, to tell whether stored work came from it."""

    def total(weight: Tensor) -> int | None:
        # Offloaded weights are not at hand, and quantised ones may be repacked by their first use.
        if weight.is_meta or not weight.is_floating_point():
            return None
        bits = {1: torch.int8, 2: torch.int16}.get(weight.element_size(), torch.int32)
        return int(weight.data.flatten().view(bits).sum(dtype=torch.int32))

    return digest([(name, str(weight.dtype), total(weight)) for name, weight in module.named_parameters()])[:16]


class _Reached(Exception):
    pass


def inputs_of(module: nn.Module, run: Callable[[], Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Let `run` go as far as `module`, and return the arguments that the module was about to get."""
    caught = []

    def stop(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        caught.append((args, kwargs))
        raise _Reached

    with module.register_forward_pre_hook(stop, with_kwargs=True, prepend=True), suppress(_Reached):
        run()
    return caught[0]
