"""The bookkeeping of beam search, scored as transformers scores it by default."""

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

    @classmethod
    def start(cls, n_beams: int) -> Beams:
        return cls(((),) * n_beams, torch.tensor([0.0] + [-1e9] * (n_beams - 1), device="cpu"))

    def step(self, logits: Float[Tensor, "beam d_vocab"], ends: Collection[int], max_new_tokens: int) -> Beams:
        n_beams, length = len(self.tokens), len(self.tokens[0]) + 1
        best = (logits.log_softmax(-1).cpu() + self.scores[:, None]).flatten().topk(max(2, 1 + len(ends)) * n_beams)
        picks: list[tuple[int, int]] = []
        finished, scores = list(self.finished), []
        for rank, (score, index) in enumerate(zip(best.values.tolist(), best.indices.tolist(), strict=True)):
            parent, token = divmod(index, logits.shape[1])
            if token in ends or length == max_new_tokens:
                if rank < n_beams:
                    finished.append((score / length, (*self.tokens[parent], token)))
            elif len(picks) < n_beams:
                picks.append((parent, token))
                scores.append(score)
        return Beams(
            tuple((*self.tokens[parent], token) for parent, token in picks),
            torch.tensor(scores, device="cpu"),
            tuple(sorted(finished, key=lambda entry: -entry[0])[:n_beams]),
            tuple(picks),
        )

    @property
    def done(self) -> bool:
        """Whether no beam is live, or none looks able to beat the replies that have ended."""
        if not self.tokens:
            return True
        full = len(self.finished) == len(self.tokens)
        return full and float(self.scores[0]) / len(self.tokens[0]) <= self.finished[-1][0]
