"""ICT, its two ablations and its random control, as methods."""

from dataclasses import asdict, replace

from ictlens.methods.ict.fit import ICT
from ictlens.methods.ict.old_results import SETTINGS
from ictlens.methods.method import Method
from ictlens.methods.registry import Grid, register

_STRENGTHS = (-1 / 2, -1 / 4, 0, 1 / 8, 1 / 4, 1 / 2, 1)


def _method(name: str, steering: ICT, whole: ICT | None = None) -> Method:
    details = {**asdict(steering.setting), **SETTINGS}
    return Method(name, steering.shift(), details=details, ablation_of=whole.shift() if whole else None)


def _grid(steering: ICT, chosen: Grid) -> Grid:
    """Alphas from negative to as long as the heads' own output, for each K that a fit tries."""
    top_ks = chosen.get("top_k") or steering.image.head_counts
    alphas = [steering.alpha_for(strength, top_ks[len(top_ks) // 2]) for strength in _STRENGTHS]
    return {"alpha": alphas, "beta": [None], "top_k": top_ks}


@register("ict", grid=_grid)
def ict(steering: ICT, alpha: float | None = None, beta: float | None = None, top_k: int | None = None) -> Method:
    """Both levels, by default at the tuned setting."""
    return _method("ict", steering.at(alpha, beta, top_k))


@register("ict-image")
def image_only(steering: ICT) -> Method:
    """The image level alone."""
    return _method("ict-image", steering.at(beta=0), steering)


@register("ict-object")
def object_only(steering: ICT) -> Method:
    """The object level alone."""
    return _method("ict-object", steering.at(0, steering.setting.beta), steering)


@register("random-shift")
def random_shift(steering: ICT, seed: int = 0) -> Method:
    """ICT's heads and lengths, in random directions."""
    return replace(_method("random-shift", steering), shift=steering.shift().randomised(seed=seed), control=True)
