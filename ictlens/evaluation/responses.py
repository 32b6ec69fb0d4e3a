"""Several fits' responses to the photos that they share."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import pad

from ictlens.analysis.twins import Responses
from ictlens.core.photo_ids import ImageId
from ictlens.methods.ict.fit import ICT
from ictlens.methods.ict.levels import Level

type _Kept = dict[str, Float[Tensor, "layer head axis"]]
"""One level's responses, by the photo's digest."""


@dataclass(frozen=True, eq=False)
class Shared:
    """What some fits hold about the same photos."""

    photos: list[ImageId]
    responses: list[Responses]
    """For each fit. A photo with no pair at a level has the mean response there, which adds nothing to a likeness."""
    strengths: list[Float[Tensor, "head photo"]]
    """For each fit, a response's length over that head's mean length, averaged over the levels."""

    @classmethod
    def by(cls, fits: Sequence[ICT]) -> Shared:
        """From the fits' profiles. A fit without them has only its sample of pairs.

        The others' samples are then used too, being of the same kind, unless their profiles share more photos.
        """
        choices = [True] if all(fit.image.profiles for fit in fits) else [False, True]
        kept = max(
            ([[_kept(fit, level, whole) for level in (fit.image, fit.object)] for fit in fits] for whole in choices),
            key=lambda each: len(_in_all(each)),
        )
        digests = _in_all(kept)
        photos = [photo for photo in fits[0].origin.fit_images if photo.digest in digests]
        if not photos:
            return cls([], [], [])
        stacked = [_stacked(levels, photos) for levels in kept]
        lengths = [each.norm(dim=-1) for each in stacked]
        return cls(
            photos,
            [each.where(each.isfinite(), each.nanmean(2, keepdim=True)).nan_to_num(0, 0, 0) for each in stacked],
            [(each / each.nanmean(2, keepdim=True)).nanmean(1).nan_to_num(0) for each in lengths],
        )


def _in_all(kept: Sequence[Sequence[_Kept]]) -> set[str]:
    return set.intersection(*(set(image) for image, _ in kept))


def _kept(fit: ICT, level: Level, whole: bool) -> _Kept:
    if whole and level.profiles:
        return {each.digest: row for each, row in zip(level.profiles.photos, level.profiles.values(), strict=True)}
    rows, fitted = (level.trusted.float() - level.untrusted.float()).cpu(), fit.origin.fit_images
    if level is fit.image:  # every fitted photo has an image-level pair, so the sample is the first of them
        return {photo.digest: row for photo, row in zip(fitted, rows, strict=False)}
    counts = Counter(photo.name for photo in fitted)  # a sample has only names, which two photos may share
    digests = {photo.name: photo.digest for photo in fitted if counts[photo.name] == 1}
    return {digests[name]: row for name, row in zip(level.sample, rows, strict=True) if name in digests}


def _stacked(levels: Sequence[_Kept], photos: Sequence[ImageId]) -> Responses:
    """With NaN where a photo has no pair."""
    examples = [row for level in levels for row in list(level.values())[:1]]
    width = max(row.shape[-1] for row in examples)
    none = examples[0].new_full((*examples[0].shape[:2], width), torch.nan)
    rows = [level.get(photo.digest, none) for level in levels for photo in photos]
    stacked = torch.stack([pad(row, (0, width - row.shape[-1])).flatten(0, 1) for row in rows])
    return stacked.unflatten(0, (len(levels), -1)).permute(2, 0, 1, 3).contiguous()
