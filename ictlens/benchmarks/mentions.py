"""Which COCO objects a caption names."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ictlens.errors import InputError
from ictlens.records import read_text

_WORDS = Path(__file__).with_name("coco_words.txt")
_IRREGULAR = {"mice": "mouse", "geese": "goose", "children": "child", "oxen": "ox"}
_ENDINGS = (("s", ""), ("es", ""), ("ies", "y"), ("ves", "f"), ("ves", "fe"), ("men", "man"))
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


@dataclass(frozen=True)
class Lexicon:
    """Words, and pairs of words, for each object class."""

    classes: Mapping[str, str] = field(repr=False)

    @classmethod
    def load(cls, path: str | os.PathLike[str] | None = None) -> "Lexicon":
        """A line per class: its name, then its other words, with commas between. None gives ictlens's own."""
        lines = [
            [" ".join(word.lower().split()) for word in re.split(r"[,;\t]", line) if word.strip()]
            for line in read_text(path or _WORDS).splitlines()
        ]
        if not any(lines):
            raise InputError(f"{path}: the word list is empty")
        return cls({word: line[0] for line in lines for word in line})

    def mentions(self, caption: str) -> list[str]:
        """The class of each object word in a caption, in order and with repeats.

        >>> Lexicon.load().mentions("Two women eat hot dogs by the train tracks, with a baby elephant.")
        ['person', 'hot dog', 'elephant']
        """
        words, found = re.findall(r"[^\W\d_]+(?:-[^\W\d_]+)*", caption.lower()), []
        at = 0
        while at < len(words):
            pairs = _singulars(" ".join(words[at : at + 2])) if at + 1 < len(words) else ()
            if pair := next((form for form in pairs if form in _PAIRS or form in self.classes), None):
                found.append(_PAIRS.get(pair, pair))
            else:
                found.append(next((form for form in _singulars(words[at]) if form in self.classes), ""))
            at += 2 if pair else 1
        return [
            self.classes[word] for word in found if word in self.classes and (word != "seat" or "toilet" not in found)
        ]


def _singulars(text: str) -> Iterator[str]:
    """The text, then what its singular might be."""
    yield text
    yield _IRREGULAR.get(text, text)
    yield from (text.removesuffix(ending) + singular for ending, singular in _ENDINGS if text.endswith(ending))
