"""How much work a model may take on at once, worked out in bytes from its shapes and the free memory."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ictlens.core.devices import free_bytes
from ictlens.models.config import Config
from ictlens.models.parts import Parts, device_of

_USABLE = 0.9  # of the free memory; an allocator loses the rest to fragments
_PASS_SHARE = 4  # one pass may take a quarter of that, and keys and values get the rest


class Costs(NamedTuple):
    """Bytes."""

    slot: int
    """What is kept of one token: its keys and values in all layers, and its embedding."""
    token: int
    """The most that the decoder holds for each token of a pass."""
    pixel: float
    """The most that the vision tower holds for each of the numbers in `pixel_values`."""
    row: int
    """One row of logits, with its float32 copies."""

    @classmethod
    def of(cls, cfg: Config, parts: Parts) -> Costs:
        size, tower = cfg.dtype.itemsize, parts.full.config.vision_config
        width, d_mlp = (cfg.vision.d_model, cfg.vision.d_mlp) if cfg.vision else (cfg.d_model, cfg.d_mlp)
        side = getattr(tower, "patch_size", 14)
        per_patch = 3 * (side if isinstance(side, int) else side[0]) ** 2 * getattr(tower, "temporal_patch_size", 1)
        return cls(
            slot=size * (2 * cfg.n_layers * cfg.n_key_value_heads * cfg.d_head + cfg.d_model),
            token=size * (4 * cfg.d_model + max(3 * cfg.d_mlp, 7 * cfg.n_heads * cfg.d_head)),
            pixel=size * (2 + (6 * width + 3 * d_mlp) / per_patch),
            row=cfg.d_vocab * (8 if size >= 4 else 16),
        )

    def longest_image(self, free: int, pixels_per_token: int) -> int:
        """The most tokens that one image may have, if it is to be held both clean and noised."""
        return int(_USABLE * free / (3 * self.slot + max(self.token, self.pixel * pixels_per_token)))


def free_for(parts: Parts) -> int:
    """The free bytes on the fullest of the decoder's devices."""
    return min(map(free_bytes, {device_of(layer) for layer in parts.decoder.layers}))


class Need(NamedTuple):
    """What one photo asks of a KV cache."""

    prefix: int
    """The tokens up to the end of its image."""
    text: int
    """The tokens that will follow them, in all its prompts and replies together."""
    lanes: int = 1
    """In how many ways it is shown at once."""


def slots_for(needs: Sequence[Need]) -> int:
    """The size of a cache for all of these, in which every lane is as long as the longest."""
    return sum(each.lanes for each in needs) * (max(each.prefix for each in needs) + max(each.text for each in needs))


@dataclass(frozen=True)
class Budget:
    """The limits on batches and caches. What is larger than a limit all by itself runs alone."""

    costs: Costs
    on_cpu: bool
    tokens: int
    """In one pass of the decoder."""
    pixels: int
    """Numbers of `pixel_values` in one pass of the vision tower."""
    rows: int
    """Of logits at a time."""
    slots: int
    """Tokens whose keys and values are kept."""

    @classmethod
    def within(cls, free: float, costs: Costs, *, on_cpu: bool) -> Budget:
        """The limits for so many free bytes. They move in steps, so that two runs on one machine seldom differ."""
        usable = max(0.0, _USABLE * free)

        def limit(cost: float, enough: int) -> int:
            return min(enough, _rounded(usable / _PASS_SHARE / cost, 1))

        tokens, pixels = limit(costs.token, 512 if on_cpu else 8192), limit(costs.pixel, 2**25)
        rows = limit(costs.row, 256)
        working = max(tokens * costs.token, pixels * costs.pixel, rows * costs.row)
        slots = _rounded((usable - working) / costs.slot, 4)
        return cls(costs, on_cpu, tokens, pixels, rows, min(slots, 2**14) if on_cpu else slots)

    @classmethod
    def now(cls, cfg: Config, parts: Parts, set_aside: int = 0) -> Budget:
        """The limits for what is free now, less `set_aside` bytes."""
        return cls.within(free_for(parts) - set_aside, Costs.of(cfg, parts), on_cpu=cfg.device.type == "cpu")

    @property
    def tokens_per_photo(self) -> int:
        """In one pass. Their attention to each other is quadratic, so a long list of prompts goes in pieces."""
        return min(self.tokens, 2048)

    @property
    def photos_per_pass(self) -> int:
        """Of the tower, and of prefixes. One photo keeps a CPU busy."""
        return 1 if self.on_cpu else 32

    @property
    def threads(self) -> int:
        """That prepare photos. If the model runs on the CPU, there is no core to spare."""
        return 0 if self.on_cpu else min(8, os.cpu_count() or 1)

    def photos_per_pool(self, *, long_replies: bool) -> int:
        """How many photos make one unit of a run. This does not depend on memory, so all processes agree on it."""
        return (16 if long_replies else 1) if self.on_cpu else (128 if long_replies else 32)

    def halved(self) -> Budget:
        """What to try after memory has run out."""
        limits = (max(1, each // 2) for each in (self.tokens, self.pixels, self.rows, self.slots))
        return Budget(self.costs, self.on_cpu, *limits)

    def holds(self, needs: Sequence[Need]) -> bool:
        """Whether these photos fit into one cache, with a lane to spare for a question on the side."""
        return slots_for([*needs, needs[0]._replace(lanes=1)]) <= self.slots


def runs[T](items: Iterable[T], fits: Callable[[list[T]], bool]) -> Iterator[list[T]]:
    """The items in order, cut into the longest runs that fit. Each has at least one.

    >>> list(runs([1, 2, 9, 3, 1], lambda run: sum(run) <= 4))
    [[1, 2], [9], [3, 1]]
    """
    run = list[T]()
    for item in items:
        if run and not fits([*run, item]):
            yield run
            run = []
        run.append(item)
    if run:
        yield run


def _rounded(number: float, bits: int) -> int:
    """Down to so many leading binary digits, and at least 1."""
    whole = max(1, int(number))
    dropped = max(0, whole.bit_length() - bits)
    return whole >> dropped << dropped
