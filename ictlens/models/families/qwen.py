"""Qwen2-VL and later: one view of any size, given to the model as a flat list of patches."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from einops import rearrange, repeat
from jaxtyping import Float
from torch import Tensor

from ictlens.models.families.base import Family, VideoGrid

# A token is m x m patches of p x p pixels. A still image is repeated over t video frames.
_PATCHES = "(rows cols m1 m2) (c t p1 p2)"
_PICTURE = "c (rows m1 p1) (cols m2 p2)"


def _sizes(pixels: Mapping[str, Tensor], processor: Any) -> dict[str, int]:
    m, p = processor.merge_size, processor.patch_size
    rows = int(pixels["image_grid_thw"][0, 1]) // m
    return {"rows": rows, "m1": m, "m2": m, "p1": p, "p2": p, "t": processor.temporal_patch_size}


@dataclass(frozen=True)
class Patched(Family):
    any_size: bool = True
    needs: tuple[str, ...] = ("mm_token_type_ids",)

    def each_image(self, arguments: Mapping[str, Any]) -> list[dict[str, Any]]:
        grids = arguments["image_grid_thw"]
        patches = arguments["pixel_values"].split(grids.prod(1).tolist())
        return [{"pixel_values": each, "image_grid_thw": grid[None]} for each, grid in zip(patches, grids, strict=True)]

    def to_views(self, pixels: Mapping[str, Tensor], image_processor: Any) -> Float[Tensor, "view 3 h w"]:
        sizes = _sizes(pixels, image_processor)
        return rearrange(pixels["pixel_values"], f"{_PATCHES} -> t {_PICTURE}", **sizes)[:1]

    def from_views(
        self, views: Float[Tensor, "view 3 h w"], pixels: Mapping[str, Tensor], image_processor: Any
    ) -> Tensor:
        return repeat(views[0], f"{_PICTURE} -> {_PATCHES}", **_sizes(pixels, image_processor))

    def grid(self, views: Float[Tensor, "view 3 h w"], n_tokens: int, core: Any) -> tuple[int, int]:
        vision = core.config.vision_config
        side = vision.patch_size * vision.spatial_merge_size
        return views.shape[-2] // side, views.shape[-1] // side

    def video_grid(
        self, inputs: Mapping[str, Any], number: int, n_frames: int, n_tokens: int, video_processor: Any
    ) -> VideoGrid:
        _, rows, cols = (inputs["video_grid_thw"][number] // video_processor.merge_size).tolist()
        return VideoGrid(video_processor.temporal_patch_size, rows, cols)
