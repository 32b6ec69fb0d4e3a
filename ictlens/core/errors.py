"""The one exception that means "fix your input"."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeAliasType, get_args

lazy from huggingface_hub import errors


class InputError(ValueError):
    """A file, argument or model that ictlens cannot use. The message names the cause."""


def check_choice(name: str, value: object, choices: TypeAliasType) -> None:
    """Refuse a value that is not among those of a `type ... = Literal[...]`."""
    if value not in (allowed := get_args(choices.__value__)):
        raise InputError(f"{name}={value!r}; choose from {', '.join(allowed)}")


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
        raise InputError(f"cannot load {name}: {_hub_trouble(error) or first_line(error)}") from error


def _hub_trouble(error: BaseException | None) -> str | None:
    """What the hub's client ran into. transformers reports several of these as a failed connection."""
    chain = []
    while error:
        chain.append(error)
        error = error.__cause__
    causes: dict[type[Exception], str] = {
        errors.GatedRepoError: "it is gated; accept its terms on its hub page, then run `hf auth login`",
        errors.RepositoryNotFoundError: "no such folder or hub model; check the spelling, or log in if it is private",
        errors.HFValidationError: "no such folder, and a hub id has the form owner/name",
    }
    if cause := next((text for kind, text in causes.items() for each in chain if isinstance(each, kind)), None):
        return cause
    if any(isinstance(each, errors.LocalEntryNotFoundError) for each in chain):
        refusals = (each.response.status_code for each in chain if isinstance(each, errors.HfHubHTTPError))
        if status := next(refusals, None):
            return f"the hub refused it (HTTP {status}); check the spelling, and that you may use it"
        return "it has not been downloaded, and the hub cannot be reached; connect, or give a folder"
    return None
