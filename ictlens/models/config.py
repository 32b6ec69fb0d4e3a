"""A model's sizes, under TransformerLens's names."""

from dataclasses import dataclass, field

import torch


@dataclass(frozen=True)
class VisionConfig:
    """The vision tower's sizes."""

    n_layers: int
    n_heads: int
    d_head: int
    d_model: int
    d_mlp: int
    n_layers_used: int
    """How many of its layers the image features pass through. LLaVA runs its last one, and drops the result."""

    @property
    def shape(self) -> tuple[int, int, int]:
        """Layers, heads, d_head."""
        return self.n_layers, self.n_heads, self.d_head


@dataclass(frozen=True)
class Config:
    """The language model's sizes, and where its weights are now."""

    model_name: str
    family: str
    n_layers: int
    n_heads: int
    n_key_value_heads: int
    d_head: int
    d_model: int
    d_mlp: int
    d_vocab: int
    n_ctx: int
    device: torch.device
    dtype: torch.dtype
    vision: VisionConfig | None = None
    """None for a tower that has no hook points."""
    # ActivationCache reads these two.
    normalization_type: str = field(default="RMS", repr=False)
    attn_only: bool = field(default=False, repr=False)

    @property
    def shape(self) -> tuple[int, int, int]:
        """Layers, heads, d_head."""
        return self.n_layers, self.n_heads, self.d_head
