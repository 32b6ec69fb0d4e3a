"""A KV cache with a lane for each prefix, which grows in place."""

from collections.abc import Callable
from typing import Any

from jaxtyping import Float
from torch import Tensor
from transformers import Cache

_SPARE = 64
_AT_FIRST = 384  # most replies end long before their limit, so further slots are made when they are needed

type Keys = Float[Tensor, "lane kv_head slot d_head"]
type Pair = Float[Tensor, "2 lane kv_head slot d_head"]
"""Keys and values."""
type Update = Callable[[int, Tensor, Tensor], Any]
"""From a layer's number and its new keys and values, to those that it attends to."""


class Store:
    """Each layer's keys and values, on that layer's device. Sliding-window layers keep every key too."""

    def __init__(self, lanes: int, size: int, spare: int) -> None:
        self.lanes, self.room, self._planned = lanes, size + min(spare, _AT_FIRST), size + spare
        self.layers: dict[int, Pair] = {}

    def reserve(self, size: int) -> None:
        """Have room for so many slots in each lane."""
        if size > self.room:
            self.room = min(self._planned, size + size // 2) if size <= self._planned else size + max(_SPARE, size // 8)

    def write(self, layer: int, first_lane: int, start: int, new: Pair, size: int = 0) -> tuple[Keys, ...]:
        """Put keys and values at a lane and a slot. Gives those of the same lanes' first `size` slots."""
        stored, (_, count, heads, length, d_head) = self.layers.get(layer), new.shape
        if stored is None or stored.shape[3] < self.room:
            larger = new.new_zeros(2, self.lanes, heads, self.room, d_head)  # zeros, since a mask hides no NaN
            if stored is not None:
                larger[:, :, :, : stored.shape[3]] = stored
            stored = self.layers[layer] = larger
        lanes = stored if count == self.lanes else stored.narrow(1, first_lane, count)
        lanes.narrow(3, start, length).copy_(new)
        return lanes.narrow(3, 0, size).unbind()


class Relay(Cache):
    """Stands in for the decoder's KV cache during one pass. It looks empty, and hands each layer to `update`."""

    def __init__(self, update: Update) -> None:
        super().__init__(layers=[])
        self._update = update

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        return self._update(layer_idx, key_states, value_states)
