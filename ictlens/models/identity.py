"""Reading what identifies a loaded model: its weights in effect, its active adapters, and torch hooks on it."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate.utils import align_module_device
from jaxtyping import Float
from torch import Tensor, nn

from ictlens.core.devices import without_autocast
from ictlens.core.files import digest
from ictlens.core.hashing import tensor_hash, tensor_hashes
from ictlens.core.model_id import ModelId, Precision, Sketch
from ictlens.models.parts import Parts, device_of
from ictlens.models.private import torch_hooks

_PROBES = 4
_VALUES_AT_ONCE = 2**20
_CONFIG = ("rope_parameters", "sliding_window", "vision_feature_layer", "vision_feature_select_strategy")
_OWN_HOOKS = ("ictlens.", "transformers.", "accelerate.", "peft.", "bitsandbytes.", "torch.")


class _Weight(NamedTuple):
    """One weight tensor, wherever and however it is stored."""

    name: str
    module: Any
    attribute: str | None
    """None for the matrix of a quantised linear module, which can only be run."""
    scale: float | None = None
    """For an adapter's tensor, how strongly that adapter acts."""


type Adapters = tuple[_Weight, ...]
"""The tensors of the adapters that were active at some moment, and how strongly each acted."""


class Identity:
    """Describes one model as it is now. Each call hashes every tensor, and sketches those that have changed."""

    def __init__(self, parts: Parts) -> None:
        self._parts, self._sketches = parts, dict[str, Sketch]()

    def adapters(self) -> Adapters:
        """The adapters that are active now. No weight is read."""
        modules = self._parts.full.named_modules()
        return tuple(each for name, module in modules for each in _adapter_weights(module, f"{name}."))

    def model_id(self, name: str, shape: tuple[int, ...], adapters: Adapters | None = None) -> ModelId:
        """What tells this model from others, whatever its dtype. On the meta device it has only a name and shape.

        `adapters` count in place of those that are active now.
        """
        groups: tuple[dict[str, Sketch], ...] = ({}, {})
        sketches, counts = {}, Counter[str]()
        with torch.no_grad(), without_autocast():
            for weight, hashed, tensor in self._read(adapters, portable=False):
                quantised, scale = weight.attribute is None, 1.0 if weight.scale is None else weight.scale
                key = f"{hashed} {scale}"
                sketches[key] = self._sketches.get(key) or _sketch(tensor, quantised, scale)
                # The start of a name differs between versions of transformers, so it is left out.
                short = re.sub(r"^.*?\.(?=\d|\w+\.\w+$)", "", weight.name)
                counts[short := f"{short} {weight.module.out_features if quantised else len(tensor)}"] += 1
                groups[weight.scale is not None][f"{short} {counts[short]}"] = sketches[key]
            self._sketches = sketches
            return ModelId(name, shape, self._fingerprint(), *groups)

    @torch.no_grad()
    def exact(self) -> dict[str, Any]:
        """All about the model that stored answers depend on. Any change of a weight, however small, shows here."""
        full, config = self._parts.full, self._parts.full.config
        patched = [f"{name}: {_named(each)}" for name, module in full.named_modules() for each in patches(module)]
        settings = {**config.to_dict(), **config.get_text_config().to_dict()}
        return {
            "dtype": str(self._parts.dtype).removeprefix("torch."),
            "torch hooks": patched[:1] + [digest(patched)[:16]] * (len(patched) > 1),
            "training mode": any(module.training for module in (self._parts.core, *self._parts.decoder.layers)),
            **{name: json.dumps(settings[name], sort_keys=True) for name in _CONFIG if name in settings},
            "weights hash": digest([(hashed, each.scale) for each, hashed, _ in self._read(portable=True)])[:16],
        }

    def _read(self, adapters: Adapters | None = None, *, portable: bool) -> Iterator[tuple[_Weight, str, Tensor]]:
        """Each weight with its hash and its tensor; for a quantised one, its product with the probe vectors."""
        weights = list(_weights(self._parts.full, ""))
        if adapters is not None:
            weights = [*(each for each in weights if each.scale is None), *adapters]
        stored = {each: getattr(each.module, each.attribute) for each in weights if each.attribute}
        at_hand = {each: tensor for each, tensor in stored.items() if not tensor.is_meta}
        hashes = dict(zip(at_hand, tensor_hashes(at_hand.values(), portable=portable), strict=True))
        for weight in weights:
            if weight in at_hand:
                yield weight, hashes[weight], torch.atleast_1d(at_hand[weight])
                continue
            if weight.attribute is None:
                probes = nn.functional.pad(_signs(weight.module.in_features, _PROBES).T, (0, 0, 0, 1))
                output = weight.module.forward(probes.to(device_of(weight.module), self._parts.dtype)).float()
                tensor = (output[:-1] - output[-1]).T  # the row of zeros gives the bias
            else:
                with align_module_device(weight.module, torch.device("cpu")) if _offloaded(weight) else torch.no_grad():
                    tensor = torch.atleast_1d(getattr(weight.module, weight.attribute).data)
            if not tensor.is_meta:
                yield weight, tensor_hash(tensor), tensor

    def _fingerprint(self) -> tuple[float, ...]:
        layers, values = self._parts.decoder.layers, list[float]()
        for layer in (layers[0], layers[len(layers) // 2], layers[-1]):
            projection = layer.self_attn.o_proj
            signs = torch.arange(projection.in_features, dtype=torch.float64, device="cpu").square().cos().sign()
            output = projection.forward(signs[None].to(self._parts.dtype).to(device_of(projection)))
            values += [] if output.is_meta else output[0, :32].tolist()
        return tuple(values)


def patches(module: nn.Module) -> list[Any]:
    """A module's torch hooks and replaced `forward`, but for those of ictlens and the libraries under it."""
    return [
        each for each in (*torch_hooks(module), vars(module).get("forward")) if each is not None and _is_foreign(each)
    ]


def _is_foreign(function: Any) -> bool:
    return not (getattr(getattr(function, "func", function), "__module__", None) or "").startswith(_OWN_HOOKS)


def _named(function: Any) -> str:
    return str(getattr(function, "__qualname__", type(function).__name__))


def active_adapters(module: Any) -> list[str]:
    """The PEFT adapters that now act on top of the weights that this module wraps."""
    if _wrapped(module) is None or getattr(module, "disable_adapters", False):
        return []
    return [
        name for name in getattr(module, "active_adapters", ()) if name not in getattr(module, "merged_adapters", ())
    ]


def format_1_checksum(module: nn.Module) -> str:
    """The hash of the weights that results folders of format 1 hold. It misses quantised and offloaded ones."""

    def total(weight: Tensor) -> int | None:
        if weight.is_meta or not weight.is_floating_point():
            return None
        bits = {1: torch.int8, 2: torch.int16}.get(weight.element_size(), torch.int32)
        return int(weight.data.flatten().view(bits).sum(dtype=torch.int32))

    return digest([(name, str(weight.dtype), total(weight)) for name, weight in module.named_parameters()])[:16]


def _offloaded(weight: _Weight) -> bool:
    return device_of(weight.module).type != "meta"


def _wrapped(module: nn.Module) -> nn.Module | None:
    return next((child for name, child in module.named_children() if name in ("base_layer", "original_module")), None)


def _weights(module: Any, prefix: str) -> Iterable[_Weight]:
    """The weights in effect, under the names that they have without PEFT's wrappers."""
    if base := _wrapped(module):
        yield from _weights(base, prefix)
        yield from _adapter_weights(module, prefix)
        return
    own = dict(module.named_parameters(recurse=False))
    if hasattr(module, "in_features") and hasattr(module, "out_features") and not _is_plain(module, own.get("weight")):
        yield _Weight(f"{prefix}weight", module, None)
        own = {name: tensor for name, tensor in own.items() if name == "bias"}
    yield from (_Weight(prefix + name, module, name) for name in own)
    for name, child in module.named_children():
        yield from _weights(child, f"{prefix}{name}.")


def _adapter_weights(module: Any, prefix: str) -> Iterable[_Weight]:
    for adapter in active_adapters(module):
        scale = float(getattr(module, "scaling", {}).get(adapter, 1))
        for name, _ in module.named_parameters():
            if adapter in (steps := name.split(".")):
                owner, public = module.get_submodule(".".join(steps[:-1])), [s for s in steps if s != adapter]
                yield _Weight(prefix + "_".join(public), owner, steps[-1], scale)


def _is_plain(linear: Any, weight: Tensor | None) -> bool:
    """Whether a linear module holds its matrix as ordinary floats."""
    if weight is None or not weight.is_floating_point() or weight.element_size() < 2:
        return False
    return weight.shape == (linear.out_features, linear.in_features)


@lru_cache(maxsize=64)
def _signs(rows: int, columns: int) -> Float[Tensor, "rows columns"]:
    """Random signs that no version of any library can change."""
    bits = np.unpackbits(np.frombuffer(hashlib.shake_128(b"%d" % columns).digest(rows * columns // 8 + 1), np.uint8))
    return torch.from_numpy(bits[: rows * columns].reshape(rows, columns).astype(np.float32) * 2 - 1)


def _sketch(tensor: Tensor, quantised: bool, scale: float) -> Sketch:
    precision: Precision = "quantised"
    product = tensor
    if not quantised:
        table = tensor.reshape(len(tensor), -1)
        probes = _signs(table.shape[1], _PROBES).to(table.device)
        chunks = table.split(max(1, _VALUES_AT_ONCE // table.shape[1]))
        product = torch.cat([chunk.bfloat16().float() @ probes for chunk in chunks])
        sample = table.flatten()[:: table.numel() // 1021 + 1].float()
        via_float16 = (sample.half().float() == sample).all() & (sample.bfloat16().float() != sample).any()
        precision = "float16" if via_float16 else "full"
    product = scale * product.cpu().double()
    sums = (_signs(len(product), _PROBES**2).view(-1, _PROBES, _PROBES) * product[..., None]).sum(0)
    # float16 holds small weights to 3e-8 only, so a tensor never counts as smaller than one of 1e-3s.
    norm = float(product.square().sum() / _PROBES) ** 0.5 + 1e-3 * tensor.numel() ** 0.5
    return Sketch(precision, float(f"{norm:.4g}"), tuple(float(f"{each:.7g}") for each in sums.flatten().tolist()))
