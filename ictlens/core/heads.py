"""Names for attention heads and for the places where activations are read."""

import re
from collections.abc import Sequence
from operator import contains
from typing import Any, Literal, NamedTuple

from ictlens.core.errors import InputError, check_choice


class Head(NamedTuple):
    """One attention head.

    >>> Head(12, 7)
    L12H7
    """

    layer: int
    head: int

    def __repr__(self) -> str:
        return f"L{self.layer}H{self.head}"

    @classmethod
    def within(cls, head: tuple[int, int] | str, grid: Sequence[int]) -> Head:
        """`head`, as (layer, head) or by its name, if a model of `grid` = (layers, heads) has it.

        >>> Head.within("l2h0", (3, 4))
        L2H0
        """
        named = re.fullmatch(r"L(\d+)H(\d+)", head, re.IGNORECASE) if isinstance(head, str) else None
        pair: Any = tuple(map(int, named.groups())) if named else head
        if not (
            isinstance(pair, tuple | list)
            and len(pair) == 2
            and all(map(contains, map(range, grid), pair, strict=False))
        ):
            raise InputError(f"there is no head {head!r}; give (layer, head) up to ({grid[0] - 1}, {grid[1] - 1})")
        return cls(*map(int, pair))


type Site = Literal["z", "attn_out", "mlp_out", "resid_pre", "resid_mid", "resid_post", "image_embed"]
"""Where a shift is read and added. Only `z` is per head, and only `image_embed` is not in every layer."""


def hook_name(site: Site, layer: int) -> str:
    """The name of a site's hook point in one layer."""
    check_choice("site", site, Site)
    return {"z": f"blocks.{layer}.attn.hook_z", "image_embed": "hook_image_embed"}.get(
        site, f"blocks.{layer}.hook_{site}"
    )
