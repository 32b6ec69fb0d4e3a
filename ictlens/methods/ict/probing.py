"""From one level's pairs to its probes, shifts and response profiles, a layer at a time."""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
lazy from sklearn.linear_model import LogisticRegression

from ictlens.analysis.contrast import mean_shift
from ictlens.analysis.probes import train_probes
from ictlens.core.errors import InputError
from ictlens.core.photo_ids import ImageId
from ictlens.methods.ict.levels import Level
from ictlens.methods.ict.pairs import Pairs
from ictlens.methods.ict.profiles import Profiles, room
from ictlens.methods.ict.recipe import Recipe
from ictlens.methods.ict.split import FEWEST_PHOTOS

_SAMPLE = 16


def fit_level(pairs: Pairs, *, recipe: Recipe, seed: int, estimator: Any) -> Level:
    """Each head's probe scores, mean shift and profile. Only one layer's activations are in memory at a time."""
    if len(set(pairs.images)) < FEWEST_PHOTOS:
        raise InputError("fewer than two photos have a box that the model sees; give more photos, or pad=True")
    if estimator is None and recipe.probe == "logistic":
        estimator = LogisticRegression(max_iter=1000)
    groups = [image.digest for image in pairs.images]
    sample = [groups.index(group) for group in list(dict.fromkeys(groups))[:_SAMPLE]]
    rows: dict[ImageId, list[int]] = {}
    for row, image in enumerate(pairs.images):
        rows.setdefault(image, []).append(row)
    n_kept, bits = room(len(rows), *pairs.trusted.shape[1:])
    profiled = list(rows)[:n_kept]
    layers, floors, profiles = [], [], []
    for layer in range(pairs.trusted.shape[1]):
        trusted, untrusted = (side.select(1, layer)[:, None] for side in (pairs.trusted, pairs.untrusted))
        scores = train_probes(trusted, untrusted, groups=groups, seed=seed, estimator=estimator, floor=True)
        shift = mean_shift(trusted, untrusted, scale=recipe.scale).vectors
        norm = trusted.float().square().sum(-1).mean(0).sqrt()
        kept = (side[sample].transpose(0, 1) for side in (trusted, untrusted))
        layers.append((scores.accuracy, scores.margin, shift, norm, *kept))
        floors.append(scores.floor or 0.0)
        moved = trusted[:, 0].float() - untrusted[:, 0].float()
        responses = torch.stack([moved[rows[image]].mean(0) for image in profiled])
        profiles.append(Profiles.of_layer(responses, profiled, bits))
    accuracy, margin, shift, norm, trusted, untrusted = map(torch.cat, zip(*layers, strict=True))
    return Level(
        accuracy,
        margin,
        shift=shift,
        norm=norm,
        trusted=compact(trusted.transpose(0, 1)),
        untrusted=compact(untrusted.transpose(0, 1)),
        sample=tuple(pairs.images[row].name for row in sample),
        n_pairs=len(groups),
        floor=max(floors),
        profiles=Profiles.joined(profiles),
    )


def compact(values: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    """In float16, unless that would overflow."""
    return (values.half() if values.half().isfinite().all() else values.float()).contiguous()
