"""Splitting labelled rows into two folds, so that related rows stay together."""

import random
from collections import defaultdict
from collections.abc import Hashable, Sequence

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from ictlens.core.errors import InputError

_MAX_MOVES = 10_000


def assign_folds(labels: Sequence[Hashable], groups: Sequence[Hashable], seed: int = 0) -> Bool[Tensor, "row"]:
    """Whether each row is in the first fold, on the CPU. Both folds get every label. The rows' order does not matter.

    >>> assign_folds(["cat", "dog", "cat", "dog"], groups=[1, 1, 2, 2])
    tensor([False, False,  True,  True])
    """
    held, holders = defaultdict[Hashable, set[str]](set), defaultdict[str, set[Hashable]](set)
    for label, group in zip(map(repr, labels), groups, strict=True):
        held[group].add(label)
        holders[label].add(group)
    kinds = defaultdict[tuple[str, ...], list[Hashable]](list)
    for group in sorted(held, key=repr):
        kinds[tuple(sorted(held[group]))].append(group)

    # Groups with the same labels go to the folds in turn.
    shuffler, order = random.Random(seed), []
    for kind in sorted(kinds, key=lambda kind: (len(kind), kind), reverse=True):
        order += shuffler.sample(kinds[kind], len(kinds[kind]))
    first = set(order[::2])
    # That may leave a rare label in one fold. Move one of its groups, until none is left so.
    for _ in range(_MAX_MOVES):
        lone = [label for label, own in holders.items() if own <= first or own.isdisjoint(first)]
        if not lone:
            return torch.tensor([group in first for group in groups], device="cpu")
        label = min(lone, key=lambda label: (len(holders[label]), label))
        if len(holders[label]) < 2:
            break
        first ^= {shuffler.choice(sorted(holders[label], key=repr))}
    raise InputError(
        f"too few rows to cross-validate: each class needs at least two groups (photos, or what groups= says), one in "
        f"each fold, but {label} is in {len(holders[label])}; give more of that class, or leave it out"
    )


def shuffled(
    labels: Int[Tensor, "row"], groups: Sequence[Hashable], fold: Bool[Tensor, "row"], seed: int
) -> Int[Tensor, "row"]:
    """The labels in a random order within each fold.

    If each group has one label, whole groups swap theirs: their rows are alike, so luck reaches further.
    """
    firsts: dict[Hashable, int] = {}
    leader = torch.tensor([firsts.setdefault(group, row) for row, group in enumerate(groups)], device="cpu")
    own = torch.arange(len(labels), device="cpu")
    leader = leader if torch.equal(labels[leader], labels) else own
    generator, mixed = torch.Generator().manual_seed(seed), labels.clone()
    for part in (fold, ~fold):
        rows = part & (leader == own)
        mixed[rows] = labels[rows][torch.randperm(int(rows.sum()), generator=generator, device="cpu")]
    return mixed[leader]
