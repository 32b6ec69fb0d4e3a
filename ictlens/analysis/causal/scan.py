"""What all causal tools share: choosing layers and groups of tokens, and gathering the effects of every example."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from ictlens.analysis.causal.examples import Example, Examples
from ictlens.analysis.causal.trial import Trial
from ictlens.analysis.results import Effects
from ictlens.core.errors import InputError
from ictlens.core.progress import track

IMAGE_TOKENS = "image_tokens"


class Groups(NamedTuple):
    """Sets of tokens that are changed one at a time."""

    axes: dict[str, Sequence[Any]]
    """The result's axis for them; none for a single set that has no name."""
    masks: list[Bool[Tensor, "group pos"]]
    """For each example."""

    @classmethod
    def of(cls, examples: Examples, groups: Any, what: str) -> Groups:
        """From `Tokens`, a dict of these by name, a list of either with one for each input, or `"image_tokens"`."""
        if isinstance(groups, str) and groups == IMAGE_TOKENS:
            places = [mask.nonzero() for mask in examples.masks("image", what)]
            if len(set(map(len, places))) > 1:
                raise InputError("effects by image token can be averaged only over photos with as many tokens")
            masks = [at == torch.arange(len(each.ids), device="cpu") for at, each in zip(places, examples, strict=True)]
            return cls({"image token": range(len(places[0]))}, masks)
        given = examples.per_input(groups, what)
        if not any(isinstance(each, Mapping) for each in given):
            return cls({}, [mask[None] for mask in examples.masks(groups, what)])
        if not all(isinstance(each, Mapping) and each and each.keys() == given[0].keys() for each in given):
            raise InputError(f"{what} needs at least one name, and the same names for every input")
        named = {
            name: groups[name] if isinstance(groups, Mapping) else [one[name] for one in given] for name in given[0]
        }
        columns = [examples.masks(tokens, f"{what}[{name!r}]") for name, tokens in named.items()]
        return cls({"group": list(named)}, list(map(torch.stack, zip(*columns, strict=True))))


def chosen_layers(layers: int | Iterable[int] | None, n_layers: int) -> list[int]:
    """The layers that `layers=` stands for, in order. Negative ones count from the end."""
    given = list(range(n_layers) if layers is None else layers if isinstance(layers, Iterable) else [layers])
    if not given or not all(layer in range(-n_layers, n_layers) for layer in given):
        raise InputError(f"layers={layers}, but this model's layers are 0 to {n_layers - 1}")
    return sorted({int(layer) % n_layers for layer in given})


def indices(mask: Bool[Tensor, "pos"], trial: Trial) -> Int[Tensor, "token"]:
    """The masked tokens that can move a trial's metric."""
    return mask[: trial.stop].nonzero()[:, 0]


class Scan:
    """One metric over some examples."""

    def __init__(self, examples: Examples, metric: Any, *, exact: bool, progress: bool) -> None:
        self.examples, self.exact, self._progress = examples, exact, progress
        self.metrics = examples.per_input(metric, "metric")
        self._spans = examples.spans(self.metrics)

    def trial(self, number: int) -> Trial:
        example: Example = self.examples[number]
        return self.examples.trial(example, self.metrics[example.input], self._spans[number])

    @torch.no_grad()
    def run(
        self,
        measure: Callable[[int, Trial], Float[Tensor, "change"]],
        axes: Mapping[str, Sequence[Any]],
        title: str,
        about: str,
    ) -> Effects:
        """`measure` gives the effects on the example with this number, in the order of the flattened `axes`."""
        examples, rows, baselines, floors = self.examples, [], [], [0.0]
        for number in track(range(len(examples)), title, show=self._progress and len(examples) > 1):
            trial = self.trial(number)
            rows.append(measure(number, trial).view(*map(len, axes.values())))
            baselines.append(trial.baseline)
            if self.exact and trial.recording.hidden.dtype.itemsize < 4:
                floors.append(trial.jitter())
        labels = {getattr(each, "label", "the metric") for each in self.metrics}
        how = "exact" if self.exact else "linear estimate"
        return Effects(
            torch.stack(rows),
            {name: tuple(each) for name, each in axes.items()},
            torch.stack(baselines),
            title=title,
            about=" · ".join([about, how, *[f"mean of {len(rows)} examples"] * (len(rows) > 1)]),
            metric=labels.pop() if len(labels) == 1 else "the metric",
            photos=examples.photos,
            noise_floor=sum(each**2 for each in floors) ** 0.5 / len(rows),  # rounding averages out over examples
            **(self._photo() if "image token" in axes else {}),
        )

    def _photo(self) -> dict[str, Any]:
        examples, first = self.examples, self.examples[0]
        shown = examples.visuals(first)
        if len(set(examples.photos)) > 1 or len(shown) != 1 or shown[0].grid:  # a video's frames would overlap
            return {}
        boxes = examples.positions[first.input].boxes[first.row].cpu()[first.real][first.is_image]
        return {"image": shown[0].picture, "boxes": boxes}
