"""A prompt or a reply as the page shows it: in words that can be clicked, with what a check took out of it."""

from collections import Counter
from difflib import SequenceMatcher
from typing import Any

from ictlens.methods.plus.objects import Said
from ictlens.models.spelling import words_in

type Piece = dict[str, Any]


def shown(said: Said) -> dict[str, Any]:
    """A reply, with each window that was looked at for it and the things that were looked for there."""
    things = (said.draft or said).objects
    boxes = dict.fromkeys(filter(None, [said.window, *(each.window for each in things)]))
    names = [list(dict.fromkeys(each.word for each in things if each.window == box)) for box in boxes]
    windows = [{"box": list(box), "names": own} for box, own in zip(boxes, names, strict=True)]
    return {"pieces": pieces(said), "p_yes": said.p_yes, "windows": windows}


def pieces(said: Said) -> list[Piece]:
    """A text in words and what lies between. The pieces that are not `removed` spell it, and its words are the draft's.

    >>> found = pieces(Said("A bed and a lamp.", draft=Said("A bed, a cat and a lamp.")))
    >>> "".join(each["text"] for each in found if each.get("removed"))
    ', a cat'
    """
    if said.draft is None:
        return _cut(said)
    draft, final, found = _cut(said.draft), _cut(said), list[Piece]()
    old, new = ([each["text"] for each in own] for own in (draft, final))
    for kind, start, end, new_start, new_end in SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        found += [each | {"removed": kind != "equal"} for each in draft[start:end]]
        found += [{"text": each["text"]} for each in final[new_start:new_end] if kind != "equal"]
    return found


def _cut(said: Said) -> list[Piece]:
    """A word has its `occurrence`; and if it names a thing, how `sure` that is and its `window`."""
    text, found, seen, at = said.text, list[Piece](), Counter[str](), 0
    things = {each.end: {"sure": each.confidence, "window": each.window and list(each.window)} for each in said.objects}
    for start, end in words_in(text):
        word = text[start:end]
        found += [{"text": text[at:start]}, {"text": word, "occurrence": seen[word.lower()], **things.get(end, {})}]
        seen[word.lower()] += 1
        at = end
    return [each for each in (*found, {"text": text[at:]}) if each["text"]]
