"""Hook points that attach themselves to the Hugging Face model only while they hold a hook."""

from collections.abc import Callable
from typing import Any

from jaxtyping import Float
from torch import Tensor
from transformer_lens.hook_points import HookPoint, LensHandle

from ictlens.core.errors import InputError
from ictlens.models.run import Run

type Edit = Callable[[Tensor], Tensor]
type Tap = Callable[[Edit], Callable[[], None]]
"""Routes one activation of the model through an `Edit`, and returns the function that undoes this."""


class LivePoint(HookPoint):
    """A `HookPoint` on an activation inside an unmodified model. Unused, it costs nothing."""

    def __init__(self, run: Run, tap: Tap, *, pos_dim: int | None = 1) -> None:
        super().__init__()
        self.run, self.pos_dim, self._tap = run, pos_dim, tap
        self._untap: Callable[[], None] | None = None

    def response(self, activation: Float[Tensor, "batch pos ..."]) -> Float[Tensor, "#batch pos"]:
        """1 at the last prompt token and at every generated one, whatever the padding or KV cache."""
        return self.run.response(activation)

    def add_hook(self, hook: Any, dir: Any = "fwd", *args: Any, **kwargs: Any) -> LensHandle:
        handle = super().add_hook(_checked(hook) if dir == "fwd" else hook, dir, *args, **kwargs)
        handle.user_hook = hook
        if self._untap is None:
            self._untap = self._tap(self._edit)
            self.run.acquire()
        return handle

    def remove_hooks(self, dir: Any = "fwd", including_permanent: bool = False, level: int | None = None) -> None:
        if self._untap is None:
            return
        super().remove_hooks(dir, including_permanent, level)
        if not self.has_hooks():
            self._untap()
            self._untap = None
            self.run.release()

    def _edit(self, activation: Tensor) -> Tensor:
        if self.run.foreign:
            return activation
        if self.bwd_hooks and not activation.requires_grad:  # frozen weights
            activation = activation.detach().requires_grad_()
        if not activation.requires_grad:
            return self(activation)
        # Autograd may have saved the tensor, and hook functions and the model may both edit in place.
        return self(activation.clone()).clone()


def _checked(function: Callable[..., Any]) -> Callable[..., Tensor | None]:
    def run(activation: Tensor, hook: HookPoint) -> Tensor | None:
        result = function(activation, hook=hook)
        if result is None:
            return None
        if not isinstance(result, Tensor) or result.shape != activation.shape:
            found = f"shape {list(result.shape)}" if isinstance(result, Tensor) else f"a {type(result).__name__}"
            raise InputError(f"a hook on {hook.name} returned {found}; return {list(activation.shape)} or None")
        return result.to(activation)

    return run
