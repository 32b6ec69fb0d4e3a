"""One example and its metric, under any number of changes: made for real, or estimated from one backward pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from ictlens.core.errors import InputError
from ictlens.core.heads import hook_name
from ictlens.engine.changes import Cut, Edit, Variant
from ictlens.engine.prefix import PrefixPath
from ictlens.engine.recording import Recording
from ictlens.engine.replay import PackedRow, Rerun, passes

_STEPS, _NULL_EDITS, _SPREADS = 16, 24, 5


@dataclass(frozen=True, eq=False)
class Trial:
    """A recorded pass, and how to score its logits."""

    path: PrefixPath
    recording: Recording
    reads: Int[Tensor, "read"]
    """The tokens whose logits the metric needs, in order."""
    score: Callable[[Float[Tensor, "read d_vocab"]], Float[Tensor, ""]]

    @property
    def stop(self) -> int:
        """No token from here on can move the metric."""
        return int(self.reads[-1]) + 1

    @cached_property
    def baseline(self) -> Float[Tensor, ""]:
        """The metric with no change."""
        return self.on(self.recording)

    def on(self, other: Recording) -> Float[Tensor, ""]:
        """The same metric on another pass that ends as this one does."""
        return self._scores(other.hidden[self.reads - len(self.recording.hidden)][None])[0]

    @torch.no_grad()
    def _scores(self, hidden: Float[Tensor, "variant read d_model"]) -> Float[Tensor, "variant"]:
        logits = self.path.machine.unrounded_logits(hidden.flatten(0, 1)).unflatten(0, hidden.shape[:2])
        return torch.stack(list(map(self.score, logits))).float().cpu()

    def effects(
        self, variants: Sequence[Variant], *, exact: bool, held: Sequence[Edit] = ()
    ) -> Float[Tensor, "variant"]:
        """The metric under each variant, less the baseline. `held` edits keep activations as they were, under all."""
        if not exact:
            return self.estimates(variants, held)[0]
        variants = [[change for change in each if len(change.tokens)] for each in variants]
        some = [index for index, each in enumerate(variants) if each]
        reruns = [Rerun.of(self.recording, [*variants[index], *held], self.stop) for index in some]

        def run() -> Float[Tensor, "variant"]:
            effects = torch.zeros(len(variants), device="cpu")
            for group in passes(reruns, self.path.tokens_per_pass):
                hidden = PackedRow([reruns[each] for each in group]).run(self.path.machine, self.recording, self.reads)
                effects[[some[each] for each in group]] = self._scores(hidden) - self.baseline
            return effects

        return self.path.within_memory(run)

    def estimates(self, variants: Sequence[Variant], held: Sequence[Edit] = ()) -> Float[Tensor, "2 variant"]:
        """Each variant's change of the activations times the metric's gradient; and how far rounding could move that.

        Rounding blurs a change and the way that it is read, by a few steps of the dtype times their lengths.
        """
        found = torch.zeros(len(variants), 2, device="cpu")
        changes = [(index, change) for index, each in enumerate(variants) for change in each if len(change.tokens)]
        if changes:
            row, seen = self.gradients([change for _, change in changes], held)
            terms, step = [], torch.finfo(self.recording.hidden.dtype).eps
            for _, change in changes:
                before, difference, gradient = _moved(change, row, *seen[change.name])
                blur = gradient.norm() * (before.norm() + difference.norm()) / before.numel() ** 0.5
                terms.append(torch.stack([(difference * gradient).sum(), _STEPS * step * blur]))
            places = torch.tensor([index for index, _ in changes], device="cpu")
            found.index_add_(0, places, torch.stack([each.to(terms[0].device) for each in terms]).cpu())
        return found.T

    @torch.inference_mode(False)
    def gradients(
        self, changes: Variant, held: Sequence[Edit] = ()
    ) -> tuple[PackedRow, dict[str, tuple[Tensor, Tensor]]]:
        """The row of all tokens that these changes reach; and at their hook points, its activation and gradient."""
        row = PackedRow([Rerun.of(self.recording, [*changes, *held], self.stop)._replace(changes=held)])
        machine, seen, nudges = replace(self.path.machine, grad=True), dict[str, Tensor](), list[Tensor]()

        def nudge(activation: Tensor, hook: Any) -> Tensor:
            seen[hook.name] = activation.detach()[0]
            nudges.append(torch.zeros_like(activation, requires_grad=True))
            return activation + nudges[-1]

        with torch.enable_grad():
            names = dict.fromkeys(each.name for each in changes)
            hidden = row.run(machine, self.recording, self.reads, [(name, nudge) for name in names])
            if not (value := self.score(machine.logits(hidden[0]))).requires_grad:
                raise InputError("the metric has no gradient, which exact=False needs; keep to torch's operations")
            gradients = torch.autograd.grad(value, nudges, materialize_grads=True)
        return row, {name: (seen[name], gradient[0]) for name, gradient in zip(seen, gradients, strict=True)}

    def jitter(self) -> float:
        """How far a real change can move the metric just by making later layers round otherwise.

        It is measured with random changes, one step of the dtype in size, to the last token that is read.
        """
        layers, token, generator = self.recording.layers, self.reads[-1:], torch.Generator().manual_seed(0)
        nulls = []
        for layer in torch.linspace(0, len(layers) // 2, _NULL_EDITS, device="cpu").long().tolist():
            resid = layers[layer].resid[token]
            noise = torch.randn(resid.shape, generator=generator, device="cpu").to(resid.device)
            values = partial(torch.mul, noise, torch.finfo(resid.dtype).eps * resid.float())
            nulls.append([Edit(hook_name("resid_pre", layer), layer, token, None, values, adds=True)])
        return _SPREADS * float(self.effects(nulls, exact=True).square().mean().sqrt())


def _moved(change: Edit | Cut, row: PackedRow, activation: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The part of an activation that a change moves, how it moves, and the gradient there; all in float32."""
    if isinstance(change, Cut):  # the attention that is left is scaled up to sum to one
        slots = slice(None) if change.head is None else change.head, change.tokens + row.offsets[0]
        before, gradient = (each[slots].float() for each in (activation, gradient))
        left = before * ~change.source[row.keys].to(before.device)
        return before, left / left.sum(-1, keepdim=True).clamp_min(1e-30) - before, gradient
    before, gradient = (each[change.slots(row.offsets[0])].float() for each in (activation, gradient))
    values = change.values().to(before).expand_as(before)
    return before, values if change.adds else values - before, gradient
