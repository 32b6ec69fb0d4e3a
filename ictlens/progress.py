"""Progress bars with an estimate of the time left."""

import sys
from collections.abc import Collection, Iterable
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")


def track(items: Collection[T], what: str, *, show: bool) -> Iterable[T]:
    """`items`, one per photo, behind a bar on stderr. A log file gets an update every half minute."""
    live = sys.stderr.isatty() or "ipykernel" in sys.modules
    return tqdm(items, desc=what, unit="photo", disable=not show or not items, mininterval=0.1 if live else 30)
