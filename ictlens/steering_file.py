"""The steering file: safetensors, with one JSON document as its metadata."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors.torch

from ictlens.errors import InputError, first_line
from ictlens.heads import ModelId
from ictlens.images import ImageId
from ictlens.recipe import Recipe
from ictlens.steering import LEVELS, Level, Origin, Setting, Tuning
from ictlens.store import write_bytes
from ictlens.version import __version__

FORMAT = 1

_KEY = "ictlens.steering"
_TENSORS = ("accuracy", "margin", "shift", "norm", "trusted", "untrusted")


def write(path: Path, fields: dict[str, Any]) -> None:
    """Store the fields of an `ICT`."""
    about = {
        "format": FORMAT,
        "ictlens": __version__,
        **{name: asdict(fields[name]) for name in ("model", "setting", "origin", "tuning")},
        **{level: {"sample": fields[level].sample, "n_pairs": fields[level].n_pairs} for level in LEVELS},
    }
    tensors = {f"{level}.{name}": getattr(fields[level], name).clone() for level in LEVELS for name in _TENSORS}
    write_bytes(path, safetensors.torch.save(tensors, {_KEY: json.dumps(about)}))


def read(path: Path) -> dict[str, Any]:
    """The fields of an `ICT`."""
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    try:
        with safetensors.safe_open(path, "pt") as file:
            if _KEY not in (file.metadata() or {}):
                raise InputError(f"{path}: a safetensors file, but not ictlens steering")
            about = json.loads(file.metadata()[_KEY])
            if about["format"] > FORMAT:
                raise InputError(f"{path}: written by ictlens {about['ictlens']} in a newer format; upgrade ictlens")
            levels = {
                level: Level(
                    **{name: file.get_tensor(f"{level}.{name}").clone() for name in _TENSORS},
                    **_tuples(about[level]),
                )
                for level in LEVELS
            }
        origin = about["origin"]
        images = {name: tuple(ImageId(**each) for each in origin[name]) for name in ("fit_images", "tuning_images")}
        return {
            **levels,
            "model": ModelId(**_tuples(about["model"])),
            "setting": Setting(**about["setting"]),
            "origin": Origin(**{**origin, **images, "recipe": Recipe(**origin["recipe"])}),
            "tuning": Tuning(**_tuples(about["tuning"])),
        }
    except (safetensors.SafetensorError, json.JSONDecodeError, KeyError, TypeError) as error:
        raise InputError(f"{path}: damaged, or not a steering file ({first_line(error)})") from error


def _tuples(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}
