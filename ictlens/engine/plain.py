"""The plain engine: each prompt runs by itself, as in `generate`, so that any hook sees what it would see there.

Only the vision tower's work is shared, through the model's memo, or under a shift of the tower through one of its own.
"""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Float
from torch import Tensor

from ictlens.core.answers import Answer
from ictlens.core.heads import VISION
from ictlens.core.interventions import FwdHooks, Intervention
from ictlens.core.shift import Shift
from ictlens.engine.encoded import next_position
from ictlens.engine.example import Example
from ictlens.engine.machine import Machine
from ictlens.engine.reply import Reply
from ictlens.engine.rules import Rule, scored
from ictlens.engine.scene import Scene
from ictlens.models.inputs import Inputs
from ictlens.models.memo import ImageMemo

type _Encode = Callable[[Inputs], dict[str, Any]]
"""From inputs to the model's arguments."""

_SHIFTED: WeakKeyDictionary[Scene, dict[Shift, ImageMemo]] = WeakKeyDictionary()


class _Stream:
    """One sequence with a KV cache of its own."""

    def __init__(self, machine: Machine, inputs: Inputs, encode: _Encode, *, hooked: bool) -> None:
        self._machine, self._inputs, self._encode, self._hooked = machine, inputs, encode, hooked
        self._fed: list[int] = []
        self._cache: Any = None

    def logits(self, tokens: list[int]) -> Float[Tensor, "1 d_vocab"]:
        """The logits after the prompt and `tokens`. If some were taken back, it starts again from the prompt."""
        machine = self._machine
        with nullcontext() if self._hooked else machine.model.unscoped(), machine.running(inputs=self._inputs):
            if not tokens or self._fed != tokens[:-1]:
                self._fed = []
                logits = self._pass(self._encode(self._inputs))
            for token in tokens[len(self._fed) :]:
                # Qwen keeps the offset of its positions on the model, where a side pass would overwrite it.
                ids, position = (self._inputs["input_ids"].new_tensor([[each]]) for each in (token, self._position))
                logits = self._pass({"input_ids": ids, "position_ids": position, "past_key_values": self._cache})
                self._fed.append(token)
        return logits

    def _pass(self, arguments: dict[str, Any]) -> Float[Tensor, "1 d_vocab"]:
        machine, hidden = self._machine, []

        def note(_: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
            self._position = next_position(kwargs)
            hidden.append(output.last_hidden_state[:, -1])

        with machine.parts.decoder.register_forward_hook(note, with_kwargs=True):
            output = machine.model.hf_model(**arguments, use_cache=True, logits_to_keep=1)
        self._cache = output.past_key_values
        return machine.refined(output.logits[:, -1], hidden[0])


def hooks_for(intervention: Intervention | None, example: Example) -> FwdHooks:
    """An intervention's hooks, which it may build for each input."""
    if intervention is None:
        return []
    return intervention.hooks_for(example) if hasattr(intervention, "hooks_for") else intervention.hooks()


def _encoding(example: Example, intervention: Intervention | None) -> tuple[_Encode, FwdHooks]:
    """How to encode images, and the hooks for the passes after that.

    A shift of the tower does not depend on the prompt, so the features that it gives serve all of a photo's prompts.
    """
    model, hooks = example.model, hooks_for(intervention, example)
    if isinstance(intervention, Shift) and intervention.site.startswith(VISION):
        memo = _SHIFTED.setdefault(example.scene, {}).setdefault(intervention, model.image_memo.under_hooks())

        def encode(inputs: Inputs) -> dict[str, Any]:
            with model.scope(hooks):
                return memo.encoded(inputs)

        if "pixel_values" not in encode(example.inputs):  # they stay if the tower has to run in every pass
            return encode, []
    return model.image_memo.encoded, hooks


def answer_plainly(example: Example, intervention: Intervention | None, rule: Rule | None, reply: Reply) -> Answer:
    """Write one reply with the intervention's hooks on the model."""
    scene, log_probs = example.scene, list[Tensor]()
    path, machine = scene.path, scene.path.machine
    with ExitStack() as stack:
        stack.enter_context(machine.running())
        encode, hooks = _encoding(example, intervention)
        streams = [_Stream(machine, example.inputs, encode, hooked=True)]
        for side in rule.sides if rule else ():
            streams.append(_Stream(machine, example.side(side), encode, hooked=side.show != "nothing"))
        stack.enter_context(machine.model.scope(hooks))
        while not reply.finished:
            logits = torch.stack([stream.logits(reply.tokens) for stream in streams], 1)
            (scores,), (allowed,) = scored(rule, logits, machine.parts.dtype)
            reply.extend(scores, allowed)
            log_probs[len(reply.tokens) - 1 :] = [scores.log_softmax(-1)[reply.tokens[-1]]]
            if reply.check and (questions := reply.unchecked):
                with machine.model.unscoped():
                    margins = scene.clean.margins(list(map(path.suffix, questions)), [reply.check.shift])[0]
                reply.checked |= zip(questions, margins.tolist(), strict=True)
            reply.review()
    return Answer(reply.text, reply.margin, float(torch.stack(log_probs).mean().clamp_min(-1e30)))
