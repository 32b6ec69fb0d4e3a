"""ViCrop (Zhang et al., arXiv 2502.17422): ask with the photo and a crop of it, placed by one layer's attention."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from ictlens.core.answers import Answer, Task, Window
from ictlens.core.errors import InputError
from ictlens.core.images import Box
from ictlens.engine.decoder import Replies, Request, Together
from ictlens.engine.rules import cropped
from ictlens.engine.stepwise import Stepwise
from ictlens.engine.windows import as_window, ask_in_windows, seen_part
from ictlens.methods.ict.fit import ICT
from ictlens.methods.look_again.pointer import GENERAL, relative
from ictlens.methods.method import Method
from ictlens.methods.registry import register
lazy from ictlens.analysis.looking import attention_of
lazy from ictlens.engine.scene import Scene
lazy from ictlens.models.geometry import spread

_RATIOS = (1, 1.2, 1.4, 1.6, 1.8, 2)
_ANY_SIZE = 336  # LLaVA's input size, for a model that takes a photo at its own


@dataclass(frozen=True)
class ViCrop(Together):
    """It crops for every prompt, and reads attention from the prompt's last token."""

    layer: int
    size: float = 1.0
    """The side of the smallest window, as a share of the model's input size."""

    looks_closer = True

    def __post_init__(self) -> None:
        if not (isinstance(self.layer, int) and self.layer >= 0 and 0 < self.size < math.inf):
            raise InputError(f"vicrop needs a layer from 0 on and a size above 0, not {self}")

    def together(self, requests: Sequence[Request], task: Task) -> list[Replies]:
        if self.layer >= (depth := requests[0].scene.path.host.shape[0]):
            raise InputError(f"vicrop's layer is {self.layer}, but this model's layers run from 0 to {depth - 1}")
        maps = attention_of([(scene, [*prompts, GENERAL], None) for scene, prompts, _ in requests], [self.layer])
        asked = []
        for (scene, prompts, shifts), weights in zip(requests, maps, strict=True):
            windows = [self.window(scene, each) for each in relative(weights)[:, 0]]
            asked.append((scene, [(*each, shift) for shift in shifts for each in zip(windows, prompts, strict=True)]))
        found = ask_in_windows(Stepwise(), asked, task, _beside)
        return [
            {divmod(at, len(request.prompts)): answer for at, answer in enumerate(answers)}
            for request, answers in zip(requests, found, strict=True)
        ]

    def encodes(self, scene: Scene, answers: Collection[Answer]) -> int:
        return len(scene.views) * (1 + len({answer.window for answer in answers}))

    def window(self, scene: Scene, weights: Float[Tensor, "image_token"]) -> Window:
        """Of six sizes, each at its best place, the one that stands out most from the four places beside it."""
        seen, (width, height) = seen_part(scene), scene.image.size
        grid = _on_grid(scene.token_boxes, seen, weights)
        cell_x, cell_y = (seen[2] - seen[0]) / grid.shape[1], (seen[3] - seen[1]) / grid.shape[0]
        base = _ANY_SIZE if scene.path.prompter.family.any_size else scene.views.shape[-1]
        best, box = -math.inf, Box(0, 0, width, height)
        for side in (self.size * base * ratio for ratio in _RATIOS):
            cols, rows = (max(1, min(int(side / c), n)) for c, n in zip((cell_x, cell_y), grid.T.shape, strict=True))
            if (rows, cols) == grid.shape:
                break
            sums = grid.unfold(0, rows, 1).unfold(1, cols, 1).sum((2, 3))
            y, x = divmod(int(sums.argmax()), sums.shape[1])
            beside = [(y + dy, x + dx) for dy, dx in ((-1, 0), (1, 0), (0, -1), (0, 1))]
            beside = [(row, col) for row, col in beside if 0 <= row < sums.shape[0] and 0 <= col < sums.shape[1]]
            contrast = float(sums[y, x] - sum(sums[each] for each in beside) / len(beside)) / (rows * cols)
            if contrast > best:
                centre = seen[0] + (x + cols / 2) * cell_x, seen[1] + (y + rows / 2) * cell_y
                x0, y0 = (
                    max(0, min(at - side / 2, end - side)) for at, end in zip(centre, (width, height), strict=True)
                )
                best, box = contrast, Box(x0, y0, min(x0 + side, width), min(y0 + side, height))
        return as_window(box, scene)


def _on_grid(
    tokens: Float[Tensor, "image_token 4"], seen: Box, weights: Float[Tensor, "image_token"]
) -> Float[Tensor, "row column"]:
    """The weights on a grid of cells as large as the tokens. Without tiles, each cell is one token."""
    sides = (tokens[:, 2:] - tokens[:, :2]).nanmedian(0).values.tolist()
    xs, ys = (
        torch.linspace(start, end, 1 + max(1, round((end - start) / side)), device="cpu")
        for start, end, side in zip(seen[:2], seen[2:], sides, strict=True)
    )
    return spread(tokens, weights, xs, ys)


def _beside(scene: Scene, window: Window) -> Scene:
    return Scene(scene.path, scene.image, seed=scene.seed, second=cropped(scene.image, window))


@register("vicrop", grid={"size": (0.25, 0.5, 0.75, 1)})
def vicrop(steering: ICT | None = None, layer: int | None = None, size: float = ViCrop.size) -> Method:
    """By default at the layer whose attention found objects best on the fit's photos."""
    if layer is None:
        if steering is None:
            raise InputError("method 'vicrop' takes its layer from a fit; pass steering= (--steering)")
        layer = steering.require_look().vicrop_layer
    return Method("vicrop", decoders=(ViCrop(layer, size),), details={"layer": layer, "size": size})
