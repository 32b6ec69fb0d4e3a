"""The steps that show the photo and write the replies: plain, under the method, and with the box taken away."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Float
from torch import Tensor

from ictlens.core.answers import Answer, Task
from ictlens.core.images import data_uri, shrunk
from ictlens.engine.example import Example
from ictlens.engine.scene import Scene
from ictlens.engine.watching import WATCHER
from ictlens.evaluation.ask import replies
from ictlens.methods.method import Method
from ictlens.methods.plus.objects import Said, probability
from ictlens.models.spelling import words_in
from ictlens.viz.explorer.live import Live
from ictlens.viz.explorer.parts import Made, Reading
from ictlens.viz.explorer.script import call, method_code, with_fit
from ictlens.viz.explorer.subject import PLAIN, Subject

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
        self._subject, self._live = subject, live
        self._pictures: WeakKeyDictionary[Scene, str] = WeakKeyDictionary()

    def scene(self, now: Reading) -> Scene:
        return self._live.scene(now.photo, partial(self._subject.image, now.photo))

    def words(self, now: Reading) -> Made:
        """The prompt, in words that can be clicked."""
        return Made(_pieces(Said(now.prompt[:2000])))

    def picture(self, now: Reading) -> Made:
        if (scene := self.scene(now)) not in self._pictures:
            self._pictures[scene] = data_uri(shrunk(scene.image, _PICTURE_SIDE))
        return Made({"uri": self._pictures[scene], "size": list(scene.image.size)})

    def plain(self, now: Reading) -> Made:
        return self._reply(now, self.scene(now), self._subject.methods[PLAIN])

    def steered(self, now: Reading) -> Made:
        """The chosen method's reply. Its code gives the plain one too."""
        options = with_fit(self._subject, method="method", max_new_tokens=now.max_new_tokens)
        code = f"{method_code(self._subject, now)}\nanswers = {call('ask', **options)}\nprint(answers)"
        if now.method == PLAIN:
            return Made(None, code, now.part("plain").result)
        return self._reply(now, self.scene(now), self._subject.method(now))._replace(code=code)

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

    def _reply(self, now: Reading, scene: Scene, method: Method) -> Made:
        """A reply as `ask` gives it, shown as it grows."""
        prompt, task, vocabulary = now.prompt, Task(now.max_new_tokens), scene.path.vocabulary
        written: list[int] = []

        def watch(tokens: Sequence[int], margin: float | None) -> None:
            written[:] = tokens
            answer = method.finish(Answer(vocabulary.reply(tokens), margin))
            now.progress(_shown(Said(answer.text, None if answer.margin is None else probability(answer.margin))))
            self._live.require_same_weights(now.request)  # it takes as long as a pass, so the first word goes ahead

        scene.path.suffix(prompt)  # refuses a prompt that is too long before the photo is encoded
        scene.path.require_no_hooks()
        now.progress()
        with WATCHER.set(watch):
            (said,) = replies(scene, prompt, [method], self._live.judge, task)
        self._live.require_same_weights(now.request)
        cut = len(written) >= task.max_new_tokens and written[-1] not in vocabulary.ends
        replaced = method.yes_bias is not None and said.p_yes is not None  # by a bare yes or no
        return Made(_shown(said) | {"cut": cut and not replaced}, result=said)


def _shown(said: Said) -> dict[str, Any]:
    return {"pieces": _pieces(said), "p_yes": said.p_yes, "window": list(getattr(said, "window", None) or ()) or None}


def _pieces(said: Said) -> list[dict[str, Any]]:
    """A text cut into words and what lies between. A word has its `occurrence`, and an object how `sure` it is."""
    text, pieces, seen, at = said.text, list[dict[str, Any]](), Counter[str](), 0
    sure = {each.end: each.confidence for each in said.objects}
    for start, end in words_in(text):
        word = text[start:end]
        pieces += [{"text": text[at:start]}, {"text": word, "occurrence": seen[word.lower()], "sure": sure.get(end)}]
        seen[word.lower()] += 1
        at = end
    return [piece for piece in (*pieces, {"text": text[at:]}) if piece["text"]]
