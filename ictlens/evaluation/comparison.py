"""Comparing models whose heads share no basis."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from pathlib import PurePath

import torch
from jaxtyping import Float
from torch import Tensor

from ictlens.analysis.similarity import FEWEST_ROWS
from ictlens.analysis.twins import orders, profile_vectors
from ictlens.core.errors import InputError
from ictlens.core.heads import Head
from ictlens.core.tables import notebook_html
from ictlens.evaluation.responses import Shared
from ictlens.evaluation.similarity import SAME_PHOTOS, Directions, Similarity, Twin, directions, turned
from ictlens.methods.ict.fit import ICT


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """What `compare` returns. `viz.head_map`, `viz.shift_map`, `viz.cka_heatmap` and `viz.depth_curves` draw it."""

    fits: Mapping[str, ICT]
    pairs: Sequence[Similarity]
    seed: int

    def twins(self, model: str | int = 0, among: str | int | None = None) -> Mapping[Head, Twin]:
        """Each head of one model, with its twin among the heads of another. A head that no photo moves has none.

        Args:
            model: A model's name, or its place among the fits.
            among: The other model. It may be left out if there are only two.
        """
        name = self._name(model)
        others = [each for each in self.fits if each != name and (among is None or each == self._name(among))]
        if len(others) != 1:
            raise InputError(f"say with among= in which other model to look for the twins of {name}")
        pair = next(pair for pair in self.pairs if set(pair.names) == {name, *others})
        if pair.cka is None:
            raise InputError(pair.table().title)
        return pair.twins[name]

    def twin(self, head: tuple[int, int] | str, model: str | int = 0, among: str | int | None = None) -> Twin:
        """The twin of one head, given as (layer, head) or as "L12H7". Other arguments are as for `twins`."""
        name, found = self._name(model), self.twins(model, among)
        head = Head.within(head, self.fits[name].image.accuracy.shape)
        if head not in found:
            raise InputError(f"{head} of {name} has no twin, since none of the shared photos moves it")
        return found[head]

    @cached_property
    def mapped(self) -> tuple[tuple[str, ...], Shared]:
        """The models on the map of heads, and their photos: the two that share most, and any that share enough."""
        best = max(self.pairs, key=lambda pair: pair.n_photos)
        names, shared = list(best.names), Shared.by([self.fits[name] for name in best.names])
        for name in (name for name in self.fits if name not in best.names):
            more = [each for each in self.fits if each in (*names, name)]
            if len((with_it := Shared.by([self.fits[each] for each in more])).photos) >= FEWEST_ROWS:
                names, shared = more, with_it
        return tuple(names) if best.cka is not None else (), shared

    def profiles(self, *, shuffled: bool = False) -> dict[str, Float[Tensor, "layer head pair"]]:
        """Every head as a unit vector, in one space for all models. The dot product of two is their CKA.

        With `shuffled`, each model but the first has its photos in another order: the picture that chance alone gives.
        """
        names, shared = self.mapped
        if not names:
            raise InputError(f"a map of heads needs {FEWEST_ROWS} shared photos, so {SAME_PHOTOS}")
        others = orders(len(shared.photos), self.seed, len(names) - 1)
        return {
            name: profile_vectors(each, order if shuffled else None).unflatten(0, self.fits[name].image.accuracy.shape)
            for name, each, order in zip(names, shared.responses, [None, *others], strict=True)
        }

    def directions(self, *, rotated: bool = False) -> dict[str, Directions]:
        """Each fit's shifts at unit length, padded with zeros to one width.

        With `rotated`, every model but the first is turned at random: the picture that chance alone gives.
        """
        generator = torch.Generator().manual_seed(self.seed)
        plain = dict(zip(self.fits, directions(*self.fits.values()), strict=True))
        return {
            name: turned(each, generator) if rotated and index else each
            for index, (name, each) in enumerate(plain.items())
        }

    @property
    def notes(self) -> list[str]:
        """What a reader must know about these fits."""
        notes = [
            f"{name} was carried over from {source}, so its responses are that model's, not its own."
            for name, fit in self.fits.items()
            if (source := fit.origin.transferred_from)
        ]
        if old := [name for name, fit in self.fits.items() if not (fit.image.profiles or fit.origin.transferred_from)]:
            notes.append(
                "A fit from before version 0.4 keeps at most 16 photos, which are too few for single twins. "
                f"Fit {' and '.join(old)} again."
            )
        return notes

    def _name(self, model: str | int) -> str:
        names = list(self.fits)
        if model in names:
            return str(model)
        if isinstance(model, int) and -len(names) <= model < len(names):
            return names[model]
        raise InputError(f"there is no model {model!r}; choose from {', '.join(names)}, or 0 to {len(names) - 1}")

    def __repr__(self) -> str:
        return "\n\n".join([*map(repr, self.pairs), *self.notes])

    def _repr_html_(self) -> str:
        return notebook_html([pair.table() for pair in self.pairs], self.notes)


def compare(*fits: ICT | str | os.PathLike[str], names: Sequence[str] | None = None, seed: int = 0) -> Comparison:
    """Compare two or more fits, or steering files, of any depth, head count, d_head and tokenizer. No model is needed.

    Two heads are alike if the same photos move them alike, so the fits must share photos. Cosines need none, but take
    the two bases to be one, as an unchanged transfer does. Every measure stands beside its null.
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
    return Comparison(named, [Similarity.of(dict(two), seed) for two in combinations(named.items(), 2)], seed)
