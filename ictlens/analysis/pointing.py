"""Which heads look at the object that a question names."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

import torch
from jaxtyping import Float
from torch import Tensor

from ictlens.analysis.looking import attention_from
from ictlens.analysis.ranking import ranked
from ictlens.analysis.results import Interval, as_interval
from ictlens.core.errors import InputError, check_choice
from ictlens.core.heads import Head
from ictlens.core.images import Box, Frame
from ictlens.core.progress import track
from ictlens.core.resampling import interval_of_mean
from ictlens.data.photos import Photo, located
lazy from ictlens.engine.scene import Scene
lazy from ictlens.models.geometry import covered, overlapping
lazy from ictlens.models.hooked import HookedLVLM
lazy from ictlens.tasks.pope import ask_about

type ReadAt = Literal["word", "last"]


@dataclass(frozen=True, eq=False, repr=False)
class Pointing:
    """What `pointing_heads` returns. It holds no model, and its tensors are float32, on the CPU."""

    shares: Float[Tensor, "question layer head"]
    """For every question, the share of each head's attention on the photo that falls in the object's boxes."""
    areas: Float[Tensor, "question"]
    """The boxes' share of what the model sees, which is what a head that looks everywhere alike would score."""
    _: KW_ONLY
    photos: Sequence[Path]
    """Each question's photo. Intervals resample whole photos."""
    objects: Sequence[str]
    """Each question's object."""
    about: str
    """Where attention was read, and which objects were asked about or left out."""

    @property
    def share(self) -> Float[Tensor, "layer head"]:
        """The mean of `shares` over the questions, from 0 to 1."""
        return self.shares.mean(0)

    @property
    def area(self) -> float:
        """The mean of `areas`."""
        return float(self.areas.mean())

    @property
    def ratio(self) -> Float[Tensor, "layer head"]:
        """`share` over `area`: 1 for a head that looks everywhere alike, and more for one that points."""
        return self.share / self.area

    @cached_property
    def interval(self) -> Interval | None:
        """The low and high ends of each `share`'s 95% interval, by bootstrap over photos. None below 8 photos."""
        return as_interval(interval_of_mean(self.shares.numpy(), self.photos))

    @cached_property
    def ratio_interval(self) -> Interval | None:
        """The same for `ratio`."""
        return as_interval(interval_of_mean(self.shares.numpy(), self.photos, self.areas.numpy()))

    def top_heads(self, top_k: int) -> list[Head]:
        """The `top_k` heads with the largest share, and so the largest ratio, best first."""
        return ranked(top_k, self.share)

    def __repr__(self) -> str:
        best = self.top_heads(1)[0]
        return (
            f"Pointing({self.about}; best {best} at {self.share[best]:.1%}, median head "
            f"{self.share.quantile(0.5):.1%}, boxes' area {self.area:.1%})"
        )


def pointing_heads(
    model: HookedLVLM,
    photos: Photo | Iterable[Photo] | Mapping[str, Photo],
    *,
    at: ReadAt = "word",
    max_area: float = 1.0,
    question: Callable[[str], str] | None = None,
    progress: bool = True,
) -> Pointing:
    """Every head's share of its attention on the photo that falls on the object which a question names.

    There is a question for each object of each photo, and all count alike. A token counts as inside by the part of
    it that any of the object's boxes covers. Tokens that show no pixels are not counted, and a head that gives the
    photo no attention at all scores 0. An object with no box in the model's view is left out, and `about` says so.

    Args:
        model: The model, with no hooks on it.
        photos: Photos with objects and boxes, as from `load_coco` or `sample_photos`.
        at: Read attention from the object's own `word` (its last token), or from the prompt's `last` token.
        max_area: Ask only about objects whose boxes together cover at most this share of the photo.
        question: From an object's name to the prompt. The default gives "Is there a dog in the image?"
        progress: Show a progress bar.
    """
    check_choice("at", at, ReadAt)
    if not 0 < max_area <= 1:
        raise InputError(f"max_area={max_area}; give a share of the photo, above 0 and up to 1, such as 0.1")
    if question is not None and not callable(question):
        raise InputError('question= takes a function of the name, such as lambda name: f"Where is the {name}?"')
    wanted = [(photo, small_objects(photo, max_area)) for photo in _listed(photos)]
    path, shares, areas, asked = model.shared_prefix(), [], [], []
    for photo, names in track([each for each in wanted if each[1]], "pointing", show=progress):
        with located(photo.source):
            scene = Scene(path, photo.image, seed=0)
        if not (seen := in_view(scene, photo, names)):
            continue
        weights = attention_from(scene, list(map(question or ask_about, seen)), seen if at == "word" else None)
        boxes = [photo.objects[name] for name in seen]
        shares.append(share_in_boxes(scene, weights, boxes))
        areas.append(share_in_boxes(scene, torch.ones(len(seen), weights.shape[-1], device="cpu"), boxes))
        asked += [(photo.image.resolve(), name) for name in seen]

    size = f" that cover at most {100 * max_area:g}% of their photo" * (max_area < 1)
    if not asked:
        remedy = "raise max_area, or give" if size else "give"
        raise InputError(f"no objects{size} have a box in the model's view; {remedy} Photos with objects and boxes")
    files, objects = zip(*asked, strict=True)
    unseen = sum(len(names) for _, names in wanted) - len(asked)
    about = [
        "from the object's word" if at == "word" else "from the last token",
        f"objects{size}: {len(asked)}",
        f"photos: {len(set(files))}",
        *[f"left out, with no box in the model's view: {unseen}"] * bool(unseen),
    ]
    return Pointing(torch.cat(shares), torch.cat(areas), photos=files, objects=objects, about=" · ".join(about))


def in_view(scene: Scene, photo: Photo, names: Iterable[str]) -> list[str]:
    """Those of a photo's objects of whose boxes the model sees something."""
    return [name for name in names if overlapping(scene.token_boxes, photo.objects[name], scene.image.size).any()]


def share_in_boxes(
    scene: Scene, weights: Float[Tensor, "object *heads image_token"], boxes: Sequence[Sequence[Box]]
) -> Float[Tensor, "object *heads"]:
    """The share of each object's weights that falls in its boxes. Tokens that show no pixels are not counted."""
    shows = ~scene.token_boxes.isnan().any(1)
    weights, parts = weights[..., shows], torch.stack([covered(scene.token_boxes[shows], each) for each in boxes])
    return torch.einsum("o...t,ot->o...", weights, parts) / weights.sum(-1).clamp_min(1e-30)


def _listed(photos: Photo | Iterable[Photo] | Mapping[str, Photo]) -> list[Photo]:
    photos = photos.values() if isinstance(photos, Mapping) else photos
    listed = list(photos) if isinstance(photos, Iterable) else [photos]
    if not all(isinstance(each, Photo) for each in listed):
        raise InputError(
            "pointing is scored against boxes, so give Photos: from load_coco or sample_photos, or as "
            'Photo("dog.jpg", {"dog": [(x0, y0, x1, y1)]})'
        )
    return listed


def small_objects(photo: Photo, max_area: float) -> list[str]:
    """The objects whose boxes together cover at most this share of the photo."""
    with located(photo.source):
        whole = torch.tensor([[0.0, 0.0, *Frame.of(photo.image).upright_size]], device="cpu")
    return [name for name, boxes in photo.objects.items() if covered(whole, boxes).clamp_max(1) <= max_area]
