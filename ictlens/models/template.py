"""What a chat template writes around a question, and finding that again in text or tokens."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

_QUESTION, _ANSWER, _FOLLOW_UP = "\ue000", "\ue001", "\ue002"  # characters that no template writes


class Spans(NamedTuple):
    """Where one row's question starts and stops, and the position of its prompt's last token."""

    question_start: int
    question_stop: int
    last: int


def _squeezed(text: str) -> str:
    """Tokenizers move spaces between tokens and drop some, so text is compared without any."""
    return "".join(text.split())


class Template:
    """One processor's chat template. It is learnt by rendering a few made-up turns."""

    def __init__(self, processor: Any, visual_tokens: Sequence[int]) -> None:
        self._processor, self._visual = processor, set(visual_tokens)
        self._pieces: dict[int, str] = {-1: "\ufffd"}  # -1 stands for a token that is not known

    def _render(self, *turns: str, reply: bool = True) -> str:
        if not self._processor.chat_template:
            return "".join(turns)
        messages = [
            {"role": ("user", "assistant")[number % 2], "content": [{"type": "text", "text": text}]}
            for number, text in enumerate(turns)
        ]
        return str(self._processor.apply_chat_template(messages, add_generation_prompt=reply))

    @cached_property
    def _closing(self) -> str:
        """All that follows a question."""
        return self._render(_QUESTION).partition(_QUESTION)[2]

    @cached_property
    def _cue(self) -> str:
        """The end of that, which tells the model to reply, such as `ASSISTANT:`."""
        without = _squeezed(self._render(_QUESTION, reply=False).partition(_QUESTION)[2])
        return _squeezed(self._closing).removeprefix(without) or _squeezed(self._closing)

    @cached_property
    def _header(self) -> str:
        """What opens each of the user's turns, such as `USER:`."""
        first, _, rest = self._render(_QUESTION, _ANSWER, _FOLLOW_UP).partition(_QUESTION)
        later = rest.partition(_ANSWER)[2].partition(_FOLLOW_UP)[0]
        first, later = _squeezed(first), _squeezed(later)
        header = next(later[start:] for start in range(len(later) + 1) if first.endswith(later[start:]))
        end_of_turn = _squeezed(self._closing).removesuffix(self._cue)
        return header.removeprefix(end_of_turn).lstrip(">")  # two different special tokens share their last mark

    @cached_property
    def _blank_end(self) -> int:
        """How many tokens of white space end a prompt."""
        ids = self._processor.tokenizer.encode(f"?{self._closing}", add_special_tokens=False)
        return next(count for count, token in enumerate(reversed(ids)) if self._piece(token))

    @cached_property
    def _added(self) -> frozenset[int]:
        return frozenset(self._processor.tokenizer.added_tokens_decoder)

    def _piece(self, token: int) -> str:
        if token not in self._pieces:
            self._pieces[token] = _squeezed(self._processor.tokenizer.decode([token]))
        return self._pieces[token]

    def is_applied(self, text: str) -> bool:
        """Whether a text has the template around it already: a user's turn, and after it the cue to reply."""
        text = _squeezed(text)
        before, header, after = text.partition(self._header) if self._header and self._cue else ("", "", "")
        opening = _squeezed(self._render(_QUESTION).partition(_QUESTION)[0])
        starts = not before or opening.endswith(before + header) or before == self._processor.tokenizer.bos_token
        return bool(header) and (self._cue in after if starts else after.endswith(self._cue))

    def find(self, ids: Sequence[int], last: int | None = None) -> Spans | None:
        """The question and the prompt's end in a row of tokens with no padding. Of several turns, the last counts.

        `last` is where the prompt ends, if that is known. Otherwise a row with no cue to reply gives None.
        """
        ids = ids if last is None else ids[: last + 1]
        pieces = list(map(self._piece, ids))
        text, ends = "".join(pieces), list(accumulate(map(len, pieces)))
        cue = text.rfind(self._cue) if self._cue else -1
        if last is None:
            if cue < 0:
                return None
            last = bisect_left(ends, cue + len(self._cue))
            for _ in range(self._blank_end):
                last += pieces[last + 1 : last + 2] == [""]
        elif not text.endswith(self._cue) or cue < 0:
            cue = len(text)
        opened = text.rfind(self._header, 0, cue) if self._header else -1
        start = 0 if opened < 0 else bisect_left(ends, opened + len(self._header)) + 1
        stop = bisect_right(ends, len(text[:cue].removesuffix(_squeezed(self._closing).removesuffix(self._cue))))
        visual = [at for at in range(start, stop) if ids[at] in self._visual]
        # The words are after the images, or else before them. Special tokens at either end are the template's.
        for first, end in [(visual[-1] + 1, stop), (start, visual[0])] if visual else [(start, stop)]:
            if words := [at for at in range(first, end) if pieces[at] and ids[at] not in self._added]:
                return Spans(words[0], words[-1] + 1, last)
        return Spans(0, 0, last)
