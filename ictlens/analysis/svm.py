"""Many small linear SVMs, solved together."""

import torch
from jaxtyping import Float
from torch import Tensor

_MAX_STEPS = 200
_STEP_SIZES = [0.5**halvings for halvings in range(12)]


def fit_svms(
    x: Float[Tensor, "problem row feature"], y: Float[Tensor, "row"], cost: Float[Tensor, "row"] | None = None
) -> Float[Tensor, "problem feature"]:
    """The weights that minimise |w|^2 / 2 + sum(cost max(0, 1 - y w.x)^2) for each problem, with y = 1 or -1.

    With a column of ones in `x` this is `LinearSVC()`'s objective, and `cost` (by default 1) its `sample_weight`. It
    is quadratic while the set of rows inside the margin stays the same, so a full Newton step that leaves the set
    unchanged ends the search.
    """
    cost = torch.ones_like(y) if cost is None else cost
    root = cost.sqrt()  # scaling a row and its margin by this scales its squared loss by the cost
    signed = x * (y * root)[:, None]
    n_problems, _, n_features = signed.shape
    solution = signed.new_zeros(n_problems, n_features)
    live = torch.arange(n_problems, device=x.device)
    weights, slack = solution.clone(), root.to(signed).repeat(n_problems, 1)
    sizes, identity = signed.new_tensor(_STEP_SIZES), torch.eye(n_features, dtype=signed.dtype, device=x.device)
    hessian = torch.baddbmm(identity, signed.mT, signed, alpha=2)
    for _ in range(_MAX_STEPS):
        gradient = weights - 2 * (slack.relu()[:, None] @ signed)[:, 0]
        factor, failed = torch.linalg.cholesky_ex(hessian, upper=True)  # several times faster than lower in MKL
        if failed.any() and x.dtype != torch.float64:  # features too large for float32's precision
            on_cpu = (each.cpu().double() for each in (x, y, cost))  # Apple's MPS has no float64
            return fit_svms(*on_cpu).to(x.dtype).to(x.device)
        step = -torch.cholesky_solve(gradient[..., None], factor, upper=True)[..., 0]
        change = (step[:, None] @ signed.mT)[:, 0]

        before = _loss(weights, slack)
        tried = _loss(weights + sizes[:, None, None] * step, slack - sizes[:, None, None] * change)
        after, best = tried.min(0)
        size = torch.where(after < before, sizes[best], 0)[:, None]
        weights, previous, slack = weights + size * step, slack, slack - size * change
        solution[live] = weights

        inside = (slack > 0).to(signed)
        crossed = inside - (previous > 0).to(signed)
        settled = (best == 0) & ~crossed.any(1)
        going = ~settled & (before - after > 1e-7 * before)
        if not going.any():
            break
        if not going.all():
            kept = going.nonzero()[:, 0]
            state = (live, signed, weights, slack, inside, crossed, hessian)
            live, signed, weights, slack, inside, crossed, hessian = (part.index_select(0, kept) for part in state)
        # Only rows inside the margin count. Either few of them are left, or few have crossed it.
        if inside.sum(1).max() <= 2 * crossed.count_nonzero(1).max():
            hessian = identity + _outer_sum(signed, 2 * inside)
        else:
            hessian = hessian + _outer_sum(signed, 2 * crossed)
    return solution


def _loss(weights: Float[Tensor, "*batch feature"], slack: Float[Tensor, "*batch row"]) -> Float[Tensor, "*batch"]:
    return weights.square().sum(-1) / 2 + slack.relu().square().sum(-1)


def _outer_sum(
    rows: Float[Tensor, "problem row feature"], weights: Float[Tensor, "problem row"]
) -> Float[Tensor, "problem feature feature"]:
    """The weighted sum of each row's outer product with itself, touching only rows whose weight is not 0."""
    index = weights.abs().topk(int(weights.count_nonzero(1).max()), dim=1, sorted=False).indices
    flat = index + rows.shape[1] * torch.arange(len(rows), device=rows.device)[:, None]
    rows = rows.flatten(0, 1).index_select(0, flat.flatten()).unflatten(0, flat.shape)
    return (rows * weights.gather(1, index)[..., None]).mT @ rows
