"""A KV cache that grows in place."""

from typing import Any

from jaxtyping import Float
from torch import Tensor
from transformers import Cache, DynamicLayer

_SPARE = 128


class _GrowingLayer(DynamicLayer):
    """`keys` and `values` are views of a larger store, so that a step copies its own tokens and no others."""

    _store: Float[Tensor, "2 1 kv_head slot d_head"] | None = None

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        start, store = self.get_seq_length(), self._store
        end = start + key_states.shape[2]
        if store is None or end > store.shape[3]:
            room = end + max(_SPARE, end // 4)
            self._store = key_states.new_empty(2, *key_states.shape[:2], room, key_states.shape[3])
            if store is not None:
                self._store[:, :, :, :start] = store[:, :, :, :start]
            store, self.is_initialized = self._store, True
        store[0, :, :, start:end], store[1, :, :, start:end] = key_states, value_states
        self.keys, self.values = store[:, :, :, :end]
        return self.keys, self.values


def growing_cache() -> Cache:
    """It knows no config, so sliding-window layers keep every key too; masks apply the window."""
    return Cache(layer_class_to_replicate=_GrowingLayer)
