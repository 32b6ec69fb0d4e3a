"""How much each head moves an answer."""

from dataclasses import dataclass

from jaxtyping import Float
from torch import Tensor

from ictlens.analysis.ranking import ranked
from ictlens.core.heads import Head


@dataclass(frozen=True, eq=False, repr=False)
class HeadEffects:
    """What `causal_effects` returns."""

    effect: Float[Tensor, "layer head"]
    """The mean change in log P(yes) - log P(no) when that head alone is changed."""
    about: str
    """What was done to each head."""

    def top_heads(self, top_k: int) -> list[Head]:
        """The `top_k` heads with the largest effect of either sign, largest first."""
        return ranked(top_k, self.effect.abs())

    def __repr__(self) -> str:
        best = self.top_heads(1)[0]
        return f"HeadEffects({self.about}; largest {best} at {self.effect[best]:+.2f})"
