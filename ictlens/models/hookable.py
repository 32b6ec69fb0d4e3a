"""`HookedRootModule`'s hook handling, with names checked, scopes kept apart and activations copied."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import Tensor, nn
from transformer_lens import HookedRootModule
from transformer_lens.hook_points import LensHandle
from transformer_lens.utilities import Slice

from ictlens.core.interventions import FittedHook, Host
from ictlens.models.cache import recorder
from ictlens.models.names import HEAD_INPUTS, NamesFilter, cached_by_default, select
from ictlens.models.points import SCOPES, LivePoint, Scope
from ictlens.models.run import Run

_LEVELS = itertools.count(1 << 32)  # far from any level that a caller of `add_hook` would choose


class Hookable(HookedRootModule):
    """A root module whose hook points lie beside the model that they observe, `hf_model`."""

    hf_model: Any
    hook_dict: dict[str, Any]
    run: Run
    caches_results = False
    splits_inputs = False

    def host(self) -> Host:
        raise NotImplementedError

    def setup(self) -> None:
        # The inherited version would write a `name` onto every module of the Hugging Face model.
        self.mod_dict: dict[str, nn.Module] = dict(self.named_modules(memo={self.hf_model}))
        self.hook_dict = {name: module for name, module in self.mod_dict.items() if isinstance(module, LivePoint)}
        for name, point in self.hook_dict.items():
            point.name = name

    def _select(self, wanted: NamesFilter) -> list[str]:
        return select(wanted, self.hook_dict, head_inputs=self.splits_inputs)

    def _accept(self, functions: Iterable[Any]) -> None:
        """Refuse hook functions that were fitted on another model, or on images that were prepared otherwise."""
        if sources := {function.source: None for function in functions if isinstance(function, FittedHook)}:
            host = self.host()
            for source in sources:
                source.check(host)

    def _accept_attached(self) -> None:
        self._accept(function for point in list(self.run.points) for function in point.functions("fwd"))

    def add_hook(
        self,
        name: Any,
        hook: Any,
        dir: Any = "fwd",
        is_permanent: bool = False,
        level: int | None = None,
        prepend: bool = False,
    ) -> None:
        """Add a hook function to the point with this name, or to all that a predicate accepts.

        It stays until `reset_hooks`, and acts in every thread.
        """
        self._accept([hook])
        for chosen in self._select(name):
            super().add_hook(chosen, hook, dir, is_permanent, level, prepend)

    @contextmanager
    def hooks(
        self,
        fwd_hooks: Iterable[Any] = (),
        bwd_hooks: Iterable[Any] = (),
        reset_hooks_end: bool = True,
        clear_contexts: bool = False,
    ) -> Iterator[Any]:
        """Hooks for the code inside a `with` block. Other threads do not see them."""
        fwd_hooks = list(fwd_hooks)
        self._accept(function for _, function in fwd_hooks)
        try:
            with self.scope(fwd_hooks, bwd_hooks, keep=not reset_hooks_end):
                yield self
        finally:
            if reset_hooks_end and clear_contexts:
                self.clear_contexts()

    @contextmanager
    def scope(self, fwd_hooks: Iterable[Any], bwd_hooks: Iterable[Any] = (), *, keep: bool = False) -> Iterator[None]:
        """`hooks` without the check of fitted hooks, for the engines, which make that once for many passes."""
        wanted = [
            (self.hook_dict[chosen], function, direction)
            for direction, hooks in (("fwd", fwd_hooks), ("bwd", bwd_hooks))
            for name, function in hooks
            for chosen in self._select(name)
        ]
        level, outer = Scope(next(_LEVELS)), SCOPES.get()
        try:
            SCOPES.set((*outer, level))
            for point, function, direction in wanted:
                point.add_hook(function, direction, level=None if keep else level)
            yield
        finally:
            # Not `reset`: a notebook may enter a scope in one cell's context and leave it in another's.
            SCOPES.set(tuple(each for each in SCOPES.get() if each != level))
            for point, _, direction in () if keep else wanted:
                point.remove_hooks(direction, level=level)

    def unscoped(self) -> AbstractContextManager[Any]:
        """Inside, the hooks of the scopes around this one do not act."""
        return SCOPES.set(())

    def list_hooks(
        self, name_filter: Any = None, dir: Any = "both", including_permanent: bool = True
    ) -> dict[str, list[LensHandle]]:
        """The hooks that act on the calling thread, by the name of their point."""
        listed = super().list_hooks(name_filter, dir, including_permanent)
        seen = {id(each) for name in listed for way in ("fwd", "bwd") for each in self.hook_dict[name].handles(way)}
        return {name: kept for name, handles in listed.items() if (kept := [h for h in handles if id(h) in seen])}

    def names_to_cache(self, names_filter: NamesFilter | None) -> list[str]:
        """The hook points that a `names_filter` stands for."""

        def default(name: str) -> bool:
            asked_for = ("hook_result",) * self.caches_results + HEAD_INPUTS * self.splits_inputs
            return cached_by_default(name) or name.endswith(asked_for)

        return self._select(default if names_filter is None else names_filter)

    def get_caching_hooks(
        self,
        names_filter: Any = None,
        incl_bwd: bool = False,
        device: Any = None,
        remove_batch_dim: bool = False,
        cache: dict[str, Tensor] | None = None,
        pos_slice: Any = None,
    ) -> tuple[dict[str, Tensor], list[Any], list[Any]]:
        """A dict, and the forward and backward hooks that would fill it."""
        cache = {} if cache is None else cache
        options = {
            "device": device,
            "pos_slice": Slice.unwrap(pos_slice),
            "remove_batch_dim": remove_batch_dim,
        }
        names = self.names_to_cache(names_filter)
        forward, backward = (
            [(name, recorder(cache, suffix=suffix, **options)) for name in names] for suffix in ("", "_grad")
        )
        return cache, forward, backward if incl_bwd else []

    def add_caching_hooks(
        self,
        names_filter: Any = None,
        incl_bwd: bool = False,
        device: Any = None,
        remove_batch_dim: bool = False,
        cache: dict[str, Tensor] | None = None,
    ) -> dict[str, Tensor]:
        """A dict that every later pass fills, until `reset_hooks`."""
        cache, forward, backward = self.get_caching_hooks(names_filter, incl_bwd, device, remove_batch_dim, cache)
        for direction, hooks in (("fwd", forward), ("bwd", backward)):
            for name, hook in hooks:
                self.add_hook(name, hook, direction)
        return cache
