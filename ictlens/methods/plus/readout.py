"""The fitted `ict-plus`, and its hook functions."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NoReturn

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from ictlens.core.answers import Answer, Checked
from ictlens.core.errors import InputError
from ictlens.core.files import digest
from ictlens.core.heads import Head, hook_name
from ictlens.core.interventions import FittedHook, FwdHooks, Host, Phase
from ictlens.core.photo_ids import ImageId
from ictlens.core.provenance import Provenance
from ictlens.core.shift import Shift
from ictlens.methods.plus.checking import edited, to_check
from ictlens.tasks.presence import question_about
lazy from ictlens.engine.example import Example

type Kind = Literal["presence", "description", "other"]
"""What a prompt asks for."""

_NO_TRANSFER = "ict-plus cannot be transferred, since its probes read one model's own heads; fit this model afresh"

CORRECTION, PRESENCE, DESCRIPTION = range(3)

TRUST_FAMILIAR, TRUST_LOWER, TRUST_HIGHER = 0.85, 0.75, 0.25
"""How much of the way to the probe the margin goes: for a familiar name; and for a strange one, down and up.

On a strange name the probe errs by saying yes to whatever fits the scene, so its no is worth more than its yes.
"""
_FAMILIAR = (0.45, 0.65)  # the best name's score, between which trust rises

type Where = Callable[[Tensor, Any], Bool[Tensor, "#batch pos"] | None]
"""Given an activation and its hook point, the positions to act at; None if there are none."""


@dataclass(frozen=True, eq=False, repr=False)
class Plus:
    """Three linear probes on head outputs at the last prompt token, and a shift that the first one scales.

    The first says how far the model's yes/no margin is from the log-odds that the object is there. The others
    are positive if the prompt asks whether an object is there, and if it asks for a description.

    The first probe is right only about objects like those that it learned from. So the margin is moved by the
    yes-bias, and from there towards the probe: far for a familiar name, and less far for any other.
    """

    weights: Float[Tensor, "layer head d_head 3"]
    """Zero on the heads that are not read."""
    bias: Float[Tensor, "3"]
    shift: Shift
    """On the last layer's heads. It raises the yes/no margin by about one."""
    held_back: dict[str, float] = field(default_factory=dict)
    """Accuracy, share of yes and AUROC on the fit's held-back questions."""
    yes_bias: float = 0.0
    names: Float[Tensor, "feature+1 name"] | None = None
    """From the heads that are read and a final 1, to about 1 for the name that is asked about if the fit had it."""

    def __repr__(self) -> str:
        return f"Plus(reads presence from {len(self.reads)} heads, writes on layer {len(self.weights) - 1})"

    @cached_property
    def reads(self) -> list[Head]:
        """The heads that presence is read from."""
        return Shift(self.weights[..., CORRECTION]).heads

    @property
    def heads(self) -> list[Head]:
        """The heads that it moves."""
        return self.shift.heads

    @property
    def phases(self) -> frozenset[Phase]:
        """It acts at the prompt's last token alone."""
        return frozenset({"last"})

    @property
    def provenance(self) -> Provenance:
        """The model, preprocessing and photos of its fit."""
        return self.shift.provenance

    @property
    def seen(self) -> frozenset[ImageId]:
        return self.shift.seen

    @cached_property
    def digest(self) -> str:
        names = None if self.names is None else Shift(self.names[None]).digest
        probes = Shift(self.weights.flatten(2)).digest, self.bias.tolist()
        return digest(self.shift.digest, *probes, self.yes_bias, names)[:16]

    def check(self, host: Host) -> None:
        """Refuse a model that this was not fitted on, or that prepares images otherwise."""
        if self.shift.model:
            Provenance(self.shift.model).require(host.provenance, "ict-plus", remedy=_NO_TRANSFER)
        self.shift.check(host)

    def transferred(self) -> NoReturn:
        """Always an error: its probes read one model's own heads."""
        raise InputError(_NO_TRANSFER)

    def describes(self, example: Example) -> bool:
        """Whether the prompt asks for a description."""
        if example.yes_no:
            return False
        (scores,) = self.scores(example.scene.clean.read([example.scene.path.suffix(example.prompt)]))
        return bool(scores[DESCRIPTION] > 0)

    def revised(self, example: Example, answer: Answer) -> Answer:
        """A description without the things that are doubted, each after a question on the side. Other replies stay."""
        names = [] if example.yes_no else to_check(example.prompt, answer.text)
        if not (names and self.describes(example)):
            return answer
        suffixes = [example.scene.path.suffix(question_about(name)) for name in names]
        margins = example.scene.clean.margins(suffixes, [self])[0].tolist()
        return edited(example.prompt, answer, list(map(Checked, names, margins, strict=True)))

    def scores(self, z: Float[Tensor, "row layer head d_head"]) -> Float[Tensor, "row 3"]:
        """Per row: the correction to the margin, then the scores for a presence question and for a description."""
        return z.flatten(1).float() @ self.weights.flatten(0, 2) + self.bias

    def step(self, correction: Float[Tensor, "row"], read: Float[Tensor, "row feature"]) -> Float[Tensor, "row"]:
        """How far to move the margin, given the first probe's score and the outputs of the heads that it reads."""
        towards = correction - self.yes_bias
        trust = torch.where(towards > 0, TRUST_HIGHER, TRUST_LOWER)
        if self.names is not None:
            names = self.names.to(read.device)
            best = (read @ names[:-1] + names[-1]).amax(1)
            trust += (TRUST_FAMILIAR - trust) * ((best - _FAMILIAR[0]) / (_FAMILIAR[1] - _FAMILIAR[0])).clamp(0, 1)
        return self.yes_bias + trust * towards

    def hooks(self, *, transfer: bool = False) -> FwdHooks:
        """`fwd_hooks` that correct the answer to "Is there a ...?" within the model's one forward pass.

        They change nothing on any other prompt, on one with no image, or at a generated token. Captions are
        checked by `ask` and `evaluate`, which put questions on the side. `transfer=True` is refused.
        """
        return self.transferred() if transfer else self._hooks(_prompt_end)

    def hooks_at(self, where: Bool[Tensor, "batch pos"]) -> FwdHooks:
        """`hooks` for one packed pass, in which `where` marks the last token of each prompt."""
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
    if hasattr(hook, "positions"):
        last = hook.positions.last
        if z.shape[1] == 1 and not last.any():  # a generated token
            return None
        return last & hook.key_positions.image.any(1, keepdim=True)
    # Another library's hook point knows nothing of padding or prompts.
    return torch.arange(z.shape[1], device=z.device)[None] == z.shape[1] - 1 if z.shape[1] > 1 else None


class _Pass(threading.local):
    """What the layers' hook functions hand on to each other, in each thread."""

    where: Int[Tensor, "2 prompt"] | None = None
    scores: Float[Tensor, "prompt 3"]
    read: list[Float[Tensor, "prompt feature"]]

    def __init__(self, plus: Plus, locate: Where) -> None:
        self.plus, self.locate = plus, locate


@dataclass(frozen=True, eq=False, repr=False)
class ReadThenWrite(FittedHook):
    """The hook function for one layer: add to the probes' scores, and on the last layer act on them."""

    _pass: _Pass
    _layer: int

    @property
    def source(self) -> Plus:
        return self._pass.plus

    def transferred(self) -> NoReturn:
        self.source.transferred()

    def __call__(self, z: Float[Tensor, "batch pos head d_head"], hook: Any = None) -> Tensor | None:
        state, layer, plus = self._pass, self._layer, self._pass.plus
        if layer == plus._layers[0]:
            mask, state.scores, state.read = state.locate(z, hook), plus.bias, []
            state.where = None if mask is None else mask.expand(z.shape[:2]).nonzero().T
        if state.where is None:
            return None
        where = tuple(state.where.to(z.device))
        outputs = z[where].float()
        state.scores = state.scores.to(z.device) + outputs.flatten(1) @ plus.weights[layer].flatten(0, 1).to(z.device)
        state.read += [outputs[:, head.head] for head in plus.reads if head.layer == layer]
        if layer < len(plus.weights) - 1:
            return None
        read = torch.cat([outputs[:, 0, :0], *(each.to(z.device) for each in state.read)], 1)
        size = plus.step(state.scores[:, CORRECTION], read) * (state.scores[:, PRESENCE] > 0)
        return z.index_put(where, (size[:, None, None] * plus.shift.at(layer).to(z.device)).to(z.dtype), True)
