"""Following replies while they are being written, whatever writes them."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar

WATCHER: ContextVar[Callable[[Sequence[int], float | None], None] | None] = ContextVar("watcher", default=None)
"""It gets a reply's tokens so far and its yes/no margin, after each step. An error from it ends the decoding."""


def tell(tokens: Sequence[int], margin: float | None = None) -> None:
    """Show the reply so far to the watcher, if there is one."""
    if watcher := WATCHER.get():
        watcher(tuple(tokens), margin)
