"""The one resumable runner, under `fit`, `evaluate`, `sweep` and `collect`."""

from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, Protocol

from ictlens.core.files import is_remembered, remember
from ictlens.core.processes import from_main, is_main, shared_out

RESUME_REMEDY = "write to another folder, or delete this one"
"""What to do when a folder holds a run that this one cannot continue."""


class Store[R](Protocol):
    """Where the results of numbered units of work are kept."""

    def has(self, number: int) -> bool:
        """Whether an earlier run finished this unit. Only the main process is asked."""

    def keep(self, number: int, result: R) -> None:
        """Take a unit's result. Every process gets every result, in order; only the main one may write it."""


def run[U, R](
    units: Sequence[U],
    work: Callable[[U], R],
    store: Store[R],
    what: str,
    *,
    progress: bool,
    photos: Callable[[U], int] = lambda _: 1,
) -> None:
    """Do the units that `store` lacks, shared among the processes, and hand it each result as it comes."""
    waiting = from_main(lambda: [number for number in range(len(units)) if not store.has(number)])
    results = shared_out(
        lambda at: work(units[at]), waiting, what, progress=progress, photos=lambda at: photos(units[at])
    )
    with closing(results):  # which ends the bar's line before an error is printed
        for number, result in zip(waiting, results, strict=True):
            store.keep(number, result)


class JsonStore:
    """Small results, each under its own key in a checkpoint folder. Without a folder they stay in memory."""

    def __init__(self, folder: Path | None, keys: Sequence[Any]) -> None:
        self._folder, self._keys, self._new = folder if is_main() else None, keys, dict[int, Any]()

    def has(self, number: int) -> bool:
        return is_remembered(self._folder, self._keys[number])

    def keep(self, number: int, result: Any) -> None:
        self._new[number] = result
        self._read(number)

    def results(self) -> list[Any]:
        """Every unit's result, in every process."""
        return from_main(lambda: list(map(self._read, range(len(self._keys)))))

    def _read(self, number: int) -> Any:
        return remember(self._folder, self._keys[number], lambda: self._new[number])
