"""One reply as it is being written, on either engine."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch
from jaxtyping import Float
from torch import Tensor

from ictlens.core.answers import Task, parse_answer
from ictlens.core.interventions import Intervention
from ictlens.engine.vocabulary import Vocabulary
from ictlens.engine.watching import tell

_RETREATS_PER_TOKEN = 8  # far more than a caption needs; it bounds the time whatever the model does
_SENTENCE_END = re.compile(r"[.!?\n]\s*$")


class Claim(NamedTuple):
    """Something that a sentence says from character `start` on, and the yes/no prompt that asks whether it is so."""

    start: int
    question: str


class Check(Protocol):
    """A check on a reply. Each claim is put to the model on the side, and a doubted one is taken back."""

    @property
    def shift(self) -> Intervention | None:
        """The steering under which the claims' questions are asked: None, or a `Shift` at `last` or `all`."""

    def claims(self, sentence: str, finished: bool) -> Sequence[Claim]:
        """The claims in the sentence so far, without any that more text could change. `finished`: the reply ended."""

    def doubts(self, margin: float) -> bool:
        """Whether a claim whose question got this log P(yes) - log P(no) must be taken back."""


@dataclass(eq=False)
class Reply:
    """The tokens so far. A `check` may take some back."""

    vocabulary: Vocabulary
    task: Task
    generator: torch.Generator | None
    """None for greedy decoding."""
    check: Check | None = None
    tokens: list[int] = field(default_factory=list)
    margin: float | None = None
    checked: dict[str, float] = field(default_factory=dict)
    """The margin of each side question so far."""
    _claims: Sequence[Claim] = ()
    _barred: defaultdict[int, list[int]] = field(default_factory=lambda: defaultdict(list))
    _sentence: int = 0
    _retreats: int = 0

    @property
    def text(self) -> str:
        return self.vocabulary.reply(self.tokens)

    @property
    def finished(self) -> bool:
        if not self.tokens:
            return False
        if self.tokens[-1] in self.vocabulary.ends or len(self.tokens) >= self.task.max_new_tokens:
            return True
        return self.task.yes_no and parse_answer(self.text) is not None

    def extend(self, scores: Float[Tensor, "d_vocab"], allowed: Float[Tensor, "d_vocab"]) -> None:
        """Choose the next token by `allowed`. The first's `scores` give the margin, if yes or no is asked or said."""
        self.add(self.choose(allowed), 0.0 if self.tokens else float(self.vocabulary.margin(scores)))

    @property
    def takes_the_best(self) -> bool:
        """Whether `choose` would now give the argmax."""
        return self.generator is None and not self._barred.get(len(self.tokens))

    def choose(self, allowed: Float[Tensor, "d_vocab"]) -> int:
        """The next token."""
        if barred := self._barred.get(len(self.tokens)):
            # A rule may have cut all other tokens, so the barred ones sink below its cut and no further.
            allowed = allowed.clamp_min(-1e30).index_fill(0, torch.tensor(barred, device=allowed.device), -torch.inf)
        if self.generator is None:
            return int(allowed.argmax())
        return int(torch.multinomial(allowed.cpu().softmax(-1), 1, generator=self.generator))

    def add(self, token: int, margin: float) -> None:
        """Append a token. `margin` is that of the scores it was chosen from, and counts for the first token only."""
        self.tokens.append(token)
        if len(self.tokens) == 1:
            wanted = self.task.yes_no or self.tokens[0] in self.vocabulary.answers
            # A hook may rule yes or no out altogether, and files hold no infinity.
            self.margin = (0.0 if math.isnan(margin) else max(-1e30, min(margin, 1e30))) if wanted else None
        tell(self.tokens, self.margin)
        if self.check:
            self._claims = self.check.claims(self._text(len(self.tokens)), self.finished)

    @property
    def unchecked(self) -> list[str]:
        """The side questions whose margins `review` needs in `checked`."""
        return list(dict.fromkeys(claim.question for claim in self._claims if claim.question not in self.checked))

    def review(self) -> bool:
        """Go back to where the first doubted claim began, and bar the token that began it. True if it went back."""
        if self.check is None:
            return False
        doubted = next((claim for claim in self._claims if self.check.doubts(self.checked[claim.question])), None)
        if doubted and self._retreats < _RETREATS_PER_TOKEN * self.task.max_new_tokens:
            at = next(at for at in range(self._sentence, len(self.tokens)) if len(self._text(at + 1)) > doubted.start)
            self._barred = defaultdict(list, {step: kept for step, kept in self._barred.items() if step <= at})
            self._barred[at].append(self.tokens[at])
            self._retreats += 1
            del self.tokens[at:]
            return True
        if _SENTENCE_END.search(self._text(len(self.tokens))):
            self._sentence = len(self.tokens)
        return False

    def _text(self, end: int) -> str:
        return self.vocabulary.text(self.tokens[self._sentence : end])
