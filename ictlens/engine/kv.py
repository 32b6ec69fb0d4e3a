"""A KV cache with a lane for each prefix, which grows in place."""

from collections.abc import Callable
from typing import Any

from jaxtyping import Float
from torch import Tensor
from transformers import Cache

_SPARE = 64
_AT_FIRST = 384  # most replies end long before their limit, so further slots are made when they are needed

type Keys = Float[Tensor, "lane kv_head slot d_head"]
type Update = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]]
"""From a layer's number and its new keys and values, to those that it attends to."""


class Store:
    """Each layer's keys and values, on that layer's device. Sliding-window layers keep every key too."""

    def __init__(self, lanes: int, size: int, spare: int) -> None:
        self.lanes, self.room, self._planned = lanes, size + min(spare, _AT_FIRST), size + spare
        self.layers: dict[int, Float[Tensor, "2 lane kv_head slot d_head"]] = {}

    def reserve(self, size: int) -> None:
        """Have room for so many slots in each lane."""
        if size > self.room:
            self.room = min(self._planned, size + size // 2) if size <= self._planned else size + max(_SPARE, size // 8)

    def write(
        self, layer: int, first_lane: int, start: int, keys: Keys, values: Keys, size: int = 0
    ) -> tuple[Keys, Keys]:
        """Put keys and values at a lane and a slot. Gives those of the same lanes' first `size` slots."""
        stored = self.layers.get(layer)
        if stored is None or stored.shape[3] < self.room:
            # Zeros, since a mask hides no NaN.
            larger = keys.new_zeros(2, self.lanes, keys.shape[1], self.room, keys.shape[3])
            if stored is not None:
                larger[:, :, :, : stored.shape[3]] = stored
            stored = self.layers[layer] = larger
        lanes = stored if keys.shape[0] == self.lanes else stored.narrow(1, first_lane, keys.shape[0])
        for slots, new in zip(lanes.narrow(3, start, keys.shape[2]).unbind(), (keys, values), strict=True):
            slots.copy_(new)
        keys, values = lanes.narrow(3, 0, size).unbind()
        return keys, values


class Relay(Cache):
    """Stands in for the decoder's KV cache during one pass. It looks empty, and hands each layer to `update`."""

    def __init__(self, update: Update) -> None:
        super().__init__(layers=[])
        self._update = update

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        return self._update(layer_idx, key_states, value_states)
