"""Taps inside attention. Only a layer whose scores or pattern are hooked leaves the fused kernel."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import repeat_kv, sdpa_attention_forward

from ictlens.engine.packed import PackedAttention
from ictlens.models.points import Edit, Tap
from ictlens.models.taps import Find

_IMPLEMENTATION = "ictlens"


class _Rerouted:
    """One layer's view of the shared config, naming our attention function in place of the model's."""

    _attn_implementation = _IMPLEMENTATION

    def __init__(self, config: Any) -> None:
        self.original = config
        self.edits: dict[Edit, str] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "original"), name)

    def apply(self, step: str, x: Tensor) -> Tensor:
        for edit, at in self.edits.items():
            x = edit(x) if at == step else x
        return x


def in_attention(find: Find, step: str) -> Tap:
    """`step` is `rot_q`, `attn_scores` or `pattern`; or `packed`, whose "edit" does the attending."""

    def tap(edit: Edit) -> Callable[[], None]:
        attention = find()
        if not isinstance(attention.config, _Rerouted):
            attention.config = _Rerouted(attention.config)
        attention.config.edits[edit] = step

        def undo() -> None:
            del attention.config.edits[edit]
            if not attention.config.edits:
                attention.config = attention.config.original

        return undo

    return tap


@contextmanager
def packed_attention(layers: Iterable[Any]) -> Iterator[None]:
    """For one pass of a row that holds many sequences, attend in the way that `PackedAttention` does."""
    attend: Any = PackedAttention()
    with ExitStack() as stack:
        for layer in layers:
            stack.callback(in_attention(partial(getattr, layer, "self_attn"), "packed")(attend))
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
    steps = set(config.edits.values())
    if steps <= {"rot_q", "packed"} and config.original._attn_implementation == "sdpa":
        packed: Any = next((edit for edit, step in config.edits.items() if step == "packed"), None)
        if packed is None:
            return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)
        return packed(query, key, value, attention_mask, kwargs["scaling"]), None

    key, value = (repeat_kv(x, query.shape[1] // x.shape[1]) for x in (key, value))
    scores = query @ key.mT * kwargs["scaling"]
    if cap := kwargs.get("softcap"):
        scores = torch.tanh(scores / cap) * cap
    if attention_mask is None:
        visible = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device)
        visible = visible.tril() if query.shape[2] > 1 else visible
    else:
        visible = attention_mask if attention_mask.dtype == torch.bool else attention_mask == 0
    visible = visible | ~visible.any(-1, keepdim=True)  # left padding sees nothing, which would give NaN
    scores = config.apply("attn_scores", scores.masked_fill(~visible, -torch.inf))
    pattern = config.apply("pattern", scores.softmax(-1, dtype=torch.float32).to(query.dtype))
    return (pattern @ value).transpose(1, 2).contiguous(), pattern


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
