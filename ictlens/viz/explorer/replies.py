"""The steps that show the photo and write the replies: plain, under the method, and with the box taken away."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Float
from torch import Tensor

from ictlens.core.answers import Answer, Task
from ictlens.core.images import data_uri, shrunk
from ictlens.engine.example import Example
from ictlens.engine.primed import Primed
from ictlens.engine.scene import Scene
from ictlens.engine.watching import FIRST_ANSWERS, WATCHER
from ictlens.evaluation.ask import Answers, as_said, replies
from ictlens.methods.method import GREEDY, Method
from ictlens.methods.plus.objects import Said
from ictlens.viz.explorer.live import Live
from ictlens.viz.explorer.parts import Made, Reading
from ictlens.viz.explorer.script import call, method_code, with_fit
from ictlens.viz.explorer.subject import PLAIN, Subject
from ictlens.viz.explorer.texts import pieces, shown

_PICTURE_SIDE = 960
_KNOCKED_OUT = """\
def hide(scores, hook):
    hidden = ~hook.positions.image[:, None, :, None] & hook.key_positions.under(box)[:, None, None, :]
    return scores.masked_fill(hidden, -float("inf"))

knocked_out = Method("knocked out", [(block.attn.hook_attn_scores.name, hide) for block in model.blocks])
"""


class Replies:
    """Each method is a step."""

    def __init__(self, subject: Subject, live: Live) -> None:
        self._subject, self._live, self._primed = subject, live, Primed()
        self._pictures: WeakKeyDictionary[Scene, str] = WeakKeyDictionary()

    def scene(self, now: Reading) -> Scene:
        return self._live.scene(now.photo, partial(self._subject.image, now.photo))

    def words(self, now: Reading) -> Made:
        """The prompt, in words that can be clicked."""
        return Made(pieces(Said(now.prompt[:2000])))

    def picture(self, now: Reading) -> Made:
        if (scene := self.scene(now)) not in self._pictures:
            self._pictures[scene] = data_uri(shrunk(scene.image, _PICTURE_SIDE))
        return Made({"uri": self._pictures[scene], "size": list(scene.image.size)})

    def plain(self, now: Reading) -> Made:
        return self._reply(now, self.scene(now), self._quickly(self._subject.methods[PLAIN]))

    def steered(self, now: Reading) -> Made:
        """The chosen method's reply. Its code gives the plain one too."""
        options = with_fit(self._subject, method="method", max_new_tokens=now.max_new_tokens)
        code = f"{method_code(self._subject, now)}\nanswers = {call('ask', **options)}\nprint(answers)"
        if now.method == PLAIN:
            return Made(None, code, now.part("plain").result)
        return self._reply(now, self.scene(now), self._quickly(self._subject.method(now)))._replace(code=code)

    def both(self, now: Reading) -> Made:
        """The two replies as `ask` gives them: a thing that the method checked has that confidence in both."""
        plain, steered = now.part("plain").result, now.part("steered").result
        sure = {each.word: each.confidence for each in (steered.draft or steered).objects}
        things = (replace(each, confidence=sure.get(each.word, each.confidence)) for each in plain.objects)
        plain = replace(plain, objects=tuple(things))
        return Made(pieces(plain), result=Answers(plain, steered, now.method))

    def boxed(self, now: Reading) -> Made:
        """The plain reply with noise on the box, or with the box's tokens hidden from all the text."""
        if (box := now.box) is None:
            return Made()
        scene, model, limit = self.scene(now), self._live.model, now.max_new_tokens
        if now.box_mode == "noise":
            noised = self._live.scene(now.photo, lambda: scene.image, box)
            code = f"noised = {call('noised_inputs', boxes='[box]')}\n"
            code += f"boxed = model.generate(noised, max_new_tokens={limit}, repetition_penalty=1.0)\nprint(boxed)"
            return self._reply(now, noised, self._subject.methods[PLAIN])._replace(code=code)

        def hide(scores: Float[Tensor, "batch head pos key_pos"], hook: Any) -> Tensor:
            hidden = ~hook.positions.image[:, None, :, None] & hook.key_positions.under(box)[:, None, None, :]
            return scores.masked_fill(hidden, -torch.inf)

        at = model.positions(Example(scene, now.prompt, Task(limit)).inputs)
        tokens = at.boxes[at.under(box)].tolist()
        method = Method("knocked out", [(block.attn.hook_attn_scores.name, hide) for block in model.blocks])
        options = with_fit(self._subject, method="knocked_out", max_new_tokens=limit)
        made = self._reply(now, scene, method)
        code = f"{_KNOCKED_OUT}boxed = {call('ask', **options)}.steered\nprint(boxed)"
        return Made(made.value | {"tokens": tokens}, code, made.result)

    def _quickly(self, method: Method) -> Method:
        """The same method. If it is only a late shift, it goes on from the plain reply's pass over the prompt."""
        primed = method.decoders == GREEDY and Primed.accepts(method.shift)
        return replace(method, decoders=(self._primed,)) if primed else method

    def _reply(self, now: Reading, scene: Scene, method: Method) -> Made:
        """A reply as `ask` gives it, shown as it grows."""
        prompt, task, vocabulary = now.prompt, Task(now.max_new_tokens), scene.path.vocabulary
        so_far: dict[str, Any] = {}

        def show(answer: Answer, **stage: Any) -> None:
            said = as_said(method.finish(answer), scene)
            so_far["first"] = said.p_yes if "again" in stage else None
            now.progress(shown(said) | stage)
            self._live.require_same_weights(now.request)  # it takes as long as a pass, so the first word goes ahead

        def watch(tokens: Sequence[int], margin: float | None) -> None:
            ended, full = tokens[-1] in vocabulary.ends, len(tokens) >= task.max_new_tokens
            so_far["cut"] = full and not ended
            show(Answer(vocabulary.reply(tokens), margin), checking=(ended or full) and margin is None)

        scene.path.suffix(prompt)  # refuses a prompt that is too long before the photo is encoded
        scene.path.require_no_hooks()
        now.progress()
        with WATCHER.set(watch), FIRST_ANSWERS.set(partial(show, again=True)):
            (said,) = replies(scene, prompt, [method], self._live.judge, task)
        self._live.require_same_weights(now.request)
        replaced = method.yes_bias is not None and said.p_yes is not None  # by a bare yes or no
        return Made(
            shown(said) | {"cut": so_far.get("cut") and not replaced, "first": so_far.get("first")}, result=said
        )
