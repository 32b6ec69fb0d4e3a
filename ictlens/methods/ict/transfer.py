"""Carrying one model's shifts to a model of another shape, through a map learned on shared photos."""

import random
from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from ictlens.analysis.similarity import FEWEST_ROWS, best_pairing, cka, ridge
from ictlens.core.errors import InputError
from ictlens.core.model_id import ModelId
from ictlens.core.photo_ids import ImageId
from ictlens.core.progress import track
from ictlens.core.provenance import Provenance
from ictlens.data.lexicon import Lexicon
from ictlens.data.photos import identify
from ictlens.engine.scene import Scene
from ictlens.methods.ict.fit import ICT
from ictlens.methods.ict.levels import Level, Tuning
from ictlens.methods.ict.pairs import WHAT_IS_IT
from ictlens.methods.ict.probing import compact
from ictlens.methods.ict.split import as_photos
lazy from ictlens.models.hooked import HookedLVLM

_TEXTS_PER_PHOTO = 8
_ROWS_FOR_PAIRING = 256  # CKA's memory grows with the square of this
_PENALTY = 0.1


@dataclass(frozen=True, eq=False, repr=False)
class HeadOutputs:
    """One model's `hook_z` on some clean photos. `transfer` learns its map from two of these."""

    z: Float[Tensor, "row layer head d_head"]
    model: ModelId
    preprocessing: dict[str, bool]
    images: tuple[ImageId, ...]
    image_settings: dict[str, Any]


def head_outputs(model: HookedLVLM, photos: Any, *, steering: ICT | None = None, progress: bool = True) -> HeadOutputs:
    """Read every head at a few object names per photo. The photos need no labels, and get no noise.

    For the source model, pass its `steering`, so that images are prepared as they were in the fit.
    """
    if steering:
        _require_source(steering, model.id)
    ids = identify(as_photos(photos)[0])
    if len(ids) < FEWEST_ROWS:
        raise InputError(f"a map between two models needs at least {FEWEST_ROWS} photos, not {len(ids)}")
    path = model.shared_prefix(steering.provenance.switches if steering else None)
    names, rows = sorted(set(Lexicon.load().classes.values())), []
    images = sorted(ids, key=lambda image: ids[image].digest)
    for image in track(images, "Reading heads", show=progress):
        chosen = random.Random(ids[image].digest).sample(names, _TEXTS_PER_PHOTO)
        rows.append(Scene(path, image, seed=0).clean.read([path.suffix(WHAT_IS_IT, name) for name in chosen]))
    return HeadOutputs(
        torch.cat(rows),
        model.id,
        path.prompter.preprocessing,
        tuple(ids[image] for image in images),
        path.prompter.image_settings,
    )


def transfer(steering: ICT, source: HeadOutputs, target: HeadOutputs) -> ICT:
    """`steering`, carried from the model that it was fitted on to another of any shape.

    Heads are paired one to one by CKA, and each pair gets a linear map by ridge regression. A target head takes
    its partner's probe scores and its mapped shift; one with no partner is never steered. Nothing is tuned on the
    target: the setting and the yes-bias stay the source's. Where shapes agree, `steering.hooks(transfer=True)`
    applies the shifts unchanged instead.
    """
    _require_source(steering, source.model)
    read_with = Provenance(preprocessing=source.preprocessing | source.image_settings)
    steering.provenance.require(read_with, "the steering", remedy="pass steering= to the source's head_outputs")
    if [image.digest for image in source.images] != [image.digest for image in target.images]:
        raise InputError("the two models must be read on the same photos")
    x, y = (side.z.flatten(1, 2).transpose(0, 1) for side in (source, target))
    some = torch.linspace(0, x.shape[1] - 1, min(x.shape[1], _ROWS_FOR_PAIRING), device="cpu").long()
    own, other = best_pairing(cka(x[:, some], y[:, some]))
    maps = torch.stack([ridge(x[a], y[b], _PENALTY) for a, b in zip(own, other, strict=True)])
    image, object_ = (_carried(level, source, target, own, other, maps) for level in (steering.image, steering.object))
    origin, setting = steering.origin, steering.setting
    return ICT(
        image,
        object_,
        replace(setting, top_k=min(setting.top_k, len(own))),
        target.model,
        replace(
            origin,
            preprocessing=target.preprocessing,
            image_settings=target.image_settings,
            tuning_images=tuple(dict.fromkeys((*origin.tuning_images, *target.images))),
            transferred_from=steering.model.name,
        ),
        Tuning(),
    )


def _require_source(steering: ICT, source: ModelId) -> None:
    if cause := steering.model.difference(source):
        raise InputError(f"the steering was fitted on {steering.model}, but the source is {source}: {cause}")
    if steering.origin.recipe.site != "z":
        raise InputError("only shifts of hook_z can be mapped, and this recipe shifts slices of the attention output")


def _carried(
    level: Level,
    source: HeadOutputs,
    target: HeadOutputs,
    own: Int[Tensor, "pair"],
    other: Int[Tensor, "pair"],
    maps: Float[Tensor, "pair d_source d_target"],
) -> Level:
    grid = target.z.shape[1:3]

    def scores(values: Float[Tensor, "layer head"]) -> Float[Tensor, "layer head"]:
        return values.new_zeros(grid.numel()).index_put((other,), values.flatten()[own]).view(grid)

    def vectors(values: Float[Tensor, "row layer head d_source"]) -> Float[Tensor, "row layer head d_target"]:
        mapped = maps.new_zeros(len(values), grid.numel(), maps.shape[2])
        mapped[:, other] = (values.flatten(1, 2)[:, own, None] @ maps)[:, :, 0]
        return mapped.unflatten(1, grid)

    before, after = (side.z.float().mean(0) for side in (source, target))
    return replace(
        level,
        accuracy=scores(level.accuracy),
        margin=scores(level.margin),
        shift=vectors(level.shift[None])[0],
        norm=target.z.float().square().sum(-1).mean(0).sqrt(),
        trusted=compact(vectors(level.trusted - before) + after),
        untrusted=compact(vectors(level.untrusted - before) + after),
        profiles=None,
    )
