"""A model's reply, how long it may be, and whether it says yes or no."""

import re
import unicodedata
from dataclasses import dataclass

_YES_OR_NO = re.compile(r"\b(yes|no)\b", re.IGNORECASE)


@dataclass(frozen=True)
class Answer:
    """A model's reply."""

    text: str
    margin: float | None = None
    """log P(yes) - log P(no) at its first token, where that is known and of use."""


@dataclass(frozen=True)
class Task:
    """How a kind of item is answered."""

    max_new_tokens: int
    yes_no: bool = False
    """Whether to note the yes/no margin, and stop at the first yes or no."""
    noise_step: int = 500
    """How much noise VCD uses on it."""


def parse_answer(text: str) -> bool | None:
    """What a reply says: its first whole word that is yes or no, in any letter case; None if it has neither.

    >>> [parse_answer(text) for text in ("YES!", "There is no cat.", "A snowboard, I know.", "")]
    [True, False, None, None]
    """
    match = _YES_OR_NO.search(unicodedata.normalize("NFC", text))
    return match[1].lower() == "yes" if match else None
