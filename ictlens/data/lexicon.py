"""Which COCO objects a caption names."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from ictlens.core.errors import InputError
from ictlens.core.files import digest
from ictlens.core.records import read_text

_WORDS = Path(__file__).with_name("coco_words.txt")
_IRREGULAR = {"mice": "mouse", "geese": "goose", "children": "child", "oxen": "ox"}
# "-es" is an ending only after some letters, or "manes" would be men and "skies" skis.
_ENDINGS = (
    ("s", ""),
    *((f"{stem}es", stem) for stem in ("s", "x", "ch", "sh", "o")),
    ("ies", "y"),
    ("ves", "f"),
    ("ves", "fe"),
    ("men", "man"),
)
_ANIMALS = (
    "bird",
    "cat",
    "dog",
    "horse",
    "sheep",
    "cow",
    "elephant",
    "bear",
    "zebra",
    "giraffe",
    "animal",
    "cub",
)
# CHAIR's rules for two words that do not mean what each means alone.
_PAIRS = {
    **{f"{age} {animal}": animal for age in ("baby", "adult") for animal in _ANIMALS},
    "passenger jet": "jet",
    "passenger train": "train",
    "bow tie": "tie",
    "toilet seat": "toilet",
    "home plate": "",
    "train track": "",
}
# What may stand between the two words of a name: spaces, and Markdown's emphasis. No punctuation, tab or line break.
_WITHIN_NAME = re.compile(r"\**[ \xa0]+\**")


class Mention(NamedTuple):
    """An object's class, the singular of the word that named it, and that word's characters in the caption."""

    name: str
    word: str
    start: int
    end: int


@dataclass(frozen=True)
class Lexicon:
    """Words, and pairs of words, for each object class."""

    classes: Mapping[str, str] = field(repr=False)

    @classmethod
    def load(cls, path: str | os.PathLike[str] | None = None) -> Lexicon:
        """A line per class: its name, then its other words, with commas between. None gives ictlens's own."""
        lines = [
            [" ".join(word.lower().split()) for word in re.split(r"[,;\t]", line) if word.strip()]
            for line in read_text(path or _WORDS).splitlines()
        ]
        if not any(lines):
            raise InputError(f"{path}: the word list is empty")
        return cls({word: line[0] for line in lines for word in line})

    @cached_property
    def digest(self) -> str:
        """A hash of the word list, which tells scores made with different lists apart."""
        return digest(dict(self.classes))

    def class_of(self, name: str) -> str:
        """The class that an annotation's name stands for; the name in lower case if the list lacks it."""
        return self.classes.get(name.lower(), name.lower())

    def mentions(self, caption: str) -> list[str]:
        """The class of each object word in a caption, in order and with repeats.

        >>> Lexicon.load().mentions("Two women eat hot dogs by the train tracks, with a baby elephant.")
        ['person', 'hot dog', 'elephant']
        >>> Lexicon.load().mentions("Buses and benches under blue skies")
        ['bus', 'bench']
        """
        return [mention.name for mention in self.find(caption)]

    def find(self, caption: str) -> list[Mention]:
        """Each object word of a caption, in order, with its class and its place in the text."""
        spans = list(re.finditer(r"[^\W\d_]+(?:-[^\W\d_]+)*", caption))
        words, found, at = [span[0].lower() for span in spans], [], 0
        while at < len(words):
            joined = at + 1 < len(words) and _WITHIN_NAME.fullmatch(caption, spans[at].end(), spans[at + 1].start())
            pairs = _singulars(" ".join(words[at : at + 2])) if joined else ()
            pair = next((form for form in pairs if form in _PAIRS or form in self.classes), None)
            word = _PAIRS.get(pair, pair) if pair else next(filter(self.classes.get, _singulars(words[at])), "")
            first, at = at, at + (2 if pair else 1)
            if word in self.classes:
                found.append(Mention(self.classes[word], word, spans[first].start(), spans[at - 1].end()))
        has_toilet = any(mention.word == "toilet" for mention in found)
        return [mention for mention in found if not (has_toilet and mention.word == "seat")]


def _singulars(text: str) -> Iterator[str]:
    """The text, then what its singular might be."""
    yield text
    yield _IRREGULAR.get(text, text)
    yield from (text.removesuffix(ending) + singular for ending, singular in _ENDINGS if text.endswith(ending))
