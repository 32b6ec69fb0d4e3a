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


type Site = Literal[
    "z",
    "attn_out",
    "mlp_out",
    "resid_pre",
    "resid_mid",
    "resid_post",
    "image_embed",
    "vision.z",
    "vision.attn_out",
    "vision.mlp_out",
    "vision.resid_pre",
    "vision.resid_mid",
    "vision.resid_post",
]
"""Where a shift is read and added. Only `z` and `vision.z` are per head, and only `image_embed` is not in every layer.

The sites that start with `vision.` are in the layers of the vision tower.
"""

VISION = "vision."
"""How the names of the vision side's sites and hook points start."""

UNKNOWN_TOWER = "this model's vision tower is not of a known layout; docs/adding-a-family.md says how to add it"


def hook_name(site: Site, layer: int) -> str:
    """The name of a site's hook point in one layer.

    >>> hook_name("resid_pre", 2), hook_name("vision.z", 5)
    ('blocks.2.hook_resid_pre', 'vision.blocks.5.attn.hook_z')
    """
    check_choice("site", site, Site)
    if site == "image_embed":
        return "hook_image_embed"
    side, dot, kind = site.rpartition(".")
    return f"{side}{dot}blocks.{layer}.{'attn.' * (kind == 'z')}hook_{kind}"
