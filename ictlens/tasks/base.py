"""What every benchmark gives the runner: items to ask, and a scorer for their answers."""

import re
from collections.abc import Hashable, Iterable, Mapping, Sequence, Set
from dataclasses import KW_ONLY, dataclass, field, fields
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Float

from ictlens.core.answers import Answer, Task, after_thinking
from ictlens.core.errors import InputError
from ictlens.core.files import digest
from ictlens.core.resampling import resamples
from ictlens.tasks.metric import Metric

type Weights = Float[np.ndarray, "draw item"]
type Metrics = dict[str, Float[np.ndarray, "draw"]]


class Scorer:
    """The metrics of one list of answers. Without labels there is only their length.

    A subclass computes its metrics in `weighted` and declares them in `metrics`; it inherits its parent's
    declarations. One that is computed and not declared is shown as a plain number under its name.
    """

    version: ClassVar[int] = 2
    """Raise it when the same answers can get another score. Rows of different versions never share a table."""
    metrics: ClassVar[tuple[Metric, ...]] = (Metric("length", "words", decimals=1),)
    """In the order of a table's columns."""
    headline: ClassVar[tuple[str, ...]] = ()
    """The names of the metrics that get intervals. It follows from `metrics`, unless a subclass sets it."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "metrics" not in vars(cls):
            return
        if not isinstance(cls.metrics, tuple | list) or not all(isinstance(each, Metric) for each in cls.metrics):
            raise InputError(f'{cls.__name__}.metrics must be a tuple such as (Metric("brevity"),)')
        parent: Any = super(cls, cls)
        own = {each.name: each for each in cls.metrics}
        cls.metrics = (*own.values(), *(each for each in parent.metrics if each.name not in own))
        if "headline" not in vars(cls):
            inherited = [name for name in parent.headline if name not in own]
            cls.headline = (*(name for name, each in own.items() if each.headline), *inherited)

    def __init__(self, items: Sequence[Any], answers: Sequence[Answer]) -> None:
        self.n = len(items)
        self._words = np.array([len(after_thinking(answer.text).split()) for answer in answers])

    def weighted(self, weights: Weights) -> Metrics:
        """Each metric by name, with a value per draw, in which each item counts `weights[draw, item]` times."""
        return {"length": weights @ self._words / weights.sum(1)}

    def row(self) -> dict[str, Any]:
        """The number of items, `n`, and each metric with every item counted once, as plain numbers."""
        metrics = self.weighted(np.ones((1, self.n)))
        return {"n": self.n, **{name: float(values[0]) for name, values in metrics.items()}}

    def bootstrap(self, images: Sequence[Hashable], *, seed: int = 0) -> Metrics:
        """The metrics on resamples of whole images. The same images and seed give paired draws."""
        parts = list(map(self.weighted, resamples(images, seed)))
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

    def answer_key(self) -> Mapping[str, Any]:
        """All that a reply is scored against. By default, the fields that a subclass adds, such as its label."""
        return {each.name: getattr(self, each.name) for each in fields(self)[len(fields(Item)) :]}


def scored_by(items: Sequence[Item]) -> dict[str, Any]:
    """The two columns that say which rows of a benchmark can be compared.

    `truth` is a short hash of the questions and their answer keys, in any order, and `scorer_version` an integer.
    """
    keys = sorted(repr(_plain([str(item.id), item.text, item.answer_key()])) for item in items)
    return {"scorer_version": items[0].scorer.version, "truth": digest(keys)[:12]}


def _plain(value: Any) -> Any:
    """A value as lists of text that are the same in every process, unlike a set's order or an object's address."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping | Set):
        return sorted(map(_plain, value.items() if isinstance(value, Mapping) else value), key=repr)
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    return re.sub(r" at 0x\w+>", ">", repr(value))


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
