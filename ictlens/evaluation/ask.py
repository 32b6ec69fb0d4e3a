"""One prompt about one photo, answered with and without steering."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from operator import mul
from typing import cast

from ictlens.core.answers import Answer, Task, Window
from ictlens.core.errors import InputError
from ictlens.core.images import Box, ImageLike
from ictlens.core.interventions import Intervention
from ictlens.evaluation.controls import is_cross_fitted
from ictlens.evaluation.preparing import steered_path
from ictlens.methods.choosing import Fit, judge, learned, resolve
from ictlens.methods.method import Method
from ictlens.methods.plus.objects import NamedObject, Said, claims, probability
from ictlens.methods.registry import named
from ictlens.tasks.presence import question_about
lazy from ictlens.engine.scene import Scene
lazy from ictlens.models.hooked import HookedLVLM


@dataclass(frozen=True, repr=False)
class Answers:
    """What `ask` returns. `viz.marked_caption` draws it."""

    plain: Said
    steered: Said
    method: str

    @property
    def window(self) -> Box | None:
        """The part of the photo that the steered answer looked at again, in pixels; None if it was sure at once."""
        return self.steered.window

    def __repr__(self) -> str:
        width, end = max(len("plain"), len(self.method)) + 1, "\n" * ("\n" in self.plain.text)
        return f"{'plain:':{width}} {self.plain}\n{end}{self.method + ':':{width}} {self.steered}"


def ask(
    model: HookedLVLM,
    prompt: str,
    *,
    image: ImageLike,
    steering: Fit | None = None,
    method: str | Method | None = None,
    transfer: bool = False,
    max_new_tokens: int = 128,
) -> Answers:
    """The model's reply, plain and under a method, with a confidence for a yes or no.

    Args:
        model: The model, with no hooks on it.
        prompt: A question, or a request for a description.
        image: The photo. It is prepared as in the fit.
        steering: A fit. If it has `ict-plus`, each object that a reply names gets a confidence too.
        method: Any name or `Method` that `evaluate` takes. By default the best that the fit has, which is
            `ict-plus+look-again`; for an older fit `ict-plus` or `ict`.
        transfer: Allow steering that was fitted on another model of the same shape, or on images prepared otherwise.
        max_new_tokens: The longest reply.
    """
    if max_new_tokens < 1 or not (method or steering):
        raise InputError("give steering= or method= (--steering or --method), and at least 1 new token")
    _, steering = resolve(None, steering, seed=0)
    wanted = method or learned(cast(Fit, steering), transfer=transfer)[0]
    own, steering = resolve([wanted], steering, seed=0)
    path, (chosen,) = steered_path(model, own, steering, transfer=transfer)
    if is_cross_fitted(chosen):
        raise InputError("a yes-bias for one question needs a fit that tuned it; pass steering= (--steering)")
    path.suffix(prompt)  # refuses a prompt that is too long before the image is encoded
    scene, methods = Scene(path, image, seed=0), [named("plain"), chosen]
    plain, steered = replies(scene, prompt, methods, judge(steering, transfer=transfer), Task(max_new_tokens))
    return Answers(plain, steered, chosen.name)


def replies(scene: Scene, prompt: str, methods: list[Method], judging: Intervention | None, task: Task) -> list[Said]:
    """Each method's reply. With `judging`, the objects in them get a confidence."""
    answers: dict[Method, Answer] = {}
    for decoder in dict.fromkeys(method.decoders[0] for method in methods):
        alike = [method for method in methods if method.decoders[0] == decoder]
        found = decoder(scene, [prompt], [method.shift for method in alike], task)
        answers |= {method: method.finish(found[which, 0]) for which, method in enumerate(alike)}
    ordered = [answers[method] for method in methods]
    # A check that a method has made holds for every reply, so that a thing has one confidence on the page.
    odds = {check.name: check.margin for answer in ordered for check in answer.checks}
    texts = [text for each in ordered if judging and each.margin is None for text in (each.text, each.draft or "")]
    if words := list(dict.fromkeys(each.word for text in texts for each in claims(text) if each.word not in odds)):
        suffixes = [scene.path.suffix(question_about(word)) for word in words]
        odds |= zip(words, scene.clean.margins(suffixes, [judging])[0].tolist(), strict=True)
    return [as_said(answer, scene, odds if judging and answer.margin is None else {}) for answer in ordered]


def as_said(answer: Answer, scene: Scene, odds: Mapping[str, float] = frozendict()) -> Said:
    """An answer with its windows in pixels. Given each thing's log-odds, those that it names get a confidence."""

    def pixels(window: Window | None) -> Box | None:
        return Box(*map(mul, window, scene.image.size * 2, strict=True)) if window else None

    windows = {check.name: pixels(check.window) for check in answer.checks}
    objects = [
        NamedObject(each.word, each.start, each.end, probability(odds[each.word]), windows.get(each.word))
        for each in (claims(answer.text) if odds else [])
    ]
    draft = as_said(replace(answer, text=answer.draft, draft=None), scene, odds) if answer.draft else None
    p_yes = None if answer.margin is None else probability(answer.margin)
    return Said(answer.text, p_yes, tuple(objects), pixels(answer.window), draft)
