"""Which tokens are the image, the question, the prompt's last and the reply. This is worked out nowhere else."""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from ictlens.core.errors import InputError
from ictlens.models.parts import Parts
from ictlens.models.template import Spans, Template

UNKNOWN = -1
"""The id of a token that went into a KV cache unseen, or that was given as an embedding."""


class TokenRows:
    """A batch of token sequences, each with a prompt and perhaps a reply."""

    def __init__(
        self,
        parts: Parts,
        ids: Int[Tensor, "batch pos"],
        mask: Int[Tensor, "batch pos"] | None,
        locate: Callable[[TokenRows], Int[Tensor, "batch 3"]],
    ) -> None:
        self.parts, self.ids, self._locate = parts, ids, locate
        self.real = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.to(ids.device).bool()

    @cached_property
    def spans(self) -> Int[Tensor, "batch 3"]:
        """Each row's `Spans`, in positions of the padded batch."""
        return self._locate(self)


def locate(
    template: Template,
    rows: TokenRows,
    *,
    reply_lengths: Sequence[int] | None = None,
    otherwise: Int[Tensor, "batch 3"] | None = None,
) -> Int[Tensor, "batch 3"]:
    """Each row's `Spans`. A prompt ends with the template's cue to reply, unless `reply_lengths` says where.

    A row with no cue takes its spans from `otherwise`, or else is all prompt.
    """
    found = []
    for row, (ids, real) in enumerate(zip(rows.ids.tolist(), rows.real.tolist(), strict=True)):
        places = [at for at, is_real in enumerate(real) if is_real] or [0]
        tokens, end = [ids[at] for at in places], len(places) - 1
        spans = template.find(tokens, None if reply_lengths is None else end - reply_lengths[row])
        if spans is None and otherwise is not None:
            found.append(Spans(*otherwise[row].tolist()))
        else:
            start, stop, last = spans or template.find(tokens, end) or Spans(0, 0, end)
            found.append(Spans(places[start], places[stop - 1] + 1 if stop else 0, places[last]))
    return torch.tensor(found, device=rows.ids.device)


class Positions:
    """Boolean masks over tokens, each [batch, pos]. Padding is in none of them."""

    def __init__(self, rows: TokenRows, count: int | None = None, device: torch.device | None = None) -> None:
        self._rows, self._device = rows, device or rows.ids.device
        self._start = 0 if count is None else rows.ids.shape[1] - count

    def __repr__(self) -> str:
        counts = (f"{name}: {getattr(self, name).sum(1).tolist()}" for name in ("image", "question", "last", "reply"))
        return f"Positions(tokens per row; {', '.join(counts)})"

    @cached_property
    def _index(self) -> Int[Tensor, "pos"]:
        return torch.arange(self._start, self._rows.ids.shape[1], device=self._rows.ids.device)

    def _placed(self, mask: Bool[Tensor, "batch pos"]) -> Bool[Tensor, "batch pos"]:
        return (mask & self._rows.real[:, self._start :]).to(self._device)

    def _known_ids(self) -> Int[Tensor, "batch pos"]:
        ids = self._rows.ids[:, self._start :]
        if (ids == UNKNOWN).any():
            raise InputError(
                "the image and the question cannot be found in tokens that were not seen; "
                "pass input_ids, and fill any KV cache while the hooks are on"
            )
        return ids

    @cached_property
    def real(self) -> Bool[Tensor, "batch pos"]:
        """Every token that is not padding."""
        return self._rows.real[:, self._start :].to(self._device)

    @cached_property
    def image(self) -> Bool[Tensor, "batch pos"]:
        """The tokens that carry image or video features."""
        return self._placed(self._rows.parts.is_visual(self._known_ids()))

    @cached_property
    def question(self) -> Bool[Tensor, "batch pos"]:
        """The user's own words, without the chat template's."""
        self._known_ids()
        start, stop, _ = self._rows.spans.T[..., None]
        return self._placed((start <= self._index) & (self._index < stop))

    @cached_property
    def last(self) -> Bool[Tensor, "batch pos"]:
        """The prompt's last token, from which the reply's first is predicted."""
        return self._placed(self._index == self._rows.spans[:, 2:])

    @cached_property
    def reply(self) -> Bool[Tensor, "batch pos"]:
        """All tokens after that, whether they were generated or given."""
        return self._placed(self._index > self._rows.spans[:, 2:])

    @cached_property
    def response(self) -> Bool[Tensor, "batch pos"]:
        """`last | reply`, which is where shifts act by default."""
        return self._placed(self._index >= self._rows.spans[:, 2:])
