"""Where a photo's pixels end up after a processor has resized, cropped, padded or tiled it.

No processor's rules are restated here. Test pictures of the photo's size go through the real one.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from PIL import Image
from torch import Tensor

from ictlens.core.errors import InputError
from ictlens.core.images import Box, ImageLike, open_image, painted
from ictlens.models.contents import Visual
from ictlens.models.inputs import Prompter

_KEPT_SIZES = 256


class Geometry:
    """The model's views of any photo of one size, on the CPU."""

    def __init__(self, prompter: Prompter, size: tuple[int, int]) -> None:
        self._prompter, self._size = prompter, size
        self._black = self._views(Image.new("RGB", size, "black"))
        self._contrast = self._views(Image.new("RGB", size, "white")) - self._black

    def _views(self, image: Image.Image) -> Float[Tensor, "view 3 h w"]:
        prompter = self._prompter
        return prompter.family.to_views(prompter.pixels(image), prompter.processor.image_processor).float().cpu()

    def brightness(self, image: Image.Image) -> Float[Tensor, "view 3 h w"]:
        """An image's views, scaled so that white is 1 and both black and padding are 0."""
        return (self._views(image) - self._black) / self._contrast.amax((0, 2, 3), keepdim=True)

    @property
    def coverage(self) -> Float[Tensor, "view 1 h w"]:
        """How much of each view pixel is photo and not padding."""
        return self._contrast[:, :1] / self._contrast[:, :1].max()

    def mask(self, boxes: Iterable[Box] | None) -> Bool[Tensor, "view 1 h w"]:
        """The view pixels that show any of these boxes, or any of the photo for None."""
        if boxes is None:
            return self.coverage > 0.5
        return self.brightness(painted(Image.new("RGB", self._size), boxes, "white"))[:, :1] > 0.5


def as_seen(prompter: Prompter, inputs: Mapping[str, Tensor]) -> list[Image.Image]:
    """The views of one image in a model's inputs, as pictures. Noise beyond black and white is clipped."""
    processor = prompter.processor.image_processor
    views = prompter.family.to_views(inputs, processor).float().cpu().movedim(1, -1)
    spread, mean = views.new_tensor(processor.image_std), views.new_tensor(processor.image_mean)
    return [open_image((view * spread + mean).clamp(0, 1)) for view in views]


def widest_view(prompter: Prompter, size: tuple[int, int]) -> int:
    """Which view of a photo of this size shows the most of it: the overview, if it is tiled."""
    geometry, (width, height) = Geometry(prompter, size), size
    corners = [Box(x * width, y * height, (x + 0.2) * width, (y + 0.2) * height) for x in (0, 0.8) for y in (0, 0.8)]
    return int(torch.stack([geometry.mask([corner]).flatten(1).any(1) for corner in corners]).sum(0).argmax())


def token_boxes(prompter: Prompter, core: Any, image: ImageLike) -> Float[Tensor, "image_token 4"]:
    """The rectangle of the photo under each image token, on the CPU."""
    photo = open_image(image)
    inputs = prompter("", photo)
    n_tokens = int((inputs["input_ids"] == prompter.image_token).sum())
    cells = cell_boxes(prompter, photo, lambda views: prompter.family.grid(views, n_tokens, core))
    return prompter.family.arrange(cells.flatten(1, 2), inputs, core)


def cell_boxes(
    prompter: Prompter, photo: Image.Image, grid: Callable[[Tensor], Iterable[int]]
) -> Float[Tensor, "view row column 4"]:
    """The rectangle of the photo under each cell of its views, or NaN. `grid(views)` gives the rows and columns."""
    width, height = photo.size
    geometry = Geometry(prompter, photo.size)
    ramps = np.zeros((height, width, 3), np.uint8)  # red says x, green says y
    ramps[..., 0] = np.rint((np.arange(width) + 0.5) / width * 255)
    ramps[..., 1] = np.rint((np.arange(height) + 0.5) / height * 255)[:, None]
    views = geometry.brightness(Image.fromarray(ramps))

    rows, cols = map(int, grid(views))
    # A tower whose patches do not divide the view (SigLIP's 14 into 384) ignores what is left over.
    step_y, step_x = views.shape[2] // rows, views.shape[3] // cols
    cells = []
    for view, inside in zip(views, geometry.coverage[:, 0] > 0.999, strict=True):
        xs = _edges(view[0], inside, cols, step_x) * width
        ys = _edges(view[1].T, inside.T, rows, step_y) * height
        y0, x0 = torch.cartesian_prod(ys[:-1], xs[:-1]).T
        y1, x1 = torch.cartesian_prod(ys[1:], xs[1:]).T
        cells.append(torch.stack([x0, y0, x1, y1], dim=1))
    boxes = torch.stack(cells).unflatten(1, (rows, cols))
    boxes = boxes.clamp(min=0).minimum(boxes.new_tensor([width, height] * 2))
    return boxes.where((boxes[..., 2:] > boxes[..., :2]).all(-1, keepdim=True), torch.nan)


def _edges(ramp: Float[Tensor, "h w"], inside: Bool[Tensor, "h w"], cells: int, step: int) -> Float[Tensor, "edge"]:
    """The ramp's value at the borders between columns of cells, from a line fitted to it."""
    columns = inside.any(0).nonzero()[:, 0]
    if len(columns) < 2:
        return ramp.new_full((cells + 1,), torch.nan)
    means = (ramp * inside).sum(0)[columns] / inside.sum(0)[columns]
    slope, offset = np.polyfit(columns.numpy() + 0.5, means.numpy(), 1).tolist()
    return torch.arange(cells + 1, device="cpu") * step * slope + offset


def covered(tokens: Float[Tensor, "token 4"], boxes: Iterable[Box]) -> Float[Tensor, "token"]:
    """The share of each token's rectangle that lies in any of the boxes; 0 for a token that shows no pixels.

    >>> covered(torch.tensor([[0.0, 0, 4, 4], [4, 0, 8, 4]]), [Box(0, 0, 2, 4), Box(1, 0, 5, 2)])
    tensor([0.7500, 0.1250])
    """
    # The boxes' edges cut the plane into cells, each wholly inside a box or outside all.
    corners, inside, overlaps = tokens.new_tensor(list(boxes)).view(-1, 4), [], []
    for axis in (0, 1):
        edges = corners[:, axis::2].flatten().sort().values
        starts, ends = edges[:-1], edges[1:]
        inside.append(((corners[:, axis, None] <= starts) & (ends <= corners[:, axis + 2, None])).float())
        start, end = tokens[:, axis, None], tokens[:, axis + 2, None]
        overlaps.append((ends.minimum(end) - starts.maximum(start)).clamp_min(0) / (end - start))
    return ((overlaps[0] @ (inside[0].T @ inside[1]).clamp_max(1)) * overlaps[1]).sum(1).nan_to_num()


def spread(
    tokens: Float[Tensor, "token 4"],
    weights: Float[Tensor, "token"],
    xs: Float[Tensor, "column+1"],
    ys: Float[Tensor, "row+1"],
) -> Float[Tensor, "row column"]:
    """Each token's weight spread evenly over its rectangle, summed in the cells between the edges `xs` and `ys`.

    >>> spread(torch.tensor([[0.0, 0, 4, 4]]), torch.tensor([8.0]), torch.tensor([0.0, 1, 4]), torch.tensor([0.0, 2]))
    tensor([[1., 3.]])
    """
    shares = []
    for axis, edges in enumerate((xs, ys)):
        start, end = tokens[:, axis, None], tokens[:, axis + 2, None]
        shares.append(((edges[1:].minimum(end) - edges[:-1].maximum(start)).clamp_min(0) / (end - start)).nan_to_num())
    return (shares[1].T * weights) @ shares[0]


def boxes_for(prompter: Prompter, core: Any, size: tuple[int, int]) -> Float[Tensor, "image_token 4"]:
    """`token_boxes` for any photo of one size. They are slow to measure, so they are kept for each size and setting."""
    processor, kept = prompter.processor, prompter.kept_boxes
    settings = [value for value in vars(processor).values() if isinstance(value, int | str)]
    switches = prompter.tiling, prompter.tiles, prompter.pad, prompter.max_pixels, prompter.among_others
    key = size, switches, repr([vars(processor.image_processor), settings])
    if (boxes := kept.pop(key, None)) is None:
        boxes = token_boxes(prompter, core, Image.new("RGB", size))
    kept[key] = boxes
    for oldest in list(kept)[:-_KEPT_SIZES]:
        kept.pop(oldest, None)
    return boxes.clone()


def boxes_of(visual: Visual, core: Any) -> Float[Tensor, "token 4"]:
    """The rectangle under each token of an image or a video in a prompt, on the CPU."""
    prompter, (width, height) = visual.prompter, visual.picture.size
    if visual.grid is None:
        alone = not (visual.among_others and prompter.family.tiles_lone_images)
        boxes = boxes_for(prompter if alone else replace(prompter, among_others=True), core, (width, height))
        if len(boxes) != visual.n_tokens:
            raise InputError("the image processor's settings have changed since; prepare these inputs again")
        return boxes
    if prompter.processor.video_processor.do_center_crop:
        raise InputError("this video processor crops its frames, so its tokens' rectangles are not known")
    frames, rows, cols = visual.grid
    y, x = torch.cartesian_prod(torch.arange(rows, device="cpu"), torch.arange(cols, device="cpu")).T
    cells = torch.stack([x, y, x + 1, y + 1], 1) * torch.tensor([width / cols, height / rows] * 2, device="cpu")
    cells = cells.repeat(-(-visual.n_frames // frames), 1)
    return torch.cat([cells, cells.new_full((visual.n_tokens - len(cells), 4), torch.nan)])


def overlapping(tokens: Float[Tensor, "token 4"], boxes: Iterable[Box], size: tuple[int, int]) -> Bool[Tensor, "token"]:
    """Which tokens' rectangles reach into any of the boxes on a photo, by more than they may be mismeasured."""
    sides = tokens.new_tensor(size)
    # An edge is off by up to 0.1 pixels plus 1/500 of the photo's side, and by up to 1/20 of a token.
    error = (0.1 + sides / 400).minimum(0.06 * (tokens[:, 2:] - tokens[:, :2]).nanmedian(0).values)
    starts, stops = tokens.new_tensor(list(boxes)).view(-1, 4).chunk(2, 1)
    starts, stops = starts.clamp(min=0), stops.minimum(sides)
    margin = error.minimum(0.45 * (stops - starts))  # a thin box keeps its middle
    # The outermost tokens may be measured to end short of the photo's edge.
    cores = torch.cat([(starts + margin).minimum(sides - error), (stops - margin).maximum(error)], 1)
    return covered(tokens, cores[(starts < stops).all(1)].tolist()) > 0
