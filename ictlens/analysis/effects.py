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
    noise_floor: Float[Tensor, "layer head"] | None = None
    """How large an effect the rounding of the model's dtype could give. Below it, not even the sign is known."""

    @property
    def beyond_rounding(self) -> Float[Tensor, "layer head"]:
        """The effects, with zero for those within their noise floor."""
        return self.effect if self.noise_floor is None else self.effect * (self.effect.abs() > self.noise_floor)

    @property
    def caveats(self) -> list[str]:
        """A note on how many effects are within their noise floor, if any are."""
        hidden = int((self.beyond_rounding != self.effect).sum())
        return [f"{hidden} of {self.effect.numel()} effects are within rounding"] * bool(hidden)

    def top_heads(self, top_k: int) -> list[Head]:
        """The `top_k` heads with the largest effect of either sign, largest first. Those within rounding come last."""
        return ranked(top_k, self.beyond_rounding.abs(), self.effect.abs())

    def __repr__(self) -> str:
        best = self.top_heads(1)[0]
        return f"HeadEffects({'; '.join([self.about, *self.caveats])}; largest {best} at {self.effect[best]:+.2f})"
