"""The things that a description brings up, whatever they are called. It reads English by a few rules of grammar."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

from ictlens.data.english import (
    ADJECTIVES,
    AMOUNTS,
    GRAMMAR,
    NO_THINGS,
    ONE,
    PICTURES,
    SEVERAL,
    WORD,
    is_participle,
    singular,
)
from ictlens.data.lexicon import Mention

_ABSTRACT = re.compile(
    r"(?!television|station|mansion|ambulance|appliance|monument|instrument|pavement|ornament|garment|harness|.*fly$)"
    r"(.{3,}(tion|sion|ness|ity|ment|ance|ence|ism|ful|ous|ive|ly)|.*\d.*)"
)
_PLURAL = re.compile(r".{2,}[^siu]s|people|men|women|children")


def things(text: str) -> Iterator[Mention]:
    """Each thing that the text introduces with "a", a number or a word such as "several", without its adjectives.

    >>> text = "A tall, thin lamp stands on a red and white rug, with two license plates and a sense of calm."
    >>> [thing.word for thing in things(text)]
    ['lamp', 'rug', 'license plate']
    >>> [thing.word for thing in things("We see a pair of gloves hanging from a building in the background.")]
    ['glove', 'building']
    """
    spans = list(WORD.finditer(text))
    words = [span[0].lower() for span in spans]
    gaps = [text[before.end() : after.start()].strip(" *") for before, after in pairwise(spans)]
    for at, word in enumerate(words):
        counted = word == "of" and at and words[at - 1] in AMOUNTS
        if not (counted or word in ONE or word in SEVERAL):
            continue
        name = _name(words, gaps, at + 1, several=word not in ONE)
        if name and (thing := _singular([words[each] for each in name])):
            yield Mention(thing, thing, spans[name[0]].start(), spans[name[-1]].end())


def _name(words: Sequence[str], gaps: Sequence[str], start: int, *, several: bool) -> list[int]:
    """The places of the last two nouns of the phrase that begins at `start`."""
    nouns: list[int] = []
    for at in range(start, len(words)):
        word, describing = words[at], not nouns and at > start
        if gaps[at - 1] not in (("", ",") if describing else ("",)):
            break
        if describing and word == "and":
            continue
        if word in GRAMMAR or (nouns and not several and _PLURAL.fullmatch(word)):  # "a lamp stands"
            break
        if word in ADJECTIVES or is_participle(word):
            if nouns:
                # "a lamp standing by" ends here, and "a glass sliding door" does not.
                follows = at + 1 < len(words) and not gaps[at] and words[at + 1] not in GRAMMAR
                if not (follows and word in ADJECTIVES):
                    break
            nouns = []
            continue
        nouns.append(at)
        if _PLURAL.fullmatch(word):
            break
    return nouns[-2:]


def _singular(name: Sequence[str]) -> str:
    """The name in the singular; empty if it names no thing."""
    *before, last = name
    last = singular(last)
    if last in NO_THINGS | PICTURES or _ABSTRACT.fullmatch(last) or "-" in last or "'" in last:
        return ""
    return " ".join([*(word for word in before if word.isalpha() and not _ABSTRACT.fullmatch(word)), last])
