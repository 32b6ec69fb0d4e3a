"""Methods by name: ictlens's own, those of installed packages, and those in a user's file."""

import inspect
import runpy
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, reduce
from importlib import import_module
from importlib.metadata import entry_points
from operator import add
from pathlib import Path
from typing import Any

from ictlens.core.errors import InputError, first_line
from ictlens.methods.method import Method

ENTRY_POINTS = "ictlens.methods"

_BUILT_IN = (
    "baselines",
    "ict.variants",
    "plus.method",
    "look_again.method",
    "vicrop",
    "vcd",
    "opera",
    "pai",
    "vista",
    "tiled",
)
_CONTEXT = ("steering", "seed")

type Grid = Mapping[str, Sequence[Any]]
"""The values to try for each setting."""


@dataclass(frozen=True)
class Entry:
    """A function that makes a method from its settings, and the values of them that a sweep tries."""

    name: str
    build: Callable[..., Any]
    grid: Grid | Callable[[Any, Grid], Grid] = frozendict()
    """A function gets the fit, and the part of the grid that the user chose."""

    @property
    def has_settings(self) -> bool:
        return any(name not in _CONTEXT for name in inspect.signature(self.build).parameters)

    def __call__(self, settings: Mapping[str, Any] = frozendict(), **context: Any) -> Method:
        """The method. Of the `context` (`steering` and `seed`), the function gets what it has parameters for."""
        parameters = inspect.signature(self.build).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        if unknown := [name for name in settings if not (takes_any or name in parameters) or name in _CONTEXT]:
            known = ", ".join(name for name in parameters if name not in _CONTEXT) or "none"
            raise InputError(f"method {self.name!r} has no setting {unknown[0]!r}; its settings are: {known}")
        given = {name: value for name, value in context.items() if name in parameters and value is not None}
        for name, each in parameters.items():
            if each.default is each.empty and name not in {*given, *settings} and each.kind is not each.VAR_KEYWORD:
                lacking = "fitted steering; pass steering= (--steering)" if name == "steering" else f"a default {name}"
                raise InputError(f"method {self.name!r} needs {lacking}")
        made = self.build(**given, **settings)
        if made is None:
            raise InputError(f"method {self.name!r} returned None; return a Method, a Shift or a list of hooks")
        return made if isinstance(made, Method) else Method(self.name, made)


_ENTRIES: dict[str, Entry] = {}


def register[F: Callable[..., Any]](
    name: str, *, grid: Grid | Callable[[Any, Grid], Grid] = frozendict()
) -> Callable[[F], F]:
    """A decorator that gives a name to a function from settings to a `Method`.

    Its keyword parameters are the method's settings, and `grid` holds the values that `sweep` tries. A parameter
    called `steering` gets the fit, and one called `seed` the run's seed.
    """

    def decorate(build: F) -> F:
        if not _is_ours(build) and name.lower() in _built_in():
            raise InputError(f"{name!r} is the name of one of ictlens's own methods; choose another")
        _ENTRIES[name.lower()] = vars(build)["entry"] = Entry(name, build, grid)
        return build

    return decorate


def _is_ours(build: Callable[..., Any]) -> bool:
    return build.__module__.startswith("ictlens.")


@cache
def _built_in() -> frozenset[str]:
    for module in _BUILT_IN:
        import_module(f"ictlens.methods.{module}")
    return frozenset(name for name, entry in _ENTRIES.items() if _is_ours(entry.build))


def names() -> list[str]:
    """The names of ictlens's own methods and of those that were registered since."""
    _built_in()
    return sorted(_ENTRIES)


def as_entry(name: str, found: Any) -> Entry:
    """An entry for a `Method`, for anything that a `Method` takes, or for a function from settings to either.

    A function whose one parameter is called `example` builds hooks for each input, and so has no settings.
    """
    if callable(found) and list(inspect.signature(found).parameters) != ["example"]:
        return getattr(found, "entry", None) or Entry(name, found)
    return Entry(name, lambda: found)


def find(name: str) -> Entry:
    """The entry that one name stands for: a registered name, a package's entry point, or `file.py:name`."""
    file, _, attribute = name.strip().rpartition(":")
    if file.lower().endswith(".py"):
        return as_entry(attribute, _from_file(Path(file), attribute))
    key = name.strip().lower()
    if key in _built_in() or key in _ENTRIES:
        return _ENTRIES[key]
    installed = {each.name.lower(): each for each in entry_points(group=ENTRY_POINTS)}
    if key not in installed:
        raise InputError(
            f"unknown method {name!r}; choose from {', '.join(sorted({*_ENTRIES, *installed}))}, "
            f"join some as in ict+vcd, or give my_file.py:name"
        )
    with _running(f"method {key!r} ({installed[key].value})"):
        return as_entry(key, installed[key].load())


def entries(name: str) -> list[Entry]:
    """The entries that a name, or several joined by `+`, stand for."""
    file, _, attribute = name.strip().rpartition(":")
    return list(map(find, [name] if Path(file).is_file() and "+" not in attribute else name.split("+")))


def named(name: str, **context: Any) -> Method:
    """The method that a name, or several joined by `+`, stand for."""
    return reduce(add, (entry(**context) for entry in entries(name)))


@contextmanager
def _running(what: object) -> Iterator[None]:
    """Turn an error in a user's code into an `InputError` that names it."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{what}: cannot be run ({type(error).__name__}: {first_line(error)})") from error


def _from_file(file: Path, attribute: str) -> Any:
    if not file.is_file():
        raise InputError(f"{file}: no such file")
    sys.path.insert(0, folder := str(file.resolve().parent))  # it may import its neighbours, as under `python`
    try:
        with _running(file):
            defined = runpy.run_path(str(file), run_name=file.stem)
    finally:
        sys.path.remove(folder)
    if attribute not in defined:
        raise InputError(f"{file}: defines no {attribute!r}")
    return defined[attribute]
