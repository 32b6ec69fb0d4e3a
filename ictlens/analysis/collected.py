"""Activations that `collect` gathered. Opening them needs no model."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
lazy from transformer_lens.utilities import get_act_name

from ictlens.core.errors import InputError
from ictlens.core.heads import VISION, Site, hook_name
from ictlens.core.provenance import Provenance
from ictlens.core.row_store import RowStore
from ictlens.models.names import familiar

SOURCE = "source"


@dataclass(frozen=True, eq=False, repr=False)
class Collected(Mapping[Any, Tensor]):
    """A dict from hook names to [row, ...] tensors on the CPU. Short keys such as `["z", 5]` work as in a cache."""

    tensors: Mapping[str, Tensor]
    source: Int[Tensor, "row"]
    """Which of the given rows each one here came from. With `at="last"` it is 0, 1, 2, ..."""
    at: str
    provenance: Provenance = field(repr=False)
    photos: Sequence[str | None]
    """For each prompt, a hash of its image, or None."""
    asked: str
    """A hash of the prompts, hook points and tokens that `collect` was asked for."""
    tower_layers: int
    """How many layers the vision tower has, if it has hook points."""

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> Collected:
        """Open a folder that `collect` filled. The tensors are memory-mapped."""
        store = RowStore(Path(folder))
        if (about := store.about) is None:
            raise InputError(f"{folder}: holds no activations that `collect` wrote")
        if len(store.counts) < about["units"]:
            raise InputError(f"{folder}: `collect` did not finish; the same call goes on from there")
        tensors = {name: store.mapped(name) for name in store.names}
        source, provenance = tensors.pop(SOURCE), Provenance.from_json(about["provenance"])
        photos = about.get("photos") or _photos_by_unit(store, source, provenance)
        return cls(tensors, source, about["at"], provenance, photos, about["asked"], about.get("tower_layers", 0))

    def name_of(self, key: Any) -> str:
        """The name of the collected hook point that a key stands for."""
        if not isinstance(key, str):
            kind, layer, *rest = key
            side = VISION * kind.startswith(VISION)
            layer += self._n_layers(kind) * (layer < 0)
            kind = kind.removeprefix(side)
            key = side + (f"blocks.{layer}.{kind}" if "hook_" in kind else get_act_name(kind, layer, *rest))
        if familiar(key) not in self.tensors:
            raise KeyError(f"{key} was not collected; these were: {', '.join(list(self.tensors)[:4])}, ...")
        return familiar(key)

    def __getitem__(self, key: Any) -> Tensor:
        return self.tensors[self.name_of(key)]

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.tensors)

    def __repr__(self) -> str:
        return f"Collected({len(self)} hook points, {len(self.source)} rows, at={self.at!r})"

    def _n_layers(self, site: str) -> int:
        if site.startswith(VISION):
            return self.tower_layers
        return self.provenance.model.shape[0] if self.provenance.model else 0

    def rows(self, site: Site, at: str | None = None) -> Float[Tensor, "row ..."]:
        """A site's activations in every layer, as a cache gives them: [prompt, layer, ...].

        A prompt's several tokens are averaged, in float32. `image_embed` gives [image_token, width].
        """
        if at not in (None, self.at):
            raise InputError(f"these activations were collected with at={self.at!r}, not {at!r}")
        names = list(dict.fromkeys(hook_name(site, layer) for layer in range(self._n_layers(site) or 1)))
        if missing := [name for name in names if name not in self.tensors]:
            raise InputError(f"{missing[0]} was not collected; a shift needs its site in every layer")
        if site == "image_embed":
            return self[names[0]]
        counts = self.source.bincount()
        return torch.stack([prompt_means(self[name], counts) for name in names], 1)

    def batches(self, key: Any, size: int, *, seed: int = 0) -> Iterator[Float[Tensor, "size ..."]]:
        """One hook point's rows in shuffled float32 batches, without end, as sae-lens's trainer takes them.

        Every row comes once before any comes again, and only one batch is in memory at a time.
        """
        rows, generator = self[key], torch.Generator().manual_seed(seed)
        if size < 1:
            raise InputError(f"a batch has at least one row, not {size}")

        def endless() -> Iterator[Tensor]:
            order = torch.empty(0, dtype=torch.long, device="cpu")
            while True:
                while len(order) < size:
                    order = torch.cat([order, torch.randperm(len(rows), generator=generator, device="cpu")])
                yield rows[order[:size]].float()
                order = order[size:]

        return endless()

    def made_from(self, _: object) -> Provenance:
        """Its provenance, which `mean_shift` gives to the shift."""
        return self.provenance


def prompt_means(rows: Float[Tensor, "row ..."], counts: Int[Tensor, "prompt"]) -> Float[Tensor, "prompt ..."]:
    """The mean of each prompt's rows, in float32; or the rows themselves, if each prompt has one."""
    if len(rows) == len(counts):
        return rows
    return torch.stack([tokens.mean(0, dtype=torch.float32) for tokens in rows.split(counts.tolist())])


def _photos_by_unit(store: RowStore, source: Int[Tensor, "row"], provenance: Provenance) -> list[str | None]:
    """For a folder that names no prompt's photo: the prompts of one unit of work share theirs."""
    units = source.split([counts[SOURCE] for counts in store.counts])
    stand_ins = (f"{store.about and store.about['asked']} {int(unit[0])}" for unit in units)
    has_images = bool(provenance.preprocessing)
    return [name if has_images else None for name, unit in zip(stand_ins, units, strict=True) for _ in unit.unique()]
