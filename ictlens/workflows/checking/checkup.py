"""`check_model`: the trials, the memory plan and the forecast, as one report."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch

from ictlens.core.devices import without_tf32
from ictlens.core.errors import InputError, first_line
from ictlens.core.tables import Table
from ictlens.evaluation.memory import MemoryPlan
from ictlens.models.hooked import HookedLVLM
from ictlens.workflows.checking.forecast import forecast
from ictlens.workflows.checking.trials import Failure, Trials


class Outcome(NamedTuple):
    """One trial's result, with what it found or why it failed."""

    name: str
    status: Literal["ok", "FAILED", "not run"]
    detail: str

    def __str__(self) -> str:
        return f"{self.status:9}{self.name:11}{self.detail}"


@dataclass(frozen=True, repr=False)
class Checkup:
    """What `check_model` found."""

    outcomes: Sequence[Outcome]
    memory: str = ""
    """What fits in the device's memory."""
    seconds: Mapping[str, float] = field(default_factory=dict)
    """The forecast for each part of the paper's POPE experiment. It is empty if a trial failed."""

    @property
    def failures(self) -> list[Outcome]:
        """The trials that failed. The model has passed if there are none."""
        return [outcome for outcome in self.outcomes if outcome.status == "FAILED"]

    @property
    def outlook(self) -> str:
        """The memory plan and the forecast as text."""
        if not self.seconds:
            return self.memory
        parts = {**self.seconds, "in all": sum(self.seconds.values())}
        rows = [[name, _duration(each)] for name, each in parts.items()]
        table = Table("The paper's POPE table, estimated from a few photos", ["part", "time"], rows)
        return f"{self.memory}\n\n{table}\n`ictlens reproduce` also runs a second protocol, which about doubles this."

    def __repr__(self) -> str:
        return "\n".join([*map(str, self.outcomes), "", self.outlook]).rstrip()


def check_model(model: HookedLVLM, *, on_outcome: Callable[[Outcome], object] = lambda _: None) -> Checkup:
    """Test a loaded checkpoint against the bare model and on the sample photos, and say what a long run will need.

    `on_outcome` gets each trial's result as soon as it is known. The model must have no hooks on it.
    """
    trials, outcomes, memory = Trials(model), list[Outcome](), ""
    with suppress(InputError):  # a prompt that cannot be made is for the trials to report
        memory = str(MemoryPlan.of(model))
    with torch.no_grad(), without_tf32():
        for trial in (trials.numbers, trials.hooks, trials.padding, trials.engines, trials.precision, trials.answers):
            unusable = bool(outcomes) and outcomes[0].status != "ok"
            outcomes.append(Outcome(trial.__name__, "not run", "") if unusable else _outcome(trial))
            on_outcome(outcomes[-1])
        passed = all(outcome.status == "ok" for outcome in outcomes)
        return Checkup(outcomes, memory, forecast(model) if passed else {})


def _outcome(trial: Callable[[], str]) -> Outcome:
    try:
        return Outcome(trial.__name__, "ok", trial())
    except Failure as failure:
        return Outcome(trial.__name__, "FAILED", str(failure))
    except Exception as error:  # a broken checkpoint, or a device that is too small, can fail in any way
        return Outcome(trial.__name__, "FAILED", f"{type(error).__name__}: {first_line(error)}")


def _duration(seconds: float) -> str:
    return f"{seconds / 3600:.1f} hours" if seconds >= 5400 else f"{max(1, round(seconds / 60))} min"
