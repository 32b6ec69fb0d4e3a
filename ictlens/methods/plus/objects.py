"""The objects that a text names, and how sure `ict-plus` is that each is in the photo."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from ictlens.data.lexicon import Lexicon, Mention
from ictlens.tasks.pope import ask_about
from ictlens.tasks.yesno import PROMPTS

DOUBTED_BELOW = 0.75
"""A caption is steered away from an object whose confidence is below this."""

_DENIAL = re.compile(r"(\b(no|not|nor|neither|without)\b|n['\u2019]t\b)[^.!?;:\n]*$", re.IGNORECASE)
_lexicon = cache(Lexicon.load)


@dataclass(frozen=True)
class NamedObject:
    """A word of a reply, from character `start` to `end`, and the probability that such a thing is in the photo."""

    word: str
    start: int
    end: int
    confidence: float


@dataclass(frozen=True)
class Said:
    """A reply."""

    text: str
    p_yes: float | None = None
    """P(yes) / (P(yes) + P(no)) at its first token, if it begins with yes or no."""
    objects: tuple[NamedObject, ...] = ()
    """The objects that it names, with `ict-plus`'s confidence that each is there."""

    def __str__(self) -> str:
        text = self.text
        for each in reversed(self.objects):
            text = f"{text[: each.end]} [{each.confidence:.0%}]{text[each.end :]}"
        return text if self.p_yes is None else f"{text}  (P(yes) = {self.p_yes:.1%})"


def probability(log_odds: float) -> float:
    return (1 + math.tanh(log_odds / 2)) / 2


def claims(text: str) -> Iterator[Mention]:
    """The mentions of COCO's objects that say that one is there. "Orange" is taken for the colour.

    >>> [mention.word for mention in claims("Two men hold an orange kite. There are no dogs or cats.")]
    ['man', 'kite']
    """
    for mention in _lexicon().find(text):
        if text[mention.start : mention.end].lower() != "orange" and not _DENIAL.search(text, 0, mention.start):
            yield mention


def classes_in(text: str) -> frozenset[str]:
    return frozenset(_lexicon().mentions(text))


def question_about(word: str) -> str:
    return ask_about(word) + PROMPTS["yes-no"]
