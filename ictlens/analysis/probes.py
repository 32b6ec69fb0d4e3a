"""How well each head or layer tells classes of activations apart."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
lazy from sklearn.base import clone
lazy from sklearn.utils.validation import has_fit_parameter

from ictlens.analysis.activations import Activations
from ictlens.analysis.folds import assign_folds, shuffled
from ictlens.analysis.labelled import Labelled, Labels, two_sides, with_labels
from ictlens.analysis.ranking import ranked
from ictlens.analysis.svm import svm_scores
from ictlens.core.errors import InputError
from ictlens.core.heads import Head

_VALUES_PER_SOLVE = {"cpu": 2**20}  # what stays in a CPU's cache; other devices take far more


@dataclass(frozen=True, eq=False, repr=False)
class ProbeScores:
    """Cross-validated scores of one probe per head, or per layer at a site without heads."""

    accuracy: Float[Tensor, "layer head"]
    """Held-out accuracy from 0 to 1, the mean of two folds. All classes count alike (balanced accuracy)."""
    margin: Float[Tensor, "layer head"]
    """How many standard deviations a class's held-out scores lie from the others' (d'), averaged over classes."""
    floor: float | None = field(default=None, kw_only=True)
    """The best probe's accuracy with the labels shuffled, if that was measured: what luck alone reaches."""
    chance: float = field(default=0.5, kw_only=True)
    """The accuracy of guessing: one over the number of classes."""
    site: str = field(default="z", kw_only=True)
    """Where the activations were read. A site without heads has one column."""
    layers: tuple[int, ...] = field(default=(), kw_only=True)
    """The layer of each row. Unless it is given, it is 0, 1, 2, ..."""
    classes: tuple[Hashable, ...] = field(default=("untrusted", "trusted"), kw_only=True)
    """The labels that the probes tell apart."""
    folds: Bool[Tensor, "row"] | None = field(default=None, kw_only=True)
    """For each labelled row (trusted, then untrusted), whether it was in the first fold. A saved fit has none."""

    def __post_init__(self) -> None:
        if len(self.layers) != len(self.accuracy):
            object.__setattr__(self, "layers", tuple(range(len(self.accuracy))))

    def __repr__(self) -> str:
        (n_layers, n_heads), best = self.accuracy.shape, self.top_heads(1)[0]
        found = f"{n_layers} x {n_heads} heads, best {best}"
        if n_heads == 1:
            found = f"{self.site} in {n_layers} layer{'s' * (n_layers > 1)}, best {best.layer}"
        floor = "" if self.floor is None else f", floor {self.floor:.1%}"
        return f"{type(self).__name__}({found} at {self.accuracy.max():.1%}, chance {self.chance:.1%}{floor})"

    def top_heads(self, top_k: int) -> list[Head]:
        """The `top_k` most accurate heads, best first. The wider margin wins a tie."""
        return [Head(self.layers[row], head) for row, head in ranked(top_k, self.accuracy, self.margin)]

    def top_layers(self, top_k: int) -> list[int]:
        """The `top_k` layers with the most accurate probes, best first."""
        if not 1 <= top_k <= len(self.layers):
            raise InputError(f"top_k={top_k}; choose from 1 to the {len(self.layers)} layers that were probed")
        return list(dict.fromkeys(head.layer for head in self.top_heads(self.accuracy.numel())))[:top_k]


def train_probes(
    trusted: Activations,
    untrusted: Activations | None = None,
    *,
    labels: Labels | None = None,
    site: str | None = None,
    groups: Labels | None = None,
    seed: int = 0,
    estimator: Any = None,
    floor: bool | None = None,
) -> ProbeScores:
    """A linear SVM for every head, or every layer of a site without heads, scored by 2-fold cross-validation.

    This is the paper's Eq. 5 and 7. Classes of different sizes weigh the same, in training and in the score (balanced
    accuracy). Each of several classes is fitted against the rest. Activations are read a layer at a time, and the
    scores come back on the CPU.

    Args:
        trusted: One side of a contrast, or all the activations if there are `labels`.
        untrusted: The other side.
        labels: The class of each prompt, whose tokens are then averaged; or of each row that `collect` stored, to
            probe single tokens.
        site: Such as `z`, `resid_post`, `mlp.hook_post` or `vision.z`, in whichever layers it was collected. By
            default it is the only one that was collected, and `z` in a cache.
        groups: Prompts of one group stay in one fold. Give one for each prompt (trusted, then untrusted), or for each
            pair. By default a group is one photo's prompts, if `collect` stored them; otherwise it is a prompt, or row
            i of both sides.
        seed: Decides the folds.
        estimator: A scikit-learn classifier to fit in place of the batched SVM.
        floor: Fit every probe again with the labels shuffled, to see what luck alone reaches. By default this is done
            with `labels`, and not with two sides.

    >>> trusted, untrusted = torch.randn(2, 40, 3, 5, 8, generator=torch.Generator().manual_seed(0))
    >>> trusted[:, 2, 1] += 3
    >>> train_probes(trusted, untrusted).top_heads(1)
    [L2H1]
    """
    if (untrusted is None) == (labels is None):
        raise InputError("give either two sides, as in train_probes(a, b), or labels, as in train_probes(a, labels=y)")
    classes: Sequence[Any]
    names: Sequence[Any]
    if labels is None:
        rows, classes, names = two_sides(trusted, untrusted, site, groups), [False, True], ("untrusted", "trusted")
    else:
        rows = with_labels(trusted, labels, site, groups)
        names = classes = sorted(set(rows.labels), key=lambda label: (type(label).__name__, label))
    fold = assign_folds(rows.labels, rows.groups, seed)
    number = {label: number for number, label in enumerate(classes)}
    y = torch.tensor([number[label] for label in rows.labels], device="cpu")
    with_floor = labels is not None if floor is None else floor
    labellings = torch.stack([y, shuffled(y, rows.groups, fold, seed)] if with_floor else [y])

    scored = [
        torch.stack([_tested(x, labellings, train, estimator) for train in (fold, ~fold)]).mean(0).float()
        for x in _batches(rows, int(fold.sum()))
    ]
    (accuracy, margin), *lucky = torch.cat(scored, dim=-1).unflatten(-1, (len(rows.layers), -1))
    return ProbeScores(
        accuracy,
        margin,
        floor=float(lucky[0][0].max()) if lucky else None,
        chance=1 / len(classes),
        site=rows.site,
        layers=rows.layers,
        classes=tuple(names),
        folds=fold,
    )


def _batches(rows: Labelled, n_train: int) -> Iterator[Float[Tensor, "probe row width"]]:
    """The rows of a few probes at a time, in float32: the only copy of an input that may be far larger than memory."""
    x, filled = None, 0
    for done, layer in enumerate(rows.layers):
        pieces = rows.read(layer)
        first, (_, n_heads, width) = pieces[0], pieces[0].shape
        per_solve = max(1, _VALUES_PER_SOLVE.get(first.device.type, 2**27) // (n_train * width))
        for head in range(n_heads):
            if x is None:
                size = min(per_solve, (len(rows.layers) - done) * n_heads - head)
                x, filled = first.new_empty(size, len(rows.labels), width, dtype=torch.float32), 0
            for room, piece in zip(x[filled].split(list(map(len, pieces))), pieces, strict=True):
                room.copy_(piece[:, head])
            if (filled := filled + 1) == len(x):
                if not (x.amin().isfinite() and x.amax().isfinite()):
                    raise InputError("the activations hold NaN or infinite values")
                yield x
                x = None


def _tested(
    x: Float[Tensor, "probe row width"],
    labellings: Int[Tensor, "labelling row"],
    train: Bool[Tensor, "row"],
    estimator: Any,
) -> Float[Tensor, "labelling 2 probe"]:
    """Each probe's accuracy and margin on the rows outside `train`."""
    seen, unseen = (x.index_select(1, rows.nonzero()[:, 0].to(x.device)) for rows in (train, ~train))
    taught = labellings[:, train]
    counts = torch.stack([y.bincount() for y in taught])
    costs = taught.shape[1] / (counts.shape[1] * counts.gather(1, taught))  # so that the classes weigh the same
    if estimator is None:
        sides = _against_the_rest(taught)
        scores = svm_scores(seen, sides.flatten(0, 1) * 2.0 - 1, costs.repeat_interleave(sides.shape[1], 0), unseen)
        scores = scores.unflatten(0, sides.shape[:2])
    else:
        scores = torch.stack([_scores_of(estimator, seen, *each, unseen) for each in zip(taught, costs, strict=True)])
    return torch.stack([_separation(*each) for each in zip(scores, labellings[:, ~train], strict=True)])


def _against_the_rest(y: Int[Tensor, "*batch row"]) -> Bool[Tensor, "*batch target row"]:
    """Whether each row is of each class. Two classes need one score, which is the second's."""
    n_classes = int(y.max()) + 1
    return y[..., None, :] == torch.arange(int(n_classes == 2), n_classes, device="cpu")[:, None]


def _scores_of(
    estimator: Any,
    seen: Float[Tensor, "probe row width"],
    y: Int[Tensor, "row"],
    cost: Float[Tensor, "row"],
    unseen: Float[Tensor, "probe held_out width"],
) -> Float[Tensor, "target probe held_out"]:
    """What `svm_scores` gives, from a scikit-learn classifier."""
    labels, rows, options, scores = y.numpy(), np.arange(len(y)), {}, []
    if (cost != 1).any() and getattr(estimator, "class_weight", None) is None:
        if has_fit_parameter(estimator, "sample_weight"):
            options["sample_weight"] = cost.numpy()
        else:  # repeat the smaller classes' rows instead
            classes = [rows[labels == label] for label in np.unique(labels)[::-1]]
            rows = np.concatenate([np.resize(own, max(map(len, classes))) for own in classes])
    for fitted, scored in zip(seen.cpu().numpy(), unseen.cpu().numpy(), strict=True):
        probe = clone(estimator).fit(fitted[rows], labels[rows], **options)
        if hasattr(probe, "decision_function"):
            scores.append(probe.decision_function(scored).reshape(len(scored), -1))
        else:
            scores.append(probe.predict_proba(scored)[:, int(labels.max() == 1) :] - 0.5)
    return torch.from_numpy(np.stack(scores)).float().permute(2, 0, 1).contiguous()


def _separation(scores: Float[Tensor, "target probe row"], y: Int[Tensor, "row"]) -> Float[Tensor, "2 probe"]:
    """Balanced accuracy and d'. In float64, so that ties stay exact."""
    scores, margins = scores.double(), []
    right = ((scores[0] > 0 if len(scores) == 1 else scores.argmax(0)) == y).double()
    accuracy = torch.stack([right[:, y == label].mean(1) for label in y.unique()]).mean(0)
    for own, side in zip(scores, _against_the_rest(y), strict=True):
        (var_a, mean_a), (var_b, mean_b) = (torch.var_mean(own[:, rows], 1, correction=0) for rows in (side, ~side))
        margins.append((mean_a - mean_b) / ((var_a + var_b) / 2).sqrt().clamp_min(1e-6))
    return torch.stack([accuracy, torch.stack(margins).mean(0)])
