"""What a chat template writes around a question, and finding that again in text or tokens."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

from jinja2 import TemplateError

from ictlens.models.families.framing import FRAMINGS, Framing
from ictlens.models.spelling import Spelling

_QUESTION, _ANSWER, _FOLLOW_UP, _SYSTEM = "\ue000", "\ue001", "\ue002", "\ue003"  # characters that no template writes


class Spans(NamedTuple):
    """Where one row's question starts and stops, and the position of its prompt's last token."""

    question_start: int
    question_stop: int
    last: int


def _squeezed(text: str | bytes) -> bytes:
    """Tokenizers move spaces between tokens and drop some, so text is compared without any."""
    return b"".join((text.encode() if isinstance(text, str) else text).split())


class Template:
    """One processor's chat template. It is learnt by rendering a few made-up turns."""

    def __init__(self, processor: Any, visual_tokens: Sequence[int], *, of_video: bool = False) -> None:
        self._processor, self.visual_tokens, self._of_video = processor, tuple(visual_tokens), of_video
        self._framing = FRAMINGS.get(type(processor).__name__, Framing())
        self.spelling = Spelling(processor.tokenizer, visual_tokens, self._framing)

    def _render(self, *turns: str, reply: bool = True, system: bool = False, images: int = 0) -> str:
        if not self._processor.chat_template:
            return "".join(turns)
        roles = [("system", _SYSTEM)] * system + [(("user", "assistant")[n % 2], text) for n, text in enumerate(turns)]
        messages: list[Any] = [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in roles]
        messages[system]["content"][:0] = [{"type": "image"}] * images + [{"type": "video"}] * self._of_video
        text = str(self._processor.apply_chat_template(messages, add_generation_prompt=reply))
        return text.replace(self._processor.video_token, "") if self._of_video else text

    @cached_property
    def _closing(self) -> str:
        """All that follows a question."""
        return self._render(_QUESTION).partition(_QUESTION)[2]

    @cached_property
    def _cue(self) -> bytes:
        """The end of that, which tells the model to reply, such as `ASSISTANT:`."""
        without = _squeezed(self._render(_QUESTION, reply=False).partition(_QUESTION)[2])
        return _squeezed(self._closing).removeprefix(without) or _squeezed(self._closing)

    @cached_property
    def _header(self) -> bytes:
        """What opens each of the user's turns, such as `USER:`."""
        opening, _, rest = self._render(_QUESTION, _ANSWER, _FOLLOW_UP).partition(_QUESTION)
        first, later = _squeezed(opening), _squeezed(rest.partition(_ANSWER)[2].partition(_FOLLOW_UP)[0])
        header = next(later[start:] for start in range(len(later) + 1) if first.endswith(later[start:]))
        end_of_turn = _squeezed(self._closing).removesuffix(self._cue)
        return header.removeprefix(end_of_turn).lstrip(b">")  # two different special tokens share their last mark

    @cached_property
    def _with_system(self) -> str:
        with suppress(TemplateError):  # a template may refuse a system text
            return self._render(_QUESTION, system=True)
        return ""

    @cached_property
    def _system_in_turn(self) -> bool:
        """Whether a system text opens the first of the user's turns, as in Gemma, and has no turn of its own."""
        return bool(self._header) and self._header + _squeezed(_SYSTEM + _QUESTION) in _squeezed(self._with_system)

    @cached_property
    def _own_words(self) -> bytes:
        """A regular expression for each thing that the template writes."""
        texts = _squeezed(self._render(_QUESTION, _ANSWER, _FOLLOW_UP) + _SYSTEM + self._with_system).decode()
        pieces = {piece.encode() for piece in re.split(f"[{_QUESTION}-{_SYSTEM}]", texts)} | {self._header, self._cue}
        longest_first = sorted(filter(None, pieces), key=len, reverse=True)
        return b"|".join(rb"\s*".join(re.escape(bytes([byte])) for byte in piece) for piece in longest_first)

    @cached_property
    def _blank_end(self) -> int:
        """How many tokens of white space end a prompt."""
        ids = self._processor.tokenizer.encode(f"?{self._closing}", add_special_tokens=False)
        return next(count for count, token in enumerate(reversed(ids)) if self.spelling.piece(token).strip())

    @cached_property
    def _for_video(self) -> Template:
        return Template(self._processor, self.visual_tokens, of_video=True)

    def _behind(self, ids: Sequence[int]) -> Template:
        """The template that wrote these tokens."""
        sign = self._framing.video_sign
        has_video = sign and hasattr(self._processor, "video_token") and re.search(sign, self.spelling.text(ids))
        return self._for_video if has_video and not self._of_video else self

    @property
    def has_turns(self) -> bool:
        """Whether it marks who speaks. A base model's does not."""
        return bool(self._header)

    @cached_property
    def parts_images(self) -> bool:
        """Whether any token stands between those of two images that follow each other."""
        return bool(self._framing.seam) or self._processor.image_token * 2 not in self._render(_QUESTION, images=2)

    def is_applied(self, prompt: str) -> bool:
        """Whether a text has the template around it already: a user's turn, and after it the cue to reply."""
        before, header, after = _squeezed(prompt).partition(self._header) if self._header and self._cue else [b""] * 3
        opening = _squeezed(self._render(_QUESTION).partition(_QUESTION)[0])
        start = _squeezed(self._processor.tokenizer.bos_token or "")
        starts = not before or opening.endswith(before + header) or before == start
        return bool(header) and (self._cue in after if starts else after.endswith(self._cue))

    def find(self, ids: Sequence[int], last: int | None = None, system: str | None = None) -> Spans | None:
        """The question and the prompt's end in a row of tokens with no padding. Of several turns, the last counts.

        `last` is where the prompt ends, and `system` is its system text, if those are known. With no `last`, a row
        with no cue to reply gives None.
        """
        if (template := self._behind(ids)) is not self:
            return template.find(ids, last, system)
        ids = ids if last is None else ids[: last + 1]
        pieces = [_squeezed(self.spelling.piece(token)) for token in ids]
        text, ends = b"".join(pieces), list(accumulate(map(len, pieces)))
        cue = text.rfind(self._cue) if self._cue else -1
        if last is None:
            if cue < 0:
                return None
            last = bisect_left(ends, cue + len(self._cue))
            for _ in range(self._blank_end):
                last += pieces[last + 1 : last + 2] == [b""]
        elif not text.endswith(self._cue) or cue < 0:
            cue = len(text)
        opened = text.rfind(self._header, 0, cue) if self._header else -1
        after_system = self._system_in_turn and opened == text.find(self._header)
        opening = self._header + _squeezed(system or "") if after_system else self._header
        opening = opening if text.startswith(opening, opened) else self._header
        start = 0 if opened < 0 else bisect_left(ends, opened + len(opening)) + 1
        stop = bisect_right(ends, len(text[:cue].removesuffix(_squeezed(self._closing).removesuffix(self._cue))))
        framed = self.spelling.framed(ids[start:stop])
        # Special tokens at either end are the template's.
        words = [at for at in range(start, stop) if not framed[at - start] and self.spelling.is_word(ids[at])]
        if after_system and system is None and any(framed):  # the words before an image may be a system text
            words = [at for at in words if at > start + framed.index(True)] or words
        return Spans(words[0], words[-1] + 1, last) if words else Spans(0, 0, last)

    def occurrences(self, ids: Sequence[int], phrase: str, own: Sequence[range]) -> list[range]:
        """The tokens of each place where a phrase stands in the messages. The `own` ranges may quote the template."""
        return self.spelling.occurrences(ids, phrase, self._behind(ids)._own_words, own)
