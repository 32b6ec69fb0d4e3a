"""Putting heads in order."""

from jaxtyping import Float
from torch import Tensor

from ictlens.core.errors import InputError
from ictlens.core.heads import Head


def ranked(
    top_k: int, scores: Float[Tensor, "layer head"], ties: Float[Tensor, "layer head"] | None = None
) -> list[Head]:
    """The `top_k` heads with the highest scores, best first. The higher value in `ties` wins a tie."""
    total, n_heads = scores.numel(), scores.shape[1]
    if not 1 <= top_k <= total:
        raise InputError(f"top_k={top_k}, but this model has {total} heads; choose 1 to {total}")
    scores = scores.cpu()
    order = (scores if ties is None else ties.cpu()).flatten().argsort(descending=True, stable=True)
    order = order[scores.flatten()[order].argsort(descending=True, stable=True)]
    return [Head(*divmod(index, n_heads)) for index in order[:top_k].tolist()]
