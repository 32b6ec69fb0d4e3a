"""`ablate`: activations are replaced by zero, by a mean, or by another example's."""

import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
from jaxtyping import Float
from torch import Tensor

from ictlens.analysis.causal.examples import Examples, counterparts
from ictlens.analysis.causal.metrics import CausalMetric
from ictlens.analysis.causal.scan import Groups, Scan
from ictlens.analysis.causal.sites import Cells, Donor, Replaced, lined_up
from ictlens.analysis.causal.trial import Trial
from ictlens.analysis.results import Effects
from ictlens.core.errors import InputError, check_choice
from ictlens.core.heads import Head
from ictlens.models.hooked import HookedLVLM

type Mode = Literal["zero", "mean", "resample"]

type _Donors = Callable[[int, Trial], Donor]
"""What replaces the activations of the example with this number."""

_DONE = {"zero": "set to zero", "mean": "set to its mean", "resample": "taken from another example"}


@torch.inference_mode(False)
def ablate(
    model: HookedLVLM,
    inputs: Any,
    *,
    metric: CausalMetric | Sequence[CausalMetric],
    mode: Mode = "zero",
    reference: Any = None,
    site: Replaced = "z",
    groups: Any = None,
    layers: int | Iterable[int] | None = None,
    keep: Iterable[int] | None = None,
    ranking: Sequence[tuple[int, int] | str] | None = None,
    exact: bool = True,
    seed: int = 0,
    progress: bool = True,
) -> Effects:
    """How far the metric moves when one head, or one layer's activation, is ablated.

    `.values` is [layer, head], or for other sites as from `patch`. For [layer, head], `.curve` has the change in the
    metric when all but the top k heads are ablated together. The curve is always exact.

    Args:
        model: The model, with no hooks on it.
        inputs: What `model.prepare` returned; or a list of these, over whose rows the effects are averaged.
        metric: As for `patch`.
        mode: `zero`; the `mean` over the reference examples, each first averaged over the ablated tokens; or
            `resample`, which takes the activations of one reference example, drawn anew for each example.
        reference: Inputs for `mean` and `resample`. By default these are `inputs`, and none is drawn for its own photo.
        site: As for `patch`.
        groups: The tokens to ablate at, as for `patch`. For `z`, by default the prompt's last token and any reply.
        layers: The layers to ablate in, by default all.
        keep: The values of k for the curve, by default 0, 1, 2, 4, ... and all. `()` leaves the curve out.
        ranking: The heads in the order in which they are kept. By default it is that of their own effects' sizes,
            which flatters the curve; for a fair one, pass the `top_heads` of other examples.
        exact: False estimates each single effect from one backward pass.
        seed: Decides what `resample` draws.
        progress: Show a progress bar over the examples.
    """
    check_choice("mode", mode, Mode)
    cells, path = Cells(model.cfg, site, layers), model.shared_prefix()
    examples = Examples(path, inputs, "the input", list(cells.names.values()))
    found, scan = cells.groups(examples, groups), Scan(examples, metric, exact=exact, progress=progress)
    axes, about = cells.axes(found), f"{site} {_DONE[mode]}"
    counts, order = _curve_plan(cells, keep, ranking, by_head=list(axes) == ["layer", "head"])
    if mode == "zero":
        if reference is not None:
            raise InputError("zero ablation uses no reference; pass mode='mean' or mode='resample' with it")
        donors: _Donors = partial(_zeros, cells)
    else:
        others = Examples(path, inputs if reference is None else reference, "reference", list(cells.names.values()))
        if reference is None and len(others) < 2:
            raise InputError(f"mode={mode!r} needs other examples; give a list of inputs, or reference=")
        if mode == "mean":
            donors = _means(cells, others, cells.groups(others, groups), found)
        else:
            donors = _drawn(cells, examples, others, found, seed, own=reference is None)

    def singly(number: int, trial: Trial) -> Float[Tensor, "change"]:
        return trial.effects(cells.variants(trial, found.masks[number], donors(number, trial)), exact=exact)

    effects = scan.run(singly, axes, f"Ablating {site}", about)
    if not counts:
        return effects
    order = order or effects.top_heads(effects.values.numel())

    def together(number: int, trial: Trial) -> Float[Tensor, "change"]:
        donor, variants = partial(donors(number, trial), 0), []
        edits = {layer: cells.edits(trial, layer, found.masks[number][0], donor) for layer in cells.layers}
        for count in counts:
            kept = set(order[:count])
            gone = {at: [head for head in axes["head"] if (at, head) not in kept] for at in cells.layers}
            variants.append(
                [edit for at, heads in gone.items() if heads for edit in edits[at](torch.tensor(heads, device="cpu"))]
            )
        return trial.effects(variants, exact=True)

    about = f"all other heads' {about}, ranked {'as given' if ranking else 'on these same examples'}"
    scan = Scan(examples, metric, exact=True, progress=progress)
    return replace(effects, curve=scan.run(together, {"heads kept": counts}, "Keeping only the top heads", about))


def _curve_plan(
    cells: Cells, keep: Iterable[int] | None, ranking: Sequence[tuple[int, int] | str] | None, *, by_head: bool
) -> tuple[list[int], list[Head]]:
    """The numbers of heads to keep, and the order that was given for them, if any."""
    counts = None if keep is None else sorted(set(keep))
    if not (by_head and cells.n_heads):
        if counts or ranking:
            raise InputError("keep= and ranking= are for a site with heads, at one group of tokens")
        return [], []
    order = list(dict.fromkeys(Head.within(head, (cells.layers[-1] + 1, cells.n_heads)) for head in ranking or ()))
    total = len(order) or len(cells.layers) * cells.n_heads
    if counts is None:
        counts = sorted({0, *(2**power for power in range(total.bit_length())), total})
    if not all(count in range(total + 1) for count in counts):
        raise InputError(f"keep={counts}, but {total} heads are ranked; choose from 0 to {total}")
    return counts, order


def _zeros(cells: Cells, _: int, trial: Trial) -> Donor:
    own = cells.activations(trial.recording)
    return lambda group, name: own[name].new_zeros(()).expand_as(own[name])


def _means(cells: Cells, reference: Examples, its_groups: Groups, groups: Groups) -> _Donors:
    counts = torch.stack([masks.any(1) for masks in its_groups.masks]).sum(0)
    if its_groups.axes != groups.axes or not counts.all():
        raise InputError("reference must have tokens in the same groups as the input")
    totals: dict[str, Tensor] = {}
    for example, masks in zip(reference, its_groups.masks, strict=True):
        shares = masks / masks.sum(1, keepdim=True).clamp_min(1) / counts[:, None]
        for name, each in cells.activations(reference.recording(example)).items():
            totals[name] = totals.get(name, 0) + torch.einsum("gp,p...->g...", shares.to(each.device), each.float())

    def donors(_: int, trial: Trial) -> Donor:
        own = cells.activations(trial.recording)
        return lambda group, name: totals[name][group].expand_as(own[name])

    return donors


def _drawn(cells: Cells, examples: Examples, reference: Examples, groups: Groups, seed: int, *, own: bool) -> _Donors:
    chooser, photos, drawn = random.Random(seed), reference.photos, []
    for number, (example, masks) in enumerate(zip(examples, groups.masks, strict=True)):
        others = [each for each in range(len(reference)) if not own or each != number]
        other = reference[
            chooser.choice([each for each in others if not own or photos[each] != photos[number]] or others)
        ]
        drawn.append((other, counterparts(example, other, masks.any(0))))
    return lambda number, _: lined_up(cells.activations(reference.recording(drawn[number][0])), drawn[number][1])
