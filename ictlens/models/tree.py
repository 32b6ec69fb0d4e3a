"""Many continuations of one prefix, packed into a single row under a tree-shaped attention mask."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from transformer_lens.hook_points import HookPoint
from transformers import DynamicCache

from ictlens.heads import z_name
from ictlens.interventions import FwdHooks, Shift
from ictlens.models.hookable import Hookable
from ictlens.models.kernels import fast_linear
from ictlens.models.parts import Parts
from ictlens.models.run import Run


@dataclass(frozen=True)
class Machine:
    """A hooked model, as the shared-prefix path drives it."""

    model: Hookable
    parts: Parts
    run: Run

    @contextmanager
    def running(self, hooks: FwdHooks | None = None) -> Iterator[None]:
        with (
            self.model.hooks(hooks or []),
            self.run.driving(),
            torch.no_grad(),
            fast_linear(self.parts.device, self.parts.dtype),
        ):
            yield

    def logits(self, hidden: Float[Tensor, "row d_model"]) -> Float[Tensor, "row d_vocab"]:
        with self.running():
            return self.parts.full.get_output_embeddings()(hidden).float()


@dataclass(frozen=True, eq=False)
class Node:
    """The end of a sequence of tokens whose keys and values are in a tree's cache."""

    seen: Int[np.ndarray, "token"]
    """The sequence's slots in the cache, in order."""
    position: int
    """The rotary position of the next token."""


class Branch(NamedTuple):
    """Tokens to put after a node. The shift applies to the last of them, or to all if it says so."""

    parent: Node
    tokens: Sequence[int]
    shift: Shift | None = None


class Growth(NamedTuple):
    """What became of each branch, at its last token."""

    nodes: list[Node]
    hidden: Float[Tensor, "branch d_model"]
    z: Float[Tensor, "branch layer head d_head"] | None


class TokenTree:
    """A KV cache that holds a prefix once, and any number of sequences that continue it."""

    def __init__(self, machine: Machine, encoded: dict[str, Any], shift: Shift | None = None) -> None:
        """Prefill from `encoded`, the arguments that the model hands its decoder, with `shift` everywhere."""
        self._machine = machine
        # Made without a config, so that sliding-window layers keep every key too; masks apply the window.
        self._cache = DynamicCache()
        with machine.running(shift.hooks(positions="all") if shift else None):
            machine.parts.decoder(**{**encoded, "past_key_values": self._cache, "use_cache": True})
        length, positions = encoded["inputs_embeds"].shape[1], encoded.get("position_ids")
        # Qwen gives an image fewer positions than tokens, on three axes.
        self.root = Node(np.arange(length), length if positions is None else int(positions[-3:].max()) + 1)

    def rewind(self) -> None:
        """Forget everything after the prefix."""
        self._cache.crop(len(self.root.seen) - self._cache.get_seq_length())

    def grow(self, branches: Sequence[Branch], *, keep_z: bool = False) -> Growth:
        """Run all branches in one pass. Tokens that several share, unsteered or steered alike, run once."""
        start = self._cache.get_seq_length()
        new: dict[tuple[Node, int, Shift | None], Node] = {}
        ends = []
        for node, tokens, shift in branches:
            for index, token in enumerate(tokens, 1):
                steered = shift is not None and (shift.positions == "all" or index == len(tokens))
                key = (node, token, shift if steered else None)
                if key not in new:
                    new[key] = Node(np.append(node.seen, start + len(new)), node.position + 1)
                node = new[key]
            ends.append(node)

        machine, device = self._machine, self._machine.parts.device
        last = torch.tensor([node.seen[-1] - start for node in ends])
        hooks, z = _steering([shift for _, _, shift in new]), []
        if keep_z:

            def keep(activation: Tensor, hook: HookPoint) -> None:
                z.append(activation[0, last].to(device))

            hooks += [(z_name(layer), keep) for layer in range(len(machine.parts.decoder.layers))]
        with machine.running(hooks):
            hidden = machine.parts.decoder(
                input_ids=torch.tensor([[token for _, token, _ in new]], device=device),
                position_ids=torch.tensor([[parent.position for parent, _, _ in new]], device=device),
                attention_mask=self._masks(list(new.values()), start + len(new)),
                past_key_values=self._cache,
                use_cache=True,
            ).last_hidden_state
        return Growth(ends, hidden[0, last], torch.stack(z, dim=1) if keep_z else None)

    def _masks(self, nodes: list[Node], n_keys: int) -> Tensor | dict[str, Tensor]:
        parts = self._machine.parts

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


def _steering(per_token: list[Shift | None]) -> FwdHooks:
    """One add per layer that gives every token its own shift."""
    shifts = [shift for shift in dict.fromkeys(per_token) if shift]
    if not shifts:
        return []
    table = torch.stack([torch.zeros_like(shifts[0].vectors), *(shift.vectors for shift in shifts)], dim=1)
    rows = {shift: row for row, shift in enumerate([None, *shifts])}
    index = torch.tensor([rows[shift] for shift in per_token])

    def add(z: Float[Tensor, "1 token head d_head"], hook: HookPoint) -> Tensor:
        return z + table[hook.layer()].to(z)[index]

    return [(z_name(layer), add) for layer in table.flatten(1).any(1).nonzero()[:, 0].tolist()]
