"""The numbers that causal tools watch."""

from collections.abc import Callable
from dataclasses import dataclass

from jaxtyping import Bool, Float
from torch import Tensor

from ictlens.core.errors import InputError
lazy from ictlens.models.hooked import HookedLVLM
lazy from ictlens.models.positions import Positions

type Tokens = Bool[Tensor, "#batch pos"] | str | Callable[[Positions], Bool[Tensor, "batch pos"]]
"""Some of an input's tokens: a mask, the name of one such as `"image"`, or a function from `Positions` to one."""

type CausalMetric = Callable[[Float[Tensor, "batch d_vocab"]], Float[Tensor, "batch"]] | LogProb
"""A function of the logits after each row's final token, or a span's log-probability."""


@dataclass(frozen=True)
class LogitDiff:
    """One token's logit less another's."""

    first: int
    second: int
    label: str

    def __call__(self, logits: Float[Tensor, "... d_vocab"]) -> Float[Tensor, "..."]:
        """Of [batch, pos, d_vocab] logits, as a run returns them, the last position is read."""
        logits = logits[:, -1] if logits.ndim == 3 else logits
        return logits[..., self.first].float() - logits[..., self.second].float()


@dataclass(frozen=True, eq=False)
class LogProb:
    """The summed log-probability of some tokens, each given all before it."""

    span: Tokens
    label: str


def logit_diff(model: HookedLVLM, first: str | int, second: str | int) -> LogitDiff:
    """A metric: the logit of one reply's first token less that of another's.

    Each word is tokenised as it would start this model's reply, so `"Yes"` and `" Yes"` are the same, and mean the
    token with a space in front only where the chat template calls for one. Give a token's id for any other token.
    """
    ids = [_opening(model, word) for word in (first, second)]
    if ids[0] == ids[1]:
        raise InputError(
            f"{first!r} and {second!r} both start with the token {model.to_string(ids[0])!r}; "
            f"give one as the reply=, and use log_prob"
        )
    return LogitDiff(ids[0], ids[1], "logit({!r}) - logit({!r})".format(*map(model.to_string, ids)))


def _opening(model: HookedLVLM, word: str | int) -> int:
    if not isinstance(word, str):
        if not 0 <= int(word) < model.cfg.d_vocab:
            raise InputError(f"there is no token {word}; ids run from 0 to {model.cfg.d_vocab - 1}")
        return int(word)
    tokens = model.prompter.reply_tokens(word.strip())
    if not tokens or not model.to_string(tokens[0]).strip():
        raise InputError(
            f"a reply of {word!r} starts with no token of its own; give it as the reply=, and use log_prob"
        )
    return tokens[0]


def log_prob(model: HookedLVLM, span: Tokens | None = None) -> LogProb:
    """A metric: the log-probability of a part of the reply that `model.prepare(..., reply=...)` was given.

    Args:
        model: The model.
        span: A word or phrase, taken where the reply first has it; a mask of tokens, or a function from
            `Positions` to one; or None for the whole reply. The log-probabilities of its tokens are summed.
    """
    if not isinstance(model, HookedLVLM):
        raise InputError(f"log_prob takes the model and then the span, not a {type(model).__name__} first")
    if span is None:
        return LogProb("reply", "log P(reply)")
    if not isinstance(span, str):
        return LogProb(span, "log P(span)")

    def first_in_reply(at: Positions) -> Bool[Tensor, "batch pos"]:
        if not (found := at.word(span) & at.reply).any():
            raise InputError(f"{span!r} is in the prompt but not in the reply; give one that has it, as reply=")
        return found & ((~found & (found.cumsum(1) > 0)).cumsum(1) == 0)

    return LogProb(first_in_reply, f"log P({span!r})")
