"""Safetensors files with one JSON document as their metadata, as fits and shifts are saved."""

import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from ictlens.core.errors import InputError, first_line
from ictlens.core.ownership import Kind, safetensors_kind
from ictlens.core.version import __version__


@dataclass(frozen=True)
class TensorFile:
    """One kind of such file."""

    what: str
    """`steering` or `shift`."""
    format: int

    @property
    def kind(self) -> Kind:
        return safetensors_kind(f"a {self.what} file", f"ictlens.{self.what}")

    def write(self, path: Path, tensors: Mapping[str, Tensor], about: Mapping[str, Any]) -> None:
        """Replace only a file of this kind, and only with a whole one."""
        metadata = {f"ictlens.{self.what}": json.dumps({"format": self.format, "ictlens": __version__, **about})}
        values = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
        self.kind.write(path, safetensors.torch.save(values, metadata))

    @contextmanager
    def read(self, path: Path) -> Iterator[tuple[dict[str, Tensor], dict[str, Any]]]:
        """The tensors and the document. A missing or ill-formed field in the block is reported as a damaged file."""
        if not path.is_file():
            raise InputError(f"{path}: no such file")
        try:
            with safetensors.safe_open(path, "pt") as file:
                if (text := (file.metadata() or {}).get(f"ictlens.{self.what}")) is None:
                    raise InputError(f"{path}: a safetensors file, but not ictlens {self.what}")
                if (about := json.loads(text))["format"] > self.format:
                    raise InputError(
                        f"{path}: written by ictlens {about['ictlens']} in a newer format; upgrade ictlens"
                    )
                tensors = {name: file.get_tensor(name).clone() for name in file.offset_keys()}
            yield tensors, about
        except InputError:
            raise
        except (safetensors.SafetensorError, ValueError, KeyError, TypeError, zlib.error) as error:
            raise InputError(f"{path}: damaged, or not a {self.what} file ({first_line(error)})") from error
