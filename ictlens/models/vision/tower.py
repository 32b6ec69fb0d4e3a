"""Finding the parts of a vision tower, whatever its family calls them."""

import inspect
from dataclasses import dataclass
from functools import reduce
from typing import Any

from torch import nn

from ictlens.models.config import VisionConfig

_NAMES = {
    "tower": ("vision_tower", "vision_model", "visual"),
    "blocks": ("encoder.layers", "encoder.layer", "blocks", "transformer.resblocks"),
    "projector": ("multi_modal_projector", "connector", "visual.merger", "visual.attn_pool"),
    "attention": ("self_attn", "attention", "attn"),
    "queries": ("q_proj", "qkv", "attend"),
    "attention output": ("out_proj", "projection_layer", "proj", "o_proj"),
    "second norm": ("layer_norm2", "layernorm_after", "norm2", "ln_2"),
    "MLP input": ("mlp.fc1", "mlp.gate_proj", "mlp.linear_fc1", "mlp.c_fc"),
    "MLP output": ("mlp.fc2", "mlp.down_proj", "mlp.linear_fc2", "mlp.c_proj"),
}


@dataclass(frozen=True)
class Place:
    """Where a module is. Calling it looks the module up, since an adapter may have replaced it since wrapping."""

    root: nn.Module
    path: tuple[str, ...] = ()

    def __call__(self) -> Any:
        return reduce(getattr, self.path, self.root)

    def __truediv__(self, path: str | int) -> Place:
        return Place(self.root, (*self.path, *str(path).split(".")))

    def has(self, path: str) -> bool:
        return reduce(lambda module, name: getattr(module, name, None), path.split("."), self()) is not None

    def part(self, role: str) -> Place:
        """The submodule that has this role. Raises `LookupError` if none goes by a known name."""
        for path in filter(self.has, _NAMES[role]):
            return self / path
        raise LookupError(f"{type(self()).__name__} has no {role} by a known name")


@dataclass(frozen=True)
class Tower:
    """A vision tower of pre-norm transformer blocks, and the projector after it."""

    core: Place
    place: Place
    blocks: list[Place]
    projector: Place
    is_flat: bool
    """Whether it takes the patches of all images as one list, as from Qwen2-VL on."""

    @classmethod
    def of(cls, core: nn.Module) -> Tower:
        """Raises `LookupError` if its parts are not found."""
        root = Place(core)
        place = root.part("tower")
        blocks = place.part("blocks")
        is_flat = "grid_thw" in inspect.signature(type(place()).forward).parameters
        return cls(root, place, [blocks / at for at in range(len(blocks()))], root.part("projector"), is_flat)

    @property
    def n_layers_used(self) -> int:
        """How many blocks the image features pass through."""
        taken = getattr(self.core().config, "vision_feature_layer", None)
        taken = -1 if taken is None else taken
        return max(at % (len(self.blocks) + 1) for at in ([taken] if isinstance(taken, int) else taken))

    @property
    def config(self) -> VisionConfig:
        attention = self.blocks[0].part("attention")
        n_heads, output = attention().num_heads, attention.part("attention output")()
        return VisionConfig(
            n_layers=len(self.blocks),
            n_heads=n_heads,
            d_head=output.in_features // n_heads,
            d_model=output.out_features,
            d_mlp=self.blocks[0].part("MLP output")().in_features,
            n_layers_used=self.n_layers_used,
        )
