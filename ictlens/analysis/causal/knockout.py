"""`knockout`: some tokens are stopped from attending to some others."""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from ictlens.analysis.causal.examples import Examples
from ictlens.analysis.causal.metrics import CausalMetric, Tokens
from ictlens.analysis.causal.scan import Groups, Scan, chosen_layers, indices
from ictlens.analysis.causal.trial import Trial
from ictlens.analysis.results import Effects
from ictlens.core.errors import InputError
from ictlens.engine.changes import Cut
from ictlens.models.hooked import HookedLVLM


@torch.inference_mode(False)
def knockout(
    model: HookedLVLM,
    inputs: Any,
    *,
    source: Any,
    metric: CausalMetric | Sequence[CausalMetric],
    target: Tokens | Sequence[Tokens] = "response",
    window: int | None = 1,
    layers: int | Iterable[int] | None = None,
    by_head: bool = False,
    exact: bool = True,
    progress: bool = True,
) -> Effects:
    """How far the metric moves when `target` tokens cannot attend to `source` tokens, in a window of layers.

    Every head's scores for them are set to minus infinity, so the rest of its attention still sums to one. `.values`
    is [layer], or [layer, group] for several sources. `by_head` puts a head axis after the layer's.

    Args:
        model: The model, with no hooks on it.
        inputs: What `model.prepare` returned; or a list of these, over whose rows the effects are averaged.
        source: The tokens that are hidden, in any form that `patch` takes for `groups`.
        metric: As for `patch`.
        target: The tokens that they are hidden from: a mask, its name or a function that gives one, or a list with
            one for each input. By default the prompt's last token and any reply.
        window: How many layers are cut together, centred on each layer and clipped at the model's ends. An even
            window has one more layer before its centre than after. None cuts all `layers` at once, and gives no
            layer axis.
        layers: The centres of the windows, by default all layers.
        by_head: Cut each head by itself, to see which heads read the source. The window is then one layer.
        exact: False estimates every effect from one backward pass.
        progress: Show a progress bar over the examples.
    """
    n_layers = model.cfg.n_layers
    centres = chosen_layers(layers, n_layers)
    if window is not None and not (isinstance(window, int) and window >= 1):
        raise InputError(f"window={window}; give a number of layers from 1 on, or None for all at once")
    if by_head and window != 1:
        raise InputError(f"by_head=True cuts one head of one layer at a time; leave out window={window}")
    examples = Examples(model.shared_prefix(), inputs, "the input")
    sources, targets = Groups.of(examples, source, "source"), examples.masks(target, "target")
    windows: list[Sequence[int]] = [centres]
    axes, where = sources.axes or {"group": ["source"]}, f"{len(centres)} layers at once"
    if window:
        windows = [range(max(0, at - window // 2), min(n_layers, at + (window + 1) // 2)) for at in centres]
        axes, where = {"layer": centres, **sources.axes}, f"windows of {window} layers" if window > 1 else "one layer"
    heads: Sequence[int | None] = [None]
    if by_head:
        heads = range(model.cfg.n_heads)
        axes, where = {"layer": centres, "head": heads, **sources.axes}, "one head"

    def measure(number: int, trial: Trial) -> Float[Tensor, "change"]:
        masks, tokens = sources.masks[number], indices(targets[number], trial)

        @cache
        def seeing(visible: Tensor, group: int) -> Int[Tensor, "token"]:
            rows = visible[tokens]
            if not (rows & ~masks[group]).any(1).all():
                raise InputError("a target token would have nothing left to attend to; take some tokens out of source")
            return tokens[(rows & masks[group]).any(1)]

        recorded = trial.recording.layers
        variants = [
            [Cut(layer, seeing(recorded[layer].visible, group), mask, head) for layer in cut]
            for cut in windows
            for head in heads
            for group, mask in enumerate(masks)
        ]
        return trial.effects(variants, exact=exact)

    scan = Scan(examples, metric, exact=exact, progress=progress)
    return scan.run(measure, axes, "Attention knockout", f"attention cut in {where}")
