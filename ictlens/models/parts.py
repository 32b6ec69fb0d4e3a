"""Finding the parts of a Hugging Face model, and reading its weights wherever and however they are stored."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from ictlens.core.errors import InputError
from ictlens.models.families import ADDING_A_FAMILY
from ictlens.models.private import attention_implementation, execution_device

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
        if (attention := attention_implementation(decoder.config)) not in ("sdpa", "eager"):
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

    @property
    def visual_tokens(self) -> tuple[int, ...]:
        """The ids of the placeholders that image and video features replace."""
        video = getattr(self.full.config, "video_token_id", None)
        return (self.image_token,) if video is None else (self.image_token, int(video))

    def is_visual(self, ids: Int[Tensor, "*shape"]) -> Bool[Tensor, "*shape"]:
        """Which of these tokens are such placeholders."""
        return (ids == self.visual_tokens[0]) | (ids == self.visual_tokens[-1])


def device_of(module: nn.Module) -> torch.device:
    """Where a module computes, which for an offloaded one is not where its weights are."""
    for part in module.modules():
        if (device := execution_device(part)) is not None:
            return device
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
