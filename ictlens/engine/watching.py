"""Following replies while they are being written, whatever writes them."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar

from ictlens.core.answers import Answer

WATCHER: ContextVar[Callable[[Sequence[int], float | None], None] | None] = ContextVar("watcher", default=None)
"""It gets a reply's tokens so far and its yes/no margin, after each step. An error from it ends the decoding."""

FIRST_ANSWERS: ContextVar[Callable[[Answer], None] | None] = ContextVar("first_answers", default=None)
"""It gets an answer that a second look may yet change, and the same again once it has the window of that look."""


def tell(tokens: Sequence[int], margin: float | None = None) -> None:
    """Show the reply so far to the watcher, if there is one."""
    if watcher := WATCHER.get():
        watcher(tuple(tokens), margin)


def tell_first(answer: Answer) -> None:
    """Show a first answer to whoever waits for one."""
    if watcher := FIRST_ANSWERS.get():
        watcher(answer)
