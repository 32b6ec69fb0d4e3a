"""Running prefixes in batches, and keeping their keys and values for as long as memory allows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import groupby
from time import perf_counter
from typing import cast
from weakref import WeakKeyDictionary, WeakSet

from ictlens.core.interventions import Intervention
from ictlens.engine.encoded import Encoded
from ictlens.engine.machine import Machine
from ictlens.engine.tree import Node, TokenTree
from ictlens.models.budget import Budget, runs
from ictlens.models.hooked import HookedLVLM
from ictlens.models.inputs import Inputs

_FULL = 0.75  # a batch of prefixes must be more tokens than padding by this share


class Shelved:
    """A prefix, as the shelf knows it."""

    def __init__(self, inputs: Inputs) -> None:
        self.inputs = inputs
        self.length: int = inputs.shape[1]
        """Its number of tokens."""
        self.encoded: Encoded | None = None
        self.seconds = 0.0
        """Its share of the time that the first run of its batch took."""


type Roles = Sequence[Sequence[Shelved]]
"""Prefixes in groups that tend to be run at the same time: the clean photos, then each kind of side pass."""


class Shelf:
    """The unsteered prefixes that have been run. Each goes with its owner, or earlier if newer ones need the room."""

    def __init__(self, model: HookedLVLM) -> None:
        self._model = model
        self._homes: WeakKeyDictionary[Shelved, tuple[TokenTree, Node]] = WeakKeyDictionary()
        """Oldest first."""
        self._trees: WeakSet[TokenTree] = WeakSet()

    @cached_property
    def machine(self) -> Machine:
        return Machine.of(self._model)

    @cached_property
    def budget(self) -> Budget:
        model = self._model
        return Budget.now(
            model.cfg, model.parts, set_aside=max(0, model.image_memo.max_bytes - model.image_memo.nbytes)
        )

    def shrink(self) -> None:
        """Let go of everything, and make do with half from now on."""
        self.budget = self.budget.halved()
        while self._homes:
            self._drop_oldest(needed=())

    @contextmanager
    def lent(
        self, roles: Roles, shift: Intervention | None, *, spare: int
    ) -> Iterator[tuple[TokenTree, dict[Shelved, Node]]]:
        """What `prefill` gives, for the length of a block. All that was grown in the block is then forgotten."""
        tree, roots = self.prefill(roles, shift, spare=spare)
        size = tree.size
        try:
            yield tree, roots
        finally:
            tree.rewind(size)
            if not any(self._home(prefix) is tree for prefix in roots):
                self._trees.discard(tree)
                tree.store.layers.clear()  # the caller's variables may hold the tree while the next one is made

    def prefill(
        self, roles: Roles, shift: Intervention | None = None, *, spare: int
    ) -> tuple[TokenTree, dict[Shelved, Node]]:
        """A tree of just these prefixes, with `shift` at all their tokens and room for `spare` more; and their roots.

        Its layout depends on what is asked, and not on what was run before. So neither does the rounding of a pass.
        """
        prefixes = list(dict.fromkeys(each for role in roles for each in sorted(role, key=lambda each: each.length)))
        home = None if shift else self._home(prefixes[0])
        if home and home.roots == [self._homes.get(each, (None, None))[1] for each in prefixes]:
            return home, dict(zip(prefixes, home.roots, strict=True))
        started, new = perf_counter(), [each for each in prefixes if not each.seconds]
        self._make_room(len(prefixes) * (max(each.length for each in prefixes) + spare), prefixes)
        self._encode([each for each in prefixes if each.encoded is None])
        encoded = [cast(Encoded, each.encoded) for each in prefixes]
        tree = TokenTree(self.machine, encoded, spare=spare, tokens_per_pass=self.budget.tokens)
        self._trees.add(tree)

        def fits(lanes: list[int]) -> bool:
            lengths, budget = [prefixes[lane].length for lane in lanes], self.budget
            small = len(lanes) <= budget.photos_per_pass and len(lanes) * max(lengths) <= budget.tokens
            return small and sum(lengths) >= _FULL * len(lanes) * max(lengths) and encoded[lanes[0]].is_joinable

        for known, lanes in groupby(range(len(prefixes)), lambda lane: not shift and prefixes[lane] in self._homes):
            for batch in runs(lanes, lambda lanes, known=known: not known and fits(lanes)):  # type: ignore[misc]
                if known:
                    tree.copy(batch[0], *self._homes[prefixes[batch[0]]])
                else:
                    tree.prefill(batch[0], [encoded[lane] for lane in batch], shift)
        for prefix, root in zip(prefixes, tree.roots, strict=True) if not shift else ():
            self._homes.setdefault(prefix, (tree, root))
        for prefix in new:
            prefix.seconds = (perf_counter() - started) / len(new)
        return tree, dict(zip(prefixes, tree.roots, strict=True))

    def _home(self, prefix: Shelved) -> TokenTree | None:
        return self._homes[prefix][0] if prefix in self._homes else None

    def _encode(self, prefixes: Sequence[Shelved]) -> None:
        def fits(batch: list[Shelved]) -> bool:
            pixels = sum(each.inputs["pixel_values"].numel() for each in batch)
            return len(batch) <= self.budget.photos_per_pass and pixels <= self.budget.pixels

        with self._model.run.lock, self._model.image_memo.steady():
            for batch in runs(prefixes, fits):
                for prefix, encoded in zip(batch, self.machine.encoded([each.inputs for each in batch]), strict=True):
                    prefix.encoded = encoded

    def _make_room(self, slots: int, needed: Sequence[Shelved]) -> None:
        while (
            self._homes and sum(each.store.lanes * each.store.room for each in self._trees) + slots > self.budget.slots
        ):
            self._drop_oldest(needed)

    def _drop_oldest(self, needed: Sequence[Shelved]) -> None:
        oldest = next(iter(self._homes.values()))[0]
        for prefix in [prefix for prefix, (tree, _) in self._homes.items() if tree is oldest]:
            del self._homes[prefix]
            if prefix not in needed:
                prefix.encoded = None
