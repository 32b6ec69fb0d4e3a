"""What every benchmark gives the runner: items to ask, and a scorer for their answers."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Float

from ictlens.core.answers import Answer, Task
from ictlens.core.errors import InputError

_RESAMPLES = 2000
_RESAMPLES_AT_ONCE = 100

type Weights = Float[np.ndarray, "draw item"]
type Metrics = dict[str, Float[np.ndarray, "draw"]]


class Scorer:
    """The metrics of one list of answers. Without labels there is only their length."""

    headline: ClassVar[tuple[str, ...]] = ()
    """The metrics that get intervals."""

    def __init__(self, items: Sequence[Any], answers: Sequence[Answer]) -> None:
        self.n = len(items)
        self._words = np.array([len(answer.text.split()) for answer in answers])

    def weighted(self, weights: Weights) -> Metrics:
        """The metrics when each item counts `weights` times."""
        return {"length": weights @ self._words / weights.sum(1)}

    def row(self) -> dict[str, Any]:
        """The metrics as they are, as plain numbers."""
        metrics = self.weighted(np.ones((1, self.n)))
        return {"n": self.n, **{name: float(values[0]) for name, values in metrics.items()}}

    def bootstrap(self, images: Sequence[Hashable], *, seed: int = 0) -> Metrics:
        """The metrics on resamples of whole images. The same images and seed give paired draws."""
        index = np.unique([str(image) for image in images], return_inverse=True)[1]
        count, rng = index.max() + 1, np.random.default_rng(seed)
        parts = [
            self.weighted(rng.multinomial(count, [1 / count] * count, _RESAMPLES_AT_ONCE).astype(float)[:, index])
            for _ in range(_RESAMPLES // _RESAMPLES_AT_ONCE)
        ]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


@dataclass(frozen=True)
class Item:
    """Something to ask about an image file. A benchmark subclasses this and adds its labels."""

    task: ClassVar[Task] = Task(max_new_tokens=256)
    scorer: ClassVar[type[Scorer]] = Scorer

    id: int | str
    image: Path
    text: str
    _: KW_ONLY
    benchmark: str = "questions"
    """Items with the same name here are scored together."""
    source: str = field(default="", repr=False)
    """The file and row that it came from, for error messages."""

    @classmethod
    def check(cls, items: Sequence[Any]) -> None:
        """Refuse, before any is asked, a list of items that could not be scored."""

    def prompt(self, instruction: str) -> str:
        """What the model is asked. `instruction` names the words that follow a yes/no question."""
        return self.text

    def row(self, image: str) -> dict[str, Any]:
        """The item as a row of a question file, in which its image is called `image`."""
        return {"question_id": self.id, "image": image, "text": self.text}


def by_benchmark(questions: Iterable[Any]) -> dict[str, list[Item]]:
    """Items, or lists of them, grouped by their benchmark's name."""
    groups: dict[str, dict[int | str, Item]] = {}
    for entry in questions:
        for item in entry if isinstance(entry, list | tuple) else [entry]:
            if not isinstance(item, Item):
                raise InputError(
                    f"expected questions, as from load_pope or build_questions, not a {type(item).__name__}"
                )
            group = groups.setdefault(item.benchmark, {})
            if item.id in group or type(item) is not type(next(iter(group.values()), item)):
                raise InputError(
                    f"{item.source or 'a question'}: benchmark {item.benchmark!r} already has a question {item.id!r}, "
                    f"or questions of another kind; give each question file its own name"
                )
            group[item.id] = item
    if not groups:
        raise InputError("there are no questions")
    benchmarks = {name: list(group.values()) for name, group in groups.items()}
    for items in benchmarks.values():
        items[0].check(items)
    return benchmarks
