"""Putting prompts to many prefixes at once. Fitting, tuning, `collect` and decoding all come through here."""

from collections.abc import Iterator, Sequence
from itertools import batched, zip_longest
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from ictlens.core.errors import InputError
from ictlens.core.interventions import Intervention, phases_of
from ictlens.engine.tree import Branch, TokenTree
from ictlens.models.budget import Need, runs
from ictlens.models.vision.views import has_keys

if TYPE_CHECKING:
    from ictlens.engine.prefix import Prefix

type Suffix = tuple[int, ...]
"""The tokens of a prompt that follow its last image token."""

type Pairing = tuple[int, int, int]
"""The index of an `Asked`, of one of its shifts, and of one of its suffixes."""


class Asked(NamedTuple):
    """Every suffix after one prefix, under every shift."""

    prefix: Prefix
    suffixes: Sequence[Suffix]
    shifts: Sequence[Intervention | None] = (None,)
    beside: Sequence[Prefix] = ()
    """The prefixes of side passes, which get the same suffixes."""

    def need(self, reply_tokens: int = 0) -> Need:
        text = text_slots(self.suffixes, len(self.shifts), reply_tokens)
        return Need(max(each.length for each in (self.prefix, *self.beside)), text, 1 + len(self.beside))


class Reading(NamedTuple):
    """What one prefix gave at the last token of each suffix. With several shifts, the first one's rows come first."""

    margins: Float[Tensor, "row"]
    """log P(yes) - log P(no), on the CPU."""
    hidden: Float[Tensor, "row d_model"]
    """The final hidden states, on the model's device."""
    kept: list[Float[Tensor, "row ..."]]
    """On the CPU. Patterns and scores are [row, head, key], over the prefix's own tokens."""


def text_slots(suffixes: Sequence[Suffix], n_shifts: int = 1, reply_tokens: int = 0) -> int:
    """How many tokens these suffixes and their replies add to a tree, in which a common beginning stands once.

    >>> text_slots([(1, 2, 3), (1, 2, 4, 5)]), text_slots([(1, 2, 3), (1, 2, 4, 5)], n_shifts=2, reply_tokens=10)
    (5, 47)
    """
    tree: dict[tuple[int, int], int] = {}
    for suffix in suffixes:
        node = -1
        for token in suffix:
            node = tree.setdefault((node, token), len(tree))
    return len(tree) + len(suffixes) * (n_shifts - 1 + n_shifts * reply_tokens)


def read(
    asked: Sequence[tuple[Any, ...]],
    shift: Intervention | None = None,
    *,
    keep: Sequence[str] = (),
    margins: bool = True,
) -> list[Reading]:
    """A `Reading` for each of any number of prefixes, which run together as far as memory allows.

    Args:
        asked: `(prefix, suffixes)`, which is read under `shift`; or `(prefix, suffixes, shifts)`.
        shift: None, or an intervention that declares its phases.
        keep: The names of the hook points to read.
        margins: False computes no logits, and leaves each reading's `margins` empty.
    """
    entries = [Asked(*each) if len(each) > 2 else Asked(each[0], each[1], (shift,)) for each in asked]
    return [each for group in fitting(entries) for each in _read(entries[group], keep, margins)]


def _read(asked: Sequence[Asked], keep: Sequence[str], margins: bool) -> list[Reading]:
    path, order, grown = asked[0].prefix.path, list[Pairing](), []
    for tree, group in passes(asked):
        order += group
        growth = tree.grow([branch for (branch,) in group.values()], keep=keep)
        width = max(each.prefix.length for each in asked)
        kept = [
            torch.nn.functional.pad(x, (0, width - x.shape[-1])) if has_keys(name) else x
            for name, x in zip(keep, growth.kept, strict=True)
        ]
        grown.append([growth.hidden, *kept])
    nothing = torch.empty(0, device="cpu")
    if not order:
        return [Reading(nothing, nothing, [nothing] * len(keep)) for _ in asked]
    rows = torch.tensor(sorted(range(len(order)), key=order.__getitem__), device="cpu")
    hidden, *kept = (torch.cat(parts)[rows] for parts in zip(*grown, strict=True))
    odds, found, start = path.margin(hidden) if margins else nothing, [], 0
    for prefix, suffixes, shifts, _ in asked:
        own = slice(start, start := start + len(suffixes) * len(shifts))
        values = [x[own, :, : prefix.length] if has_keys(name) else x[own] for name, x in zip(keep, kept, strict=True)]
        found.append(Reading(odds[own].clone(), hidden[own], [x.clone() for x in values]))
    return found


def fitting(asked: Sequence[Asked], reply_tokens: int = 0) -> Iterator[slice]:
    """The list in parts that each fit into one cache."""
    needs, start = [each.need(reply_tokens) for each in asked], 0
    for run in runs(needs, lambda needs: asked[0].prefix.path.budget.holds(needs)):
        yield slice(start, start := start + len(run))


def passes(asked: Sequence[Asked], reply_tokens: int = 0) -> Iterator[tuple[TokenTree, dict[Pairing, list[Branch]]]]:
    """Every pairing, in groups that are grown together. Each has its branch, then one for each side pass.

    Last-token shifts share the prefix and all of a suffix but its last token. A shift at all positions changes the
    prefix, and so shares the vision tower's work only. Finish with a group before taking the next.
    """
    sharing: dict[Intervention | None, dict[int, list[tuple[int, Intervention | None]]]] = {}
    for photo, (prefix, suffixes, shifts, _) in enumerate(asked):
        prefix.path.prompter.check_length(prefix.length + max(map(len, suffixes), default=0))
        for which, shift in enumerate(map(prefix.path.canonical, shifts if suffixes else ())):
            if (phases := phases_of(shift)) is None:
                raise InputError("this way of decoding shares a prefix, so it takes a shift but no other hooks")
            sharing.setdefault(shift if "prefix" in phases else None, {}).setdefault(photo, []).append((which, shift))

    for on_prefix, photos in sharing.items():
        path, shown = asked[0].prefix.path, {photo: (asked[photo].prefix, *asked[photo].beside) for photo in photos}
        spare = max(text_slots(asked[photo].suffixes, len(members), reply_tokens) for photo, members in photos.items())
        with path.shelf.lent(list(zip(*shown.values(), strict=True)), on_prefix, spare=spare) as (tree, roots):
            pieces, size = [], tree.size
            for photo, members in photos.items():
                suffixes, limit = asked[photo].suffixes, max(1, path.tokens_per_pass // len(shown[photo]))
                pairings = [
                    ((photo, which, index), [Branch(roots[prefix], suffix, shift) for prefix in shown[photo]])
                    for index, suffix in enumerate(suffixes)
                    for which, shift in members
                ]
                whole = max(1, limit // (max(map(len, suffixes)) + len(members)))
                pieces.append(batched(pairings, min(limit, whole * len(members)), strict=False))
            for together in zip_longest(*pieces, fillvalue=()):
                tree.rewind(size)
                yield tree, {key: branches for piece in together for key, branches in piece}
