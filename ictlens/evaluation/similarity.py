"""How alike two fits are, and each head's twin in the other."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from ictlens.analysis.similarity import FEWEST_ROWS, best_pairing, rotation
from ictlens.analysis.twins import DRAWS, Twinning, shuffled_cka
from ictlens.core.heads import Head
from ictlens.core.photo_ids import ImageId
from ictlens.core.tables import Table
from ictlens.evaluation.responses import Shared
from ictlens.methods.ict.fit import ICT
from ictlens.methods.ict.levels import LEVELS

SAME_PHOTOS = "fit the models on the same photos, with the same seed"

_PHOTOS_SHOWN = 4
_SHUFFLED, _ROTATED = "shuffled photos", "random rotations"
_MEASURES = {
    "same_twin": ("heads with the same twin on two disjoint halves", ".1%", _SHUFFLED),
    "sure": ("halves that choose a head's twin", ".1%", _SHUFFLED),
    "twin_cka": ("CKA, a head and its twin", ".3f", _SHUFFLED),
    "matched_cka": ("CKA, heads paired one to one", ".3f", _SHUFFLED),
    "cka": ("CKA, layers at the same depth", ".3f", _SHUFFLED),
    "cosine": ("cosine, same depth and head number", ".3f", _ROTATED),
    "nearest_cosine": ("cosine, nearest head at that depth", ".3f", _ROTATED),
}

type Directions = Float[Tensor, "level layer head d_head"]


@dataclass(frozen=True)
class Measure:
    """A similarity, and the range that 20 draws of its null give."""

    value: float
    null_low: float
    null_high: float

    @classmethod
    def of(cls, value: Tensor, *nulls: Tensor) -> Measure:
        return cls(float(value), min(map(float, nulls)), max(map(float, nulls)))


class Moved(NamedTuple):
    """A photo, and how far it moves a head and its twin, in multiples of each one's mean response."""

    photo: ImageId
    head: float
    twin: float


@dataclass(frozen=True, repr=False)
class Twin:
    """The head of another model that the same photos move most nearly alike."""

    head: Head
    cka: float
    """How alike the two are: 1 for a rotated copy, and about 0 for unrelated heads."""
    chance: float
    """The most that any head of the other model reaches, over 20 shuffles of the photos."""
    sure: float | None
    """The share of 40 random halves of the photos that choose this same twin. None with fewer than 8 photos."""
    photos: tuple[Moved, ...]
    """Up to four photos that move both more than usual, by the weaker of their two responses."""

    def __repr__(self) -> str:
        sure = "" if self.sure is None else f", chosen on {self.sure:.0%} of halves"
        lines = [f"{self.head}: CKA {self.cka:.2f} (chance up to {self.chance:.2f}){sure}"]
        lines += [
            f"{each.photo.name} moves them {each.head:.1f} and {each.twin:.1f} times as far" for each in self.photos
        ]
        return "\n  ".join(lines)


@dataclass(frozen=True, eq=False, repr=False)
class Similarity:
    """How alike two fits are. What needs shared photos is None, or missing, if the fits kept too few."""

    names: tuple[str, str]
    measures: Mapping[str, Measure]
    """`same_twin`, `sure`, `twin_cka`, `matched_cka` and `cka`, against shuffled photos; `cosine` and
    `nearest_cosine`, against random rotations."""
    n_photos: int
    cka: Float[Tensor, "layer_a layer_b"] | None
    """Between layers, of their responses to single photos."""
    matches: Sequence[tuple[Head, Head, float]]
    """Heads paired one to one by their CKA, the closest first."""
    twins: Mapping[str, Mapping[Head, Twin]]
    """By model, each head's twin in the other. Several heads may have one twin; one that no photo moves has none."""

    @classmethod
    def of(cls, fits: Mapping[str, ICT], seed: int) -> Similarity:
        (first, a), (second, b) = fits.items()
        shared, cosines = Shared.by([a, b]), _cosines(a, b, seed)
        if len(shared.photos) < FEWEST_ROWS:
            return cls((first, second), cosines, len(shared.photos), None, [], {first: {}, second: {}})
        grids = [fit.image.accuracy.shape for fit in (a, b)]
        heads = [[Head(layer, head) for layer in range(grid[0]) for head in range(grid[1])] for grid in grids]
        x, y = (
            each.unflatten(0, grid).movedim(1, 3).flatten(3) for each, grid in zip(shared.responses, grids, strict=True)
        )
        layers, found = shuffled_cka(x, y, seed), Twinning.of(shared.responses[0], shared.responses[1], seed)
        pairings = list(map(best_pairing, found.cka))
        measures = _steadiness(found) | {
            "matched_cka": Measure.of(*(each[rows].mean() for each, rows in zip(found.cka, pairings, strict=True))),
            "cka": Measure.of(*layers[:, range(grids[0][0]), same_depth(grids[0][0], grids[1][0])].mean(1)),
        }
        matches = [
            (heads[0][row], heads[1][column], float(found.cka[0, row, column]))
            for row, column in torch.stack(pairings[0], 1).tolist()
        ]
        twins = {name: dict(_twins(found, shared, heads, side)) for side, name in enumerate(fits)}
        matches.sort(key=lambda match: -match[2])
        return cls((first, second), measures | cosines, len(shared.photos), layers[0], matches, twins)

    def finding(self) -> str:
        """The main result, in one sentence."""
        both = " and ".join(self.names)
        if (same := self.measures.get("same_twin")) is None:
            return (
                f"{both} share {self.n_photos} photos that move their heads, and testing twins takes "
                f"{2 * FEWEST_ROWS}; {SAME_PHOTOS}."
            )
        verdict = "more than" if same.value > same.null_high else "no more than"
        return (
            f"In {both}, {same.value:.1%} of heads have the same twin on two disjoint halves of {self.n_photos} "
            f"photos, which is {verdict} shuffled photos give ({same.null_low:.1%} to {same.null_high:.1%})."
        )

    def table(self) -> Table:
        rows = [
            [title, f"{each.value:{form}}", f"{each.null_low:{form}} to {each.null_high:{form}}", null]
            for name, (title, form, null) in _MEASURES.items()
            if (each := self.measures.get(name))
        ]
        shared = f"{self.n_photos} shared photos"
        if self.cka is None:
            shared = f"CKA needs {FEWEST_ROWS} shared photos, so {SAME_PHOTOS}"
        return Table(f"{' and '.join(self.names)} ({shared})", ["measure", "value", "null", "null is"], rows)

    def __repr__(self) -> str:
        return str(self.table())


def same_depth(n_layers: int, n_other: int) -> list[int]:
    """For each of `n_layers`, the layer of another model at the same relative depth.

    >>> same_depth(3, 5)
    [0, 2, 4]
    """
    return torch.linspace(0, n_other - 1, n_layers).round().long().tolist()


def directions(*fits: ICT) -> list[Directions]:
    """Each fit's shifts at unit length, padded with zeros to one width."""
    shifts = [torch.stack([getattr(fit, level).shift for level in LEVELS]) for fit in fits]
    width, functional = max(each.shape[-1] for each in shifts), torch.nn.functional
    return [functional.pad(functional.normalize(each, dim=-1), (0, width - each.shape[-1])) for each in shifts]


def turned(vectors: Directions, generator: torch.Generator) -> Directions:
    """One rotation per layer, which keeps how that layer's heads and levels lie to each other."""
    return vectors @ torch.stack([rotation(vectors.shape[-1], generator) for _ in vectors[0]])


def _cosines(a: ICT, b: ICT, seed: int) -> dict[str, Measure]:
    generator = torch.Generator().manual_seed(seed)
    first, second = directions(a, b)
    depth = same_depth(first.shape[1], second.shape[1])
    drawn = [first @ each[:, depth].mT for each in [second, *(turned(second, generator) for _ in range(DRAWS))]]
    return {
        "cosine": Measure.of(*(each.diagonal(0, -2, -1).mean() for each in drawn)),
        "nearest_cosine": Measure.of(*(each.amax(-1).mean() for each in drawn)),
    }


def _steadiness(found: Twinning) -> dict[str, Measure]:
    """Means over the heads that have a twin."""
    if not (moved := found.twins[0] >= 0).any():
        return {}
    measures = {"twin_cka": Measure.of(*found.best()[:, moved].mean(1))}
    if found.on_halves is None or found.on_shuffled_halves is None:
        return measures
    twins, real, null = (each[..., moved] for each in (found.twins, found.on_halves, found.on_shuffled_halves))
    same, same_by_chance = (((x[:, 0] == x[:, 1]) & (x[:, 0] >= 0)).float().mean(1) for x in (real, null))
    return {
        "same_twin": Measure.of(same.mean(), *same_by_chance),
        "sure": Measure.of((real == twins[0]).float().mean(), *(null == twins[1:, None]).float().mean((1, 2))),
        **measures,
    }


def _twins(found: Twinning, shared: Shared, heads: list[list[Head]], side: int) -> Iterator[tuple[Head, Twin]]:
    best = found.best()
    for row, head in enumerate(heads[side]):
        at = side * len(heads[0]) + row
        if (twin := int(found.twins[0, at])) < 0:
            continue
        own, other = shared.strengths[side][row], shared.strengths[1 - side][twin]
        weaker, order = own.minimum(other).sort(descending=True, stable=True)
        strongest = order[weaker > 1][:_PHOTOS_SHOWN].tolist()
        photos = tuple(Moved(shared.photos[photo], float(own[photo]), float(other[photo])) for photo in strongest)
        sure = None if found.on_halves is None else int((found.on_halves[..., at] == twin).sum()) / (2 * DRAWS)
        yield head, Twin(heads[1 - side][twin], float(best[0, at]), float(best[1:, at].max()), sure, photos)
