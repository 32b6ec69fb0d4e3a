"""Taps inside attention. Reading scores or a pattern leaves the model's output exactly as it was."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import repeat_kv, sdpa_attention_forward

from ictlens.core.devices import without_autocast
from ictlens.models.points import Edit, Tap
from ictlens.models.private import ReroutedConfig, attention_implementation
from ictlens.models.run import Run
from ictlens.models.taps import Find

_IMPLEMENTATION = "ictlens"
_KERNEL: ContextVar[Callable[..., Tensor] | None] = ContextVar("kernel", default=None)
_LANES: ContextVar[Any] = ContextVar("lanes", default=None)


class Operands(NamedTuple):
    """What one call of an attention function was given."""

    query: Float[Tensor, "batch head pos d_head"]
    key: Float[Tensor, "batch kv_head key_pos d_head"]
    value: Float[Tensor, "batch kv_head key_pos d_head"]
    mask: Tensor | None
    scaling: float


class _Rerouted(ReroutedConfig):
    """The config of a layer that attends through `_attend`, with the edits to make there."""

    def __init__(self, config: Any) -> None:
        super().__init__(config, _IMPLEMENTATION)
        self.edits: dict[Edit, tuple[str, Run]] = {}

    def apply(self, step: str, x: Any) -> Any:
        for edit, (at, _) in list(self.edits.items()):
            x = edit(x) if at == step else x
        return x


def in_attention(find: Find, run: Run, step: str) -> Tap:
    """`step` is `rot_q`, `attn_scores` or `pattern`; or `operands`, which can only be read."""

    def tap(edit: Edit) -> Callable[[], None]:
        attention = find()
        if not isinstance(attention.config, _Rerouted):
            attention.config = _Rerouted(attention.config)
        attention.config.edits[edit] = step, run

        def undo() -> None:
            del attention.config.edits[edit]
            if not attention.config.edits:
                attention.config = attention.config.original

        return undo

    return tap


@contextmanager
def attending_with(kernel: Callable[..., Tensor], layers: Iterable[Any], run: Run, lanes: Any = None) -> Iterator[None]:
    """Inside, these layers attend by `kernel(query, key, value, mask, scale)` where they would use `sdpa`.

    `lanes.fold` gives the queries the batch shape of the keys and the mask, and `lanes.unfold` undoes that.
    """
    with ExitStack() as stack, _KERNEL.set(kernel), _LANES.set(lanes):
        for layer in layers:
            stack.callback(in_attention(partial(getattr, layer, "self_attn"), run, "kernel")(kernel))
        yield


def _attend(
    module: Any,
    query: Float[Tensor, "batch head pos d_head"],
    key: Float[Tensor, "batch kv_head key_pos d_head"],
    value: Float[Tensor, "batch kv_head key_pos d_head"],
    attention_mask: Tensor | None,
    **kwargs: Any,
) -> tuple[Float[Tensor, "batch pos head d_head"], Tensor | None]:
    config: _Rerouted = module.config
    query = config.apply("rot_q", query.transpose(1, 2)).transpose(1, 2)
    if lanes := _LANES.get():
        query = lanes.fold(query)
    config.apply("operands", Operands(query, key, value, attention_mask, kwargs["scaling"]))
    if attention_implementation(config.original) != "sdpa":
        eager = sys.modules[type(module).__module__].eager_attention_forward
        z, weights = eager(module, query, key, value, attention_mask, **kwargs)
    elif kernel := _KERNEL.get():
        z, weights = kernel(query, key, value, attention_mask, kwargs["scaling"]), None
    else:
        z, weights = sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)
    runs = [run for step, run in list(config.edits.values()) if step in ("attn_scores", "pattern") and not run.quiet]
    if runs:
        length = now.length if (now := runs[0].current) else None
        with without_autocast():
            edited, changed = _written_out(config, query, key, value, attention_mask, length, kwargs)
        z = with_changes(z, edited, changed)
    return lanes.unfold(z) if lanes else z, weights


def with_changes(z: Tensor, edited: Tensor, changed: Tensor) -> Float[Tensor, "... head d_head"]:
    """The model's own output of attention, but for the rows in which a hook changed something."""
    edited = edited.to(z.dtype)
    if edited.requires_grad:  # the model's own value, with gradients that pass through the hook points
        z = z.detach() + (edited - edited.detach())
    return torch.where(changed, edited, z).contiguous()


def _written_out(
    config: _Rerouted, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, length: int | None, kwargs: Any
) -> tuple[Float[Tensor, "batch pos head d_head"], Bool[Tensor, "batch pos head 1"]]:
    """Attention in float32 through the hook points, and the rows in which a hook changed anything.

    Hooks see a key for each of the `length` tokens so far, whatever the KV cache: a static one has empty slots
    at the end, and a sliding window drops the first.
    """
    dtype, exact = query.dtype, torch.promote_types(query.dtype, torch.float32)
    key, value = (repeat_kv(x[:, :, :length].to(exact), query.shape[1] // x.shape[1]) for x in (key, value))
    scores = query.to(exact) @ key.mT * kwargs["scaling"]
    if cap := kwargs.get("softcap"):
        scores = torch.tanh(scores / cap) * cap
    if mask is None:
        visible = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device)
        visible = visible.tril() if query.shape[2] > 1 else visible
    else:
        visible = (mask if mask.dtype == torch.bool else mask == 0)[..., :length]
    visible = visible | ~visible.any(-1, keepdim=True)  # left padding sees nothing, which would give NaN
    dropped = (length or key.shape[2]) - key.shape[2]
    scores = nn.functional.pad(scores.masked_fill(~visible, -torch.inf), (dropped, 0), value=-torch.inf)
    return through_hooks(config.apply, scores, value, dtype)


def through_hooks(
    apply: Callable[[str, Tensor], Tensor], scores: Tensor, value: Tensor, dtype: torch.dtype
) -> tuple[Float[Tensor, "batch pos head d_head"], Bool[Tensor, "batch pos head 1"]]:
    """Attention from its scores on, and the rows that `apply` changed. `value` may lack the first keys."""
    new_scores = apply("attn_scores", scores.clone())
    pattern = new_scores.softmax(-1).to(dtype)
    new_pattern = apply("pattern", pattern.clone())
    changed = ((new_scores != scores) | (new_pattern != pattern)).any(-1, keepdim=True)
    return (new_pattern[..., -value.shape[2] :].to(value.dtype) @ value).transpose(1, 2), changed.transpose(1, 2)


AttentionInterface.register(_IMPLEMENTATION, _attend)


class _KeysOnTheirWay:
    """Stands in for the KV cache, to edit rotated keys before they are stored."""

    def __init__(self, cache: Any, edit: Edit) -> None:
        self._cache, self._edit = cache, edit

    def update(self, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        key = self._edit(key.transpose(1, 2)).transpose(1, 2)
        return (key, value) if self._cache is None else self._cache.update(key, value, *args, **kwargs)


def on_rotated_keys(find: Find) -> Tap:
    """The keys of this pass's tokens, after the rotary embedding."""

    def tap(edit: Edit) -> Callable[[], None]:
        def before(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
            kwargs["past_key_values"] = _KeysOnTheirWay(kwargs.get("past_key_values"), edit)

        return find().register_forward_pre_hook(before, with_kwargs=True).remove

    return tap
