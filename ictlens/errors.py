"""The one exception that means "fix your input"."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """A file, argument or model that ictlens cannot use. The message names the cause."""


def first_line(error: BaseException) -> str:
    """The opening line of another library's error, for quoting in one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Turn the many ways in which a download or a checkpoint can fail into one line."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"cannot load {name}: {first_line(error)}") from error
