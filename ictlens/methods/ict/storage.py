"""The steering file: safetensors, with one JSON document as its metadata."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors.torch

from ictlens.core.errors import InputError, first_line
from ictlens.core.heads import ModelId
from ictlens.core.interventions import Shift
from ictlens.core.ownership import safetensors_kind
from ictlens.core.photo_ids import ImageId
from ictlens.core.shipped import SHIPPED
from ictlens.core.version import __version__
from ictlens.methods.ict.levels import LEVELS, Level, Origin, Setting, Tuning
from ictlens.methods.ict.recipe import Recipe
from ictlens.methods.plus.readout import Plus

FORMAT = 2

_KEY = "ictlens.steering"
STEERING = safetensors_kind("a steering file", _KEY)
_TENSORS = ("accuracy", "margin", "shift", "norm", "trusted", "untrusted")
_FACTS = ("sample", "n_pairs", "floor")
_PLUS = ("weights", "bias", "shift")


def write(path: Path, fields: dict[str, Any]) -> None:
    """Store the fields of an `ICT`."""
    about = {
        "format": FORMAT,
        "ictlens": __version__,
        **{name: asdict(fields[name]) for name in ("model", "setting", "origin", "tuning")},
        **{level: {name: getattr(fields[level], name) for name in _FACTS} for level in LEVELS},
    }
    tensors = {f"{level}.{name}": getattr(fields[level], name).clone() for level in LEVELS for name in _TENSORS}
    if plus := fields["plus"]:
        about["plus"] = plus.held_back
        tensors |= {"plus.weights": plus.weights, "plus.bias": plus.bias, "plus.shift": plus.shift.vectors}
    STEERING.write(path, safetensors.torch.save(tensors, {_KEY: json.dumps(about)}))


def read(path: Path) -> dict[str, Any]:
    """The fields of an `ICT`."""
    if not path.is_file():
        raise InputError(f"{path}: no such file, and no fit that ships with ictlens ({', '.join(SHIPPED)})")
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
            plus = {name: file.get_tensor(f"plus.{name}").clone() for name in _PLUS if "plus" in about}
        facts, model = about["origin"], ModelId(**_tuples(about["model"]))
        images = {name: tuple(ImageId(**each) for each in facts[name]) for name in ("fit_images", "tuning_images")}
        origin = Origin(**{**facts, **images, "recipe": Recipe(**facts["recipe"])})
        shift = plus and Shift(plus["shift"], model=model, seen=origin.seen)
        return {
            **levels,
            "model": model,
            "setting": Setting(**about["setting"]),
            "origin": origin,
            "tuning": Tuning(**_tuples(about["tuning"])),
            "plus": Plus(plus["weights"], plus["bias"], shift, about["plus"]) if shift else None,
        }
    except (safetensors.SafetensorError, json.JSONDecodeError, KeyError, TypeError) as error:
        raise InputError(f"{path}: damaged, or not a steering file ({first_line(error)})") from error


def _tuples(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}
