"""The tokens that say yes, say no, or end a reply."""

from collections.abc import Sequence
from typing import Any

from jaxtyping import Float
from torch import Tensor

from ictlens.core.errors import InputError


class Vocabulary:
    """A tokenizer, as decoding needs it."""

    def __init__(self, tokenizer: Any, generation_config: Any, *, thinks: bool = False) -> None:
        """`thinks` says that the chat template opens a `<think>` block, so that replies begin inside one."""
        self._tokenizer, self._opening = tokenizer, "<think>" * thinks
        self.yes, self.no = self._spellings("yes"), self._spellings("no")
        self.answers = self.yes + self.no
        ends = generation_config.eos_token_id
        ends = tokenizer.eos_token_id if ends is None else ends
        self.ends = frozenset(ends if isinstance(ends, list) else [ends])

    def _spellings(self, word: str) -> list[int]:
        tokenizer, forms = self._tokenizer, (word, word.title(), word.upper())
        # Byte-level and SentencePiece vocabularies each have their own mark for a leading space.
        ids = tokenizer.convert_tokens_to_ids([space + form for space in ("", "Ġ", "▁") for form in forms])
        found = sorted({token for token in ids if token is not None and self.text([token]).lower() == word})
        if not found:
            raise InputError(f"this model's vocabulary has no single token for {word!r}")
        return found

    def text(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True)).strip()

    def reply(self, tokens: Sequence[int]) -> str:
        """The text of a whole reply."""
        return self._opening + self.text(tokens)

    def margin(self, logits: Float[Tensor, "*batch d_vocab"]) -> Float[Tensor, "*batch"]:
        """log P(yes) - log P(no), each summed over its spellings, in float32."""
        return logits[..., self.yes].float().logsumexp(-1) - logits[..., self.no].float().logsumexp(-1)
