"""Finding a site's hook points, by any of its spellings, among those that were collected."""

import re
from collections import defaultdict
from collections.abc import Iterable

from ictlens.core.errors import InputError
from ictlens.core.heads import VISION
from ictlens.models.names import familiar

_NAME = re.compile(rf"({re.escape(VISION)}|)(?:blocks\.(\d+)\.)?(.*)")


def site_of(name: str) -> tuple[str, int]:
    """A hook point's site, and its layer, which is 0 outside the blocks.

    >>> site_of("vision.blocks.5.attn.hook_z"), site_of("blocks.2.mlp.hook_post"), site_of("hook_image_embed")
    (('vision.z', 5), ('mlp.hook_post', 2), ('image_embed', 0))
    """
    ((side, layer, kind), *_) = _NAME.findall(name)
    return side + kind.removeprefix("attn.hook_").removeprefix("hook_"), int(layer or 0)


def points_of(site: str | None, names: Iterable[str]) -> tuple[str, dict[int, str]]:
    """A site's own name, and its hook point in each layer that `names` has. None stands for the only site there is.

    >>> names = ["blocks.3.mlp.hook_post", "blocks.1.mlp.hook_post", "blocks.1.attn.hook_q"]
    >>> points_of("post", names)
    ('mlp.hook_post', {1: 'blocks.1.mlp.hook_post', 3: 'blocks.3.mlp.hook_post'})
    >>> points_of("attn.hook_q", names)
    ('q', {1: 'blocks.1.attn.hook_q'})
    """
    sites, meant = defaultdict[str, dict[int, str]](dict), defaultdict[str, dict[int, str]](dict)
    for name in names:
        own, layer = site_of(name)
        sites[own][layer] = name
        if site is None or site in _spellings(name) or familiar(str(site)) == name:
            meant[own][layer] = name
    if len(meant) != 1:
        trouble = "several sites were collected" if meant else f"site={site!r} was not collected"
        raise InputError(f"{trouble}; pass one of these as site=: {', '.join(meant or sites)}")
    ((own, points),) = meant.items()
    return own, dict(sorted(points.items()))


def _spellings(name: str) -> set[str]:
    ((side, _, kind), *_) = _NAME.findall(name)
    bare = kind.replace("hook_", "")
    last = bare.rpartition(".")[2]
    return {side + each for each in (kind, bare, bare.replace(".", "_"), last, f"hook_{last}")}
