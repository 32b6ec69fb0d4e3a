"""`start_at_layer`: running the decoder's later layers on a residual stream.

A stream does not show its padding, nor where its image lies, which Qwen's rotary positions and Gemma's mask depend on.
So those come from the inputs that it was made from.
"""

import copy
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ictlens.core.errors import InputError
from ictlens.models.eager import uncompiled
from ictlens.models.inputs import TOKEN_TYPES, Inputs, Prompter
from ictlens.models.parts import Parts, inputs_of
from ictlens.models.positions import UNKNOWN

PASS_TOKENS = "pass tokens=x too, where x is what model.prepare returned for its prompt and image"

_GRIDS = ("image_grid_thw", "video_grid_thw")
_PIXELS = ("pixel_values", "pixel_values_videos")


def is_skipped(name: str, start: int) -> bool:
    """Whether a run that starts at this layer leaves a hook point out."""
    block = re.match(r"blocks\.(\d+)\.", name)
    return int(block[1]) < start if block else not name.startswith(("ln_final.", "hook_unembed"))


def holds_stream(name: str) -> bool:
    """Whether a hook point holds the decoder's residual stream between two layers."""
    return re.fullmatch(r"blocks\.\d+\.hook_resid_(pre|post)|ln_final\.hook_in", name) is not None


def is_stream(given: Any) -> bool:
    """Whether the first argument of a run is a residual stream."""
    return isinstance(given, Tensor) and given.is_floating_point() and given.ndim == 3


class _Layout(NamedTuple):
    """All that the later layers and a shift need to know of one row with no padding."""

    images: Mapping[str, list[Any]] = frozendict()
    """The model's inputs that say where images lie."""
    reply_length: int = 0


class Origins:
    """The inputs of the residual streams that a model has handed out, so that they need not be given again."""

    def __init__(self, parts: Parts, prompter: Prompter) -> None:
        self._parts, self._prompter = parts, prompter
        self._inputs = WeakIdKeyDictionary()
        self._layouts: dict[int, _Layout | None] = {}
        """By length, the layout that every row so far has had. None if any was padded, or if they differed."""

    def note(self, streams: Iterable[Tensor], inputs: Inputs) -> None:
        """Remember where these streams came from, for as long as they live."""
        if not (streams := [each for each in streams if each.shape[:-1] == inputs.shape and not each.is_meta]):
            return
        kept = inputs if _deepstack_levels(self._parts) else _without_pixels(inputs)
        self._inputs.update([(stream, kept) for stream in streams])
        self.note_layout(inputs)

    def note_layout(self, inputs: Inputs) -> None:
        """Remember that a stream of these inputs may be around, as after a run in which a hook could keep one."""
        layout, length = self._layout(inputs), inputs.shape[1]
        self._layouts[length] = layout if self._layouts.get(length, layout) == layout else None

    def _layout(self, inputs: Inputs) -> _Layout | None:
        has_images = any(name in inputs and inputs[name].any() for name in TOKEN_TYPES)
        is_padded = "attention_mask" in inputs and not inputs["attention_mask"].all()
        if is_padded or (has_images and inputs.shape[0] > 1):
            return None
        reply_length, *others = set(self._prompter.reply_lengths(inputs))
        names = [name for name in (*TOKEN_TYPES, *_GRIDS, "second_per_grid_ts") if has_images and name in inputs]
        return (
            None if others else _Layout({name: torch.as_tensor(inputs[name]).tolist() for name in names}, reply_length)
        )

    def inputs_for(self, stream: Any, tokens: Any, mask: Int[Tensor, "batch pos"] | None, **shown: Any) -> Inputs:
        """Inputs under which a stream runs as in its whole run, from what the caller gave and what is remembered.

        `shown` has the `image`, `video` and `system` of the prompts in `tokens`.
        """
        parts, masks = self._parts, {} if mask is None else {"attention_mask": mask.long()}
        width = parts.decoder.config.hidden_size
        if not is_stream(stream) or stream.shape[2] != width:
            raise InputError(f"with start_at_layer, give the residual stream: [batch, pos, {width}]")
        if isinstance(tokens, Tensor | None) and all(each is None for each in shown.values()):
            ids = {} if tokens is None else self._prompter.masked(torch.atleast_2d(tokens))
            inputs = self._completed(stream, ids | masks)
        elif tokens is None:
            raise InputError(f"an image alone does not say where its tokens are in the stream; {PASS_TOKENS}")
        else:
            inputs = self._prompter(tokens, **shown).changed(masks)
        for name in ("input_ids", "attention_mask"):
            if name in inputs and inputs[name].shape != stream.shape[:2]:
                found = f"{name} is {list(inputs[name].shape)}"
                raise InputError(f"the stream is {list(stream.shape)}, but {found}; {PASS_TOKENS}")
        return inputs.placed(parts.device, parts.dtype)

    def _completed(self, stream: Tensor, given: dict[str, Tensor]) -> Inputs:
        """Where only the stream's layout can be told, its ids are `UNKNOWN`."""
        if stream in self._inputs:
            return self._inputs[stream].changed(given)
        (batch, length), ids = stream.shape[:2], given.get("input_ids")
        places_images = bool(self._prompter.family.needs) and (ids is None or bool(self._parts.is_visual(ids).any()))
        layout = self._layouts.get(length, None if places_images or batch > 1 else _Layout())
        if given and not places_images:
            layout = _Layout(reply_length=layout.reply_length if layout else 0)
        if layout is None:
            lacking = "where its image lies, its padding" if places_images else "its padding"
            raise InputError(f"this residual stream does not show {lacking} or where a reply begins; {PASS_TOKENS}")
        rows = {name: torch.tensor(values * batch, device="cpu") for name, values in layout.images.items()}
        unknown = torch.full((batch, length), UNKNOWN, device="cpu")
        inputs = Inputs({"input_ids": unknown, "attention_mask": torch.ones_like(unknown), **rows, **given})
        inputs.reply_lengths = [layout.reply_length] * batch if ids is None else None
        return inputs


def resumed(model: Any, stream: Any, inputs: Inputs, start: int) -> Callable[[], Float[Tensor, "batch pos d_vocab"]]:
    """Begin a pass of a `HookedLVLM`, and return the function that runs it from this layer on.

    The model's own code makes the masks and positions, from the inputs without their pixels.
    """
    parts, run = model.parts, model.run
    if skipped := [name for name in model.list_hooks() if is_skipped(name, start)]:
        raise InputError(f"start_at_layer={start} skips {skipped[0]}, so its hook cannot fire; start earlier")
    arguments = dict(_without_pixels(inputs))
    if start < _deepstack_levels(parts) and any(name in inputs for name in _GRIDS):
        if not any(name in inputs for name in _PIXELS):
            raise InputError(f"this model adds image features after layer {start} too; {PASS_TOKENS}")
        arguments = model.image_memo.encoded(inputs)
    arguments |= {"input_ids": inputs["input_ids"].clamp_min(0), "use_cache": False}
    with uncompiled():
        _, handed = inputs_of(parts.decoder, lambda: model.hf_model(**arguments))
    if run.current:
        run.current.rows = run.rows(inputs)

    def logits() -> Tensor:
        with uncompiled():
            result = model.unembed(_later_layers(parts.decoder, handed, stream, start))
        run.finish()
        return result

    return logits


def _later_layers(decoder: Any, arguments: Mapping[str, Any], stream: Tensor, start: int) -> Tensor:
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


def _deepstack_levels(parts: Parts) -> int:
    """After how many of its first layers the decoder adds further image features."""
    return len(getattr(parts.full.config.vision_config, "deepstack_visual_indexes", ()))


def _without_pixels(inputs: Inputs) -> Inputs:
    other = inputs.changed({})
    for name in _PIXELS:
        other.pop(name, None)
    return other
