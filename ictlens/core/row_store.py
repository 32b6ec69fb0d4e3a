"""Tensors that grow on disk a few rows at a time, for activations that would not fit in memory.

Each tensor is a safetensors file whose header has room to spare. A JSON Lines log has a first line about the whole,
and then a line for each finished unit of work, with the number of rows that it gave each tensor.
"""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from ictlens.core.errors import InputError
from ictlens.core.files import ROW_LOG, ROWS, json_lines
from ictlens.core.ownership import safetensors_header
from ictlens.core.processes import is_main
from ictlens.core.writing import writing

FORMAT = 1

_HEADER = 512  # bytes, with the eight that give its length
_DTYPES = {torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", torch.int64: "I64"}


class RowStore:
    """A `Store` whose results are dicts of tensors. Units must be kept in order."""

    def __init__(self, folder: Path, prefix: str = "") -> None:
        self._folder, self._prefix = folder, prefix
        self._log = folder / f"{prefix}activations.jsonl"
        self.about: dict[str, Any] | None = None
        """What `begin` was given; None in a new store."""
        self.counts: list[dict[str, int]] = []
        """For each finished unit, its rows in each tensor."""
        if ROW_LOG.owns(self._log):
            first, *lines, _ = self._log.read_bytes().split(b"\n")  # a killed run's last line has no end
            self.about, self.counts = json.loads(first), list(map(json.loads, lines))
            if self.about["format"] > FORMAT:
                raise InputError(f"{folder}: written by a newer ictlens; upgrade it")

    def _file(self, name: str) -> Path:
        return self._folder / f"{self._prefix}{name}.safetensors"

    def check(self, names: Iterable[str]) -> None:
        """Raise if writing these tensors would harm a file. Nothing changes on disk."""
        ROW_LOG.check(self._log)
        for name in names:
            ROWS.check(self._file(name))

    def begin(self, about: Mapping[str, Any]) -> None:
        """Start, or go on after the last unit whose rows are all on disk."""
        if not is_main():
            return
        while self.counts and not all(map(self._is_whole, self.names)):
            self.counts.pop()
        self.about = {"ictlens": "activations", "format": FORMAT, **about}
        ROW_LOG.write(self._log, json_lines([self.about, *self.counts]))
        self._rows = {name: self._total(name) for name in self.names}

    def _is_whole(self, name: str) -> bool:
        return ROWS.owns(self._file(name)) and self._file(name).stat().st_size >= _HEADER + self._meta(name).nbytes

    def has(self, number: int) -> bool:
        return number < len(self.counts)

    def keep(self, number: int, result: Mapping[str, Tensor]) -> None:
        if not is_main():
            return
        for name, rows in result.items():
            before, path = self._rows.get(name, 0), self._file(name)
            if name not in self._rows:
                ROWS.write(path, _header(name, rows, 0))
            with writing(path), path.open("r+b") as file:
                file.seek(_HEADER + before * math.prod(rows.shape[1:]) * rows.element_size())
                file.write(rows.contiguous().view(-1).view(torch.uint8).numpy().data)
                file.truncate()
                file.seek(0)
                file.write(_header(name, rows, before + len(rows)))
            self._rows[name] = before + len(rows)
        self.counts.append({name: len(rows) for name, rows in result.items()})
        with writing(self._log), self._log.open("ab") as file:
            file.write(json_lines(self.counts[-1:]))

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for unit in self.counts for name in unit))

    def _total(self, name: str) -> int:
        return sum(unit.get(name, 0) for unit in self.counts)

    def _meta(self, name: str) -> Tensor:
        """A tensor with no data, of this one's shape and dtype."""
        entry = safetensors_header(self._file(name))[name]
        dtype = next(dtype for dtype, code in _DTYPES.items() if code == entry["dtype"])
        return torch.empty(self._total(name), *entry["shape"][1:], dtype=dtype, device="meta")

    def mapped(self, name: str) -> Tensor:
        """A tensor whose rows are read from disk as they are used. Changing it does not change the file."""
        like = self._meta(name)
        if not self._is_whole(name):
            raise InputError(f"{self._file(name)}: is cut short; run the same call again")
        data = torch.from_file(str(self._file(name)), False, _HEADER + like.nbytes, dtype=torch.uint8, device="cpu")
        return data[_HEADER:].view(like.dtype).view(like.shape)

    def layered(self, name: str) -> Layered:
        """A [row, layer, ...] tensor, to be read a layer at a time."""
        return Layered(self._file(name), self._meta(name))


@dataclass(frozen=True)
class Layered:
    """A [row, layer, ...] tensor on disk. Unlike a memory map, it keeps nothing in memory that it has read."""

    _path: Path
    _like: Tensor

    @property
    def shape(self) -> torch.Size:
        return self._like.shape

    def select(self, dim: int, index: int) -> Float[Tensor, "row ..."]:
        """One layer of every row. `dim` must be 1; it is there so that a tensor can stand in."""
        assert dim == 1
        layer = torch.empty_like(self._like[:, index], device="cpu", memory_format=torch.contiguous_format)
        with self._path.open("rb", buffering=0) as file:
            for row, values in enumerate(layer.flatten(1).view(torch.uint8).numpy()):
                file.seek(_HEADER + (row * self.shape[1] + index) * values.nbytes)
                file.readinto(values.data)
        return layer


def _header(name: str, like: Tensor, rows: int) -> bytes:
    shape = [rows, *like.shape[1:]]
    entry = {"dtype": _DTYPES[like.dtype], "shape": shape, "data_offsets": [0, math.prod(shape) * like.element_size()]}
    text = json.dumps({"__metadata__": {"ictlens.rows": str(FORMAT)}, name: entry}).encode().ljust(_HEADER - 8)
    return len(text).to_bytes(8, "little") + text
