"""The activations that `patch` and `ablate` replace: a site, by layer, head and group of tokens."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any, Literal

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from transformer_lens.utilities import get_act_name

from ictlens.analysis.causal.examples import Examples
from ictlens.analysis.causal.scan import Groups, chosen_layers, indices
from ictlens.analysis.causal.trial import Trial
from ictlens.core.errors import check_choice
from ictlens.engine.changes import Edit, Variant
from ictlens.engine.recording import Recording
from ictlens.models.config import Config

type Replaced = Literal[
    "resid_pre", "resid_mid", "resid_post", "attn_out", "mlp_out", "z", "q", "k", "v", "image_embed"
]

type Donor = Callable[[int, str], Float[Tensor, "pos ..."]]
"""For a group's number and a hook point, the values to put in, lined up with the example's tokens."""

_ADDED = "added after {}"
"""Stands beside the hook names for what the decoder adds after a layer, which no hook point holds."""


class Cells:
    """Every place of a site that is changed by itself."""

    def __init__(self, cfg: Config, site: Replaced, layers: int | Iterable[int] | None) -> None:
        check_choice("site", site, Replaced)
        self.site = site
        self.layers = [0] if site == "image_embed" else chosen_layers(layers, cfg.n_layers)
        self.n_heads = (dict.fromkeys("zq", cfg.n_heads) | dict.fromkeys("kv", cfg.n_key_value_heads)).get(site)
        point = "resid_pre" if site == "image_embed" else site
        self.names = {layer: get_act_name(point, layer) for layer in self.layers}

    def groups(self, examples: Examples, groups: Any) -> Groups:
        """The groups that were asked for, or else this site's usual ones."""
        if groups is None and self.n_heads:
            groups = "response" if self.site in ("z", "q") else "real"
        elif groups is None:
            kinds = ["image"] if self.site == "image_embed" else ["image", "question", "last", "reply"]
            groups = {kind: kind for kind in kinds if any(getattr(at, kind).any() for at in examples.positions)}
        found = Groups.of(examples, groups, "groups")
        if self.site == "image_embed":
            masks = [mask & each.is_image for mask, each in zip(found.masks, examples, strict=True)]
            return Groups(found.axes or {"group": ["the chosen tokens"]}, masks)
        return found

    def axes(self, groups: Groups) -> dict[str, Sequence[Any]]:
        layers: dict[str, Sequence[Any]] = {} if self.site == "image_embed" else {"layer": self.layers}
        return layers | ({"head": range(self.n_heads)} if self.n_heads else {}) | groups.axes

    def activations(self, recording: Recording) -> Mapping[str, Float[Tensor, "pos ..."]]:
        """What a recording holds of this site. Image features include those that are added after some layers."""
        later = enumerate(recording.layers if self.site == "image_embed" else ())
        return {**recording.kept, **{_ADDED.format(at): each.added for at, each in later if each.added is not None}}

    def variants(self, trial: Trial, masks: Bool[Tensor, "group pos"], donor: Donor) -> list[Variant]:
        """One for each cell, in the order of the flattened `axes`."""
        heads = [None] if self.n_heads is None else torch.arange(self.n_heads, device="cpu")[:, None]
        variants: list[Variant] = []
        for layer in self.layers:
            edits = [self.edits(trial, layer, mask, partial(donor, group)) for group, mask in enumerate(masks)]
            variants += [each(head) for head, each in product(heads, edits)]
        return variants

    def edits(
        self, trial: Trial, layer: int, mask: Bool[Tensor, "pos"], donor: Callable[[str], Tensor]
    ) -> Callable[[Int[Tensor, "head"] | None], list[Edit]]:
        """A function that gives the edits of some heads at these tokens. Tokens that would not change are left out."""
        own, name, masked = self.activations(trial.recording), self.names[layer], indices(mask, trial)
        tokens, later = differing(own[name], donor(name), masked), []

        def taken(heads: Int[Tensor, "head"] | None) -> Tensor:
            return donor(name)[tokens if heads is None else (tokens[:, None], heads)]

        def difference(key: str, moved: Int[Tensor, "token"]) -> Tensor:
            return donor(key)[moved] - own[key][moved]

        for at in range(len(trial.recording.layers)):
            if (key := _ADDED.format(at)) in own:
                values = partial(difference, key, moved := differing(own[key], donor(key), masked))
                later.append(Edit(get_act_name("resid_post", at), at, moved, None, values, adds=True))
        return lambda heads: [Edit(name, layer, tokens, heads, partial(taken, heads)), *later]


def differing(own: Tensor, other: Tensor, tokens: Int[Tensor, "token"]) -> Int[Tensor, "differing"]:
    """Those of the tokens at which two activations, each [pos, ...], differ."""
    return tokens[(own[tokens] != other[tokens]).flatten(1).any(1).cpu()]


def lined_up(activations: Mapping[str, Tensor], later: int) -> Donor:
    """Another run's activations, in which tokens stand `later` places on. Only those with a counterpart are right."""
    moved = {
        name: each[later:] if later >= 0 else torch.cat([each[:1].expand(-later, *each.shape[1:]), each])
        for name, each in activations.items()
    }
    return lambda group, name: moved[name]
