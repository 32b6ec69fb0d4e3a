"""What probes learn from: a site's activations, a layer at a time, with a label and a group for each row."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, cast, get_args

import torch
from jaxtyping import Float, Int
from torch import Tensor

from ictlens.analysis.activations import Activations, as_rows, provenance_of_rows
from ictlens.analysis.collected import Collected, prompt_means
from ictlens.analysis.sites import points_of, site_of
from ictlens.core.errors import InputError
from ictlens.core.heads import Site
from ictlens.core.photo_ids import PhotoSet

type Labels = Any
"""A list, array or tensor with an entry per prompt or per stored row; or with an array per prompt, for its rows."""


@dataclass(frozen=True)
class _Part:
    """One cache, tensor or `Collected`."""

    site: str
    layers: dict[int, Float[Tensor, "row ..."]]
    counts: Int[Tensor, "prompt"]
    """How many rows each prompt has."""
    photos: Sequence[str | None]

    @property
    def shape(self) -> list[int]:
        return [len(self.layers), *next(iter(self.layers.values())).shape[1:]]


@dataclass(frozen=True)
class Labelled:
    """Rows to probe. The activations stay where they are, which may be on disk, until a layer is read."""

    parts: Sequence[_Part]
    labels: Sequence[Hashable]
    groups: Sequence[Hashable]
    per_token: bool = False

    @property
    def site(self) -> str:
        return self.parts[0].site

    @property
    def layers(self) -> tuple[int, ...]:
        return tuple(self.parts[0].layers)

    def read(self, layer: int) -> list[Float[Tensor, "row head width"]]:
        """One layer's rows, in pieces. A site without heads has one."""
        pieces = (
            part.layers[layer] if self.per_token else prompt_means(part.layers[layer], part.counts)
            for part in self.parts
        )
        return [piece if piece.ndim == 3 else piece[:, None] for piece in pieces]


def two_sides(trusted: Activations, untrusted: Activations, site: str | None, groups: Labels | None) -> Labelled:
    """A row per prompt, labelled True on the trusted side."""
    (first, second), parts = _gather([trusted, untrusted], site, unnamed=False)
    n_first, n_second = len(first), len(second)
    if groups is None:
        if n_first == n_second:
            twins = list(zip(first, second, strict=True))
            first, second = [a or b for a, b in twins], [b or a for a, b in twins]
            if len(set(twins)) == len(set(first)) == len(set(second)) and set(first).isdisjoint(second):
                second = first  # each photo has one counterpart, such as its noised copy
        given = _by_photo([*first, *second], [*range(n_first), *range(n_second)])
    else:
        given = _entries(groups, "groups")
        given = given * 2 if len(given) == n_first == n_second else given
        if len(given) != n_first + n_second:
            raise InputError(f"{len(given)} groups for {n_first} trusted and {n_second} untrusted rows")
    return Labelled(parts, [True] * n_first + [False] * n_second, given)


def with_labels(activations: Activations, labels: Labels, site: str | None, groups: Labels | None) -> Labelled:
    """A row per prompt, with its tokens averaged; or, if there is a label for each, a row per token."""
    (photos,), parts = _gather([activations], site, unnamed=True)
    counts = torch.cat([part.counts for part in parts])
    prompt_of = torch.repeat_interleave(counts).tolist()
    labels = _entries(labels, "labels", counts.tolist())
    if len(set(labels)) < 2:
        raise InputError(f"every label is {labels[0]!r}; a probe needs at least two classes")
    given = _by_photo(photos, range(len(photos))) if groups is None else _entries(groups, "groups", counts.tolist())
    if len(given) > len(photos):
        if len(set(zip(prompt_of, given, strict=True))) > len(photos):
            raise InputError("groups= would put the tokens of one prompt in different folds; give one group per prompt")
        given = list(dict(zip(prompt_of, given, strict=True)).values())
    found = Labelled(parts, labels, given)
    if len(labels) == len(photos):
        return found
    return replace(found, groups=[given[prompt] for prompt in prompt_of], per_token=True)


def _by_photo(photos: Sequence[str | None], numbers: Sequence[int]) -> list[Hashable]:
    """Each prompt's group: its number, or the first prompt's with its photo. A photo that all share tells nothing."""
    if len(set(photos)) == 1:
        return list(numbers)
    firsts: dict[str, int] = {}
    return [
        number if photo is None else firsts.setdefault(photo, place)
        for place, (photo, number) in enumerate(zip(photos, numbers, strict=True))
    ]


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _entries(values: Labels, what: str, counts: Sequence[int] | None = None) -> list[Hashable]:
    """`values` as plain Python values. With `counts`, there must be one for each prompt or for each of their rows."""
    if isinstance(values := _plain(values), str | set | dict) or not hasattr(values, "__iter__"):
        raise InputError(f"{what}= takes a list or array with an entry for each row, not a {type(values).__name__}")
    entries = list(map(_plain, values))
    if entries and all(isinstance(entry, list) for entry in entries):
        if [len(entry) for entry in entries] != counts:
            raise InputError(f"{what}= holds arrays, so each must have one entry for each stored row of its prompt")
        entries = list(map(_plain, chain.from_iterable(entries)))
    for number, entry in enumerate(entries):
        if not isinstance(entry, Hashable) or (what == "labels" and entry is None) or entry != entry:
            raise InputError(f"{what}[{number}] is {entry!r}; give a string, a number or a boolean")
    if counts and len(entries) not in (len(counts), sum(counts)):
        stored = f", or for each of their {sum(counts)} stored rows" * (sum(counts) > len(counts))
        raise InputError(f"there are {len(entries)} {what}; give one for each of the {len(counts)} prompts{stored}")
    return entries


def _gather(
    sides: Sequence[Activations], site: str | None, *, unnamed: bool
) -> tuple[list[list[str | None]], list[_Part]]:
    """The photo of each side's prompts, and all their parts, checked to be comparable.

    With `unnamed`, a bare tensor needs no site.
    """
    given = [list(side) if isinstance(side, list | tuple) and side else [side] for side in sides]
    stored = [each for each in chain(*given) if isinstance(each, Collected)]
    if len(read_at := {each.at for each in stored}) > 1:
        raise InputError(f"the activations were collected at different tokens ({', '.join(sorted(read_at))})")
    files = PhotoSet(sorted(provenance_of_rows(stored).photos, key=lambda file: file.digest))
    copies = {file.digest: files.matches(file)[0].digest for file in files}
    if site is None and stored:
        site, _ = points_of(None, [name for name in stored[0] if all(name in each for each in stored)] or stored[0])
    parts = [[_part(each, site, next(iter(read_at), "last"), unnamed) for each in side] for side in given]
    first, *others = chain(*parts)
    for other in others:
        if other.shape != first.shape:
            raise InputError(f"the activations have different heads or layers: {first.shape}, {other.shape}")
        if list(other.layers) != list(first.layers):
            raise InputError(f"the activations are of different layers: {list(first.layers)}, {list(other.layers)}")
    photos = [[photo and copies.get(photo, photo) for part in side for photo in part.photos] for side in parts]
    return photos, [first, *others]


def _part(activations: Activations, site: str | None, at: str, unnamed: bool) -> _Part:
    if isinstance(activations, Collected):
        site, points = points_of(site, activations)
        counts = activations.source.bincount()
        return _Part(site, {layer: activations[name] for layer, name in points.items()}, counts, activations.photos)
    is_cache = hasattr(activations, "stack_activation")
    if site is None and is_cache and len(cached := {site_of(name)[0] for name in activations}) == 1:
        site = cached.pop()
    named = site_of(site or "z")[0]
    if is_cache and (named == "image_embed" or named not in get_args(Site.__value__)):
        raise InputError(f"site={site!r} is not read from a cache; gather it with `collect`, and probe that")
    if named in get_args(Site.__value__) and (is_cache or site or not unnamed):
        rows = as_rows(activations, cast(Site, named), at)
    else:
        rows = activations.detach() if isinstance(activations, Tensor) else torch.as_tensor(activations, device="cpu")
        if not 2 <= rows.ndim <= 4 or not len(rows):
            shapes = "[row, width], [row, layer, width] or [row, layer, head, d_head]"
            raise InputError(f"activations must be {shapes}, not {list(rows.shape)}")
        named = named if site or rows.ndim == 4 else "activations"
    layers = dict(enumerate([rows] if rows.ndim == 2 else rows.unbind(1)))
    return _Part(named, layers, torch.ones(len(rows), dtype=torch.long, device="cpu"), [None] * len(rows))
