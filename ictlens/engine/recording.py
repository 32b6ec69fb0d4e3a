"""One pass of the decoder, kept so that any part of it can be run again."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from transformers import DynamicCache

from ictlens.engine.machine import Machine
from ictlens.models.inputs import Inputs


class RecordedLayer(NamedTuple):
    """What one layer got for a row of tokens, and what later tokens read from it."""

    resid: Float[Tensor, "pos d_model"]
    rotary: list[Float[Tensor, "pos d_head"]]
    visible: Bool[Tensor, "pos key_pos"]
    """Its attention mask, on the CPU. Layers of one kind share the tensor."""
    keys: Float[Tensor, "kv_head pos d_head"]
    values: Float[Tensor, "kv_head pos d_head"]
    added: Float[Tensor, "pos d_model"] | None
    """What the decoder adds after the layer, in float32: Qwen3-VL's deepstack features."""


@dataclass(frozen=True, eq=False)
class Recording:
    """One row of a pass, without its padding."""

    layers: list[RecordedLayer]
    hidden: Float[Tensor, "pos d_model"]
    """After the final norm."""
    kept: Mapping[str, Float[Tensor, "pos ..."]]
    """The activations that were asked for, by the names of their hook points."""


@torch.inference_mode(False)  # so that a later pass with gradients can use what is kept
def record(machine: Machine, inputs: Inputs, names: Sequence[str] = ()) -> list[Recording]:
    """Run the model once, and keep each row. The masks and positions are those that the model itself made."""
    decoder, cache = machine.parts.decoder, DynamicCache()  # with no config, so that a sliding window drops no keys
    encoded, kept = machine.decoder_arguments(inputs), dict[str, Tensor]()
    streams, calls, outputs = list[Tensor](), list[dict[str, Any]](), list[Tensor]()

    def before(_: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Any]) -> None:
        streams.append(args[0])
        calls.append(kwargs)

    def keep(activation: Tensor, hook: Any) -> None:
        kept[hook.name] = activation.clone()

    with machine.running([(name, keep) for name in names]), ExitStack() as stack:
        for module in (*decoder.layers, decoder.norm):
            stack.enter_context(module.register_forward_pre_hook(before, with_kwargs=True, prepend=True))
        for layer in decoder.layers:
            stack.enter_context(layer.register_forward_hook(lambda _, args, output: outputs.append(output)))
        hidden = decoder(**{**encoded, "past_key_values": cache, "use_cache": True}).last_hidden_state

    def one_row(row: int, columns: Int[Tensor, "pos"]) -> Recording:
        padded = len(columns) < inputs.shape[1]

        def own(x: Tensor, dim: int = 0) -> Tensor:
            x = x[row % len(x)]
            return x.index_select(dim, columns.to(x.device)) if padded else x

        distinct = {id(call["attention_mask"]): call["attention_mask"] for call in calls[:-1]}
        causal = columns[:, None] >= columns
        masks = {
            key: causal if mask is None else _as_bool(mask[row % len(mask), 0]).cpu()[columns][:, columns]
            for key, mask in distinct.items()
        }
        stored: Any = cache.layers
        layers = [
            RecordedLayer(
                own(resid),
                list(map(own, call["position_embeddings"])),
                masks[id(call["attention_mask"])],
                own(slots.keys, 1),
                own(slots.values, 1),
                None if following is output else own(following).float() - own(output).float(),
            )
            for resid, call, slots, output, following in zip(streams, calls, stored, outputs, streams[1:], strict=False)
        ]
        return Recording(layers, own(hidden), {name: own(kept[name]) for name in names})

    real = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"])).cpu()
    return [one_row(row, mask.nonzero()[:, 0]) for row, mask in enumerate(real)]


def _as_bool(mask: Tensor) -> Tensor:
    return mask if mask.dtype == torch.bool else mask == 0
