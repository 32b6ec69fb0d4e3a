"""Visual contrastive decoding (Leng et al., arXiv 2311.16922)."""

import math
from dataclasses import dataclass

from jaxtyping import Float
from torch import Tensor

from ictlens.core.errors import InputError
from ictlens.engine.rules import SidePass
from ictlens.methods.method import Method
from ictlens.methods.registry import register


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

    @property
    def sides(self) -> tuple[SidePass]:
        return (SidePass.noised(self.noise_step),)

    @property
    def cutoff(self) -> float:
        return self.beta

    def combine(
        self, clean: Float[Tensor, "row d_vocab"], noised: Float[Tensor, "row d_vocab"]
    ) -> Float[Tensor, "row d_vocab"]:
        return (1 + self.alpha) * clean - self.alpha * noised


@register("vcd", grid={"alpha": (0.5, 1, 2)})
def vcd(alpha: float = VCD.alpha, beta: float = VCD.beta) -> Method:
    """Greedy VCD."""
    return Method("vcd", rule=VCD(alpha, beta))
