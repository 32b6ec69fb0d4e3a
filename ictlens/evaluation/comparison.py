"""Comparing the shifts of models whose heads share no basis."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import PurePath

import torch
from jaxtyping import Float
from torch import Tensor

from ictlens.analysis.similarity import FEWEST_ROWS, best_pairing, cka, rotation
from ictlens.core.errors import InputError
from ictlens.core.heads import Head
from ictlens.core.tables import Table, notebook_html
from ictlens.methods.ict.fit import ICT
from ictlens.methods.ict.levels import LEVELS

_DRAWS = 20

type Directions = Float[Tensor, "level layer head d_head"]


@dataclass(frozen=True)
class Measure:
    """A similarity, and the range that 20 draws of its null give."""

    value: float
    null_low: float
    null_high: float

    @classmethod
    def of(cls, value: Tensor, nulls: Sequence[Tensor]) -> Measure:
        return cls(float(value), float(min(map(float, nulls))), float(max(map(float, nulls))))


@dataclass(frozen=True, eq=False, repr=False)
class Similarity:
    """How alike two fits are. What needs shared photos is None, or missing, if the fits kept too few."""

    names: tuple[str, str]
    measures: Mapping[str, Measure]
    """`cosine` and `nearest_cosine`, against random rotations; `cka` and `matched_cka`, against shuffled photos."""
    n_photos: int
    cka: Float[Tensor, "layer_a layer_b"] | None
    """Between layers, of the image-level shifts of single photos."""
    matches: Sequence[tuple[Head, Head, float]]
    """Heads paired one to one by their CKA, the closest first."""

    def table(self) -> Table:
        rows = [
            [_TITLES[name], f"{each.value:.3f}", f"{each.null_low:.3f} to {each.null_high:.3f}", _NULLS["cka" in name]]
            for name, each in self.measures.items()
        ]
        shared = f"{self.n_photos} shared photos"
        if self.cka is None:
            shared = f"CKA needs {FEWEST_ROWS} shared photos, so fit both on the same photos with the same seed"
        return Table(f"{' and '.join(self.names)} ({shared})", ["measure", "value", "null", "null is"], rows)

    def __repr__(self) -> str:
        return str(self.table())


_TITLES = {
    "cosine": "cosine, same depth and head number",
    "nearest_cosine": "cosine, nearest head at that depth",
    "cka": "CKA, layers at the same depth",
    "matched_cka": "CKA, heads paired one to one",
}
_NULLS = {False: "random rotations", True: "shuffled photos"}


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """What `compare` returns. `viz.shift_map`, `viz.cka_heatmap` and `viz.depth_curves` draw it."""

    fits: Mapping[str, ICT]
    pairs: Sequence[Similarity]
    seed: int

    def directions(self, *, rotated: bool = False) -> dict[str, Directions]:
        """Each fit's shifts at unit length, padded with zeros to one width.

        With `rotated`, every model but the first is turned at random: the picture that chance alone gives.
        """
        generator = torch.Generator().manual_seed(self.seed)
        plain = dict(zip(self.fits, _directions(*self.fits.values()), strict=True))
        return {
            name: _turned(each, generator) if rotated and index else each
            for index, (name, each) in enumerate(plain.items())
        }

    def __repr__(self) -> str:
        return "\n\n".join(map(repr, self.pairs))

    def _repr_html_(self) -> str:
        return notebook_html([pair.table() for pair in self.pairs])


def compare(*fits: ICT | str | os.PathLike[str], names: Sequence[str] | None = None, seed: int = 0) -> Comparison:
    """Compare two or more fits, or steering files, of any depth, head count and d_head. No model is needed.

    Layers meet by relative depth. Cosines take the two bases to be one, as an unchanged transfer does, and stand
    beside random rotations. CKA and head matching need no shared basis, but the same photos.
    """
    if len(fits) < 2:
        raise InputError(f"a comparison needs at least two fits, not {len(fits)}")
    loaded = list(map(ICT.given, fits))
    if names is None:
        names = [PurePath(fit.model.name).name for fit in loaded]
        names = [f"{name} ({index})" if names.count(name) > 1 else name for index, name in enumerate(names, 1)]
    if len(set(names)) != len(loaded) or len(names) != len(loaded):
        raise InputError(f"give {len(loaded)} different names, one for each fit")
    named = dict(zip(names, loaded, strict=True))
    pairs = [_similarity((a, b), named[a], named[b], seed) for a, b in combinations(named, 2)]
    return Comparison(named, pairs, seed)


def same_depth(n_layers: int, n_other: int) -> list[int]:
    """For each of `n_layers`, the layer of another model at the same relative depth.

    >>> same_depth(3, 5)
    [0, 2, 4]
    """
    return torch.linspace(0, n_other - 1, n_layers).round().long().tolist()


def _directions(*fits: ICT) -> list[Directions]:
    shifts = [torch.stack([getattr(fit, level).shift for level in LEVELS]) for fit in fits]
    width, functional = max(each.shape[-1] for each in shifts), torch.nn.functional
    return [functional.pad(functional.normalize(each, dim=-1), (0, width - each.shape[-1])) for each in shifts]


def _turned(directions: Directions, generator: torch.Generator) -> Directions:
    """One rotation per layer, which keeps how that layer's heads and levels lie to each other."""
    return directions @ torch.stack([rotation(directions.shape[-1], generator) for _ in directions[0]])


def _similarity(names: tuple[str, str], a: ICT, b: ICT, seed: int) -> Similarity:
    generator = torch.Generator().manual_seed(seed)
    first, second = _directions(a, b)
    depth = same_depth(first.shape[1], second.shape[1])
    real, *nulls = (
        first @ each[:, depth].mT for each in [second, *(_turned(second, generator) for _ in range(_DRAWS))]
    )
    summaries = {"cosine": lambda x: x.diagonal(0, -2, -1).mean(), "nearest_cosine": lambda x: x.amax(-1).mean()}
    measures = {name: Measure.of(summary(real), list(map(summary, nulls))) for name, summary in summaries.items()}

    own, other = _photo_shifts(a), _photo_shifts(b)
    shared = [digest for digest in own if digest in other]
    if len(shared) < FEWEST_ROWS:
        return Similarity(names, measures, len(shared), None, [])
    x, y = (torch.stack([each[digest] for digest in shared], dim=2) for each in (own, other))  # layer head photo d
    shuffles = (torch.randperm(len(shared), generator=generator, device="cpu") for _ in range(_DRAWS))
    orders = [torch.arange(len(shared), device="cpu"), *shuffles]
    layers = [cka(x.transpose(1, 2).flatten(2), y[:, :, order].transpose(1, 2).flatten(2)) for order in orders]
    heads = [cka(x.flatten(0, 1), y[:, :, order].flatten(0, 1)) for order in orders]
    pairings = [best_pairing(each) for each in heads]
    along_depth = [each[range(len(depth)), depth].mean() for each in layers]
    matched = [each[pairing].mean() for each, pairing in zip(heads, pairings, strict=True)]
    measures |= {"cka": Measure.of(along_depth[0], along_depth[1:]), "matched_cka": Measure.of(matched[0], matched[1:])}
    matches = [
        (Head(*divmod(row, x.shape[1])), Head(*divmod(column, y.shape[1])), float(heads[0][row, column]))
        for row, column in zip(*(side.tolist() for side in pairings[0]), strict=True)
    ]
    return Similarity(names, measures, len(shared), layers[0], sorted(matches, key=lambda match: -match[2]))


def _photo_shifts(fit: ICT) -> dict[str, Float[Tensor, "layer head d_head"]]:
    """Trusted minus untrusted for each photo that the fit kept, by the digest of its file."""
    level = fit.image  # every fitted photo has an image-level pair, so the sample is the first of them
    shifts = level.trusted.float() - level.untrusted.float()
    return {image.digest: shift for image, shift in zip(fit.origin.fit_images, shifts, strict=False)}
