"""`patch`: a corrupted run, with parts of a clean one put in."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from ictlens.analysis.causal.examples import Pairs
from ictlens.analysis.causal.metrics import CausalMetric
from ictlens.analysis.causal.scan import Scan
from ictlens.analysis.causal.sites import Cells, Replaced, lined_up
from ictlens.analysis.causal.trial import Trial
from ictlens.analysis.results import Effects
from ictlens.models.hooked import HookedLVLM


@torch.inference_mode(False)
def patch(
    model: HookedLVLM,
    clean: Any,
    corrupted: Any,
    *,
    metric: CausalMetric | Sequence[CausalMetric],
    site: Replaced = "resid_pre",
    groups: Any = None,
    layers: int | Iterable[int] | None = None,
    exact: bool = True,
    progress: bool = True,
) -> Effects:
    """How far the metric of `corrupted` moves when one part of its activations is taken from `clean`.

    `.values` is [layer, group]. For a site with heads it is [layer, head], or [layer, head, group] with named groups.

    Args:
        model: The model, with no hooks on it.
        clean: What `model.prepare` returned; or a list of these, over whose rows the effects are averaged.
        corrupted: The same for the run that is patched, such as `noised_inputs(...)`.
        metric: `logit_diff(...)`, `log_prob(...)`, or a function from the last position's logits [batch, d_vocab]
            to [batch]. For a list of inputs, it may be a list with one for each.
        site: `resid_pre`, `resid_mid`, `resid_post`, `attn_out` or `mlp_out`; `z`, `q`, `k` or `v`, head by head; or
            `image_embed`, all that the language model gets of an image token, which has no layer axis.
        groups: The tokens to patch together: a mask from `model.positions`, its name such as `"image"`, or a function
            from `Positions` to a mask; a dict of these; a list of either, with one for each input; or
            `"image_tokens"` for each image token by itself. By default `z` and `q` are patched at the prompt's last
            token and any reply, `k` and `v` everywhere, and other sites at the image, question, last token and reply.
        layers: The layers to patch, by default all.
        exact: False estimates every effect from one backward pass (attribution patching).
        progress: Show a progress bar over the examples.
    """
    cells = Cells(model.cfg, site, layers)
    pairs = Pairs(model.shared_prefix(), clean, corrupted, list(cells.names.values()))
    found, scan = cells.groups(pairs.corrupted, groups), Scan(pairs.corrupted, metric, exact=exact, progress=progress)
    offsets, best = pairs.offsets(masks.any(0) for masks in found.masks), []

    def measure(number: int, trial: Trial) -> Float[Tensor, "change"]:
        recording = pairs.clean.recording(pairs.clean[number])
        ending = slice(int(trial.reads[0]) - len(trial.recording.hidden), None)
        if torch.equal(pairs.clean[number].ids[ending], pairs.corrupted[number].ids[ending]):
            best.append(trial.on(recording))
        donor = lined_up(cells.activations(recording), offsets[number])
        return trial.effects(cells.variants(trial, found.masks[number], donor), exact=exact)

    effects = scan.run(measure, cells.axes(found), f"Patching {site}", f"{site} taken from the clean run")
    return replace(effects, clean=torch.stack(best) if len(best) == len(offsets) else None)
