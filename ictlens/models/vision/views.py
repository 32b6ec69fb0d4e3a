"""The views that a tower sees (photos, tiles and video frames), and which row of a batch each belongs to."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
lazy from transformers.models.llava_next.modeling_llava_next import image_size_to_num_patches

from ictlens.models.families import Family
from ictlens.models.parts import Parts

_KINDS = (("pixel_values", "image_grid_thw"), ("pixel_values_videos", "video_grid_thw"))


def view_lengths(grids: Int[Tensor, "image 3"]) -> list[int]:
    """How many patches each view has, from the frames, rows and columns of each of Qwen's images."""
    return [rows * columns for frames, rows, columns in grids.tolist() for _ in range(frames)]


def has_keys(name: str) -> bool:
    """Whether a hook point's activation is [view, head, patch, key_patch]."""
    return name.removesuffix("_grad").endswith(("hook_pattern", "hook_attn_scores"))


def resized(name: str, x: Tensor, count: int) -> Tensor:
    """An activation with `count` patches in each view, by padding it or by cutting padding off."""
    if has_keys(name):
        unseen = -torch.inf if name.endswith("scores") else 0.0
        return torch.nn.functional.pad(x, (0, count - x.shape[2]) * 2, value=unseen)
    return torch.nn.functional.pad(x, (0, 0) * (x.ndim - 2) + (0, count - x.shape[1]))


def n_patches(name: str, x: Tensor) -> int:
    return x.shape[2 if has_keys(name) else 1]


def joined(name: str, runs: Sequence[Tensor]) -> Tensor:
    """The activations of the tower's runs in one pass: that for the images, then that for the videos."""
    count = max(n_patches(name, each) for each in runs)
    return runs[0] if len(runs) == 1 else torch.cat([resized(name, each, count) for each in runs])


class Views(NamedTuple):
    """The views of a batch."""

    of_row: list[list[int]]
    """For each row of the batch, which they are."""
    sizes: list[int]
    """The size of each, in any one unit. Only Qwen's differ, and the smaller ones are padded."""

    @classmethod
    def of(cls, parts: Parts, family: Family, inputs: Mapping[str, Any]) -> Views:
        """Views fill the image tokens in order, so a view belongs to the row that holds the middle of its share."""
        views = cls([[] for _ in inputs["input_ids"]], [])
        for token, (pixels, grids) in zip(parts.visual_tokens, _KINDS, strict=False):
            if (values := inputs.get(pixels)) is None:
                continue
            if grids in inputs:
                sizes = view_lengths(inputs[grids])
                shares: Any = sizes
            else:
                is_video = pixels != "pixel_values"
                shares = [1] * values.shape[:2].numel() if is_video else _shares(parts.core, family, inputs)
                sizes = [1] * len(shares)
            ends = (inputs["input_ids"] == token).sum(1).cpu().cumsum(0).numpy()
            middles = (np.cumsum(shares) - np.divide(shares, 2)) * ends[-1] / sum(shares)
            for view, row in enumerate(np.searchsorted(ends, middles), len(views.sizes)):
                views.of_row[row].append(view)
            views.sizes.extend(sizes)
        return views

    def patches(self, x: Float[Tensor, "view patch ..."], row: int) -> Float[Tensor, "patch ..."]:
        """One row's patches, view after view, without padding."""
        pieces = [x[view, : self._count(x.shape[1], [view])] for view in self.of_row[row]]
        return torch.cat(pieces) if pieces else x[:0, 0]

    def taken(self, rows: Sequence[int], activations: Mapping[str, Tensor]) -> tuple[Views, dict[str, Tensor]]:
        """The views of some rows, and these activations as a run of those rows alone would have given them."""
        kept = [view for row in rows for view in self.of_row[row]]
        numbers = iter(range(len(kept)))
        views = Views([[next(numbers) for _ in self.of_row[row]] for row in rows], [self.sizes[at] for at in kept])
        return views, {
            name: resized(name, x[kept], self._count(n_patches(name, x), kept))
            for name, x in (activations.items() if kept else ())
        }

    def _count(self, padded: int, views: Sequence[int]) -> int:
        return padded * max(self.sizes[view] for view in views) // max(self.sizes)


def _shares(core: Any, family: Family, inputs: Mapping[str, Any]) -> list[float]:
    """For each view of the images, a number in proportion to the tokens that it gives."""
    pixels = inputs["pixel_values"]
    if not family.always_tiles:  # SmolVLM fills its rows up with views of zeros, which its tower is not given
        return [1] * (len(pixels) if pixels.ndim == 4 else int(pixels.flatten(2).any(2).sum()))
    config, shares = core.config, []
    together = [int(count) for count in inputs.get("batch_num_images", ()) for _ in range(count)]
    for number, size in enumerate(inputs["image_sizes"].cpu()):
        is_tiled = not together or together[number] == 1  # OneVision does not tile a prompt's several images
        count = image_size_to_num_patches(size, config.image_grid_pinpoints, pixels.shape[-1]) if is_tiled else 1
        cells = torch.empty(count, (pixels.shape[-1] // config.vision_config.patch_size) ** 2, 1, device="cpu")
        shares += [len(family.arrange(cells, {"image_sizes": size[None]}, core)) / count] * count
    return shares
