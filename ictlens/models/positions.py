"""Which tokens are the image, the question, the prompt's last and the reply. This is worked out nowhere else."""

import operator
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from ictlens.core.errors import InputError
from ictlens.core.images import Box
from ictlens.models.contents import Content, Visual
from ictlens.models.geometry import boxes_of, overlapping
from ictlens.models.parts import Parts
from ictlens.models.template import Spans, Template

UNKNOWN = -1
"""The id of a token that went into a KV cache unseen, or that was given as an embedding."""


class _Row(NamedTuple):
    """A row without its padding: the position of each token, its id, and what the row was made from."""

    places: list[int]
    ids: list[int]
    content: Content


class _Shown(NamedTuple):
    """One image or video in a row: its tokens' positions, and what it is if that is known."""

    places: list[int]
    visual: Visual | None

    @property
    def known(self) -> Visual:
        if self.visual is None:
            raise InputError(
                "these inputs do not say what images they were made from, as a processor's output and token ids "
                "do not; make them with model.prepare"
            )
        return self.visual


class TokenRows:
    """A batch of token sequences, each with a prompt and perhaps a reply."""

    def __init__(
        self,
        parts: Parts,
        template: Template,
        ids: Int[Tensor, "batch pos"],
        mask: Int[Tensor, "batch pos"] | None,
        locate: Callable[[TokenRows], Int[Tensor, "batch 3"]],
        contents: Sequence[Content] = (),
    ) -> None:
        self.parts, self.template, self.ids, self._locate = parts, template, ids, locate
        self.real = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.to(ids.device).bool()
        self.contents = contents if contents and len(ids) % len(contents) == 0 else ()
        """What the rows were made from. Beams and samples of one prompt share an entry."""

    @cached_property
    def spans(self) -> Int[Tensor, "batch 3"]:
        """Each row's `Spans`, in positions of the padded batch."""
        return self._locate(self)

    @cached_property
    def each(self) -> list[_Row]:
        rows, contents = [], self.contents or [Content()]
        for number, (ids, real) in enumerate(zip(self.ids.tolist(), self.real.tolist(), strict=True)):
            places = [at for at, is_real in enumerate(real) if is_real] or [0]
            rows.append(_Row(places, [ids[at] for at in places], contents[number * len(contents) // len(self.ids)]))
        return rows

    @cached_property
    def shown(self) -> list[list[_Shown]]:
        """Each row's images and videos. The tokens alone tell, if the row's content is not known or no longer fits."""
        found = []
        for row, last in zip(self.each, self.spans[:, 2].tolist(), strict=True):
            groups = self.template.spelling.images(row.ids)
            groups = [[row.places[at] for at in group] for group in groups if row.places[group[0]] <= last]
            places, visuals = [at for group in groups for at in group], row.content.visuals
            ends = list(accumulate((visual.n_tokens for visual in visuals), initial=0))
            if len(places) == ends[-1] or (visuals and last >= self.ids.shape[1]):  # a prompt may be fed in pieces
                found.append([_Shown(places[a:b], each) for (a, b), each in zip(pairwise(ends), visuals, strict=True)])
            elif self.template.parts_images:
                found.append([_Shown(group, None) for group in groups])
            else:
                raise InputError("this model's tokens do not show where an image ends; make the inputs with prepare")
        return found


def locate(
    rows: TokenRows, *, reply_lengths: Sequence[int] | None = None, otherwise: Int[Tensor, "batch 3"] | None = None
) -> Int[Tensor, "batch 3"]:
    """Each row's `Spans`. A prompt ends with the template's cue to reply, unless `reply_lengths` says where.

    A row with no cue takes its spans from `otherwise`, or else is all prompt.
    """
    found, find = [], rows.template.find
    for row, (places, tokens, content) in enumerate(rows.each):
        end = len(places) - 1
        spans = find(tokens, None if reply_lengths is None else end - reply_lengths[row], content.system)
        if spans is None and otherwise is not None:
            found.append(Spans(*otherwise[row].tolist()))
        else:
            start, stop, last = spans or find(tokens, end, content.system) or Spans(0, 0, end)
            found.append(Spans(places[start], places[stop - 1] + 1 if stop else 0, places[last]))
    return torch.tensor(found, device=rows.ids.device)


class Positions:
    """Boolean masks over tokens, each [batch, pos]. Padding is in none of them."""

    def __init__(
        self, rows: TokenRows, count: int | None = None, device: torch.device | None = None, *, of_pass: bool = False
    ) -> None:
        self._rows, self._device, self._of_pass = rows, device or rows.ids.device, of_pass
        self._start = 0 if count is None else rows.ids.shape[1] - count
        self._found: dict[Any, Tensor] = {}

    def __repr__(self) -> str:
        counts = (f"{name}: {getattr(self, name).sum(1).tolist()}" for name in ("image", "question", "last", "reply"))
        return f"Positions(tokens per row; {', '.join(counts)})"

    @cached_property
    def _index(self) -> Int[Tensor, "pos"]:
        return torch.arange(self._start, self._rows.ids.shape[1], device=self._rows.ids.device)

    def _placed(self, mask: Bool[Tensor, "batch pos"]) -> Bool[Tensor, "batch pos"]:
        return (mask & self._rows.real[:, self._start :]).to(self._device)

    def _marking(self, places: Iterable[Iterable[int]]) -> Bool[Tensor, "batch pos"]:
        """A mask with these positions of each row."""
        mask = torch.zeros(self._rows.ids.shape, dtype=torch.bool, device="cpu")
        for row, marked in enumerate(places):
            mask[row, list(marked)] = True
        return mask[:, self._start :].to(self._device)

    def _once(self, key: Any, places: Callable[[], Iterable[Iterable[int]]]) -> Bool[Tensor, "batch pos"]:
        """A mask that the hooks of every layer may ask for."""
        if key not in self._found:
            self._known_ids(0)
            self._found[key] = self._marking(places())
        return self._found[key].clone()

    def _known_ids(self, start: int | None = None) -> Int[Tensor, "batch pos"]:
        ids = self._rows.ids[:, self._start if start is None else start :]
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
        """The user's own words in their last turn, without the chat template's and without images."""
        self._known_ids()

        def words(row: _Row, start: int, stop: int) -> list[int]:
            inside = [n for n, at in enumerate(row.places) if start <= at < stop] if stop > self._start else []
            framed = self._rows.template.spelling.framed([row.ids[n] for n in inside])
            return [row.places[n] for n, is_framed in zip(inside, framed, strict=True) if not is_framed]

        return self._marking(map(words, self._rows.each, *self._rows.spans.T[:2].tolist(), strict=True))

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

    @cached_property
    def boxes(self) -> Float[Tensor, "batch pos 4"]:
        """Each image token's x0, y0, x1, y1 in pixels of its own upright photo or frame, and NaN for other tokens."""
        self._known_ids(0)
        boxes = torch.full((*self._rows.ids.shape, 4), torch.nan, dtype=torch.float32, device="cpu")
        for row, shown in enumerate(self._rows.shown):
            for each in shown:
                boxes[row, each.places] = boxes_of(each.known, self._rows.parts.core)[: len(each.places)].float()
        return boxes[:, self._start :].to(self._device)

    def image_number(self, number: int, *, frame: int | None = None) -> Bool[Tensor, "batch pos"]:
        """The tokens of each row's image with this index, in all its tiles. A video counts as one image.

        `frame` is an index into the frames of a video that the model sees. Both count as Python does.
        """
        number, frame = _whole("the image's number", number), None if frame is None else _whole("frame", frame)
        return self._once(
            ("image", number, frame), lambda: [_of_frame(each, frame) if each else [] for each in self._chosen(number)]
        )

    def under(self, box: Any, *, image_number: int | None = None) -> Bool[Tensor, "batch pos"]:
        """The image tokens that show any of a box, or of a list of boxes, in every tile and every frame.

        A box is x0, y0, x1, y1 in pixels of the upright photo. `image_number` says which photo, if a row has several.
        """
        boxes, number = _boxes(box), None if image_number is None else _whole("image_number", image_number)

        def places(shown: _Shown | None) -> list[int]:
            if shown is None:
                return []
            size = shown.known.picture.size
            seen = overlapping(boxes_of(shown.known, self._rows.parts.core), boxes, size).tolist()
            if not any(seen):
                raise InputError(
                    f"the model sees nothing of {[tuple(each) for each in boxes]} on a photo of {size[0]} x {size[1]}: "
                    f"it is outside the photo or cropped off"
                )
            return [at for at, is_seen in zip(shown.places, seen, strict=False) if is_seen]

        return self._once(("under", boxes, number), lambda: map(places, self._chosen(number)))

    def _chosen(self, number: int | None) -> list[_Shown | None]:
        """Each row's image with this index, or its only image; None for a row that has none such."""
        most = max(map(len, self._rows.shown))
        if number is None and most > 1:
            raise InputError(f"a prompt here has {most} images; say which the box is on, as in image_number=0")
        if not -most <= (number or 0) < most and (most or not self._of_pass):
            raise InputError(
                f"there is no image number {number}; choose from {-most} to {most - 1}" if most else "there is no image"
            )
        return [_item(shown, number or 0) for shown in self._rows.shown]

    def word(self, text: str, *, occurrence: int | None = None) -> Bool[Tensor, "batch pos"]:
        """The tokens of a word or phrase, wherever it stands in the messages or the reply, in any letter case.

        It is not found inside longer words, nor among the chat template's. `occurrence` is an index into the places
        where it stands in each row. If no row has it, that is an error, but inside a hook it gives an empty mask.
        """
        if not isinstance(text, str) or not text.strip():
            raise InputError(f"word() takes one word or phrase, not {text!r}; join the masks of several with |")
        index = None if occurrence is None else _whole("occurrence", occurrence)

        def places(row: _Row, spans: list[int]) -> list[int]:
            start, stop, last = (bisect_left(row.places, at) for at in spans)
            own = range(start, stop), range(last + 1, len(row.ids))
            found = self._rows.template.occurrences(row.ids, text, own)
            return [row.places[at] for each in (found if index is None else [_item(found, index) or ()]) for at in each]

        mask = self._once(
            ("word", text, index), lambda: map(places, self._rows.each, self._rows.spans.tolist(), strict=True)
        )
        if not (self._of_pass or mask.any()):
            what = repr(text) if index is None else f"occurrence {index} of {text!r}, counted from 0,"
            raise InputError(f"{what} is not among the whole words of the messages or the reply")
        return mask


def _item[T](items: Sequence[T], index: int) -> T | None:
    return items[index] if -len(items) <= index < len(items) else None


def _whole(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise InputError(f"{name} is a whole number, counted from 0, not {value!r}") from None


def _of_frame(shown: _Shown, frame: int | None) -> list[int]:
    if frame is None:
        return shown.places
    if (grid := shown.known.grid) is None:
        raise InputError("frame= is for a video, and this is a still image")
    if (index := _item(range(count := shown.known.n_frames), frame)) is None:
        raise InputError(f"frame={frame}, but the model sees {count} frames of this video; choose 0 to {count - 1}")
    size = grid.rows * grid.cols
    return shown.places[index // grid.frames * size :][:size]


def _boxes(given: Any) -> tuple[Box, ...]:
    """One box or several, checked."""
    try:
        several = hasattr(given[0], "__len__") and getattr(given[0], "ndim", 1) > 0
        boxes = tuple(Box(*map(float, each)) for each in (given if several else [given]))
    except TypeError, ValueError, LookupError:
        raise InputError(f"a box is x0, y0, x1, y1 in pixels; give one or a list of them, not {given!r:.80}") from None
    for box in boxes:
        if not (box.x0 < box.x1 and box.y0 < box.y1):
            raise InputError(f"the box {tuple(box)} is empty; give its corners x0, y0, x1, y1, not a width and height")
        if min(box) >= 0 and max(box) <= 1 and box != (0, 0, 1, 1):
            raise InputError(f"the box {tuple(box)} is inside one pixel; multiply it by the photo's width and height")
    return boxes
