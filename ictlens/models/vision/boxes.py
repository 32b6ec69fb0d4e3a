"""Where in a photo each patch of the vision tower lies."""

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor
from transformers.vision_utils import get_vision_window_index

from ictlens.core.images import ImageLike, open_image
from ictlens.models.geometry import cell_boxes
from ictlens.models.inputs import Prompter
from ictlens.models.vision.tower import Tower


def patch_boxes(prompter: Prompter, tower: Tower, image: ImageLike) -> Float[Tensor, "view patch 4"]:
    """The rectangle of the photo under each patch, in the order in which the tower's blocks hold them."""
    config = tower.core().config.vision_config
    boxes = cell_boxes(prompter, open_image(image), lambda views: np.floor_divide(views.shape[2:], config.patch_size))
    if not tower.is_flat:
        n_class = tower.place.has("embeddings.class_embedding") or tower.place.has("embeddings.cls_token")
        return torch.nn.functional.pad(boxes.flatten(1, 2), (0, 0, int(n_class), 0), value=torch.nan)
    # The patches that merge into one token stand together, and Qwen2.5-VL sorts those groups by window.
    side = config.spatial_merge_size
    groups = rearrange(boxes[0], "(rows m1) (cols m2) edge -> (rows cols) (m1 m2) edge", m1=side, m2=side)
    if window := getattr(config, "window_size", None):
        grid = torch.tensor([[1, *boxes.shape[1:3]]], device="cpu")
        groups = groups[get_vision_window_index(grid, side, window, config.patch_size)[0]]
    return groups.flatten(0, 1)[None]
