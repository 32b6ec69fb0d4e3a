"""What the decoder is handed for a prefix, and for a batch of prefixes."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_AXES = {"inputs_embeds": (0, 1), "position_ids": (-2, -1), "visual_pos_masks": (0, 1)}
"""The axes of the batch and of the tokens."""
_DEEPSTACK = "deepstack_visual_embeds"


class Encoded(NamedTuple):
    """One row without padding, after the vision tower."""

    arguments: dict[str, Any]
    """What the model hands its decoder."""
    position: int
    """The rotary position of the next token."""

    @property
    def length(self) -> int:
        return self.arguments["inputs_embeds"].shape[1]

    @property
    def is_joinable(self) -> bool:
        """Whether all its tensors are of a known kind. Gemma's own masks are not, so its prefixes run one by one."""
        others = {name: value for name, value in self.arguments.items() if name not in (*_AXES, _DEEPSTACK)}
        if isinstance(mask := others.get("attention_mask"), Tensor) and mask.ndim == 2:
            del others["attention_mask"]
        return not any(isinstance(value, Tensor | Mapping | list | tuple) for value in others.values())


def joined(rows: Sequence[Encoded]) -> dict[str, Any]:
    """The decoder's arguments for all rows. Padding goes behind, where causal attention never looks, with no mask."""
    arguments, length = dict(rows[0].arguments), max(row.length for row in rows)
    if rows[0].is_joinable:
        arguments["attention_mask"] = None
    if len(rows) == 1:
        return arguments
    for name, (batch, tokens) in _AXES.items():
        if arguments.get(name) is not None:
            later = (0, 0) * (arguments[name].ndim - 1 - tokens % arguments[name].ndim)
            padded = [nn.functional.pad(row.arguments[name], (*later, 0, length - row.length)) for row in rows]
            arguments[name] = torch.cat(padded, batch)
    if arguments.get(_DEEPSTACK):
        arguments[_DEEPSTACK] = list(map(torch.cat, zip(*(row.arguments[_DEEPSTACK] for row in rows), strict=True)))
    return arguments


def next_position(arguments: Mapping[str, Any]) -> int:
    """The rotary position that follows a pass with these arguments to the decoder, for one row with no padding."""
    positions = arguments.get("position_ids")
    # Qwen gives an image fewer positions than tokens, on three axes.
    return arguments["inputs_embeds"].shape[1] if positions is None else int(positions[-3:].max()) + 1
