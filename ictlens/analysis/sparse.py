"""Linear probes that read a few heads together. Rows of weight 0 take no part."""

from collections.abc import Sequence

import torch
from jaxtyping import Bool, Float
from torch import Tensor
lazy from sklearn.linear_model import LogisticRegression

from ictlens.analysis.ranking import ranked
from ictlens.analysis.similarity import ridge
from ictlens.core.heads import Head
from ictlens.core.row_store import Layered

type Probe = tuple[Float[Tensor, "layer head d_head"], float]
"""Weights, which are zero on the heads that are not read, on the CPU; and a bias."""

type ByLayer = Float[Tensor, "row layer head d_head"] | Layered
"""Activations in memory or on disk. They are read a layer at a time."""

_SHRINKAGE = 0.1
_RIDGE = 0.01


def best_heads(z: ByLayer, label: Bool[Tensor, "row"], weight: Float[Tensor, "row"], count: int) -> list[Head]:
    """The `count` heads (or all) whose outputs, each alone, explain most of the label's variance."""
    label, weight = label.cpu(), weight.float().cpu()
    used = weight > 0
    share, sign, explained = weight[used] / weight.sum(), label[used] * 2.0 - 1, []
    for layer in range(z.shape[1]):
        x = z.select(1, layer).cpu()[used].float().transpose(0, 1)
        x = x - (share @ x)[:, None]
        covariance, towards = (x * share[:, None]).mT @ x, (share * sign) @ x
        shrinkage = (_SHRINKAGE * covariance.diagonal(0, 1, 2).mean(1)).clamp_min(1e-12)
        covariance += shrinkage[:, None, None] * torch.eye(x.shape[2], device="cpu")
        explained.append((towards * torch.linalg.solve(covariance, towards)).sum(1))
    return ranked(min(count, z.shape[1] * z.shape[2]), torch.stack(explained))


def sparse_logistic(
    z: ByLayer,
    heads: Sequence[Head],
    label: Bool[Tensor, "row"],
    weight: Float[Tensor, "row"],
    penalty: float,
) -> Probe:
    """A probe for the label's log-odds. `penalty` is scikit-learn's `alpha`, for weights that average 1."""
    label, weight = label.cpu(), weight.cpu()
    used = weight > 0
    x = _Features(z, heads, used)
    fitted = LogisticRegression(alpha=penalty, max_iter=1000)
    fitted.fit(x.values.cpu().double().numpy(), label[used].numpy(), (weight[used] / weight[used].mean()).numpy())
    return x.probe(torch.from_numpy(fitted.coef_[0]).float(), float(fitted.intercept_[0]))


def sparse_ridge(
    z: ByLayer,
    heads: Sequence[Head],
    target: Float[Tensor, "row"],
    weight: Float[Tensor, "row"],
) -> Probe:
    """A probe that predicts the target, by ridge regression."""
    x, y = _Features(z, heads, weight > 0), target.cpu()[weight.cpu() > 0].float()
    return x.probe(ridge(x.values, y[:, None], _RIDGE)[:, 0], float(y.mean()))


def sparse_map(
    z: ByLayer, heads: Sequence[Head], targets: Tensor, weight: Float[Tensor, "row"]
) -> Float[Tensor, "feature+1 target"]:
    """`sparse_ridge` for many targets: from these heads' outputs side by side, and a final 1, to each target."""
    x, y = _Features(z, heads, weight > 0), targets.cpu()[weight.cpu() > 0].float()
    return x.affine(ridge(x.values, y, _RIDGE), y.mean(0))


class _Features:
    """Some heads' outputs side by side, centred, and scaled so that each head counts alike."""

    def __init__(self, z: ByLayer, heads: Sequence[Head], used: Bool[Tensor, "row"]):
        self._shape, (self._layers, self._heads) = z.shape[1:], torch.tensor(heads, device="cpu").T
        x = torch.stack([z.select(1, layer)[:, head].cpu()[used.cpu()].float() for layer, head in heads], 1)
        self._mean = x.mean(0)
        self._scale = (x.var(0, correction=0).mean(1, keepdim=True) * len(heads)).sqrt().clamp_min(1e-6)
        self.values = ((x - self._mean) / self._scale).flatten(1)

    def affine(
        self, coefficients: Float[Tensor, "feature target"], intercepts: Float[Tensor, "target"]
    ) -> Float[Tensor, "feature+1 target"]:
        """Linear functions of `values`, as ones of the heads' raw outputs. The last row holds the biases."""
        weights = coefficients.to(self._mean) / self._scale.expand_as(self._mean).reshape(-1, 1)
        return torch.cat([weights, (intercepts - self._mean.flatten() @ weights)[None]])

    def probe(self, coefficients: Float[Tensor, "feature"], intercept: float) -> Probe:
        """A linear function of `values`, as one of the raw activations."""
        raw = self.affine(coefficients[:, None], torch.tensor([intercept], device="cpu"))[:, 0]
        spread = raw.new_zeros(self._shape).index_put((self._layers, self._heads), raw[:-1].view_as(self._mean))
        return spread, float(raw[-1])
