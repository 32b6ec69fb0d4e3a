"""The stored tokens that most excite a head, a neuron, a direction or any function of the activations."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from ictlens.analysis.collected import Collected
from ictlens.analysis.sites import points_of
from ictlens.core.errors import InputError
from ictlens.core.heads import VISION

type Unit = str | int | Tensor | Callable[[Tensor], Any]
"""A head (`"L15H6"`), a neuron (`"L12N305"`), a coordinate's index, a direction, or a function that scores rows."""

_UNIT = re.compile(r"(vision\.)?L(\d+)([HN])(\d+)", re.IGNORECASE)
_VALUES_AT_ONCE = 2**20


class TopExample(NamedTuple):
    """One stored token, and its score."""

    prompt: int
    """Its prompt's place among the rows that `collect` was given."""
    token: int
    """Its place among that prompt's stored tokens: with `at="image"`, the number of the image token or patch."""
    score: float


@dataclass(frozen=True, eq=False)
class TopExamples:
    """The stored tokens with the highest scores. Index it or loop over it like a list."""

    best: tuple[TopExample, ...]
    scores: Float[Tensor, "row"]
    """The score of every stored row."""
    name: str
    """The hook point that was read."""
    measure: str
    """What the score is, in words."""

    def __len__(self) -> int:
        return len(self.best)

    def __getitem__(self, place: Any) -> Any:
        return self.best[place]

    def __repr__(self) -> str:
        return f"TopExamples({self.measure}: {', '.join(map(repr, self.best))})"


def rank_examples(
    collected: Collected, unit: Unit, *, site: Any = None, top_k: int = 8, per_photo: int | None = 1
) -> TopExamples:
    """The `top_k` stored tokens that most excite `unit`, best first. The rows are read a few at a time.

    Args:
        collected: What `collect` returned.
        unit: A head, `"L15H6"`, is scored by the length of its output. A neuron, `"L12N305"`, or the index of any
            coordinate, is scored by its value. A direction has the shape of one row, and scores a row by its component
            along it. A function, such as `lambda x: sae.encode(x)[:, 7]`, takes some rows in float32 on the CPU, and
            returns a score for each.
        site: Where to read, if several hook points would do: a site, a hook point's name, or a key such as
            `("resid_post", 12)`. A head is by default read at `z`, and a neuron at `mlp.hook_post`.
        top_k: How many examples, at most.
        per_photo: How many of them one photo may give, or one prompt that has no photo. None sets no limit.
    """
    if not isinstance(collected, Collected):
        raise InputError(f"examples are ranked in what `collect` returned, not in a {type(collected).__name__}")
    if top_k < 1 or (per_photo is not None and per_photo < 1):
        raise InputError(f"top_k={top_k} and per_photo={per_photo}; each must be 1 or more")
    name, score, measure = _named(collected, unit, site) if isinstance(unit, str) else _given(collected, unit, site)
    rows, source = collected[name], collected.source
    scores = torch.cat([_scored(score, some) for some in rows.split(max(1, _VALUES_AT_ONCE // rows[0].numel()))])
    if scores.isnan().any():
        raise InputError(f"the score of row {int(scores.isnan().nonzero()[0])} of {name} is NaN")

    # If all prompts are about one photo, it is the prompts that differ, unless the tokens are the photo's own.
    of_photo = collected.at == "image" or name.startswith(VISION)
    photos = collected.photos if of_photo or len(set(collected.photos)) > 1 else [None] * len(collected.photos)
    prompts, starts = source.tolist(), torch.searchsorted(source, source).tolist()
    best, taken = [], Counter[Any]()
    for row in scores.argsort(descending=True, stable=True).tolist():
        taken[photo := photos[prompts[row]] or prompts[row]] += 1
        if per_photo is None or taken[photo] <= per_photo:
            best.append(TopExample(prompts[row], row - starts[row], float(scores[row])))
        if len(best) == top_k:
            break
    return TopExamples(tuple(best), scores, name, measure)


type _Reading = tuple[str, Callable[[Tensor], Any], str]


def _named(collected: Collected, unit: str, site: Any) -> _Reading:
    if not (named := _UNIT.fullmatch(unit)):
        raise InputError(f"{unit!r} names no head or neuron; write it as L15H6, L12N305 or vision.L5H3")
    side, layer, is_head, index = (named[1] or "").lower(), int(named[2]), named[3] in "Hh", int(named[4])
    if site is None:
        only_vision = all(name.startswith(VISION) for name in collected)
        site = (VISION if only_vision else side) + ("z" if is_head else "mlp.hook_post")
    name = _point(collected, site, layer)
    shape = collected[name].shape
    if (len(shape) == 3) != is_head or index >= shape[1] or not name.startswith(side):
        raise InputError(f"{name} has {shape[1]} {'heads' if len(shape) == 3 else 'neurons'}, and no {unit}")
    if is_head:
        return name, lambda rows: rows[:, index].norm(dim=-1), f"the length of head L{layer}H{index}"
    return name, lambda rows: rows[:, index], f"neuron L{layer}N{index}"


def _given(collected: Collected, unit: Any, site: Any) -> _Reading:
    name = _point(collected, site)
    shape = collected[name].shape[1:]
    if callable(unit):
        return name, unit, "the given score"
    direction = torch.as_tensor(unit, device="cpu").detach()
    if direction.ndim == 0 and not direction.is_floating_point():
        if len(shape) > 1 or not 0 <= int(direction) < shape[0]:
            raise InputError(f"{name} has rows of shape {list(shape)}, with no coordinate {unit}")
        return name, lambda rows: rows[:, int(direction)], f"coordinate {unit}"
    if direction.shape not in (shape, (shape.numel(),)) or not direction.any():
        raise InputError(
            f"a direction in {name} has shape {list(shape)} and is not zero, but this one has shape "
            f"{list(direction.shape)}; a head is named as L15H6"
        )
    direction = torch.nn.functional.normalize(direction.float().flatten(), dim=0)
    return name, lambda rows: rows.flatten(1) @ direction, "the component along a direction"


def _point(collected: Collected, site: Any, layer: int | None = None) -> str:
    """The one collected hook point that `site` and `layer` leave."""
    site, points = points_of(collected.name_of(site) if isinstance(site, tuple) else site, collected)
    if layer is None and len(points) > 1:
        raise InputError(f"{site} was collected in several layers; say which, as in site={(site, min(points))!r}")
    if layer is not None and layer not in points:
        raise InputError(f"{site} was not collected in layer {layer}, but in {', '.join(map(str, points))}")
    return points[min(points) if layer is None else layer]


@torch.no_grad()
def _scored(score: Callable[[Tensor], Any], rows: Float[Tensor, "row ..."]) -> Float[Tensor, "row"]:
    scores = torch.as_tensor(score(rows.to(torch.float32, copy=True)), device="cpu")
    if scores.shape not in ((len(rows),), (len(rows), 1)):
        raise InputError(
            f"the function gave shape {list(scores.shape)} for {len(rows)} rows; it must give one score for each, "
            f"as `lambda x: sae.encode(x)[:, 7]` does"
        )
    return scores.flatten().to(torch.float32, copy=True)  # a view would keep all the function's output alive
