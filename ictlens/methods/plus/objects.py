"""The objects that a text names, and how sure `ict-plus` is that each is in the photo."""

import math
import re
from dataclasses import dataclass
from functools import cache

from ictlens.core.images import Box
from ictlens.data.lexicon import Lexicon, Mention
from ictlens.data.nouns import things

DOUBTED_BELOW = 0.75
"""One of COCO's objects is taken out of a description if its confidence is below this."""
OTHERS_DOUBTED_BELOW = 0.5
"""The same for any other thing. It is lower, since the word may name nothing that could be seen."""

_DENIAL = re.compile(r"(\b(no|not|nor|neither|without)\b|n['\u2019]t\b)[^.!?;:\n]*$", re.IGNORECASE)
_lexicon = cache(Lexicon.load)


@dataclass(frozen=True)
class NamedObject:
    """A word of a reply, from character `start` to `end`, and the probability that such a thing is in the photo."""

    word: str
    start: int
    end: int
    confidence: float
    window: Box | None = None
    """The part of the photo in which it was looked for again, in pixels."""


@dataclass(frozen=True)
class Said:
    """A reply."""

    text: str
    p_yes: float | None = None
    """P(yes) / (P(yes) + P(no)) at its first token, if it begins with yes or no."""
    objects: tuple[NamedObject, ...] = ()
    """The objects that it names, with `ict-plus`'s confidence that each is there."""
    window: Box | None = None
    """The part of the photo that was looked at again for a yes or no, in pixels."""
    draft: Said | None = None
    """What the model first wrote, if doubted things were then taken out."""

    def __str__(self) -> str:
        text = self.text
        for each in reversed(self.objects):
            text = f"{text[: each.end]} [{each.confidence:.0%}]{text[each.end :]}"
        if self.p_yes is None:
            return text
        where = f", after a second look at {tuple(map(round, self.window))}" if self.window else ""
        return f"{text}  (P(yes) = {self.p_yes:.1%}{where})"


def probability(log_odds: float) -> float:
    return (1 + math.tanh(log_odds / 2)) / 2


def claims(text: str) -> list[Mention]:
    """The mentions that say that a thing is there, in order. "Orange" is taken for the colour.

    COCO's objects count wherever they stand, and any other thing from where the text brings it up.

    >>> [each.word for each in claims("Two men hold an orange kite by a lamp. The lamp is on. There are no dogs.")]
    ['man', 'kite', 'lamp', 'lamp']
    """
    listed, brought_up = _lexicon().find(text), list(things(text))
    others = Lexicon({each.word: each.word for each in brought_up if not any(_overlap(each, it) for it in listed)})
    found = listed + [each for each in others.find(text) if not any(_overlap(each, it) for it in listed)]
    return [
        each._replace(word="person") if each.word == "people" else each
        for each in sorted(found, key=lambda each: each.start)
        if text[each.start : each.end].lower() != "orange" and not _DENIAL.search(text, 0, each.start)
    ]


def is_doubted(word: str, confidence: float) -> bool:
    """Whether a thing of this name and confidence is taken out of a description."""
    return confidence < (DOUBTED_BELOW if word in _lexicon().classes else OTHERS_DOUBTED_BELOW)


def _overlap(one: Mention, other: Mention) -> bool:
    return one.start < other.end and other.start < one.end
