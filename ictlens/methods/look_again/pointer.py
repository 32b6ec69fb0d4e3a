"""What a fit learned for a second look: which heads point, and how much each look counts."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from typing import NoReturn

import torch
from jaxtyping import Float
from torch import Tensor

from ictlens.analysis.ranking import ranked
from ictlens.core.answers import Window
from ictlens.core.errors import InputError
from ictlens.core.files import digest
from ictlens.core.heads import Head
from ictlens.core.images import Box
from ictlens.core.interventions import Host
from ictlens.core.provenance import Provenance
from ictlens.methods.look_again.weighing import Weighing
from ictlens.tasks.presence import question_about
lazy from ictlens.analysis.looking import attention_of
lazy from ictlens.engine.scene import Scene
lazy from ictlens.engine.windows import as_window, seen_part
lazy from ictlens.models.geometry import covered

GENERAL = "Write a general description of the image."
"""The prompt whose attention ViCrop divides a question's by."""

_HEADS = 8
_SIDE, _PLACES = 1 / 2, 3
_NO_TRANSFER = "look-again cannot be transferred, since it reads one model's own heads; fit this model afresh"


@dataclass(frozen=True, eq=False, repr=False)
class Look:
    """The heads that point at a named object, and the weights of the two looks."""

    share: Float[Tensor, "layer head"]
    """The share of each head's attention on the photo that fell in small objects' boxes, from the object's word."""
    layer_share: Float[Tensor, "layer"]
    """The same for each layer's relative attention from the last token, which ViCrop reads."""
    provenance: Provenance
    weighings: dict[str, Weighing] = field(default_factory=dict)
    """For the model's own margins (`plain`), and for those of `ict-plus` (`plus`)."""

    def __repr__(self) -> str:
        return f"Look({self.digest})"

    @cached_property
    def heads(self) -> list[Head]:
        """The heads whose attention places the window, best first."""
        return ranked(min(_HEADS, self.share.numel()), self.share)

    @property
    def vicrop_layer(self) -> int:
        return int(self.layer_share.argmax())

    @cached_property
    def digest(self) -> str:
        return digest(self.heads, sorted(self.weighings.items()))[:16]

    def check(self, host: Host) -> None:
        """Refuse a model that this was not fitted on, or that prepares images otherwise."""
        self.provenance.require(host.provenance, "look-again", remedy=_NO_TRANSFER)

    def transferred(self) -> NoReturn:
        raise InputError(_NO_TRANSFER)

    def windows(self, asked: Sequence[tuple[Scene, Sequence[str]]]) -> list[list[Window]]:
        """For each photo and each object's name, the window that holds most of the heads' attention."""
        layers = sorted({head.layer for head in self.heads})
        rows, columns = [layers.index(head.layer) for head in self.heads], [head.head for head in self.heads]
        named = [(scene, list(map(question_about, names)), names) for scene, names in asked if names]
        maps, found = iter(attention_of(named, layers)), list[list[Window]]()
        for scene, names in asked:
            if not names:
                found.append([])
                continue
            weights, boxes = next(maps)[:, rows, columns] * ~scene.token_boxes.isnan().any(1), places(scene)
            weights = (weights / weights.sum(-1, keepdim=True).clamp_min(1e-30)).mean(1)
            held = weights @ torch.stack([covered(scene.token_boxes, [box]) for box in boxes], 1)
            found.append([as_window(boxes[best], scene) for best in held.argmax(1).tolist()])
        return found


def places(scene: Scene) -> list[Box]:
    """The windows to choose from. They are few, so that a photo's questions often share one."""
    x0, y0, x1, y1 = seen_part(scene)
    starts = [(1 - _SIDE) * step / (_PLACES - 1) for step in range(_PLACES)]
    width, height = x1 - x0, y1 - y0
    return [
        Box(x0 + x * width, y0 + y * height, x0 + (x + _SIDE) * width, y0 + (y + _SIDE) * height)
        for y, x in product(starts, starts)
    ]


def relative(weights: Float[Tensor, "prompt+1 layer head image_token"]) -> Float[Tensor, "prompt layer image_token"]:
    """ViCrop's map: each prompt's attention, averaged over heads, divided by that of the last prompt, `GENERAL`."""
    means = weights.mean(2)
    return means[:-1] / means[-1].clamp_min(1e-30)
