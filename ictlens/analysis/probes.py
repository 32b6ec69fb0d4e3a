"""How well each head tells two sets of activations apart."""

import random
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import batched
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor
lazy from sklearn.base import clone
lazy from sklearn.utils.validation import has_fit_parameter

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
    """Held-out accuracy from 0 to 1, the mean of two folds. Both sides count alike, so chance is 0.5."""
    margin: Float[Tensor, "layer head"]
    """How many standard deviations the two sides' held-out scores lie apart (d')."""
    floor: float | None = field(default=None, kw_only=True)
    """The best head's accuracy with the labels shuffled, if that was measured: what luck alone reaches."""
    chance: float = field(default=0.5, kw_only=True)
    """The accuracy of guessing: one over the number of classes."""
    site: str = field(default="z", kw_only=True)
    """Where the activations were read. A site without heads has one column."""
    layers: tuple[int, ...] = field(default=(), kw_only=True)
    """The layer of each row. Unless it is given, it is 0, 1, 2, ..."""
    classes: tuple[Hashable, ...] = field(default=("untrusted", "trusted"), kw_only=True)
    """The labels that the probes tell apart."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "layers", tuple(self.layers or range(len(self.accuracy))))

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

    Sides of different sizes weigh the same, in training and in the score (balanced accuracy). Probes compute in
    float32 on the activations' device, a few heads at a time, and their scores come back on the CPU.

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
    is_trusted = torch.arange(len(first) + len(second), device="cpu") < len(first)
    fold = assign_folds(len(first), len(second), groups=groups, seed=seed)
    for part in (fold, ~fold):
        if len(is_trusted[part].unique()) < 2:
            raise InputError("too few rows to cross-validate: each side needs at least two groups (images)")

    budget = _VALUES_PER_SOLVE.get(first.device.type, 2**27)
    per_solve = max(1, budget // (int(fold.sum()) * first.shape[-1]))
    labellings = [is_trusted, _shuffled(is_trusted, fold, seed)] if floor else [is_trusted]
    uneven, scored = len(first) != len(second), []
    for heads in batched(np.ndindex(first.shape[1:3]), per_solve, strict=False):
        # The only copy of the input, which may be far larger than memory.
        x = first.new_empty(len(heads), len(fold), first.shape[-1], dtype=torch.float32)
        for own, (layer, head) in zip(x, heads, strict=True):
            own[: len(first)], own[len(first) :] = first[:, layer, head], second[:, layer, head]
        folds = [
            torch.stack(
                [_separation(_held_out_scores(x, y, train, estimator, uneven), y[~train], uneven) for y in labellings]
            )
            for train in (fold, ~fold)
        ]
        scored.append(torch.stack(folds).mean(0).float())
    (accuracy, margin), *lucky = torch.cat(scored, dim=-1).unflatten(-1, first.shape[1:3])
    return ProbeScores(accuracy, margin, floor=float(lucky[0][0].max()) if lucky else None)


def _shuffled(labels: Bool[Tensor, "row"], fold: Bool[Tensor, "row"], seed: int) -> Bool[Tensor, "row"]:
    """The labels in a random order within each fold."""
    generator, shuffled = torch.Generator().manual_seed(seed), labels.clone()
    for rows in (fold, ~fold):
        shuffled[rows] = labels[rows][torch.randperm(int(rows.sum()), generator=generator, device="cpu")]
    return shuffled


def assign_folds(
    n_trusted: int, n_untrusted: int, *, groups: Sequence[Hashable] | Tensor | None = None, seed: int = 0
) -> Bool[Tensor, "row"]:
    """Whether each row (trusted, then untrusted) is in the first fold, on the CPU. The rows' order does not matter."""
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
    return torch.tensor([label in chosen for label in labels], device="cpu")


def _held_out_scores(
    x: Float[Tensor, "head row d_head"],
    y: Bool[Tensor, "row"],
    train: Bool[Tensor, "row"],
    estimator: Any,
    balance: bool,
) -> Float[Tensor, "head held_out"]:
    """The scores of the rows outside `train`, on the CPU; positive where the probe says trusted.

    With `balance`, the two sides weigh the same in training, however many rows each has.
    """
    seen, unseen = (x.index_select(1, rows.nonzero()[:, 0].to(x.device)) for rows in (train, ~train))
    y = y[train]
    cost = len(y) / (2 * torch.where(y, y.sum(), (~y).sum())) if balance else None
    if estimator is None:
        padded = torch.nn.functional.pad(seen, (0, 1), value=1.0)
        weights = fit_svms(padded, (y * 2.0 - 1).to(x), None if cost is None else cost.to(x))
        return ((weights[:, None, :-1] @ unseen.mT)[:, 0] + weights[:, -1:]).cpu()

    labels, rows, options, scores = y.numpy(), np.arange(len(y)), {}, []
    if cost is not None and getattr(estimator, "class_weight", None) is None:
        if has_fit_parameter(estimator, "sample_weight"):
            options["sample_weight"] = cost.numpy()
        else:  # repeat the smaller side's rows instead
            sides = rows[labels], rows[~labels]
            rows = np.concatenate([np.resize(side, max(map(len, sides))) for side in sides])
    for fitted, scored in zip(seen.cpu().numpy(), unseen.cpu().numpy(), strict=True):
        probe = clone(estimator).fit(fitted[rows], labels[rows], **options)
        has_scores = hasattr(probe, "decision_function")
        scores.append(probe.decision_function(scored) if has_scores else probe.predict_proba(scored)[:, 1] - 0.5)
    return torch.from_numpy(np.stack(scores)).float()


def _separation(scores: Float[Tensor, "head row"], y: Bool[Tensor, "row"], balance: bool) -> Float[Tensor, "2 head"]:
    """Accuracy (with `balance`, the mean of the two sides') and d'. In float64, so that ties stay exact."""
    scores = scores.double()
    right = ((scores > 0) == y).double()
    accuracy = (right[:, y].mean(1) + right[:, ~y].mean(1)) / 2 if balance else right.mean(1)
    (var_a, mean_a), (var_b, mean_b) = (torch.var_mean(scores[:, side], 1, correction=0) for side in (y, ~y))
    spread = ((var_a + var_b) / 2).sqrt().clamp_min(1e-6)
    return torch.stack([accuracy, (mean_a - mean_b) / spread])
