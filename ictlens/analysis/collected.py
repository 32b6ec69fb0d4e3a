"""Activations that `collect` gathered. Opening them needs no model."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
lazy from transformer_lens.utilities import get_act_name

from ictlens.core.errors import InputError
from ictlens.core.heads import Site, hook_name
from ictlens.core.provenance import Provenance
from ictlens.core.row_store import RowStore

SOURCE = "source"


@dataclass(frozen=True, eq=False, repr=False)
class Collected(Mapping[Any, Tensor]):
    """A dict from hook names to [row, ...] tensors on the CPU. Short keys such as `["z", 5]` work as in a cache."""

    tensors: Mapping[str, Tensor]
    source: Int[Tensor, "row"]
    """Which of the given rows each one here came from. With `at="last"` it is 0, 1, 2, ..."""
    at: str
    provenance: Provenance = field(repr=False)

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> Collected:
        """Open a folder that `collect` filled. The tensors are memory-mapped."""
        store = RowStore(Path(folder))
        if store.about is None:
            raise InputError(f"{folder}: holds no activations that `collect` wrote")
        if len(store.counts) < store.about["units"]:
            raise InputError(f"{folder}: `collect` did not finish; the same call goes on from there")
        tensors = {name: store.mapped(name) for name in store.names}
        return cls(tensors, tensors.pop(SOURCE), store.about["at"], Provenance.from_json(store.about["provenance"]))

    def __getitem__(self, key: Any) -> Tensor:
        if not isinstance(key, str):
            kind, layer, *rest = key
            key = get_act_name(kind, layer + self._n_layers * (layer < 0), *rest)
        if key not in self.tensors:
            raise KeyError(f"{key} was not collected; these were: {', '.join(list(self.tensors)[:4])}, ...")
        return self.tensors[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.tensors)

    def __repr__(self) -> str:
        return f"Collected({len(self)} hook points, {len(self.source)} rows, at={self.at!r})"

    @property
    def _n_layers(self) -> int:
        return self.provenance.model.shape[0] if self.provenance.model else 0

    def rows(self, site: Site, at: str | None = None) -> Float[Tensor, "row ..."]:
        """A site's activations in every layer, as a cache gives them: [prompt, layer, ...].

        A prompt's several tokens are averaged, in float32. `image_embed` gives [image_token, width].
        """
        if at not in (None, self.at):
            raise InputError(f"these activations were collected with at={self.at!r}, not {at!r}")
        names = list(dict.fromkeys(hook_name(site, layer) for layer in range(self._n_layers)))
        if missing := [name for name in names if name not in self.tensors]:
            raise InputError(f"{missing[0]} was not collected; a shift or probe needs its site in every layer")
        return self[names[0]] if site == "image_embed" else torch.stack([self._per_prompt(name) for name in names], 1)

    def _per_prompt(self, name: str) -> Float[Tensor, "prompt ..."]:
        if self.at == "last":
            return self[name]
        counts = self.source.unique_consecutive(return_counts=True)[1].tolist()
        return torch.stack([tokens.mean(0, dtype=torch.float32) for tokens in self[name].split(counts)])

    def made_from(self, _: object) -> Provenance:
        """Its provenance, which `mean_shift` gives to the shift."""
        return self.provenance
