"""Which object a question asks about, if all that it asks is whether that object is there."""

import re
from functools import lru_cache

from ictlens.data.english import ADJECTIVES, GRAMMAR, NO_THINGS, WORD, singular
from ictlens.tasks.pope import ask_about
from ictlens.tasks.yesno import PROMPTS

# A question of presence is the object's name, with none but these words around it. So no meaning is lost with them.
_FRAME = frozenset(
    """is are there there's do does did can could would will has have you i i'm we it me this that the a any one
    in on at within inside of to for from if whether or and with using be been am here anywhere somewhere also
    image imange picture pic photo photograph scene shot frame view camera snapshot
    see seen find found spot spotted notice detect identify recognize recognise observe look looking check tell say
    contain contains include includes show shows shown showing depict depicts depicted feature features featured
    capture captures captured appear appears exist exists got pictured present visible think know sure true
    please kindly just only simply closely carefully really actually clearly briefly
    answer reply respond question yes no single word phrase either""".split()
)
_ARTICLES = ("a", "an", "any", "some")
_YES_OR_NO = re.compile(r"\byes\W*(or\W*)?no\b", re.IGNORECASE)
_ASKS = re.compile(r"(^|[.,:;!?]\s*)(is|are|do|does|did|can|could|would|has|have)\b|\b(if|whether)\b", re.IGNORECASE)
_LONGEST_NAME = 3


@lru_cache(maxsize=4096)
def asked_object(prompt: str) -> str | None:
    """The object's name in lower case; None if the prompt asks for anything more or else, or is not in English.

    >>> [asked_object(text) for text in ("Is there a dog?", "do you see any Traffic Lights here? Yes or no.")]
    ['dog', 'traffic light']
    >>> [asked_object(text) for text in ("Is there a red car?", "Is there a dog on the bed?", "Is it a dog?")]
    [None, None, None]
    """
    text = _YES_OR_NO.sub(" ", prompt)
    spans = list(WORD.finditer(text))
    words = [span[0].lower().replace("\u2019", "'") for span in spans]
    own = [at for at, word in enumerate(words) if word not in _FRAME and word not in _ARTICLES]
    if not own or "no" in words or not _ASKS.search(text):
        return None
    start = max((at + 1 for at in range(own[0]) if words[at] in _ARTICLES), default=0)
    end = own[-1] + 1 + (words[own[-1] + 1 : own[-1] + 2] in (["frame"], ["camera"]))
    name = words[start:end]
    if not start or not 0 < len(name) <= _LONGEST_NAME or not _asks_for_presence(words[: start - 1], words[end:]):
        return None
    if text[spans[start].start() : spans[end - 1].end()].lower().split() != name or not _is_a_name(name):
        return None
    return " ".join([*name[:-1], singular(name[-1]) if words[start - 1] in ("any", "some") else name[-1]])


def _asks_for_presence(before: list[str], after: list[str]) -> bool:
    """Not so "Is this a dog?", which asks what the subject is, nor "Is there only a dog?"."""
    return not {"it", "this", "that", "only", "just", "one", "of"} & set(before[-1:])


def _is_a_name(words: list[str]) -> bool:
    """Nouns alone: no colour, size, number or place."""
    described = any(word in ADJECTIVES for word in words[:-1])
    return not described and words[-1] not in NO_THINGS and all(w not in GRAMMAR and not w.isdigit() for w in words)


def question_about(name: str) -> str:
    """The wording that small models answer best."""
    return ask_about(name) + PROMPTS["yes-no"]
