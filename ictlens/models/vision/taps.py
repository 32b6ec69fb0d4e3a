"""Ways to reach the activations of a vision tower that the decoder's taps do not."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn

from ictlens.core.devices import without_autocast
from ictlens.core.errors import InputError
from ictlens.models.attention import Operands, in_attention, through_hooks, with_changes
from ictlens.models.points import Edit, Tap
from ictlens.models.private import ReroutedConfig, attention_implementation
from ictlens.models.taps import Find
from ictlens.models.vision.points import Watch
from ictlens.models.vision.tower import Place


def on_argument(find: Find, index: int = 0, *, prepend: bool = False) -> Tap:
    """A copy of one argument of a module, so that an edit in place reaches nothing else that reads it."""

    def tap(edit: Edit) -> Callable[[], None]:
        def before(_: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            return *args[:index], edit(args[index].clone()), *args[index + 1 :]

        return find().register_forward_pre_hook(before, prepend=prepend).remove

    return tap


def on_block_output(find: Find) -> Tap:
    """A block's output, ahead of the torch hook by which transformers gathers LLaVA's image features."""
    return lambda edit: find().register_forward_hook(lambda _, args, output: edit(output), prepend=True).remove


def on_fused(find: Find, index: int, d_head: int) -> Tap:
    """The queries, keys or values of a projection that makes all three."""

    def tap(edit: Edit) -> Callable[[], None]:
        def after(_: nn.Module, args: Any, output: Tensor) -> Tensor:
            parts = list(output.chunk(3, -1))
            parts[index] = edit(parts[index].unflatten(-1, (-1, d_head))).flatten(-2)
            return torch.cat(parts, -1)

        return find().register_forward_hook(after).remove

    return tap


def around_scaled(branch: Find, scale: Find, stream: Tap) -> tuple[Tap, Tap]:
    """Taps of what a branch adds to the residual stream after a learned scale (InternVL), and of that `stream`.

    No module returns the product. So it is computed on the side, and a hook's change is added to the stream.
    """
    thread = threading.local()

    def with_change(x: Tensor) -> Tensor:
        return x + vars(thread).pop("change") if vars(thread) else x

    def added(edit: Edit) -> Callable[[], None]:
        def after(_: nn.Module, args: Any, output: Any) -> None:
            scaled = scale() * (output[0] if isinstance(output, tuple) else output)
            thread.change = edit(scaled.clone()) - scaled

        undo = ExitStack()
        undo.enter_context(branch().register_forward_hook(after))
        undo.callback(stream(with_change))
        undo.callback(vars(thread).clear)
        return undo.close

    return added, lambda edit: stream(lambda x: edit(with_change(x)))


class PatternTaps:
    """Scores and patterns, written out beside the tower's own attention, just before the output projection.

    Qwen attends in one call for each image or window. Those calls are gathered, so that a hook fires once for all.
    """

    def __init__(self, watch: Watch, attention: Place) -> None:
        self._watch, self._attention = watch, attention
        self._edits: dict[Edit, str] = {}
        self._thread = threading.local()

    def on(self, step: str) -> Tap:
        """`step` is `attn_scores` or `pattern`."""

        def tap(edit: Edit) -> Callable[[], None]:
            undo, attention = ExitStack(), self._attention
            undo.callback(self._gather(edit))
            undo.enter_context(attention().register_forward_pre_hook(lambda *_: vars(self._thread).clear()))
            undo.enter_context(attention.part("attention output")().register_forward_pre_hook(self._mix, prepend=True))
            self._edits[edit] = step
            undo.callback(self._edits.pop, edit)
            return undo.close

        return tap

    def _gather(self, edit: Edit) -> Callable[[], None]:
        def note(operands: Any) -> Any:
            if edit is next(iter(self._edits), None):  # once, however many taps there are
                vars(self._thread).setdefault("calls", []).append(operands)
            return operands

        def after(_: nn.Module, qkv: tuple[Tensor, ...], z: Tensor) -> None:
            query, key, value = (x.transpose(1, 2) for x in qkv)
            note(Operands(query, key, value, None, query.shape[-1] ** -0.5))

        if self._attention.has("attend"):
            return (self._attention / "attend")().register_forward_hook(after).remove
        config = self._attention().config
        kind = attention_implementation(config.original if isinstance(config, ReroutedConfig) else config)
        if kind not in ("sdpa", "eager"):
            raise InputError(f"{kind} shows no attention pattern; load with attn_implementation='sdpa'")
        return in_attention(self._attention, self._watch.run, "operands")(note)

    def _through(self, step: str, x: Tensor) -> Tensor:
        for edit, at in list(self._edits.items()):
            x = edit(x) if at == step else x
        return x

    def _mix(self, _: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
        calls, watch = vars(self._thread).pop("calls", None), self._watch
        if not calls or watch.run.quiet:
            return None
        query, key, value, mask, scaling = self._joined(calls) if watch.tower.is_flat else calls[0]
        exact = torch.promote_types(query.dtype, torch.float32)
        with without_autocast():
            scores = query.to(exact) @ key.to(exact).mT * scaling
            if mask is not None:
                scores = scores.masked_fill(~mask if mask.dtype == torch.bool else mask != 0, -torch.inf)
            edited, changed = through_hooks(self._through, scores, value.to(exact), query.dtype)
        if watch.tower.is_flat:
            edited, changed = (watch.as_flat(x, len(args[0])) for x in (edited, changed))
        return with_changes(args[0].unflatten(-1, edited.shape[-2:]), edited, changed).flatten(-2), *args[1:]

    def _joined(self, calls: list[Operands]) -> Operands:
        """A flat tower's calls as one, by view, under a mask that keeps each patch to those of its own call."""
        flat = [torch.cat([call[at] for call in calls], 2) for at in range(3)]  # type: ignore[misc]
        query, key, value = (self._watch.as_views(rearrange(x, "1 h p d -> p h d")).transpose(1, 2) for x in flat)
        sizes = torch.tensor([call.query.shape[2] for call in calls], device="cpu")
        number = self._watch.as_views(torch.repeat_interleave(sizes), padding=-1).to(query.device)
        return Operands(query, key, value, number[:, None, :, None] == number[:, None, None], calls[0].scaling)
