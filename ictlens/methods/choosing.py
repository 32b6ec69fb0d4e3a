"""From what a user asks for to the methods that are run."""

import os
import re
from collections.abc import Iterable
from dataclasses import replace
from itertools import product
from typing import Any

from ictlens.core.errors import InputError
from ictlens.core.interventions import Intervention
from ictlens.core.shift import Shift
from ictlens.methods.ict.fit import ICT
from ictlens.methods.method import Method
from ictlens.methods.registry import Entry, Grid, as_entry, entries, named

type Fit = ICT
"""What `steering=` takes."""

WITH_STEERING = ("plain", "ict", "ict-image", "ict-object", "yes-bias", "random-shift")

_SHIFT_ALPHAS = (-1, 0, 0.5, 1, 2, 4)


def resolve(wanted: Any, steering: Fit | None, *, seed: int) -> tuple[list[Method], Fit | None]:
    """The methods that names, a fit or `Method`s stand for, and the fit that they use."""
    wanted = list(wanted or []) if isinstance(wanted, list | tuple | None) else [wanted]
    fits = dict.fromkeys([*filter(None, [_fit(steering)]), *(each for each in wanted if isinstance(each, ICT))])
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
    if taken := [method.name for method in methods if method.name.lower() == "plain" and method.shift is not None]:
        raise InputError(f"{taken[0]!r} names the unsteered model, which all are compared with; rename the method")
    return methods, steering


def _fit(steering: Any) -> Fit | None:
    if not isinstance(steering, ICT | str | os.PathLike | None):
        raise InputError(f"steering= takes a fit; give a {type(steering).__name__} as a method: Method(name, ...)")
    return ICT.given(steering) if steering else None


def learned(steering: Fit, *, transfer: bool = False) -> list[str]:
    """The names of the methods that a fit can serve, the best first."""
    own = ["ict-plus"] * bool(steering.plus) + ["look-again"] * bool(steering.look)
    return [*dict.fromkeys(["+".join(own), *own]), "ict"] if own and not transfer else ["ict"]


def judge(steering: Fit | None, *, transfer: bool) -> Intervention | None:
    """The fit's `ict-plus`, which gives each named object a confidence; None if it has none or is transferred."""
    return steering.plus if steering and not transfer else None


def swept(target: Any, steering: Fit | None, chosen: Grid, *, seed: int) -> tuple[list[Method], Fit | None]:
    """A method for each point of a grid, and the fit that they use. What `chosen` leaves out is the method's own.

    Of methods that are joined by `+`, the first is swept.
    """
    if target is None or isinstance(target, ICT):
        target, steering = "ict", target or steering
    steering, name = _fit(steering), getattr(target, "__name__", "method" if callable(target) else "shift").strip("<>_")
    entry, *joined = entries(target) if isinstance(target, str) else [as_entry(name, target)]
    beside = [each(steering=steering, seed=seed) for each in joined]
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
    methods, points = dict[str, Method](), dict[str, Any]()
    for values in product(*grid.values()):
        method = entry(settings := dict(zip(grid, values, strict=True)), steering=steering, seed=seed)
        method = sum(beside, method)
        shown = {name: method.details.get(name) if value is None else value for name, value in settings.items()}
        marks = {"swept": True, "swept_method": method.name, "swept_over": ",".join(grid)}
        name = _point_name(method.name, shown.items())
        if points.setdefault(name, shown) != shown:
            raise InputError(f"the settings {points[name]} and {shown} would both be called {name!r}; drop one")
        methods[name] = replace(method, name=name, details={**method.details, **shown, **marks})
    return list(methods.values()), steering


def _point_name(method: str, settings: Iterable[tuple[str, Any]]) -> str:
    point = ",".join(f"{name}={value:g}" if isinstance(value, float) else f"{name}={value}" for name, value in settings)
    point = re.sub(r"[^\w .,=+-]", "", point)  # it also names a file
    return point if method == "ict" else f"{method} {point}"
