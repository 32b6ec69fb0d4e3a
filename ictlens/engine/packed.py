"""Attention for one row that holds many sequences, under a mask that keeps them apart."""

import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

_SPARSE = 8  # a CPU gains by copying out each token's own keys once it sees fewer than one in so many
_MOST_COPIES = 8  # of a layer's keys, which bounds the memory


class PackedAttention:
    """Serves all layers of one pass. Heads that share keys attend together, where transformers would copy the keys."""

    def __init__(self) -> None:
        self._visible: dict[int, tuple[Tensor, Int[Tensor, "token own"] | None]] = {}
        self._copies: Float[Tensor, "2 kv_head key d_head"] | None = None

    def __call__(
        self,
        query: Float[Tensor, "1 head token d_head"],
        key: Float[Tensor, "1 kv_head key d_head"],
        value: Float[Tensor, "1 kv_head key d_head"],
        mask: Float[Tensor, "1 1 token key"],
        scale: float,
    ) -> Float[Tensor, "1 token head d_head"]:
        n_kv, own = key.shape[1], self._own_keys(mask)
        if own is None:
            rows = query.reshape(1, n_kv, -1, query.shape[3])
            z = scaled_dot_product_attention(
                rows, key, value, mask.repeat(1, 1, query.shape[1] // n_kv, 1), scale=scale
            )
            return z.reshape(query.shape).transpose(1, 2)
        rows = rearrange(query, "1 (kv group) token d -> token kv group d", kv=n_kv)
        if self._copies is None or self._copies.shape[2] != own.numel():  # fresh memory costs more than the copying
            self._copies = key.new_empty(2, n_kv, own.numel(), key.shape[3])
        for source, copy in zip((*key[0], *value[0]), self._copies.flatten(0, 1), strict=True):
            torch.index_select(source, 0, own.flatten(), out=copy)
        key, value = self._copies.unflatten(2, own.shape).transpose(1, 2)
        z = scaled_dot_product_attention(rows, key, value, mask[0, 0].gather(1, own)[:, None, None], scale=scale)
        return z.flatten(1, 2)[None]

    def _own_keys(self, mask: Float[Tensor, "1 1 token key"]) -> Int[Tensor, "token own"] | None:
        """The keys that each token sees, padded with ones that it does not; None if that would not pay."""
        if not mask.is_cpu or torch.is_grad_enabled():
            return None
        if id(mask) not in self._visible:
            most = int((mask == 0).sum(-1).max())
            n_tokens, n_keys = mask.shape[2:]
            sparse = _SPARSE * most < n_keys and n_tokens * most <= _MOST_COPIES * n_keys
            self._visible[id(mask)] = (
                mask,
                mask[0, 0].topk(most, sorted=False).indices.sort().values if sparse else None,
            )
        return self._visible[id(mask)][1]
