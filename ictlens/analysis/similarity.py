"""Measures of how alike two sets of vectors or activations are."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import normalize
lazy from scipy.optimize import linear_sum_assignment
lazy from sklearn.decomposition import PCA
lazy from sklearn.manifold import TSNE

from ictlens.core.errors import InputError

type Projection = Literal["tsne", "pca"]

FEWEST_ROWS = 4
"""What CKA without its bias, and t-SNE, need."""

_MOST_CELLS = 100_000  # pairs that are worked on at once, so that they stay in the CPU's cache


def cka(a: Float[Tensor, "m row a"], b: Float[Tensor, "n row b"]) -> Float[Tensor, "m n"]:
    """Linear CKA between each set of features in `a` and each in `b`, over the same rows.

    It is 1 for a rotated or rescaled copy. This is the estimate without bias (Song et al., 2012), which is
    near 0 for unrelated features; the usual one is near 1 whenever there are fewer rows than features.

    >>> x = torch.randn(1, 20, 8, generator=torch.Generator().manual_seed(0))
    >>> round(cka(x, 3 * x @ rotation(8, torch.Generator().manual_seed(0))).item(), 4)
    1.0
    """
    return unit_grams(a) @ unit_grams(b).to(a.device).T


def unit_grams(
    features: Float[Tensor, "set row feature"], blocks: Sequence[Int[Tensor, "some"]] | None = None
) -> Float[Tensor, "set pair"]:
    """How alike each two rows are in each set, as a unit vector. The dot product of two of these is their CKA.

    With `blocks` of rows, only pairs within a block count (Nguyen et al., 2021). Rows that are all the same give zeros.
    """
    blocks = [each.to(features.device) for each in blocks or [torch.arange(features.shape[1], device="cpu")]]
    uppers = [torch.ones(len(each), len(each), dtype=torch.bool, device="cpu").triu(1) for each in blocks]
    cells = [each.flatten().nonzero()[:, 0].to(features.device) for each in uppers]
    vectors = features.new_empty(len(features), sum(map(len, cells)), dtype=torch.float32)
    step = max(1, _MOST_CELLS // vectors.shape[1])
    for start in range(0, len(features), step):
        some = features[start : start + step].float()
        scale = torch.linalg.vector_norm(some, dim=(1, 2), keepdim=True).clamp_min(1e-30)
        grams = [_centred_gram(some.index_select(1, rows) / scale).flatten(1) for rows in blocks]
        pairs = [gram.gather(1, upper.expand(len(some), -1)) for gram, upper in zip(grams, cells, strict=True)]
        vectors[start : start + step] = normalize(torch.cat(pairs, 1), dim=1)
    return vectors


def _centred_gram(x: Float[Tensor, "set row feature"]) -> Float[Tensor, "set row row"]:
    """A Gram matrix whose rows, without the diagonal, each sum to zero."""
    n, x = x.shape[1], x - x.mean(1, keepdim=True)
    own = x.square().sum(2, keepdim=True) / (n - 2)
    own = own - own.sum(1, keepdim=True) / (2 * (n - 1))
    return (x @ x.mT).add_(own).add_(own.mT)


def best_pairing(similarity: Float[Tensor, "m n"]) -> tuple[Int[Tensor, "pair"], Int[Tensor, "pair"]]:
    """Rows and columns, each used at most once, whose similarities have the largest sum; on the CPU."""
    rows, columns = linear_sum_assignment(_array(similarity), maximize=True)
    return torch.from_numpy(rows), torch.from_numpy(columns)


def rotation(size: int, generator: torch.Generator) -> Float[Tensor, "size size"]:
    """An orthogonal matrix, drawn evenly from all of them, on the generator's device."""
    q, r = torch.linalg.qr(torch.randn(size, size, generator=generator, device=generator.device))
    return q * r.diagonal().sign()


def ridge(x: Float[Tensor, "row a"], y: Float[Tensor, "row b"], penalty: float) -> Float[Tensor, "a b"]:
    """The linear map from centred `x` to centred `y`. `penalty` is relative to the mean variance of `x`."""
    device, x, y = x.device, x.cpu().double(), y.cpu().double()  # Apple's MPS has no float64
    x, y = x - x.mean(0), y - y.mean(0)
    gram = x.T @ x
    damping = (penalty * gram.diagonal().mean()).clamp_min(1e-12)
    return torch.linalg.solve(gram + damping * torch.eye(len(gram), device="cpu"), x.T @ y).float().to(device)


def project(vectors: Float[Tensor, "row d"], method: Projection, *, seed: int = 0) -> Float[np.ndarray, "row 2"]:
    """The vectors as points in a plane. The same seed gives the same points."""
    if method not in ("tsne", "pca"):
        raise InputError(f"unknown method {method!r}; choose 'tsne' or 'pca'")
    if len(vectors) < FEWEST_ROWS or vectors.shape[1] < 2 or (vectors == vectors[0]).all():
        raise InputError(f"a map needs at least {FEWEST_ROWS} vectors that differ, and there are {len(vectors)}")
    if method == "pca":
        return PCA(2, random_state=seed).fit_transform(_array(vectors))
    perplexity = min(30, (len(vectors) - 1) / 3)
    return TSNE(perplexity=perplexity, max_iter=500, angle=0.8, random_state=seed).fit_transform(_array(vectors))


def project_together(
    groups: Sequence[Float[Tensor, "row d"]], method: Projection, *, seed: int = 0
) -> list[Float[np.ndarray, "row 2"]]:
    """Several groups of long vectors as points in one plane."""
    gram = torch.cat([torch.cat([a @ b.T for b in groups], 1) for a in groups]).double()
    spread, axes = torch.linalg.eigh(gram)
    short = axes * spread.clamp_min(0).sqrt()  # as far apart as the vectors, in no more dimensions than rows
    return np.split(project(short, method, seed=seed), np.cumsum([len(each) for each in groups[:-1]]))


def _array(values: Tensor) -> np.ndarray:
    return values.detach().cpu().float().numpy()
