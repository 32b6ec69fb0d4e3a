"""Answering with a second look."""

import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, NamedTuple, NoReturn

from ictlens.core.answers import Answer, Checked, Task, Window, has_thinking
from ictlens.core.files import seed_from
from ictlens.core.interventions import Intervention
from ictlens.core.provenance import Provenance
from ictlens.engine.decoder import Decoder, Replies, Request, Together, decode, encodes
from ictlens.engine.stepwise import Stepwise
from ictlens.engine.watching import WATCHER, tell_first
from ictlens.engine.windows import as_window, ask_in_windows
from ictlens.methods.look_again.pointer import Look, places
from ictlens.methods.look_again.weighing import Weighing
from ictlens.methods.plus.checking import edited, to_check
from ictlens.methods.plus.readout import Plus
from ictlens.tasks.presence import asked_object, question_about
from ictlens.tasks.yesno import FIRST_TOKEN
lazy from ictlens.engine.example import Example
lazy from ictlens.engine.scene import Scene


class Inquiry(NamedTuple):
    """Whether an object is in a photo, to be asked under a shift."""

    name: str
    shift: Intervention | None
    always: bool = False
    """Whether to look again however sure the first answer is."""


@dataclass(frozen=True)
class LookAgain(Together):
    """Questions of presence and descriptions get a second look. Every other reply is the `inner` decoder's."""

    look: Look
    describer: Plus | None = field(repr=False)
    """Its gate tells which prompts ask for a description."""
    unsure: float = 1.0
    """Multiplies the range of first answers that get a second look."""
    inner: Decoder = field(default_factory=Stepwise)
    seed: int | None = None
    """If given, windows are drawn at random, as a control."""

    looks_closer = True

    @property
    def provenance(self) -> Provenance:
        return self.look.provenance

    def transferred(self) -> NoReturn:
        self.look.transferred()

    def at_random(self, seed: int) -> LookAgain:
        """The same, with each window at a random place."""
        return replace(self, seed=seed)

    def renamed(self, name: str) -> str:
        """What to call the random control of the method that has this name."""
        return name.replace("look-again", "random-window") if "look-again" in name else f"{name}-random-window"

    def encodes(self, scene: Scene, answers: Collection[Answer]) -> float:
        return encodes(self.inner, scene, answers) * (1 + len({each for answer in answers for each in answer.windows}))

    def together(self, requests: Sequence[Request], task: Task) -> list[Replies]:
        path = requests[0].scene.path
        path.canonical(self.look)  # type: ignore[arg-type]  # checks it against the model, once for each path
        thinks = has_thinking(path.vocabulary.reply([]))  # its first token says neither yes nor no
        objects = [{text: None if thinks else asked_object(text) for text in each.prompts} for each in requests]
        others = [
            request._replace(prompts=[text for text, name in own.items() if not name])
            for request, own in zip(requests, objects, strict=True)
        ]
        drafts = iter(
            decode(self.inner, [each for each in others if each.prompts], task)
            if any(each.prompts for each in others)
            else ()
        )

        planned: list[dict[tuple[int, int], tuple[Answer | None, list[Inquiry]]]] = []
        for (scene, prompts, shifts), own, other in zip(requests, objects, others, strict=True):
            replies, plan = next(drafts) if other.prompts else {}, {}
            for (which, shift), (index, text) in product(enumerate(shifts), enumerate(prompts)):
                draft = None if own[text] else replies[which, other.prompts.index(text)]
                names = self._named(Example(scene, text, task), draft) if draft else [str(own[text])]
                plan[which, index] = draft, [Inquiry(name, shift, always=bool(draft)) for name in names]
            planned.append(plan)

        inquiries = [[each for _, own in plan.values() for each in own] for plan in planned]
        verdicts = self.verdicts([(each.scene, own) for each, own in zip(requests, inquiries, strict=True)])
        return [
            {
                key: _answer(request.prompts[key[1]], draft, [found[each] for each in own])
                for key, (draft, own) in plan.items()
            }
            for request, plan, found in zip(requests, planned, verdicts, strict=True)
        ]

    def _named(self, example: Example, answer: Answer) -> list[str]:
        """The things to check in a reply; none unless it is a description."""
        names = [] if example.yes_no else to_check(example.prompt, answer.draft or answer.text)
        return names if names and self.describer and (answer.checks or self.describer.describes(example)) else []

    def verdicts(self, asked: Sequence[tuple[Scene, Sequence[Inquiry]]]) -> list[dict[Inquiry, Checked]]:
        """For each photo, the log-odds of each object, with the window if it was looked at again."""
        shown = [scene for scene, _ in asked]
        first = self.margins([(scene, dict.fromkeys(own)) for scene, own in asked])
        unsure = [
            [each for each, margin in own.items() if each.always or self._weighing(each).is_unsure(margin)]
            for own in first
        ]
        self._tell(first, [{}] * len(first))
        windows = self.windows(list(zip(shown, unsure, strict=True)))
        self._tell(first, windows)
        second = self.margins(list(zip(shown, windows, strict=True)))
        return [
            {
                each: Checked(each.name, self._weighing(each).log_odds(margin, again.get(each)), where.get(each))
                for each, margin in own.items()
            }
            for own, again, where in zip(first, second, windows, strict=True)
        ]

    def windows(self, asked: Sequence[tuple[Scene, Sequence[Inquiry]]]) -> list[dict[Inquiry, Window | None]]:
        """Where to look for each object. That depends on the photo and the name alone."""
        names = [(scene, list(dict.fromkeys(each.name for each in own))) for scene, own in asked]
        found = self.look.windows(names) if self.seed is None else [self._anywhere(*each) for each in names]
        return [
            {each: windows[known.index(each.name)] for each in own}
            for (_, own), (_, known), windows in zip(asked, names, found, strict=True)
        ]

    def margins(self, asked: Sequence[tuple[Scene, dict[Inquiry, Window | None]]]) -> list[dict[Inquiry, float]]:
        """The inner decoder's margin for each object, in its window or in the whole photo."""
        questions = [
            (scene, [(window, question_about(each.name), each.shift) for each, window in own.items()])
            for scene, own in asked
        ]
        with WATCHER.set(None):  # questions on the side are no part of the reply that a watcher follows
            answers = ask_in_windows(self.inner, questions, FIRST_TOKEN)
        return [
            {each: answer.margin or 0.0 for each, answer in zip(own, found, strict=True)}
            for (_, own), found in zip(asked, answers, strict=True)
        ]

    def _tell(self, first: Sequence[dict[Inquiry, float]], windows: Sequence[dict[Inquiry, Window | None]]) -> None:
        """Show the first answers to questions of presence, which need not wait for the second look."""
        for own, where in zip(first, windows, strict=True):
            for each in (each for each in own if not each.always):
                verdict = Checked(each.name, self._weighing(each).log_odds(own[each]), where.get(each))
                tell_first(_answer("", None, [verdict]))

    def _anywhere(self, scene: Scene, names: Sequence[str]) -> list[Window]:
        draws = (random.Random(seed_from(scene.digest, name, self.seed)) for name in names)
        return [as_window(draw.choice(places(scene)), scene) for draw in draws]

    def _weighing(self, inquiry: Inquiry) -> Weighing:
        parts: Sequence[Any] = getattr(inquiry.shift, "parts", [inquiry.shift])
        weighing = self.look.weighings["plus" if any(isinstance(each, Plus) for each in parts) else "plain"]
        return weighing._replace(unsure=self.unsure * weighing.unsure)


def _answer(prompt: str, draft: Answer | None, checks: Sequence[Checked]) -> Answer:
    if draft:
        return edited(prompt, draft, checks) if checks else draft
    return Answer("Yes" if checks[0].margin > 0 else "No", checks[0].margin, window=checks[0].window)
