"""Many small linear SVMs, solved together."""

import torch
from jaxtyping import Float
from torch import Tensor

_MAX_STEPS = 200
_STEP_SIZES = 0.5 ** torch.arange(12.0)


def fit_svms(x: Float[Tensor, "problem row feature"], y: Float[Tensor, "row"]) -> Float[Tensor, "problem feature"]:
    """The weights that minimise |w|^2 / 2 + sum(max(0, 1 - y w.x)^2) for each problem, with y = 1 or -1.

    With a column of ones in `x` this is `LinearSVC()`'s objective. It is quadratic while the set of rows
    inside the margin stays the same, so a full Newton step that leaves the set unchanged ends the search.
    """
    signed = x * y[:, None]
    n_problems, _, n_features = signed.shape
    solution = signed.new_zeros(n_problems, n_features)
    live = torch.arange(n_problems, device=x.device)
    weights, slack = solution.clone(), torch.ones_like(signed[..., 0])
    sizes = _STEP_SIZES.to(signed)
    for _ in range(_MAX_STEPS):
        gradient = weights - 2 * (slack.relu()[:, None] @ signed)[:, 0]
        factor, failed = torch.linalg.cholesky_ex(_hessian(signed, slack > 0))
        if failed.any() and x.dtype != torch.float64:  # features too large for float32's precision
            return fit_svms(x.double(), y.double()).to(x.dtype)
        step = -torch.cholesky_solve(gradient[..., None], factor)[..., 0]
        change = (step[:, None] @ signed.mT)[:, 0]

        before = _loss(weights, slack)
        tried = _loss(weights + sizes[:, None, None] * step, slack - sizes[:, None, None] * change)
        after, best = tried.min(0)
        size = torch.where(after < before, sizes[best], 0)[:, None]
        weights, previous, slack = weights + size * step, slack, slack - size * change
        solution[live] = weights

        settled = (best == 0) & ((slack > 0) == (previous > 0)).all(1)
        going = ~settled & (before - after > 1e-7 * before)
        if not going.any():
            break
        if not going.all():
            live, signed, weights, slack = live[going], signed[going], weights[going], slack[going]
    return solution


def _loss(weights: Float[Tensor, "*batch feature"], slack: Float[Tensor, "*batch row"]) -> Float[Tensor, "*batch"]:
    return weights.square().sum(-1) / 2 + slack.relu().square().sum(-1)


def _hessian(signed: Float[Tensor, "problem row feature"], inside: Tensor) -> Float[Tensor, "problem feature feature"]:
    """Only rows inside the margin count, and after the first steps they are few."""
    if not inside.all():
        kept, index = inside.to(signed.dtype).topk(int(inside.sum(1).max()), dim=1, sorted=False)
        signed = signed[torch.arange(len(signed), device=signed.device)[:, None], index].mul_(kept[..., None])
    identity = torch.eye(signed.shape[-1], dtype=signed.dtype, device=signed.device)
    return torch.baddbmm(identity, signed.mT, signed, alpha=2)
