"""Which object a question asks about, if all that it asks is whether that object is there."""

import re
from functools import lru_cache

from ictlens.data.english import ADJECTIVES, GRAMMAR, NO_THINGS, WORD, is_participle, singular
from ictlens.tasks.pope import ask_about
from ictlens.tasks.yesno import PROMPTS


def _any_of(words: str) -> str:
    return f"(?:{'|'.join(words.split())})\\b"


_SEEING = """there see seen find found spot spotted notice detect identify recogni[sz]e observe contains? includes? got
    shows? shown showing depicts? depicted features? featured captures? captured appears? exists? pictured present
    visible here ima?n?ge picture pic photo photograph scene shot view snapshot"""
# A question of presence is the object's name with none but these words around it, so no meaning is lost with them.
_AROUND = f"""{_SEEING} is are do does did can could would will has have you i i'm we it me this that the a any one in
    on at within inside of to for from if whether or and with using be been am anywhere somewhere also frame look
    looking check tell say think know sure true please kindly just only simply closely carefully really actually clearly
    briefly answer reply respond question single word phrase either"""
_AFTER_NAME = _any_of(
    "in on at within inside here there anywhere somewhere visible present shown depicted pictured appears? exists?"
    " be is are please answer reply respond"
)
_NAME = re.compile(
    rf"(?=\b(an?|any|some) ((?:{WORD.pattern} ){{0,2}}?{WORD.pattern})(?= {_AFTER_NAME}| ?[.,:;!?(]| ?$))"
)
_REST = re.compile(rf"(?:\W*{_any_of(_AROUND)})*\W*")
_ASKS = re.compile(rf"(^|[.,:;!?] ?){_any_of('is are do does did can could would has have')}|\b(if|whether)\b")
_SEES = re.compile(rf"\b{_any_of(_SEEING)}")
_ASKS_MORE = re.compile(rf"\b{_any_of('it this that only just one')} $|\bis (this|it|the \w+) (\w+ \w+ )?of $")
_YES_OR_NO = re.compile(r"\byes\W*(or\W*)?no\b")
_ALSO_NOUNS = {"light", "cream", "can", "stand", "set"}
_LONGEST = 300


@lru_cache(maxsize=4096)
def asked_object(prompt: str) -> str | None:
    """The object's name in lower case; None if the prompt asks for anything more or else, or is not in English.

    >>> [asked_object(text) for text in ("Is there a dog?", "do you see any Traffic Lights here? Yes or no.")]
    ['dog', 'traffic light']
    >>> [asked_object(text) for text in ("Is there a red car?", "Is there a dog on the bed?", "Is this a dog?")]
    [None, None, None]
    """
    text = " ".join(_YES_OR_NO.sub(".", prompt.lower().replace("\u2019", "'")).split())
    for found in _NAME.finditer(text) if len(text) <= _LONGEST and _ASKS.search(text) else ():
        before, after, words = text[: found.start()], text[found.end(2) :], found[2].split()
        words[-1] = singular(words[-1]) if found[1] in ("any", "some") else words[-1]
        rest = f"{before.replace('the camera', 'the photo')} {after}"
        if _is_a_name(words) and _REST.fullmatch(rest) and _SEES.search(rest) and not _ASKS_MORE.search(before):
            return " ".join(words)
    return None


def _is_a_name(words: list[str]) -> bool:
    """Nouns alone: no colour, size, number, action or place."""
    described = set(words[:-1]) & ADJECTIVES | set(words) & GRAMMAR
    acting = any(map(is_participle, words[1:]))
    return not (described - _ALSO_NOUNS or acting or words[-1] in NO_THINGS or any(map(str.isdigit, words)))


def question_about(name: str) -> str:
    """The wording that small models answer best."""
    return ask_about(name) + PROMPTS["yes-no"]
