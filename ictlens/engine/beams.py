"""The bookkeeping of beam search."""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Beams:
    """The state after some steps. It is never changed, so going back is just keeping an old one."""

    tokens: tuple[tuple[int, ...], ...]
    scores: Float[Tensor, "beam"]
    """Each live beam's summed log-probability."""
    finished: tuple[tuple[float, tuple[int, ...]], ...] = ()
    """The best ended replies, best first, each with its log-probability per token."""
    picks: tuple[tuple[int, int], ...] = ()
    """The parent beam and the token that the last step chose for each beam."""
    n_prompt: int = 0
    """With 0, a reply's length is its own, as in transformers 5. Otherwise it is counted as in transformers 4.29:
    with so many tokens of the prompt, and without the end token."""
    hope: float = 0.0
    """The best log-probability per token that a live beam is taken to be able to reach."""

    @classmethod
    def start(cls, n_beams: int, n_prompt: int = 0) -> Beams:
        return cls(((),) * n_beams, torch.tensor([0.0] + [-1e9] * (n_beams - 1), device="cpu"), n_prompt=n_prompt)

    def step(self, logits: Float[Tensor, "beam d_vocab"], ends: Collection[int], max_new_tokens: int) -> Beams:
        n_beams, length = len(self.tokens), len(self.tokens[0]) + 1
        best = (logits.log_softmax(-1).cpu() + self.scores[:, None]).flatten().topk(max(2, 1 + len(ends)) * n_beams)
        picks: list[tuple[int, int]] = []
        finished, scores = list(self.finished), []
        for rank, (score, index) in enumerate(zip(best.values.tolist(), best.indices.tolist(), strict=True)):
            parent, token = divmod(index, logits.shape[1])
            if token in ends or length == max_new_tokens:
                if rank < n_beams:
                    counted = self.n_prompt + length - (bool(self.n_prompt) and token in ends)
                    finished.append((score / counted, (*self.tokens[parent], token)))
            elif len(picks) < n_beams:
                picks.append((parent, token))
                scores.append(score)
        return Beams(
            tuple((*self.tokens[parent], token) for parent, token in picks),
            torch.tensor(scores, device="cpu"),
            tuple(sorted(finished, key=lambda entry: -entry[0])[:n_beams]),
            tuple(picks),
            self.n_prompt,
            (scores[0] if scores and not self.n_prompt else float(best.values[0])) / (self.n_prompt + length),
        )

    @property
    def done(self) -> bool:
        """Whether no beam is live, or none looks able to beat the replies that have ended."""
        if not self.tokens:
            return True
        full = len(self.finished) == len(self.tokens)
        return full and self.hope <= self.finished[-1][0]
