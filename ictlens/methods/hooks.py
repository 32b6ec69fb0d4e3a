"""Any hook list, or any function that builds one, as an intervention."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

from ictlens.core.answers import Answer
from ictlens.core.errors import InputError
from ictlens.core.interventions import FittedHook, FwdHooks, Host, Intervention, provenance_of
from ictlens.core.provenance import Provenance
from ictlens.core.shift import AddShift, Shift, ShiftHook
from ictlens.engine.reply import Check
lazy from ictlens.engine.example import Example
lazy from ictlens.engine.plain import hooks_for

type Checker = Callable[[Example], Check | None]


@dataclass(frozen=True, eq=False)
class Hooks:
    """Hook lists, functions from an `Example` to one, and other interventions, which all act together."""

    parts: tuple[Any, ...]
    checker: Checker | None = None

    @property
    def _listed(self) -> FwdHooks:
        return [hook for part in self.parts if isinstance(part, list) for hook in part]

    @property
    def _sources(self) -> list[Any]:
        """The interventions among its parts, and those behind the fitted hooks in its lists."""
        fitted = [function.source for _, function in self._listed if isinstance(function, FittedHook)]
        own = [part for part in self.parts if hasattr(part, "hooks")]
        return list({id(each): each for each in (*own, *fitted)}.values())

    @property
    def provenance(self) -> Provenance:
        return reduce(Provenance.joined, map(made_from, self._sources), Provenance())

    def check(self, host: Host) -> None:
        """Refuse a model that a fitted part was not made for, or that lacks a hook point."""
        for source in self._sources:
            if hasattr(source, "check"):
                source.check(host)
        for name, _ in self._listed:
            host.select(name)

    def transferred(self) -> Hooks:
        """The same, with its shifts accepted by any model of their shape."""

        def moved(each: Any) -> Any:
            if isinstance(each, list):
                return [(name, transferred(function)) for name, function in each]
            return (lambda example: transferred(as_intervention(each(example)))) if _builds(each) else transferred(each)

        return replace(self, parts=tuple(map(moved, self.parts)))

    def hooks(self) -> FwdHooks:
        """All its hooks, unless some are built for each input."""
        if any(map(_builds, self.parts)):
            raise InputError("this method builds its hooks for each input; use ask or evaluate")
        return [hook for part in self.parts for hook in (part if isinstance(part, list) else part.hooks())]

    def hooks_for(self, example: Example) -> FwdHooks:
        """All its hooks for one input."""
        hooks: FwdHooks = []
        for part in self.parts:
            if _builds(part):
                example.scene.path.accept(part := as_intervention(part(example)))
            hooks += part if isinstance(part, list) else hooks_for(part, example)
        return hooks

    def check_for(self, example: Example) -> Check | None:
        """The first check that any of its parts has for this input."""
        checkers = [self.checker, *(getattr(part, "check_for", None) for part in self.parts)]
        return next((check for checker in checkers if checker and (check := checker(example))), None)

    def revised(self, example: Example, answer: Answer) -> Answer:
        """A finished reply, after each part that revises replies has had its turn."""
        for part in self.parts:
            answer = part.revised(example, answer) if hasattr(part, "revised") else answer
        return answer


def made_from(given: Any) -> Provenance:
    """An intervention's or a decoder's provenance, with the photos that it lists as `seen`."""
    own = provenance_of(given)
    return replace(own, photos=own.photos | frozenset(getattr(given, "seen", ())))


def transferred(given: Any) -> Any:
    """An intervention or a hook function that any model of the right shape accepts."""
    return given.transferred() if hasattr(given, "transferred") else given


def randomised(given: Intervention | None, *, seed: int) -> Intervention | None:
    """A control: only the shifts that it adds or projects out, each in random directions. None if it has none."""
    if isinstance(given, Shift):
        return given.randomised(seed=seed)
    hooks = _shift_hooks(given)
    sources = dict.fromkeys(function.source for _, function in hooks)
    random = {shift: shift.randomised(seed=seed + number) for number, shift in enumerate(sources)}
    return as_intervention([(name, function.along(random[function.source])) for name, function in hooks])


def _shift_hooks(given: Any) -> list[tuple[Any, ShiftHook]]:
    if isinstance(given, Hooks):
        return [hook for part in given.parts for hook in _shift_hooks(part)]
    hooks = given.hooks() if isinstance(given, Shift) else given if isinstance(given, list) else []
    return [(name, function) for name, function in hooks if isinstance(function, ShiftHook)]


def _builds(part: Any) -> bool:
    return callable(part) and not hasattr(part, "hooks")


def as_intervention(given: Any) -> Intervention | None:
    """What a user gave as a method's hooks, in the form that the engines take."""
    if hasattr(given, "as_intervention"):  # a fit
        return given.as_intervention()
    if given is None or (hasattr(given, "hooks") and type(given).__hash__ is not None):
        return given
    if callable(given) or hasattr(given, "hooks"):
        return Hooks((given,))
    hooks = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(each, tuple | list) and len(each) == 2 and callable(each[1]) for each in hooks):
        raise InputError("a method takes a Shift, a list of (hook name, function) pairs, or a function that builds one")
    if hooks and all(isinstance(function, AddShift) and function.source is hooks[0][1].source for _, function in hooks):
        shift = hooks[0][1].source
        if [(name, each.layer) for name, each in hooks] == [(name, each.layer) for name, each in shift.hooks()]:
            return shift  # which gets its random control, and can share a prefix
    return Hooks((hooks,)) if hooks else None
