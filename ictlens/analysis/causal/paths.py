"""`path_patch`: what one head hands straight to another."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from typing import Any, Literal

import torch
from jaxtyping import Float, Int
from torch import Tensor

from ictlens.analysis.causal.examples import Pairs
from ictlens.analysis.causal.metrics import CausalMetric, Tokens
from ictlens.analysis.causal.scan import Scan, chosen_layers, indices
from ictlens.analysis.causal.sites import differing, lined_up
from ictlens.analysis.causal.trial import Trial
from ictlens.analysis.results import Effects
from ictlens.core.errors import InputError, check_choice
from ictlens.core.heads import Head, hook_name
from ictlens.engine.changes import Edit
from ictlens.models.hooked import HookedLVLM

type HeadInput = Literal["q", "k", "v"]


@torch.inference_mode(False)
def path_patch(
    model: HookedLVLM,
    clean: Any,
    corrupted: Any,
    *,
    receiver: tuple[int, int] | str,
    metric: CausalMetric | Sequence[CausalMetric],
    input: HeadInput = "q",
    at: Tokens | Sequence[Tokens] = "real",
    layers: int | Iterable[int] | None = None,
    exact: bool = True,
    progress: bool = True,
) -> Effects:
    """How far the metric of `corrupted` moves when one receiver alone reads a head's output from `clean`.

    The path is the direct one, through the residual stream: the heads and MLPs between the two see the corrupted
    output. All that follows the receiver runs afresh. `.values` is [layer, head] by sender, and is zero from the
    receiver's layer on. The other arguments are as for `patch`.

    Args:
        model: The model, with no hooks on it.
        clean: The inputs that senders' outputs come from.
        corrupted: The inputs that are run.
        receiver: A head, as `"L19H7"` or `(19, 7)`; or `"logits"`, for each head's direct effect on the metric.
        metric: What to watch.
        input: Which of the head's inputs gets the clean output: `q`, `k` or `v`. Heads that share its keys and values
            keep the corrupted ones.
        at: The tokens at which the sender's output is patched, by default all.
        layers: The senders' layers, by default all.
        exact: False estimates every effect from one backward pass.
        progress: Show a progress bar over the examples.
    """
    check_choice("input", input, HeadInput)
    cfg = model.cfg
    head = None if receiver == "logits" else Head.within(receiver, cfg.shape[:2])
    if head and not head.layer:
        raise InputError(f"{head} is in the first layer, so no head sends to it")
    senders, last = chosen_layers(layers, cfg.n_layers), head.layer if head else cfg.n_layers - 1
    earlier = [layer for layer in senders if layer < last or not head]
    pairs = Pairs(model.shared_prefix(), clean, corrupted, [hook_name("z", layer) for layer in {*earlier, last}])
    masks, scan = pairs.corrupted.masks(at, "at"), Scan(pairs.corrupted, metric, exact=exact, progress=progress)
    offsets, name, heads, siblings = pairs.offsets(masks), hook_name("resid_post", last), None, []
    if head:
        sharing = 1 if input == "q" else cfg.n_heads // cfg.n_key_value_heads
        name, heads = f"blocks.{last}.hook_{input}_input", torch.tensor([head.head // sharing], device="cpu")
        siblings = [each for each in range(cfg.n_heads) if each // sharing == heads and each != head.head]
    sent = _sender(model)

    def measure(number: int, trial: Trial) -> Float[Tensor, "change"]:
        donor = lined_up(pairs.clean.recording(pairs.clean[number]).kept, offsets[number])
        tokens, variants = indices(masks[number], trial), list[list[Edit]]()
        tokens = tokens if head else tokens[torch.isin(tokens, trial.reads)]  # the logits read no other token
        for layer in earlier:
            z, other = trial.recording.kept[hook_name("z", layer)], donor(0, hook_name("z", layer))
            moved = differing(z, other, tokens)
            changes = (partial(sent, Head(layer, each), z, other, moved, bool(head)) for each in range(cfg.n_heads))
            variants += [[Edit(name, last, moved, heads, values, adds=True)] for values in changes]
        starts = [int(edit.tokens[0]) for (edit,) in variants if len(edit.tokens)]
        held = [_frozen(trial, last, siblings, min(starts))] if siblings and starts else []
        later = (len(senders) - len(earlier)) * cfg.n_heads
        return torch.nn.functional.pad(trial.effects(variants, exact=exact, held=held), (0, later))

    target = f"the {input} input of {head}" if head else "the logits"
    axes = {"layer": senders, "head": range(cfg.n_heads)}
    return scan.run(measure, axes, f"Paths into {target}", f"each head's clean output, sent to {target} alone")


def _frozen(trial: Trial, layer: int, heads: list[int], start: int) -> Edit:
    """The edit that keeps these heads' outputs as they were, from one token on."""
    name, tokens = hook_name("z", layer), torch.arange(start, trial.stop, device="cpu")
    z = trial.recording.kept[name][tokens][:, heads]
    return Edit(name, layer, tokens, torch.tensor(heads, device="cpu"), lambda: z)


def _sender(model: HookedLVLM) -> Callable[..., Tensor]:
    """A function that gives the change of the residual stream when one head's `z` is another run's."""

    @lru_cache(maxsize=1)  # reading quantised weights is slow
    def weights(layer: int) -> tuple[Float[Tensor, "head d_head d_model"], Float[Tensor, "d_model"]]:
        attention = model.blocks[layer].attn
        return attention.W_O.detach().float(), attention.b_O.float()

    def sent(head: Head, z: Tensor, other: Tensor, tokens: Int[Tensor, "token"], per_head: bool) -> Tensor:
        w_o, b_o = weights(head.layer)
        z, other = z[tokens].to(w_o), other[tokens, head.head].to(w_o)
        change = (other - z[:, head.head]) @ w_o[head.head]
        if norm := getattr(model.blocks[head.layer], "ln1_post", None):  # Gemma norms the heads' sum first
            whole = z.flatten(1) @ w_o.flatten(0, 1) + b_o
            change = norm(whole + change) - norm(whole)
        return change[:, None] if per_head else change

    return sent
