"""The steering file.

Format 1 lacks the floors and `ict-plus`; formats 1 and 2 lack sketches and pictures; 1 to 3 lack response profiles.
"""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ictlens.core.errors import InputError
from ictlens.core.model_id import ModelId
from ictlens.core.photo_ids import ImageId
from ictlens.core.shift import Shift
from ictlens.core.shipped import SHIPPED
from ictlens.core.tensor_file import TensorFile
from ictlens.methods.ict.levels import LEVELS, Level, Origin, Setting, Tuning
from ictlens.methods.ict.profiles import Profiles
from ictlens.methods.ict.recipe import Recipe
from ictlens.methods.look_again.pointer import Look
from ictlens.methods.look_again.weighing import Weighing
from ictlens.methods.plus.readout import Plus

_FILE = TensorFile("steering", format=4)
STEERING = _FILE.kind

_TENSORS = ("accuracy", "margin", "shift", "norm", "trusted", "untrusted")
_FACTS = ("sample", "n_pairs", "floor")
_PROFILE = ("codes", "centre", "step")


def write(path: Path, fields: dict[str, Any]) -> None:
    """Store the fields of an `ICT`."""
    about = {
        "model": fields["model"].to_json(),
        **{name: asdict(fields[name]) for name in ("setting", "origin", "tuning")},
        **{level: {name: getattr(fields[level], name) for name in _FACTS} for level in LEVELS},
    }
    tensors = {f"{level}.{name}": getattr(fields[level], name) for level in LEVELS for name in _TENSORS}
    for level in LEVELS:
        tensors |= _profile_tensors(fields[level].profiles, f"{level}.profiles", fields["origin"])
    if plus := fields["plus"]:
        about["plus"] = plus.held_back
        tensors |= {"plus.weights": plus.weights, "plus.bias": plus.bias, "plus.shift": plus.shift.vectors}
        tensors |= {} if plus.names is None else {"plus.names": plus.names}
    if look := fields["look"]:
        about["look"] = {name: each._asdict() for name, each in look.weighings.items()}
        tensors |= {"look.share": look.share, "look.layer_share": look.layer_share}
    _FILE.write(path, tensors, about)


def read(path: Path) -> dict[str, Any]:
    """The fields of an `ICT`."""
    if not path.is_file():
        raise InputError(f"{path}: no such file, and no fit that ships with ictlens ({', '.join(SHIPPED)})")
    with _FILE.read(path) as (tensors, about):
        facts, model, plus = about["origin"], ModelId.from_json(about["model"]), None
        images = {name: tuple(ImageId(**each) for each in facts[name]) for name in ("fit_images", "tuning_images")}
        origin = Origin(**{**facts, **images, "recipe": Recipe(**facts["recipe"])})
        if "plus" in about:
            shift = Shift.made_from(origin.provenance(model), tensors["plus.shift"])
            plus = Plus(
                tensors["plus.weights"],
                tensors["plus.bias"],
                shift,
                about["plus"],
                about["tuning"]["yes_bias"],
                tensors.get("plus.names"),
            )
        weighings = {name: Weighing(**each) for name, each in about.get("look", {}).items()}
        shares = [tensors[f"look.{name}"] for name in ("share", "layer_share") if weighings]
        return {
            **{
                level: Level(
                    **_tuples(about[level] | {name: tensors[f"{level}.{name}"] for name in _TENSORS}),
                    profiles=_profiles(tensors, f"{level}.profiles", origin),
                )
                for level in LEVELS
            },
            "model": model,
            "setting": Setting(**about["setting"]),
            "origin": origin,
            "tuning": Tuning(**_tuples(about["tuning"])),
            "plus": plus,
            "look": Look(shares[0], shares[1], origin.provenance(model), weighings) if weighings else None,
        }


def _profile_tensors(profiles: Profiles | None, key: str, origin: Origin) -> dict[str, Tensor]:
    """A photo is stored as its number among the fitted ones, whose names and digests the file has already."""
    if profiles is None:
        return {}
    number = {photo: index for index, photo in enumerate(origin.fit_images)}
    return {
        f"{key}.photos": torch.tensor([number[photo] for photo in profiles.photos], dtype=torch.int32, device="cpu"),
        f"{key}.bits": torch.tensor(profiles.bits, dtype=torch.uint8, device="cpu"),
        **{f"{key}.{name}": getattr(profiles, name) for name in _PROFILE},
    }


def _profiles(tensors: dict[str, Tensor], key: str, origin: Origin) -> Profiles | None:
    if not any(name.startswith(key) for name in tensors):
        return None
    numbered = dict(enumerate(origin.fit_images))
    photos = tuple(numbered[index] for index in tensors[f"{key}.photos"].tolist())
    return Profiles(photos, tuple(tensors[f"{key}.bits"].tolist()), *(tensors[f"{key}.{name}"] for name in _PROFILE))


def _tuples(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}
