"""The one exception that means "fix your input"."""


class InputError(ValueError):
    """A file, argument or model that ictlens cannot use. The message names the cause."""


def first_line(error: BaseException) -> str:
    """The opening line of another library's error, for quoting in one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
