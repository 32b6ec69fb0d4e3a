"""From what a user asks for to the methods that are run."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import product
from typing import Any

from ictlens.core.errors import InputError
from ictlens.core.interventions import Intervention
from ictlens.core.shift import Shift
from ictlens.methods.ict.fit import ICT
from ictlens.methods.method import Method
from ictlens.methods.registry import Entry, Grid, as_entry, find, named

type Fit = ICT
"""What `steering=` takes."""

WITH_STEERING = ("plain", "ict", "ict-image", "ict-object", "yes-bias", "random-shift")

_SHIFT_ALPHAS = (-1, 0, 0.5, 1, 2, 4)


def resolve(wanted: Any, steering: Fit | None, *, seed: int) -> tuple[list[Method], Fit | None]:
    """The methods that names, a fit or `Method`s stand for, and the fit that they use."""
    wanted = list(wanted or []) if isinstance(wanted, list | tuple | None) else [wanted]
    fits = dict.fromkeys(
        [*filter(None, [steering and ICT.given(steering)]), *(x for x in wanted if isinstance(x, ICT))]
    )
    if len(fits) > 1:
        raise InputError("give one ICT per evaluation; for other settings add Method(name, ict.shift(...))")
    steering, methods = next(iter(fits), None), []
    wanted = ["ict" if isinstance(each, ICT) else each for each in wanted or (WITH_STEERING if steering else ["plain"])]
    if not all(isinstance(each, str | Method) for each in wanted):
        raise InputError("a method is a name, an ICT, or Method(name, shift) or Method(name, fwd_hooks)")
    for each in {each.strip().lower() if isinstance(each, str) else each: each for each in wanted}.values():
        methods.append(named(each, steering=steering, seed=seed) if isinstance(each, str) else each)
    if len({method.name.lower() for method in methods}) < len(methods):
        raise InputError("two methods have the same name")
    return methods, steering


def learned(steering: Fit, *, transfer: bool = False) -> list[str]:
    """The names of the methods that a fit can serve, the best first."""
    return ["ict-plus", "ict"] if steering.plus and not transfer else ["ict"]


def judge(steering: Fit | None, *, transfer: bool) -> Intervention | None:
    """What gives the objects in a reply their confidence, if the fit has anything that can."""
    return steering.plus if steering and not transfer else None


def swept(target: Any, steering: Fit | None, chosen: Grid, *, seed: int) -> tuple[list[Method], Fit | None]:
    """A method for each point of a grid, and the fit that they use. What `chosen` leaves out is the method's own."""
    if target is None or isinstance(target, ICT):
        target, steering = "ict", target or steering
    entry = find(target) if isinstance(target, str) else as_entry(getattr(target, "__name__", "shift"), target)
    base = None if entry.has_settings else entry(steering=steering, seed=seed)
    if base and isinstance(base.shift, Shift):
        entry = Entry(base.name, lambda alpha=1: replace(base, shift=alpha * base.shift), {"alpha": _SHIFT_ALPHAS})
    if callable(entry.grid) and steering is None:
        raise InputError(f"method {entry.name!r} needs fitted steering; pass steering= (--steering)")
    grid = {**(entry.grid(steering, chosen) if callable(entry.grid) else entry.grid), **chosen}
    if not grid:
        raise InputError(
            f"{entry.name!r} has no settings to sweep; give grid=, and a function from settings to a Method"
        )
    methods: dict[str, Method] = {}
    for values in product(*grid.values()):
        method = entry(settings := dict(zip(grid, values, strict=True)), steering=steering, seed=seed)
        shown = {name: method.details.get(name) if value is None else value for name, value in settings.items()}
        marks = {"swept": True, "swept_method": method.name, "swept_over": ",".join(grid)}
        name = _point_name(method.name, shown.items())
        methods[name] = replace(method, name=name, details={**method.details, **shown, **marks})
    return list(methods.values()), steering


def _point_name(method: str, settings: Iterable[tuple[str, Any]]) -> str:
    point = ",".join(f"{name}={value:g}" if isinstance(value, float) else f"{name}={value}" for name, value in settings)
    return point if method == "ict" else f"{method} {point}"
