"""The parts of the explorer's view. Each is made by a step, and knows which controls it was made for.

A step reads the controls through a `Reading`, which notes what it read. So no list of dependencies can go out of date,
and the page shows a part only while those controls stand as they did.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from ictlens.core.errors import InputError, first_line
from ictlens.viz.explorer.controls import Controls, as_json


class Superseded(BaseException):
    """Ends a step whose controls have changed. It is no error, so a method's own `except Exception` lets it pass."""


class Made(NamedTuple):
    """What a step gives."""

    value: Any = None
    """For the page, as JSON."""
    code: str = ""
    """The Python that makes the same."""
    result: Any = None
    """For other steps, and for the user's own Python."""


@dataclass(frozen=True)
class Part:
    """A step's outcome, or its progress so far."""

    read: Mapping[str, Any]
    state: Literal["working", "done", "failed"]
    made: Made = field(default_factory=Made)
    error: Exception | None = None

    def belongs_to(self, controls: Controls) -> bool:
        return all(getattr(controls, name) == value for name, value in self.read.items())

    @property
    def result(self) -> Any:
        """What the step made for Python. If it failed, its error is raised."""
        if self.error:
            raise self.error
        return self.made.result

    def as_json(self) -> dict[str, Any]:
        error = self.error and explained(self.error)
        return {"for": as_json(self.read), "state": self.state, "value": self.made.value, "error": error}


def explained(error: Exception) -> str:
    """An error in one line."""
    return str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {first_line(error)}"


class Reading:
    """The controls and the earlier parts, as one step sees them."""

    def __init__(self, controls: Controls, parts: Mapping[str, Part], report: Callable[[Part], None]) -> None:
        self._controls, self._parts, self._report = controls, parts, report
        self._read: dict[str, Any] = {}

    def __getattr__(self, control: str) -> Any:
        return self._read.setdefault(control, getattr(self._controls, control))

    @property
    def request(self) -> object:
        """The same object for all steps until the next change."""
        return self._controls

    def part(self, name: str) -> Part:
        """An earlier part. What is made from it depends on its controls too."""
        self._read |= self._parts[name].read
        return self._parts[name]

    def progress(self, value: Any = None) -> None:
        """Show what there is so far, if anything. It raises `Superseded` if the step is no longer the one to do."""
        self._report(Part(dict(self._read), "working", Made(value)))

    def run(self, step: Step) -> Part:
        try:
            made = step(self)
        except Exception as error:
            return Part(dict(self._read), "failed", error=error)
        return Part(dict(self._read), "done", made)


type Step = Callable[[Reading], Made]
