"""`start_at_layer`: running the decoder's later layers on a residual stream.

A stream does not show its padding, nor where its image lies, which Qwen's rotary positions and Gemma's mask depend on.
So those come from the inputs that it was made from.
"""

import copy
import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ictlens.core.errors import InputError
from ictlens.models.inputs import TOKEN_TYPES, Inputs, Prompter
from ictlens.models.parts import Parts
from ictlens.models.positions import UNKNOWN

_LAYOUT = (*TOKEN_TYPES, "image_grid_thw", "video_grid_thw", "second_per_grid_ts")
_PIXELS = ("pixel_values", "pixel_values_videos")
PASS_TOKENS = "pass tokens=x too, where x is what model.prepare returned for its prompt and image"


def is_skipped(name: str, start: int) -> bool:
    """Whether a run that starts at this layer leaves a hook point out."""
    block = re.match(r"blocks\.(\d+)\.", name)
    return int(block[1]) < start if block else not name.startswith(("ln_final.", "hook_unembed"))


def is_stream(name: str) -> bool:
    """Whether a hook point holds the decoder's residual stream between two layers."""
    return re.fullmatch(r"blocks\.\d+\.hook_resid_(pre|post)|ln_final\.hook_in", name) is not None


def deepstack_levels(parts: Parts) -> int:
    """After how many of its first layers the decoder adds further image features."""
    return len(getattr(parts.full.config.vision_config, "deepstack_visual_indexes", ()))


def without_pixels(inputs: Inputs) -> Inputs:
    other = inputs.changed({})
    for name in _PIXELS:
        other.pop(name, None)
    return other


class Origins:
    """The inputs of the residual streams that a model has handed out, so that they need not be given again."""

    def __init__(self, parts: Parts, prompter: Prompter) -> None:
        self._parts, self._prompter = parts, prompter
        self._inputs = WeakIdKeyDictionary()
        self._layouts: dict[int, dict[str, list[Any]] | None] = {}
        """By length, the layout that every row so far has had. None if any was padded, or if they differed."""

    def note(self, streams: Iterable[Tensor], inputs: Inputs) -> None:
        """Remember where these streams came from, for as long as they live."""
        if not (streams := [each for each in streams if each.shape[:-1] == inputs.shape and not each.is_meta]):
            return
        kept = inputs if deepstack_levels(self._parts) else without_pixels(inputs)
        self._inputs.update([(stream, kept) for stream in streams])
        layout, length = _layout(inputs), inputs.shape[1]
        self._layouts[length] = layout if self._layouts.get(length, layout) == layout else None

    def complete(
        self, stream: Tensor, ids: Int[Tensor, "batch pos"] | None, mask: Int[Tensor, "batch pos"] | None
    ) -> Inputs:
        """Inputs under which a stream runs as in its whole run, from what the caller gave and what is remembered.

        Where only their layout can be told, their ids are `UNKNOWN`.
        """
        parts, (batch, length) = self._parts, stream.shape[:2]
        given = {} if ids is None else self._prompter.masked(torch.atleast_2d(ids))
        given |= {} if mask is None else {"attention_mask": mask.long()}
        if stream in self._inputs:
            return self._inputs[stream].changed(given)
        places_images = bool(self._prompter.family.needs) and (ids is None or bool(parts.is_visual(ids).any()))
        layout = self._layouts.get(length, None if places_images or batch > 1 else {})
        if given and not places_images:
            layout = {}
        if layout is None:
            lacking = "where its image lies, or its padding" if places_images else "its padding"
            raise InputError(f"this residual stream does not show {lacking}; {PASS_TOKENS}")
        rows = {name: torch.tensor(values * batch, device="cpu") for name, values in layout.items()}
        unknown = torch.full((batch, length), UNKNOWN, device="cpu")
        return Inputs({"input_ids": unknown, "attention_mask": torch.ones_like(unknown), **rows, **given})


def _layout(inputs: Inputs) -> dict[str, list[Any]] | None:
    """All that the later layers need of one row, if that holds for every row."""
    has_images = any(name in inputs and inputs[name].any() for name in TOKEN_TYPES)
    if ("attention_mask" in inputs and not inputs["attention_mask"].all()) or (has_images and inputs.shape[0] > 1):
        return None
    return {name: torch.as_tensor(inputs[name]).tolist() for name in _LAYOUT if has_images and name in inputs}


def later_layers(
    decoder: Any, arguments: Mapping[str, Any], stream: Float[Tensor, "batch pos d_model"], start: int
) -> Float[Tensor, "batch pos d_model"]:
    """The final hidden states, by the decoder's own `forward` on a copy of it whose earlier layers do nothing."""
    layers, stream = list(decoder.layers), stream.to(arguments["inputs_embeds"], copy=True)
    if start == len(layers):
        return decoder.norm(stream)
    shortened = copy.copy(decoder)
    vars(shortened)["layers"] = [
        *[lambda hidden, *args, **kwargs: hidden] * start,
        lambda _, *args, **kwargs: layers[start](stream, *args, **kwargs),
        *layers[start + 1 :],
    ]
    return type(decoder).forward(shortened, **arguments).last_hidden_state
