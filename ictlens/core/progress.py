"""Progress bars with an estimate of the time left."""

import sys
from collections.abc import Collection, Iterator

from tqdm import tqdm


def bar(photos: int, what: str, *, show: bool) -> tqdm:
    """A bar on stderr. A log file gets an update every half minute."""
    live = sys.stderr.isatty() or "ipykernel" in sys.modules
    return tqdm(total=photos, desc=what, unit="photo", disable=not show or not photos, mininterval=0.1 if live else 30)


def track[T](items: Collection[T], what: str, *, show: bool) -> Iterator[T]:
    """`items`, one per photo, behind a bar."""
    with bar(len(items), what, show=show) as done:
        for item in items:
            yield item
            done.update()
