"""Running a recorded pass again with changes: many variants in one row, each from its first changed layer and token."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from ictlens.core.interventions import FwdHooks
from ictlens.engine.changes import Cut, Edit, Variant
from ictlens.engine.machine import Machine
from ictlens.engine.packed import packed_attention
from ictlens.engine.recording import RecordedLayer, Recording
from ictlens.models.attention import attending_with


class Rerun(NamedTuple):
    """A variant, and the part of the pass that it can reach. All before that is taken from the recording."""

    changes: Variant
    layer: int
    tokens: range

    @classmethod
    def of(cls, recording: Recording, changes: Variant, stop: int) -> Rerun:
        """For changes that all have tokens, in a pass of which only the tokens before `stop` matter."""
        start = min(int(each.tokens[0]) for each in changes)
        for visible in {id(each.visible): each.visible for each in recording.layers}.values():
            # Gemma's image tokens see each other both ways, so a change can reach back.
            if len(earlier := visible[:start, start:].any(1).nonzero()):
                start = int(earlier[0])
        return cls(changes, min(each.layer for each in changes), range(start, stop))


def passes(reruns: Sequence[Rerun], budget: int) -> Iterator[list[int]]:
    """The reruns' indices, in groups of up to `budget` tokens. Each is in the order in which they join a pass."""
    group, size = list[int](), 0
    for index in sorted(range(len(reruns)), key=lambda index: reruns[index].layer):
        if group and size + len(reruns[index].tokens) > budget:
            yield group
            group, size = [], 0
        group.append(index)
        size += len(reruns[index].tokens)
    if group:
        yield group


class PackedRow:
    """The tokens of several reruns, one after another. Its keys are the recording's first `shared`, then its own."""

    def __init__(self, reruns: Sequence[Rerun]) -> None:
        self.reruns = reruns
        self.ends = list(accumulate(len(each.tokens) for each in reruns))
        self.offsets = [end - each.tokens.stop for end, each in zip(self.ends, reruns, strict=True)]
        """Where each rerun's token 0 would stand."""
        self.shared = max(each.tokens.start for each in reruns)
        slots = [(token, owner, each.tokens.start) for owner, each in enumerate(reruns) for token in each.tokens]
        self.tokens, owners, starts = torch.tensor(slots, device="cpu").T
        before = torch.arange(self.shared, device="cpu")
        self.keys = torch.cat([before, self.tokens])
        """Which of the recording's tokens each key stands for."""
        self._own = torch.cat([before < starts[:, None], owners[:, None] == owners], 1)
        self._masks: dict[Any, Tensor] = {}
        self._cuts: dict[int, list[tuple[int, Cut]]] = defaultdict(list)
        self._head_cuts: dict[str, list[tuple[int, Cut]]] = defaultdict(list)
        self._edits: dict[str, list[tuple[int, Edit]]] = defaultdict(list)
        for offset, rerun in zip(self.offsets, reruns, strict=True):
            for each in rerun.changes:
                if isinstance(each, Edit):
                    self._edits[each.name].append((offset, each))
                elif each.head is None:
                    self._cuts[each.layer].append((offset, each))
                else:  # all heads share the mask
                    self._head_cuts[f"blocks.{each.layer}.attn.hook_attn_scores"].append((offset, each))

    def run(
        self, machine: Machine, recording: Recording, reads: Int[Tensor, "read"], hooks: FwdHooks | None = None
    ) -> Float[Tensor, "rerun read d_model"]:
        """Each rerun's final hidden states at the tokens `reads`. `hooks` see the packed row."""
        decoder, first = machine.parts.decoder, self.reruns[0].layer
        editing: FwdHooks = [(name, partial(_edited, edits)) for name, edits in self._edits.items()]
        editing += [(name, partial(self._cut_heads, cuts)) for name, cuts in self._head_cuts.items()]
        x = recording.layers[first].resid[:0]
        with (
            machine.running(editing + (hooks or [])),
            attending_with(packed_attention, decoder.layers[first:], machine.model.run),
        ):
            for number, layer in enumerate(recording.layers[first:], first):
                end = self.ends[sum(each.layer <= number for each in self.reruns) - 1]
                tokens = self.tokens[:end]
                x = torch.cat([x.to(layer.resid.device), layer.resid[tokens[len(x) :]]])
                x = decoder.layers[number](
                    x[None],
                    attention_mask=self._mask(number, layer)[:, :, :end, : self.shared + end],
                    position_embeddings=tuple(each[tokens][None] for each in layer.rotary),
                    past_key_values=_SharedKeys(layer, self.shared),
                )[0]
                x = x if layer.added is None else (x + layer.added[tokens].to(x.device)).to(x.dtype)
            slots = torch.tensor(self.offsets, device="cpu")[:, None] + reads
            rerun = reads >= torch.tensor([each.tokens.start for each in self.reruns], device="cpu")[:, None]
            hidden = decoder.norm(x[slots * rerun])
        return hidden.where(rerun[..., None].to(hidden.device), recording.hidden[reads].to(hidden.device))

    def _cut_heads(self, cuts: list[tuple[int, Cut]], scores: Float[Tensor, "1 head slot key"], hook: Any) -> Tensor:
        hidden = torch.zeros(scores.shape, dtype=torch.bool, device="cpu")
        for offset, cut in cuts:
            hidden[0, cut.head, cut.tokens + offset] = cut.source[self.keys[: scores.shape[3]]]
        return scores.masked_fill(hidden.to(scores.device), -torch.inf)

    def _mask(self, number: int, layer: RecordedLayer) -> Float[Tensor, "1 1 slot key"]:
        cuts, like = self._cuts[number], layer.keys
        kind = id(layer.visible), like.device
        if kind in self._masks and not cuts:
            return self._masks[kind]
        visible = layer.visible[self.tokens][:, self.keys] & self._own
        for offset, cut in cuts:
            visible[cut.tokens + offset] &= ~cut.source[self.keys]
        mask = like.new_zeros(1, 1, *visible.shape).masked_fill_(~visible.to(like.device), torch.finfo(like.dtype).min)
        return mask if cuts else self._masks.setdefault(kind, mask)


def _edited(edits: list[tuple[int, Edit]], activation: Float[Tensor, "1 slot ..."], hook: Any) -> None:
    row = activation[0]
    for offset, edit in edits:
        index, values = edit.slots(offset), edit.values().to(row.device)
        row[index] = (row[index] + values if edit.adds else values).to(row.dtype)


class _SharedKeys(NamedTuple):
    """Stands in for a layer's KV cache: the recording's first `shared` keys and values, then those of the row."""

    layer: RecordedLayer
    shared: int

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        old_keys, old_values = (each[None, :, : self.shared] for each in (self.layer.keys, self.layer.values))
        return torch.cat([old_keys, keys], 2), torch.cat([old_values, values], 2)
