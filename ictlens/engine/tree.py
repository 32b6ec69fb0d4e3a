"""Many continuations of many prefixes, packed into a single row under a tree-shaped attention mask."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformer_lens.hook_points import HookPoint
from transformers.integrations.sdpa_attention import repeat_kv

from ictlens.core.devices import on_host
from ictlens.core.heads import Site, hook_name
from ictlens.core.interventions import FwdHooks, Intervention, Packable, phases_of
from ictlens.core.shift import Shift
from ictlens.engine.direct import Layer, direct_layers, run_directly
from ictlens.engine.encoded import Encoded, joined
from ictlens.engine.kv import Pair, Relay, Store
from ictlens.engine.machine import Machine
from ictlens.engine.packed import Lanes, packed_attention
from ictlens.models.attention import attending_with
from ictlens.models.budget import runs
from ictlens.models.parts import inputs_of
from ictlens.models.vision.views import has_keys

_MOST_PADDING = 4  # attention, in which all lanes are as long as the longest, may take this many times a pass's tokens
_PATTERN_COST = 8  # a pass that writes attention out takes about this many times the memory


@dataclass(frozen=True, eq=False)
class Node:
    """The end of a sequence of tokens whose keys and values are in a tree's cache."""

    seen: Int[np.ndarray, "token"]
    """The sequence's slots in the cache, in order."""
    position: int
    """The rotary position of the next token."""
    lane: int
    """The lane of the cache that holds it, which is its prefix's own."""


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
    """The activations that were asked for, each [branch, ...] and on the CPU. An axis of keys counts a lane's slots."""


class _Token(NamedTuple):
    """One token of a pass."""

    parent: Node
    id: int
    shift: Intervention | None


class _Step(NamedTuple):
    """One pass, which writes to the lanes from `first_lane` on, and to the slots from `start` on."""

    first_lane: int
    start: int
    lanes: Lanes
    arguments: dict[str, Any]
    steering: FwdHooks
    last: Int[Tensor, "branch"]
    """Where in the row each branch ends."""
    ends: tuple[Int[Tensor, "branch"], Int[Tensor, "branch"]]
    """The same as a lane, and a token in it."""
    sees_all: bool
    """Whether every token sees every slot of its lane, as with one reply to each of several photos of one size."""


class TokenTree:
    """A KV cache that holds each prefix once, in a lane of its own, and any number of sequences that continue them."""

    def __init__(self, machine: Machine, prefixes: Sequence[Encoded], *, spare: int, tokens_per_pass: int) -> None:
        """Each lane has room for `spare` more tokens, and is still to be filled by `prefill` or `copy`."""
        self.machine, self._tokens_per_pass = machine, tokens_per_pass
        self.roots = [Node(np.arange(each.length), each.position, lane) for lane, each in enumerate(prefixes)]
        self.size = max(each.length for each in prefixes)
        """How many slots of each lane are in use."""
        self.store = Store(len(prefixes), self.size, spare)
        self._tables: dict[Site, tuple[tuple[Shift, ...], dict[int, Tensor]]] = {}

    def prefill(self, first_lane: int, prefixes: Sequence[Encoded], shift: Intervention | None = None) -> None:
        """Run prefixes as one batch, with `shift` at every position, into the lanes from `first_lane` on."""
        machine, arguments = self.machine, joined(prefixes)
        if not shift and prefixes[0].is_joinable and self._is_within_window and self._direct:
            with machine.running(onednn=False):
                run_directly(machine.parts, self._direct, arguments, partial(self._attend_causally, first_lane))
            return
        hooks: FwdHooks = []
        if isinstance(shift, Shift):
            hooks = shift.hooks()
        elif shift:
            everywhere = torch.ones(arguments["inputs_embeds"].shape[:2], dtype=torch.bool, device=machine.parts.device)
            hooks = cast(Packable, shift).hooks_at(everywhere)

        def update(layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
            self.store.write(layer, first_lane, 0, torch.stack([keys, values]))
            return keys, values

        decoder, arguments = machine.parts.decoder, arguments | {"past_key_values": Relay(update), "use_cache": True}
        with machine.running(hooks):
            # Of the last layer, only the keys and values are ever used.
            inputs_of(decoder.layers[-1].self_attn.o_proj, lambda: decoder(**arguments))

    def _attend_causally(self, first_lane: int, layer: int, heads: Tensor, scale: float) -> Tensor | None:
        queries, pair = self._split(heads)
        self.store.write(layer, first_lane, 0, pair)
        if layer == len(self.machine.parts.decoder.layers) - 1:
            return None
        # Repeated, since a GPU has no fused kernel for shared keys in float32.
        keys, values = (repeat_kv(each, queries.shape[1] // each.shape[1]) for each in pair)
        return scaled_dot_product_attention(queries, keys, values, is_causal=True, scale=scale).transpose(1, 2)

    def _split(self, heads: Float[Tensor, "lane head token d_head"]) -> tuple[Tensor, Pair]:
        n_queries = self.machine.parts.decoder.config.num_attention_heads
        return heads[:, :n_queries], heads[:, n_queries:].unflatten(1, (2, -1)).transpose(0, 1)

    def copy(self, lane: int, source: TokenTree, root: Node) -> None:
        """Fill a lane with a prefix that another tree holds."""
        for layer, stored in source.store.layers.items():
            self.store.write(layer, lane, 0, stored[:, root.lane : root.lane + 1, :, : len(root.seen)])

    def rewind(self, size: int) -> None:
        """Forget all but the first `size` slots."""
        self.size = size

    @property
    def _is_within_window(self) -> bool:
        return self.size <= (getattr(self.machine.parts.decoder.config, "sliding_window", None) or self.size)

    @cached_property
    def _direct(self) -> list[Layer] | None:
        return direct_layers(self.machine.parts)

    def prune(self, nodes: Sequence[Node], since: int) -> list[Node]:
        """Of the slots from `since` on, keep only those that lead to `nodes`, which come back moved."""
        kept = np.unique(np.concatenate([node.seen[node.seen >= since] for node in nodes]))
        slots = np.arange(self.size)
        slots[kept] = np.arange(since, since + len(kept))
        sources = torch.from_numpy(kept).to(self.machine.parts.device)
        for stored in self.store.layers.values():
            stored[:, :, :, since : since + len(kept)] = stored.index_select(3, sources.to(stored.device))
        self.rewind(since + len(kept))
        return [Node(slots[node.seen], node.position, node.lane) for node in nodes]

    def grow(self, branches: Sequence[Branch], *, keep: Sequence[str] = ()) -> Growth:
        """Run all branches, in one pass if it can take them. Tokens that several share, steered alike, run once.

        `keep` names the hook points to read.
        """
        start, ends = self.size, list[Node]()
        new: defaultdict[int, dict[_Token, Node]] = defaultdict(dict)
        for branch in branches:
            node, lane = branch.parent, new[branch.parent.lane]
            for index, token in enumerate(branch.tokens):
                key = _Token(node, token, branch.steering(index))
                if key not in lane:
                    lane[key] = Node(np.append(node.seen, start + len(lane)), node.position + 1, node.lane)
                node = lane[key]
            ends.append(node)
        self.size += max(map(len, new.values()))
        self.store.reserve(self.size)
        direct = not keep and all(map(_is_simple, branches))
        if not direct:  # a new prompt, before which the model may have got hooks or adapters
            vars(self).pop("_direct", None)
        limit = self._tokens_per_pass // (_PATTERN_COST if any(map(has_keys, keep)) else 1)

        def fits(lanes: list[int]) -> bool:
            counts = [len(new[lane]) for lane in lanes]
            return sum(counts) <= limit and (lanes[-1] + 1 - lanes[0]) * max(counts) <= _MOST_PADDING * limit

        rows, grown = list[int](), list[list[Tensor]]()
        for lanes in runs(sorted(new), fits):
            rows += (some := [row for row, node in enumerate(ends) if lanes[0] <= node.lane <= lanes[-1]])
            tokens = [new.get(lane, {}) for lane in range(lanes[0], lanes[-1] + 1)]
            step = self._step(lanes[0], start, tokens, [ends[row] for row in some])
            grown.append(self._directly(step, self._direct) if direct and self._direct else self._pass(step, keep))
        order = torch.from_numpy(np.argsort(rows))
        hidden, *kept = (parts[0] if len(parts) == 1 else torch.cat(parts)[order] for parts in zip(*grown, strict=True))
        return Growth(ends, hidden, kept)

    def _step(self, first_lane: int, start: int, new: list[dict[_Token, Node]], ends: list[Node]) -> _Step:
        """The pass that runs the new tokens of some adjacent lanes."""
        device = self.machine.parts.device
        lanes, tokens = Lanes(list(map(len, new)), device), [token for lane in new for token in lane]
        places = np.array([(node.lane - first_lane) * lanes.shape[1] + node.seen[-1] - start for node in ends])
        numbers: list[Any] = [[token.id for token in tokens], [token.parent.position for token in tokens]]
        numbers += [np.searchsorted(lanes.places, places), *np.divmod(places, lanes.shape[1])]
        # One copy, since each makes the host wait for the device.
        sent = torch.from_numpy(np.concatenate(numbers).astype(np.int64)).to(device)
        ids, positions, last, end_lanes, end_tokens = sent.split(list(map(len, numbers)))
        nodes = [node for lane in new for node in lane.values()]
        arguments = {
            "input_ids": ids[None],
            "position_ids": positions[None],
            "attention_mask": self._masks(lanes, nodes),
        }
        steering = self._steering([token.shift for token in tokens])
        sees_all = self._is_within_window and all(len(node.seen) == self.size for node in nodes)
        return _Step(first_lane, start, lanes, arguments, steering, last, (end_lanes, end_tokens), sees_all)

    def _pass(self, step: _Step, keep: Sequence[str]) -> list[Tensor]:
        """The hidden states at the branches' ends, then what is kept there."""
        machine, lanes, kept = self.machine, step.lanes, {}

        def read(x: Tensor, hook: HookPoint) -> None:
            if has_keys(str(hook.name)):
                kept[hook.name] = x[step.ends[0].to(x.device), :, step.ends[1].to(x.device)]
            else:
                kept[hook.name] = x[0, step.last.to(x.device)]

        def update(layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, ...]:
            pair = torch.stack([lanes.fold(keys), lanes.fold(values)])
            return self.store.write(layer, step.first_lane, step.start, pair, self.size)

        with (
            machine.running([*step.steering, *((name, read) for name in keep)]),
            attending_with(packed_attention, machine.parts.decoder.layers, machine.model.run, lanes),
        ):
            hidden = machine.parts.decoder(**step.arguments, past_key_values=Relay(update), use_cache=True)[0]
        return [hidden[0, step.last.to(hidden.device)], *on_host([kept[name] for name in keep])]

    def _directly(self, step: _Step, layers: list[Layer]) -> list[Tensor]:
        """What `_pass` gives, for generated tokens whose only steering is added to `z`."""
        decoder, lanes, adding = self.machine.parts.decoder, step.lanes, dict(step.steering)
        # A GPU's fastest attention takes no mask.
        config, masks = decoder.config, None if step.sees_all else step.arguments["attention_mask"]
        masks = [masks[kind] for kind in config.layer_types] if isinstance(masks, dict) else [masks] * len(layers)

        views = list[Tensor]()

        def attend(layer: int, heads: Tensor, scale: float) -> Tensor:
            if not (views and lanes.are_even):  # only then is folding a view, which shows every layer's numbers
                views[:] = self._split(lanes.fold(heads))
            keys, values = self.store.write(layer, step.first_lane, step.start, views[1], self.size)
            z = lanes.unfold(packed_attention(views[0], keys, values, masks[layer], scale))
            return add(z, None) if adding and (add := adding.get(hook_name("z", layer))) else z

        with self.machine.running(onednn=False):
            return [decoder.norm(run_directly(self.machine.parts, layers, step.arguments, attend))[0, step.last]]

    def _masks(self, lanes: Lanes, nodes: list[Node]) -> Tensor | dict[str, Tensor]:
        parts = self.machine.parts

        def mask(window: int | None) -> Float[Tensor, "lane 1 token key"]:
            hidden = np.ones((lanes.shape[0] * lanes.shape[1], self.size), dtype=bool)
            hidden[:, 0] = False  # padding must see something
            hidden[lanes.places, 0] = True
            for place, node in zip(lanes.places, nodes, strict=True):
                hidden[place, node.seen[-window:] if window else node.seen] = False
            additive = torch.zeros(hidden.shape, dtype=parts.dtype, device=parts.device)
            additive.masked_fill_(torch.from_numpy(hidden).to(parts.device), torch.finfo(parts.dtype).min)
            return additive.unflatten(0, lanes.shape)[:, None]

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


def _is_simple(branch: Branch) -> bool:
    """Whether it is a generated token, with no steering but a constant one of the heads."""
    shift = branch.steering(0)
    return branch.generated and (shift is None or (isinstance(shift, Shift) and shift.site == "z"))


def _add_rows(table: Float[Tensor, "shift width"], index: Int[Tensor, "token"], x: Tensor, hook: HookPoint) -> Tensor:
    return x + table[index].to(x).view_as(x)
