"""Linear SVMs: many small ones solved together, and wide ones through their rows' inner products."""

import torch
from jaxtyping import Float
from torch import Tensor
lazy from scipy.optimize import nnls

_MAX_STEPS = 200
_STEP_SIZES = [0.5**halvings for halvings in range(12)]
_WIDEST_HEAD, _MAX_SWAPS, _COLUMNS = 256, 40, 1024


def svm_scores(
    seen: Float[Tensor, "probe row width"],
    sides: Float[Tensor, "target row"],
    costs: Float[Tensor, "target row"],
    unseen: Float[Tensor, "probe held_out width"],
) -> Float[Tensor, "target probe held_out"]:
    """`LinearSVC().fit(seen, side, cost).decision_function(unseen)` for each probe and each target, on the CPU."""
    _, n_rows, width = seen.shape
    if width > _WIDEST_HEAD and n_rows < 2 * width:
        weights = torch.stack([fit_wide(x.cpu(), sides, costs) for x in seen], dim=1)
        pieces = zip(weights[..., :-1].split(_COLUMNS, -1), unseen.cpu().split(_COLUMNS, -1), strict=True)
        scores = sum(torch.einsum("tpw,prw->tpr", own, columns.double()) for own, columns in pieces)
        return (weights[..., -1:] + scores).float()
    padded = torch.nn.functional.pad(seen, (0, 1), value=1.0)
    fits = (fit_svms(padded, side.to(seen), cost.to(seen)) for side, cost in zip(sides, costs, strict=True))
    return torch.stack([(each[:, None, :-1] @ unseen.mT)[:, 0] + each[:, -1:] for each in fits]).cpu()


def fit_wide(
    x: Float[Tensor, "row width"], sides: Float[Tensor, "target row"], costs: Float[Tensor, "target row"]
) -> Float[Tensor, "target width+1"]:
    """What `fit_svms` gives for `x` with a column of ones, from a [row, row] matrix that all targets share.

    It works in float64, since a residual stream's few huge coordinates would drown the rest in its inner products.
    """
    kernel = x.new_ones(len(x), len(x), dtype=torch.float64)
    for columns in map(Tensor.double, x.split(_COLUMNS, 1)):
        kernel.addmm_(columns, columns.T)
    shares = torch.stack([_row_shares(kernel, *each) for each in zip(sides.double(), costs.double(), strict=True)])
    return torch.cat([*(shares @ columns.double() for columns in x.split(_COLUMNS, 1)), shares.sum(1, True)], dim=1)


def _row_shares(
    kernel: Float[Tensor, "row row"], y: Float[Tensor, "row"], cost: Float[Tensor, "row"]
) -> Float[Tensor, "row"]:
    """How much of each row the weights hold: the solution of the dual problem.

    Once it is known which rows lie inside the margin, that is one linear system. Each solution corrects the guess.
    """

    def factor(rows: Tensor) -> Tensor:
        system = kernel[rows[:, None], rows]
        system.diagonal().mul_(1 + 1e-14).add_(0.5 / cost[rows])  # the factor covers what rounding took from it
        return torch.linalg.cholesky(system, upper=True)

    inside, every = torch.ones_like(y, dtype=torch.bool), torch.arange(len(y), device=y.device)
    for _ in range(_MAX_SWAPS):
        shares = torch.zeros_like(y)
        shares[inside] = torch.cholesky_solve(y[inside, None], factor(every[inside]), upper=True)[:, 0]
        inside, guessed = torch.where(inside, y * shares > 0, y * (kernel @ shares) < 1), inside
        if torch.equal(inside, guessed):
            return shares
    # The guesses can go in circles. This solver changes one row at a time, and always ends.
    upper = factor(every)
    target = torch.linalg.solve_triangular(upper.T, y[:, None], upper=False)[:, 0]
    return y * torch.from_numpy(nnls((upper * y).numpy(), target.numpy(), maxiter=100 * len(y))[0])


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
