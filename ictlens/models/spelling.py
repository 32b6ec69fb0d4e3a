"""The exact text of tokens, and which of it is words that someone wrote."""

import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

from ictlens.models.families.framing import Framing

_VISUAL, _BLANK = b"\xff", b"\xfe"  # bytes that no UTF-8 text holds
_FRAME = re.compile(rb"(?<![\s\xfe])[\s\xfe]*+\xff[\s\xfe\xff]*")
_BYTE_OF = {char: byte for byte, char in bytes_to_unicode().items()}
_UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR")


class Spelling:
    """One tokenizer's tokens as bytes, since a token may hold a part of a character."""

    def __init__(self, tokenizer: Any, visual_tokens: Sequence[int], framing: Framing) -> None:
        self._tokenizer, self._framing = tokenizer, framing
        self._pieces = {-1: _BLANK} | dict.fromkeys(visual_tokens, _VISUAL)  # -1 stands for a token that is not known

    @cached_property
    def _added(self) -> frozenset[int]:
        return frozenset(self._tokenizer.added_tokens_decoder)

    @cached_property
    def _byte_level(self) -> bool:
        return bool(self._tokenizer.convert_tokens_to_string(["aĠa"]) == "a a")

    def piece(self, token: int) -> bytes:
        """A token's text. That of an image token is one byte."""
        if token not in self._pieces:
            name = self._tokenizer.convert_ids_to_tokens(token) or ""  # a model may have more ids than its tokenizer
            if self._byte_level and token not in self._added:
                self._pieces[token] = bytes(_BYTE_OF[char] for char in name)
            elif byte := re.fullmatch(r"<0x(\w\w)>", name):
                self._pieces[token] = bytes.fromhex(byte[1])
            else:
                self._pieces[token] = name.replace("▁", " ").encode()
        return self._pieces[token]

    def text(self, ids: Sequence[int]) -> bytes:
        return b"".join(map(self.piece, ids))

    def is_word(self, token: int) -> bool:
        """Whether a token is ordinary text: not special, and not white space alone."""
        return token not in self._added and bool(self.piece(token).strip(b" \t\r\n" + _VISUAL))

    def _ends(self, ids: Sequence[int]) -> list[int]:
        return list(accumulate((len(self.piece(token)) for token in ids), initial=0))

    def _written(self, ids: Sequence[int]) -> bytearray:
        """The text, with special tokens and the processor's words blanked."""
        pieces = list(map(self.piece, ids))
        written = bytearray().join(
            _BLANK * len(piece) if token in self._added and piece != _VISUAL and piece.strip() else piece
            for token, piece in zip(ids, pieces, strict=True)
        )
        for found in re.finditer(self._framing.words, b"".join(pieces)) if self._framing.words else ():
            written[found.start() : found.end()] = _BLANK * len(found[0])
        return written

    def framed(self, ids: Sequence[int]) -> list[bool]:
        """Which tokens are images, or the marks, words and white space that the processor puts around those."""
        flags = [False] * len(ids)
        if _VISUAL in self.text(ids):
            ends = self._ends(ids)
            for found in _FRAME.finditer(self._written(ids)):
                start, stop = bisect_left(ends, found.start()), bisect_right(ends, found.end()) - 1
                flags[start:stop] = [True] * (stop - start)
        return flags

    def images(self, ids: Sequence[int]) -> list[list[int]]:
        """The places of each image's or video's tokens, as far as the tokens between them tell."""
        places, seam = [at for at, token in enumerate(ids) if self.piece(token) == _VISUAL], self._framing.seam
        found = [places[:1]] if places else []
        for before, at in pairwise(places):
            if at > before + 1 and not (seam and re.fullmatch(seam, self.text(ids[before + 1 : at]))):
                found.append([])
            found[-1].append(at)
        return found

    def occurrences(self, ids: Sequence[int], phrase: str, template: bytes, own: Sequence[range]) -> list[range]:
        """The tokens of each place where a phrase stands as whole words, in any case.

        Text that matches `template` does not count, except in the `own` ranges of tokens.
        """
        written, ends = self._written(ids), self._ends(ids)
        for found in re.finditer(template, self.text(ids)):
            if not any(ends[each.start] <= found.start() and found.end() <= ends[each.stop] for each in own if each):
                written[found.start() : found.end()] = _BLANK * len(found[0])
        text, spans = written.decode(errors="surrogateescape"), list[range]()
        forms = {phrase, unicodedata.normalize("NFC", phrase), unicodedata.normalize("NFD", phrase)}
        pattern = "|".join(r"\s+".join(map(re.escape, form.split())) for form in sorted(forms))
        for match in re.finditer(f"(?=({pattern}))", text, re.IGNORECASE):
            if not any(at > 0 and _in_one_word(text[at - 1 : at + 1]) for at in match.span(1)):
                start, stop = (len(text[:at].encode(errors="surrogateescape")) for at in match.span(1))
                spans.append(range(bisect_right(ends, start) - 1, bisect_left(ends, stop)))
        return spans


def words_in(text: str) -> list[tuple[int, int]]:
    """Where each word of a text starts and ends, as `occurrences` tells words apart.

    >>> words_in("A cat's 猫だ?")
    [(0, 1), (2, 5), (6, 7), (8, 9), (9, 10)]
    """
    edges = [at for at in range(len(text) + 1) if not (at and _in_one_word(text[at - 1 : at + 1]))]
    return [(start, end) for start, end in pairwise(edges) if unicodedata.category(text[start])[0] in "LMN"]


def _in_one_word(pair: str) -> bool:
    """Whether no word can end between two characters. In a script without spaces, one can end anywhere."""
    return len(pair) == 2 and all(
        unicodedata.category(char)[0] in "LMN" and not unicodedata.name(char, "").startswith(_UNSPACED) for char in pair
    )
