"""Visual contrastive decoding (Leng et al., arXiv 2311.16922)."""

import math
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from ictlens.core.errors import InputError


@dataclass(frozen=True)
class VCD:
    """Push the logits away from those that a noised image gives."""

    alpha: float = 1.0
    beta: float = 0.1
    """Only tokens with at least this share of the top probability, on the clean image, may be chosen."""
    noise_step: int | None = None
    """None follows the paper: 999 for POPE's questions, and 500 for the rest."""

    def __post_init__(self) -> None:
        if not (math.isfinite(self.alpha) and 0 < self.beta <= 1):
            raise InputError(f"VCD needs a finite alpha and a beta above 0 and at most 1, not {self}")

    def contrast(
        self, clean: Float[Tensor, "row d_vocab"], noised: Float[Tensor, "row d_vocab"]
    ) -> Float[Tensor, "row d_vocab"]:
        return (1 + self.alpha) * clean - self.alpha * noised

    def cut(
        self, scores: Float[Tensor, "row d_vocab"], clean: Float[Tensor, "row d_vocab"]
    ) -> Float[Tensor, "row d_vocab"]:
        return scores.masked_fill(clean < clean.amax(-1, keepdim=True) + math.log(self.beta), -torch.inf)
