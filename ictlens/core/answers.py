"""A model's reply, how long it may be, which part of it is the answer, and whether that says yes or no."""

import re
import unicodedata
from dataclasses import dataclass

_YES_OR_NO = re.compile(r"\b(yes|no)\b", re.IGNORECASE)
_THINK_TAG = re.compile(r"<(/?)think(?:ing)?>", re.IGNORECASE)
_ANSWER_TAG = re.compile(r"</?answer>", re.IGNORECASE)

type Window = tuple[float, ...]
"""A part of a photo: x0, y0, x1, y1, as shares of its width and height."""


@dataclass(frozen=True)
class Answer:
    """A model's reply."""

    text: str
    margin: float | None = None
    """log P(yes) - log P(no) at its first token, where that is known and of use."""
    log_prob: float | None = None
    """Its tokens' mean log-probability, from the plain engine. It shows a changed hook where the text may not."""
    window: Window | None = None
    """The part of the photo that was looked at a second time for it, if one was."""
    checks: tuple[Checked, ...] = ()
    """For a description that was checked, the things that its draft named."""
    draft: str | None = None
    """What the model first wrote, if doubted things were then taken out."""
    encodes: float | None = None
    """In `evaluate`, how many views of its photo the method encoded for all the benchmark's questions together."""

    @property
    def windows(self) -> set[Window]:
        """Every part of the photo that was looked at for it."""
        return {each for each in (self.window, *(check.window for check in self.checks)) if each}


@dataclass(frozen=True)
class Checked:
    """The verdict on whether a thing is in the photo."""

    name: str
    margin: float
    """The log-odds that it is there."""
    window: Window | None = None


@dataclass(frozen=True)
class Task:
    """How a kind of item is answered."""

    max_new_tokens: int
    yes_no: bool = False
    """Whether to note the yes/no margin, and stop at the first yes or no."""
    noise_step: int = 500
    """How much noise VCD uses on it."""

    @property
    def expected_tokens(self) -> int:
        """How many tokens of each reply to plan memory for. A yes or no seldom needs a second."""
        return 0 if self.yes_no else self.max_new_tokens - 1


def has_thinking(text: str) -> bool:
    """Whether a reply has a `<think>` block, or either end of one."""
    return _THINK_TAG.search(text) is not None


def is_thinking(text: str) -> bool:
    """Whether a reply, or a prompt, ends inside a `<think>` block."""
    return _THINK_TAG.findall(text)[-1:] == [""]


def after_thinking(text: str) -> str:
    """The part of a reply that is scored: what follows its last `</think>`, or all of it if it has no such block.

    It is empty while a block is open. The opening tag may be missing, since some chat templates write it.

    >>> [after_thinking(text) for text in ("<think>No?</think> Yes", "No?</think> Yes", "<think>No", "No")]
    ['Yes', 'Yes', '', 'No']
    """
    if not has_thinking(text):
        return text
    return "" if is_thinking(text) else _ANSWER_TAG.sub("", _THINK_TAG.split(text)[-1]).strip()


def parse_answer(text: str) -> bool | None:
    """The first whole word after any `<think>` block that is yes or no, in any letter case; None if there is none.

    >>> [parse_answer(text) for text in ("YES!", "There is no cat.", "A snowboard, I know.", "<think>No")]
    [True, False, None, None]
    """
    match = _YES_OR_NO.search(unicodedata.normalize("NFC", after_thinking(text)))
    return match[1].lower() == "yes" if match else None
