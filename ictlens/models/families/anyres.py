"""LLaVA-NeXT and LLaVA-OneVision: a base view, then tiles stitched together with a break after each row."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from ictlens.models.families.base import Family


@dataclass(frozen=True)
class AnyRes(Family):
    always_tiles: bool = True
    packing: str = "vision_feature_select_strategy"
    """The config value that the model's `pack_image_features` takes."""

    def grid(self, views: Float[Tensor, "view 3 h w"], n_tokens: int, core: Any) -> tuple[int, int]:
        side = views.shape[-1] // core.config.vision_config.patch_size
        return side, side

    def arrange(
        self, cells: Float[Tensor, "view cell value"], pixels: Mapping[str, Tensor], core: Any
    ) -> Float[Tensor, "token value"]:
        packed, _ = core.pack_image_features(
            [cells],
            pixels["image_sizes"],
            image_newline=torch.full_like(cells[0, 0], torch.nan),
            **{self.packing: getattr(core.config, self.packing)},
        )
        return packed[0]
