"""`HookedRootModule`'s hook handling, with names checked and activations copied."""

from typing import Any

from torch import Tensor, nn
from transformer_lens import HookedRootModule
from transformer_lens.hook_points import HookPoint
from transformer_lens.utilities import Slice

from ictlens.core.heads import ModelId
from ictlens.core.interventions import FittedHook
from ictlens.models.cache import recorder
from ictlens.models.names import NamesFilter, cached_by_default, select


class Hookable(HookedRootModule):
    """A root module whose hook points lie beside the model that they observe, `hf_model`."""

    hf_model: Any
    caches_results = False

    @property
    def id(self) -> ModelId:
        raise NotImplementedError

    def setup(self) -> None:
        # The inherited version would write a `name` onto every module of the Hugging Face model.
        self.mod_dict: dict[str, nn.Module] = dict(self.named_modules(memo={self.hf_model}))
        self.hook_dict = {name: module for name, module in self.mod_dict.items() if isinstance(module, HookPoint)}
        for name, point in self.hook_dict.items():
            point.name = name

    def add_hook(
        self,
        name: Any,
        hook: Any,
        dir: Any = "fwd",
        is_permanent: bool = False,
        level: int | None = None,
        prepend: bool = False,
    ) -> None:
        """Add a hook function to the point with this name, or to all that a predicate accepts."""
        if isinstance(hook, FittedHook):
            hook.check(self.id)
        for chosen in select(name, self.hook_dict):
            super().add_hook(chosen, hook, dir, is_permanent, level, prepend)

    def _enable_hook(self, name: Any, hook: Any, dir: Any) -> None:
        self.add_hook(name, hook, dir, level=self.context_level)

    def names_to_cache(self, names_filter: NamesFilter | None) -> list[str]:
        """The hook points that a `names_filter` stands for."""

        def default(name: str) -> bool:
            return cached_by_default(name) or (self.caches_results and name.endswith("hook_result"))

        return select(default if names_filter is None else names_filter, self.hook_dict)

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
