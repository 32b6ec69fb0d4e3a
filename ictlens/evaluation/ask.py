"""One prompt about one photo, answered with and without steering."""

from dataclasses import dataclass

from ictlens.core.answers import Task
from ictlens.core.errors import InputError
from ictlens.core.images import ImageLike
from ictlens.core.interventions import Intervention
from ictlens.engine.scene import Scene
from ictlens.engine.stepwise import Stepwise
from ictlens.methods.ict.fit import ICT
from ictlens.methods.plus.objects import NamedObject, Said, claims, probability, question_about
from ictlens.methods.plus.readout import Plus
lazy from ictlens.models.hooked import HookedLVLM


@dataclass(frozen=True, repr=False)
class Answers:
    """What `ask` returns. `viz.marked_caption` draws it."""

    plain: Said
    steered: Said
    method: str

    def __repr__(self) -> str:
        width, end = max(len("plain"), len(self.method)) + 1, "\n" * ("\n" in self.plain.text)
        return f"{'plain:':{width}} {self.plain}\n{end}{self.method + ':':{width}} {self.steered}"


def ask(
    model: HookedLVLM,
    prompt: str,
    *,
    image: ImageLike,
    steering: ICT,
    method: str | None = None,
    max_new_tokens: int = 128,
) -> Answers:
    """The model's greedy reply, plain and steered, with a confidence for a yes or no and for each named object.

    `method` is `ict-plus` (the default, if the fit has it) or `ict`. The image is prepared as in the fit.
    """
    method = (method or ("ict-plus" if steering.plus else "ict")).strip().lower()
    if method not in ("ict", "ict-plus") or max_new_tokens < 1:
        raise InputError(
            f"choose method 'ict' or 'ict-plus', and at least 1 new token; not {method!r}, {max_new_tokens}"
        )
    steering.model.require(model.id)
    path = model.shared_prefix(steering.origin.preprocessing)
    path.suffix(prompt)  # refuses a prompt that is too long before the image is encoded
    shift = steering.require_plus() if method == "ict-plus" else steering.shift()
    plain, steered = replies(Scene(path, image, seed=0), prompt, [None, shift], steering.plus, Task(max_new_tokens))
    return Answers(plain, steered, method)


def replies(scene: Scene, prompt: str, shifts: list[Intervention | None], plus: Plus | None, task: Task) -> list[Said]:
    """The reply under each shift. With `plus`, the objects in them get a confidence."""
    answers = Stepwise()(scene, [prompt], shifts, task)
    ordered = [answers[which, 0] for which in range(len(shifts))]
    named = [list(claims(answer.text)) if plus and answer.margin is None else [] for answer in ordered]
    words = list(dict.fromkeys(mention.word for mentions in named for mention in mentions))
    odds = scene.clean.margins([scene.path.suffix(question_about(word)) for word in words], [plus])[0]
    sure = dict(zip(words, map(probability, odds.tolist()), strict=True))
    return [
        Said(
            answer.text,
            None if answer.margin is None else probability(answer.margin),
            tuple(NamedObject(each.word, each.start, each.end, sure[each.word]) for each in mentions),
        )
        for answer, mentions in zip(ordered, named, strict=True)
    ]
