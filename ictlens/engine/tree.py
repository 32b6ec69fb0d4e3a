"""Many continuations of one prefix, packed into a single row under a tree-shaped attention mask."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from transformer_lens.hook_points import HookPoint
from transformers import Cache

from ictlens.core.heads import Site, hook_name
from ictlens.core.interventions import FwdHooks, Intervention, Packable, phases_of
from ictlens.core.shift import Shift
from ictlens.engine.kv import growing_cache
from ictlens.engine.machine import Machine
from ictlens.engine.packed import PackedAttention
from ictlens.models.attention import attending_with
from ictlens.models.parts import inputs_of


@dataclass(frozen=True, eq=False)
class Node:
    """The end of a sequence of tokens whose keys and values are in a tree's cache."""

    seen: Int[np.ndarray, "token"]
    """The sequence's slots in the cache, in order."""
    position: int
    """The rotary position of the next token."""

    def moved(self, slots: int) -> Node:
        return Node(self.seen + slots, self.position)


class Branch(NamedTuple):
    """Tokens to put after a node: the rest of a prompt, or a generated token."""

    parent: Node
    tokens: Sequence[int]
    shift: Intervention | None = None
    generated: bool = False

    def steering(self, index: int) -> Intervention | None:
        """The intervention, if it acts on the token at this index."""
        phase = "reply" if self.generated else "last" if index == len(self.tokens) - 1 else "prompt"
        return self.shift if phase in (phases_of(self.shift) or ()) else None


class Growth(NamedTuple):
    """The result of `TokenTree.grow`: each branch's node, hidden state and kept activations at its last token."""

    nodes: list[Node]
    hidden: Float[Tensor, "branch d_model"]
    kept: list[Tensor]
    """The activations that were asked for, each [branch, ...]."""


class TokenTree:
    """A KV cache that holds each prefix once, and any number of sequences that continue them."""

    def __init__(self, machine: Machine, cache: Cache, roots: list[Node]) -> None:
        self.machine, self._cache, self.roots = machine, cache, roots
        self._tables: dict[Site, tuple[tuple[Shift, ...], dict[int, Tensor]]] = {}

    @classmethod
    def prefill(cls, machine: Machine, encoded: dict[str, Any], shift: Intervention | None = None) -> TokenTree:
        """From `encoded`, the arguments that the model hands its decoder, with `shift` at every position."""
        cache, decoder = growing_cache(), machine.parts.decoder
        everywhere = torch.ones(encoded["inputs_embeds"].shape[:2], dtype=torch.bool, device=machine.parts.device)
        hooks: FwdHooks = []
        if shift:
            hooks = shift.hooks() if isinstance(shift, Shift) else cast(Packable, shift).hooks_at(everywhere)
        with machine.running(hooks):
            # Of the last layer, only the keys and values are ever used.
            last = decoder.layers[-1].self_attn.o_proj
            inputs_of(last, lambda: decoder(**{**encoded, "past_key_values": cache, "use_cache": True}))
        return cls(machine, cache, [Node(np.arange(everywhere.shape[1]), next_position(encoded))])

    @classmethod
    def joined(cls, trees: Sequence[TokenTree]) -> tuple[TokenTree, list[int]]:
        """A new tree with all that these hold, so that they share passes, and how far each one's nodes moved."""
        cache, offsets = growing_cache(), np.cumsum([0, *(tree.size for tree in trees[:-1])]).tolist()
        for index, layers in enumerate(zip(*(tree._layers for tree in trees), strict=True)):
            keys, values = (torch.cat([getattr(layer, name) for layer in layers], 2) for name in ("keys", "values"))
            cache.update(keys, values, index)
        roots = [root.moved(offset) for tree, offset in zip(trees, offsets, strict=True) for root in tree.roots]
        return cls(trees[0].machine, cache, roots), offsets

    @property
    def _layers(self) -> list[Any]:
        return self._cache.layers

    @property
    def size(self) -> int:
        """How many tokens the cache holds."""
        return self._cache.get_seq_length()

    def rewind(self, size: int | None = None) -> None:
        """Forget all but the first `size` tokens; by default, all but the prefixes."""
        size = int(self.roots[-1].seen[-1]) + 1 if size is None else size
        for layer in self._layers:  # one by one, since a pass that failed leaves them of unequal length
            layer.crop(size - layer.get_seq_length())

    def prune(self, nodes: Sequence[Node], since: int) -> list[Node]:
        """Of the tokens from slot `since` on, keep only those that lead to `nodes`, which come back moved."""
        kept = np.unique(np.concatenate([node.seen[node.seen >= since] for node in nodes]))
        slots = np.arange(self.size)
        slots[kept] = np.arange(since, since + len(kept))
        for layer in self._layers:
            for stored in (layer.keys, layer.values):
                stored[:, :, since : since + len(kept)] = stored[:, :, torch.from_numpy(kept)]
        self.rewind(since + len(kept))
        return [Node(slots[node.seen], node.position) for node in nodes]

    def grow(self, branches: Sequence[Branch], *, keep: Sequence[str] = (), hooks: FwdHooks | None = None) -> Growth:
        """Run all branches in one pass. Tokens that several share, unsteered or steered alike, run once.

        `keep` names the hook points to read. `hooks` see the packed row.
        """
        start = self.size
        new: dict[tuple[Node, int, Intervention | None], Node] = {}
        ends = []
        for branch in branches:
            node = branch.parent
            for index, token in enumerate(branch.tokens):
                key = (node, token, branch.steering(index))
                if key not in new:
                    new[key] = Node(np.append(node.seen, start + len(new)), node.position + 1)
                node = new[key]
            ends.append(node)

        machine, device = self.machine, self.machine.parts.device
        last = torch.tensor([node.seen[-1] - start for node in ends], device="cpu")
        kept = {}

        def read(activation: Tensor, hook: HookPoint) -> None:
            kept[hook.name] = activation.movedim(hook.pos_dim or 1, 1)[0, last].to(device)

        steering = self._steering([shift for _, _, shift in new])
        reading: FwdHooks = [(name, read) for name in keep]
        with (
            machine.running(steering + (hooks or []) + reading),
            attending_with(PackedAttention(), machine.parts.decoder.layers, machine.model.run),
        ):
            hidden = machine.parts.decoder(
                input_ids=torch.tensor([[token for _, token, _ in new]], device=device),
                position_ids=torch.tensor([[parent.position for parent, _, _ in new]], device=device),
                attention_mask=self._masks(list(new.values()), start + len(new)),
                past_key_values=self._cache,
                use_cache=True,
            ).last_hidden_state
        return Growth(ends, hidden[0, last], [kept[name] for name in keep])

    def _masks(self, nodes: list[Node], n_keys: int) -> Tensor | dict[str, Tensor]:
        parts = self.machine.parts

        def mask(window: int | None) -> Float[Tensor, "1 1 token key"]:
            hidden = np.ones((len(nodes), n_keys), dtype=bool)
            for row, node in zip(hidden, nodes, strict=True):
                row[node.seen[-window:] if window else node.seen] = False
            additive = torch.zeros(1, 1, *hidden.shape, dtype=parts.dtype, device=parts.device)
            return additive.masked_fill_(torch.from_numpy(hidden).to(parts.device), torch.finfo(parts.dtype).min)

        config = parts.decoder.config
        window, kinds = getattr(config, "sliding_window", None), getattr(config, "layer_types", None)
        if kinds and "sliding_attention" in kinds:
            return {"full_attention": mask(None), "sliding_attention": mask(window)}
        return mask(None if kinds else window)

    def _steering(self, per_token: list[Intervention | None]) -> FwdHooks:
        """Gives every token its own intervention. All constant shifts together are one add per layer."""
        parts, constant = self.machine.parts, []
        hooks: FwdHooks = []
        for each in dict.fromkeys(per_token):
            if isinstance(each, Shift):
                constant.append(each)
            elif each:
                hooks += cast(Packable, each).hooks_at(
                    torch.tensor([[other is each for other in per_token]], device=parts.device)
                )
        for site in {shift.site for shift in constant}:
            shifts = tuple(shift for shift in constant if shift.site == site)
            if self._tables.get(site, [()])[0] != shifts:  # decoding asks for the same ones step after step
                table = torch.stack([shift.by_layer.to(parts.device) for shift in shifts], dim=1)
                table = torch.nn.functional.pad(table, (0, 0, 1, 0))  # row 0 is for unsteered tokens
                layers = table.flatten(1).any(1).nonzero()[:, 0].tolist()
                self._tables[site] = shifts, {layer: table[layer].to(parts.device, parts.dtype) for layer in layers}
            rows: dict[Intervention | None, int] = {shift: row for row, shift in enumerate(shifts, 1)}
            index = torch.tensor([rows.get(shift, 0) for shift in per_token], device=parts.device)
            tables = self._tables[site][1]
            hooks += [(hook_name(site, layer), partial(_add_rows, tables[layer], index)) for layer in tables]
        return hooks


def _add_rows(table: Float[Tensor, "shift width"], index: Int[Tensor, "token"], x: Tensor, hook: HookPoint) -> Tensor:
    return x + table[index].to(x).view_as(x)


def next_position(arguments: Mapping[str, Any]) -> int:
    """The rotary position that follows a pass with these arguments to the decoder, for one row with no padding."""
    positions = arguments.get("position_ids")
    # Qwen gives an image fewer positions than tokens, on three axes.
    return arguments["inputs_embeds"].shape[1] if positions is None else int(positions[-3:].max()) + 1
