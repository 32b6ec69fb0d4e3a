"""Attention for one row that holds many sequences, under a mask that keeps them apart."""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention


def packed_attention(
    query: Float[Tensor, "lane head token d_head"],
    key: Float[Tensor, "lane kv_head key d_head"],
    value: Float[Tensor, "lane kv_head key d_head"],
    mask: Float[Tensor, "lane 1 token key"] | None,
    scale: float,
) -> Float[Tensor, "lane token head d_head"]:
    """Heads that share keys attend together, where transformers would copy the keys."""
    lanes, heads, tokens, d_head = query.shape
    if mask is not None and heads > key.shape[1] and tokens > 1:
        mask = mask.repeat(1, 1, heads // key.shape[1], 1)
    z = scaled_dot_product_attention(query.reshape(lanes, key.shape[1], -1, d_head), key, value, mask, scale=scale)
    return z.reshape(query.shape).transpose(1, 2)


class Lanes:
    """Folds a row that holds several photos' tokens, one photo after another, into a batch with a lane for each.

    Only attention sees the batch, so no token looks at another photo's keys, and no matrix product runs on padding.
    """

    def __init__(self, counts: Sequence[int], device: torch.device) -> None:
        self.shape = len(counts), max(counts)
        self.places = np.flatnonzero(np.arange(self.shape[1]) < np.array(counts)[:, None])
        """Where each token of the row stands in the flattened batch."""
        self.are_even = min(counts) == max(counts)
        self._gathers: Tensor | None = None
        if not self.are_even:
            sources = np.zeros(len(counts) * max(counts), dtype=np.int64)  # padding repeats the first token
            sources[self.places] = np.arange(len(self.places))
            self._gathers = torch.from_numpy(np.concatenate([sources, self.places])).to(device)

    def fold(self, x: Float[Tensor, "1 head token d_head"]) -> Float[Tensor, "lane head token d_head"]:
        if self.shape[0] == 1:
            return x
        if self._gathers is not None:
            x = x.index_select(2, self._gathers[: -len(self.places)].to(x.device))
        return x[0].unflatten(1, self.shape).transpose(0, 1)

    def unfold(self, z: Float[Tensor, "lane token head d_head"]) -> Float[Tensor, "1 token head d_head"]:
        if self.shape[0] == 1:
            return z
        z = z.flatten(0, 1)[None]
        return z if self._gathers is None else z.index_select(1, self._gathers[-len(self.places) :].to(z.device))
