"""How well each head tells two sets of activations apart."""

import random
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from einops import rearrange
from jaxtyping import Bool, Float
from torch import Tensor
lazy from sklearn.base import clone

from ictlens.analysis.activations import Activations, contrast
from ictlens.analysis.ranking import ranked
from ictlens.analysis.svm import fit_svms
from ictlens.core.errors import InputError
from ictlens.core.heads import Head

_VALUES_PER_SOLVE = {"cpu": 2**20}  # what stays in a CPU's cache; other devices take far more


@dataclass(frozen=True, eq=False, repr=False)
class ProbeScores:
    """Cross-validated scores of one probe per head."""

    accuracy: Float[Tensor, "layer head"]
    """Held-out accuracy from 0 to 1, the mean of two folds."""
    margin: Float[Tensor, "layer head"]
    """How many standard deviations the two sides' held-out scores lie apart (d')."""
    floor: float | None = field(default=None, kw_only=True)
    """The best head's accuracy with the labels shuffled, if that was measured: what luck alone reaches."""

    def __repr__(self) -> str:
        best = self.top_heads(1)[0]
        n_layers, n_heads = self.accuracy.shape
        return f"{type(self).__name__}({n_layers} x {n_heads} heads, best {best} at {self.accuracy[best]:.1%})"

    def top_heads(self, top_k: int) -> list[Head]:
        """The `top_k` most accurate heads, best first. The wider margin wins a tie."""
        return ranked(top_k, self.accuracy, self.margin)


def train_probes(
    trusted: Activations,
    untrusted: Activations,
    *,
    groups: Sequence[Hashable] | Tensor | None = None,
    seed: int = 0,
    estimator: Any = None,
    floor: bool = False,
) -> ProbeScores:
    """A linear SVM for every head, scored by 2-fold cross-validation (the paper's Eq. 5 and 7).

    Args:
        trusted: One side of the contrast.
        untrusted: The other side.
        groups: Rows with the same label stay in one fold: give the image ids. One label per pair, or
            per row (trusted, then untrusted). By default row i of both sides is one group.
        seed: Decides the folds.
        estimator: A scikit-learn classifier to fit head by head, in place of the batched SVM.
        floor: Fit every head again with the labels shuffled, to see what luck alone reaches.

    >>> trusted, untrusted = torch.randn(2, 40, 3, 5, 8, generator=torch.Generator().manual_seed(0))
    >>> trusted[:, 2, 1] += 3
    >>> train_probes(trusted, untrusted).top_heads(1)
    [L2H1]
    """
    first, second = contrast(trusted, untrusted)
    is_trusted = torch.arange(len(first) + len(second), device=first.device) < len(first)
    fold = assign_folds(len(first), len(second), groups=groups, seed=seed).to(first.device)
    for part in (fold, ~fold):
        if len(is_trusted[part].unique()) < 2:
            raise InputError("too few rows to cross-validate: each side needs at least two groups (images)")

    sides = [rearrange(side, "row layer head d_head -> (layer head) row d_head") for side in (first, second)]
    budget = _VALUES_PER_SOLVE.get(first.device.type, 2**27)
    per_solve = max(1, budget // (int(fold.sum()) * first.shape[-1]))
    labellings = [is_trusted, _shuffled(is_trusted, fold, seed)] if floor else [is_trusted]
    scored = []
    for parts in zip(*(side.split(per_solve) for side in sides), strict=True):
        x = torch.cat(parts, dim=1).float()
        folds = [
            torch.stack([_separation(_held_out_scores(x, y, train, estimator), y[~train]) for y in labellings])
            for train in (fold, ~fold)
        ]
        scored.append(torch.stack(folds).mean(0).float())
    (accuracy, margin), *lucky = torch.cat(scored, dim=-1).unflatten(-1, first.shape[1:3])
    return ProbeScores(accuracy, margin, floor=float(lucky[0][0].max()) if lucky else None)


def _shuffled(labels: Bool[Tensor, "row"], fold: Bool[Tensor, "row"], seed: int) -> Bool[Tensor, "row"]:
    """The labels in a random order within each fold."""
    generator, shuffled = torch.Generator().manual_seed(seed), labels.clone()
    for rows in (fold, ~fold):
        shuffled[rows] = labels[rows][torch.randperm(int(rows.sum()), generator=generator)]
    return shuffled


def assign_folds(
    n_trusted: int, n_untrusted: int, *, groups: Sequence[Hashable] | Tensor | None = None, seed: int = 0
) -> Bool[Tensor, "row"]:
    """The fold of each row (trusted, then untrusted). It follows the labels, not their order."""
    labels: list[Any] = [*range(n_trusted), *range(n_untrusted)]
    if groups is not None:
        labels = groups.tolist() if hasattr(groups, "tolist") else list(groups)
        if len(labels) == n_trusted == n_untrusted:
            labels = labels * 2
        if len(labels) != n_trusted + n_untrusted:
            raise InputError(f"{len(labels)} groups for {n_trusted} trusted and {n_untrusted} untrusted rows")
    first, second = set(labels[:n_trusted]), set(labels[n_trusted:])
    shuffler, order = random.Random(seed), []
    for kind in (first & second, first - second, second - first):  # so that both folds get both sides
        order += shuffler.sample(sorted(kind, key=repr), len(kind))
    chosen = set(order[::2])
    return torch.tensor([label in chosen for label in labels])


def _held_out_scores(
    x: Float[Tensor, "head row d_head"], y: Bool[Tensor, "row"], train: Bool[Tensor, "row"], estimator: Any
) -> Float[Tensor, "head held_out"]:
    """Positive where the probe says trusted."""
    seen, unseen = (x.index_select(1, rows.nonzero()[:, 0]) for rows in (train, ~train))
    if estimator is None:
        weights = fit_svms(torch.nn.functional.pad(seen, (0, 1), value=1.0), y[train] * 2.0 - 1)
        return (weights[:, None, :-1] @ unseen.mT)[:, 0] + weights[:, -1:]

    scores = []
    for fitted, scored in zip(seen.cpu().numpy(), unseen.cpu().numpy(), strict=True):
        probe = clone(estimator).fit(fitted, y[train].cpu().numpy())
        if hasattr(probe, "decision_function"):
            scores.append(torch.as_tensor(probe.decision_function(scored)))
        else:
            scores.append(torch.as_tensor(probe.predict_proba(scored)[:, 1] - 0.5))
    return torch.stack(scores).to(x)


def _separation(scores: Float[Tensor, "head row"], y: Bool[Tensor, "row"]) -> Float[Tensor, "2 head"]:
    """Accuracy and d'. In float64, so that equal counts of right answers stay exact ties."""
    scores = scores.cpu().double()
    y = y.cpu()
    (var_a, mean_a), (var_b, mean_b) = (torch.var_mean(scores[:, side], 1, correction=0) for side in (y, ~y))
    spread = ((var_a + var_b) / 2).sqrt().clamp_min(1e-6)
    return torch.stack([((scores > 0) == y).double().mean(1), (mean_a - mean_b) / spread])
