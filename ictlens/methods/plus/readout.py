"""The fitted `ict-plus`, and its hook functions."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from ictlens.core.files import digest
from ictlens.core.heads import Head, ModelId, hook_name
from ictlens.core.interventions import FittedHook, FwdHooks, Positions, Shift
from ictlens.core.photo_ids import ImageId

type Kind = Literal["presence", "description", "other"]
"""What a prompt asks for."""

CORRECTION, PRESENCE, DESCRIPTION = range(3)

type Where = Callable[[Tensor, Any], Bool[Tensor, "#batch pos"] | None]
"""Given an activation and its hook point, the positions to act at; None if there are none."""


@dataclass(frozen=True, eq=False, repr=False)
class Plus:
    """Three linear probes on head outputs at the last prompt token, and a shift that the first one scales.

    The first says how far the model's yes/no margin is from the log-odds that the object is there. The others
    are positive if the prompt asks whether an object is there, and if it asks for a description.
    """

    weights: Float[Tensor, "layer head d_head 3"]
    """Zero on the heads that are not read."""
    bias: Float[Tensor, "3"]
    shift: Shift
    """On the last layer's heads. It raises the yes/no margin by about one."""
    held_back: dict[str, float] = field(default_factory=dict)
    """Accuracy, share of yes and AUROC on the fit's held-back questions."""

    def __repr__(self) -> str:
        return f"Plus(reads presence from {len(self.reads)} heads, writes on layer {len(self.weights) - 1})"

    @property
    def reads(self) -> list[Head]:
        """The heads that presence is read from."""
        return Shift(self.weights[..., CORRECTION]).heads

    @property
    def heads(self) -> list[Head]:
        """The heads that it moves."""
        return self.shift.heads

    @property
    def positions(self) -> Positions:
        return "last"

    @property
    def seen(self) -> frozenset[ImageId]:
        return self.shift.seen

    @cached_property
    def digest(self) -> str:
        return digest(self.shift.digest, Shift(self.weights.flatten(2)).digest, self.bias.tolist())[:16]

    def check(self, model: ModelId) -> None:
        """Refuse a model that this was not fitted on."""
        self.shift.check(model)

    def scores(self, z: Float[Tensor, "row layer head d_head"]) -> Float[Tensor, "row 3"]:
        """What the three probes make of activations at the last prompt token."""
        return z.flatten(1).float() @ self.weights.flatten(0, 2) + self.bias

    def hooks(self) -> FwdHooks:
        """`fwd_hooks` that correct the answer to "Is there a ...?" within the model's one forward pass.

        They change nothing on any other prompt, on one with no image, or at a generated token. Captions are
        checked by `ask` and `evaluate`, which put questions on the side.
        """
        return self._hooks(_prompt_end)

    def hooks_at(self, where: Bool[Tensor, "batch pos"]) -> FwdHooks:
        """The same, for one pass in which these positions end prompts about an image."""
        return self._hooks(lambda z, hook: where)

    @cached_property
    def _layers(self) -> list[int]:
        return sorted(
            {*self.weights[..., :DESCRIPTION].flatten(1).any(1).nonzero()[:, 0].tolist(), len(self.weights) - 1}
        )

    def _hooks(self, where: Where) -> FwdHooks:
        passing = _Pass(self, where)
        return [(hook_name("z", layer), ReadThenWrite(passing, layer)) for layer in self._layers]


def _prompt_end(z: Tensor, hook: Any) -> Bool[Tensor, "#batch pos"] | None:
    if hasattr(hook, "run"):
        return hook.run.image_prompt_end(z)
    # Another library's hook point knows nothing of padding or prompts.
    return torch.arange(z.shape[1])[None] == z.shape[1] - 1 if z.shape[1] > 1 else None


@dataclass
class _Pass:
    """What the layers' hook functions hand on to each other."""

    plus: Plus
    locate: Where
    where: Bool[Tensor, "batch pos"] | None = None
    scores: Float[Tensor, "prompt 3"] = field(init=False)


@dataclass(frozen=True, eq=False, repr=False)
class ReadThenWrite(FittedHook):
    """The hook function for one layer: add to the probes' scores, and on the last layer act on them."""

    _pass: _Pass
    _layer: int

    def check(self, model: ModelId) -> None:
        self._pass.plus.check(model)

    def __call__(self, z: Float[Tensor, "batch pos head d_head"], hook: Any = None) -> Tensor | None:
        state, layer, plus = self._pass, self._layer, self._pass.plus
        if layer == plus._layers[0]:
            state.where, state.scores = state.locate(z, hook), plus.bias
        if state.where is None:
            return None
        where = state.where.to(z.device).expand(z.shape[:2])
        read = z[where].flatten(1).float() @ plus.weights[layer].flatten(0, 1).to(z.device)
        state.scores = state.scores.to(z.device) + read
        if layer < len(plus.weights) - 1:
            return None
        size = state.scores[:, CORRECTION] * (state.scores[:, PRESENCE] > 0)
        return z.index_put((where,), (size[:, None, None] * plus.shift.at(layer).to(z.device)).to(z.dtype), True)
