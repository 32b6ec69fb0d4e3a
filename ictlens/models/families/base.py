"""What differs between model families."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxtyping import Float
from torch import Tensor

from ictlens.core.errors import InputError


class VideoGrid(NamedTuple):
    """Each `frames` frames of a video become `rows` x `cols` tokens."""

    frames: int
    rows: int
    cols: int


@dataclass(frozen=True)
class Family:
    """A family whose pixels are a stack of views (crops or tiles), each giving a square of image tokens."""

    name: str
    tiling: str | None = None
    """The image processor's switch for cutting an image into tiles, if it has one."""
    tile_limit: str | None = None
    """Its setting that bounds the number of tiles: a count, or `size` for the length of the longer side."""
    always_tiles: bool = False
    any_size: bool = False
    """Whether an image's tokens grow with its pixels, up to the processor's `size["longest_edge"]` of those."""
    pad: str | None = None
    """Its switch for padding an image to a square in place of cropping it."""
    needs: tuple[str, ...] = ()
    """Inputs that mark image tokens, without which the model would run wrongly and say nothing."""
    samples_video: bool = False
    """Whether its processor's `apply_chat_template` always samples the frames of a file."""
    mixes_video: bool = True
    """Whether one batch may hold both images and video."""
    tiles_lone_images: bool = False
    """Whether it tiles an image only if that is the only one in its prompt."""

    def limited(self, image_processor: Any, tiles: int) -> dict[str, Any]:
        """The image processor's options for at most so many tiles; for a `size`, so many along the longer side."""
        if self.tile_limit == "size":
            return {"size": {"longest_edge": tiles * image_processor.max_image_size["longest_edge"]}}
        return {self.tile_limit: tiles} if self.tile_limit else {}

    def each_image(self, arguments: Mapping[str, Any]) -> list[dict[str, Any]]:
        """The tower's arguments for a batch, cut into those of each image or tile; left whole if they cannot be."""
        count = len(arguments["pixel_values"])
        divisible = all(isinstance(value, Tensor) and value.shape[:1] == (count,) for value in arguments.values())
        if not divisible or any(each != 1 for each in arguments.get("batch_num_images", ())):
            return [dict(arguments)]
        rows = [{name: value[at : at + 1] for name, value in arguments.items()} for at in range(count)]
        if count > 1 and "pixel_attention_mask" in arguments:  # SmolVLM gives a prompt with no image a row of zeros
            return [row for row in rows if row["pixel_values"].any()]
        return rows

    def to_views(self, pixels: Mapping[str, Tensor], image_processor: Any) -> Float[Tensor, "view 3 h w"]:
        """One image's `pixel_values` as pictures."""
        values = pixels["pixel_values"]
        return values.reshape(-1, *values.shape[-3:])

    def from_views(
        self, views: Float[Tensor, "view 3 h w"], pixels: Mapping[str, Tensor], image_processor: Any
    ) -> Tensor:
        """The inverse of `to_views`."""
        return views.reshape(pixels["pixel_values"].shape)

    def grid(self, views: Float[Tensor, "view 3 h w"], n_tokens: int, core: Any) -> tuple[int, int]:
        """Rows and columns of tokens in each view."""
        side = math.isqrt(n_tokens // len(views))
        if len(views) * side**2 != n_tokens:
            raise InputError(f"{n_tokens} image tokens do not form a square in each of {len(views)} views")
        return side, side

    def arrange(
        self, cells: Float[Tensor, "view cell value"], pixels: Mapping[str, Tensor], core: Any
    ) -> Float[Tensor, "token value"]:
        """Values per grid cell, in the order of the image tokens; NaN for a token that shows no pixels."""
        return cells.flatten(0, 1)

    def video_grid(
        self, inputs: Mapping[str, Any], number: int, n_frames: int, n_tokens: int, video_processor: Any
    ) -> VideoGrid:
        """How the tokens of a batch's video are laid out. Any that are left over show no pixels."""
        side = math.isqrt(n_tokens // n_frames)
        return VideoGrid(1, side, side)
