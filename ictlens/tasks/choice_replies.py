"""Which option a reply to a multiple-choice question picks."""

import re
from collections.abc import Sequence
from string import ascii_uppercase
from typing import NamedTuple

from ictlens.core.answers import after_thinking

_LONG_REPLY = 5  # words; MMMU's rule
_LETTER = re.compile(r"(?<!\w)\(([A-Z])\)|(?<![^\s*'\"\[{])([A-Z])(?![^\s*'\".,:;!?)\]}])(?![.']\w)")
_SENTENCE_START = re.compile(r"(?:^|[.!?:\n)])[\s*'\"-]*\Z")
_NEXT_WORD = re.compile(r" +(?!(?:is|and|or|because|since|as|seems|looks|fits|matches)\b)\w")
_STATED = re.compile(r"\banswer(?: is|\W*:)\W*(?:option\W*)?\Z", re.IGNORECASE)
_DENIED_BEFORE = re.compile(r"(?:\bnot|n't|\bnor|\brather than|\binstead of) (?:option |an? |the )?\**\Z", re.I)
_DENIED_AFTER = re.compile(r"\** is(?: not\b|n't| wrong| incorrect)", re.IGNORECASE)


class _Mention(NamedTuple):
    letter: str
    start: int
    end: int


def parse_choice(reply: str, options: Sequence[str]) -> str | None:
    """The letter that a reply picks after any `<think>` block, or None where MMMU's own parser would guess.

    A letter that follows "the answer is" comes first; then `(B)`; then a bare `B`; then, in a reply of over five
    words, an option's text. The last mention wins, and one that is denied ("not B") is none. The article "A", the
    pronoun "I" and a letter within an option's text are not letters.

    >>> replies = ("B. A dog", "Not (B) but (A)", "A look shows that it is a dog", "?")
    >>> [parse_choice(reply, ["a cat", "a dog"]) for reply in replies]
    ['B', 'A', 'B', None]
    """
    reply = after_thinking(reply)
    texts = _option_texts(reply, options)
    letters = [
        mention
        for match in _LETTER.finditer(reply)
        if (mention := _Mention(match[1] or match[2], *match.span())).letter in ascii_uppercase[: len(options)]
        and not any(text.start <= mention.start < text.end for text in texts)
        and not _is_a_word(reply, mention, texts)
    ]
    for mentions in (
        [each for each in letters if _STATED.search(reply, 0, each.start)],
        [each for each in letters if reply[each.start] == "("],
        letters,
        texts if len(reply.split()) > _LONG_REPLY else [],
    ):
        for letter, start, end in reversed(mentions):
            if not (_DENIED_BEFORE.search(reply, 0, start) or _DENIED_AFTER.match(reply, end)):
                return letter
    return None


def _option_texts(reply: str, options: Sequence[str]) -> list[_Mention]:
    """Where options' texts stand as whole words or numbers. Of two that overlap, the longer counts."""
    texts = [
        (letter, option.strip())
        for letter, option in zip(ascii_uppercase, options, strict=False)
        if not re.fullmatch(r"\W*[A-Za-z]?\W*", option)  # an option that is a lone letter would hide the letters
    ]
    texts.sort(key=lambda each: -len(each[1]))
    either = "|".join(f"(?P<{letter}>{re.escape(text)})" for letter, text in texts)
    pattern = rf"(?<![\w-])(?<!\d[.,/])(?:{either})s?(?!\w|[.,/]\d)"
    return [_Mention(each.lastgroup, *each.span()) for each in re.finditer(pattern, reply, re.I) if each.lastgroup]


def _is_a_word(reply: str, mention: _Mention, texts: Sequence[_Mention]) -> bool:
    """Whether a bare letter is the pronoun "I", or the article that begins a sentence."""
    letter, start, end = mention
    if any((text.letter, text.start) == (letter, end + 1) for text in texts) or not _NEXT_WORD.match(reply, end):
        return False
    return reply[start] == "I" or (reply[start] == "A" and _SENTENCE_START.search(reply, 0, start) is not None)
