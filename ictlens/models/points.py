"""Hook points that attach themselves to the Hugging Face model only while they hold a hook."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any, Literal

import torch
from jaxtyping import Float
from torch import Tensor
from transformer_lens.hook_points import HookPoint, LensHandle

from ictlens.core.errors import InputError
from ictlens.models.positions import Positions
from ictlens.models.run import FIRING, Pass, Run

type Edit = Callable[[Tensor], Tensor]
type Tap = Callable[[Edit], Callable[[], None]]
"""Routes one activation of the model through an `Edit`, and returns the function that undoes this."""


class Scope(int):
    """The `level` of the hooks that one `with model.hooks(...)` added. Only the code inside that block sees them."""


SCOPES: ContextVar[tuple[Scope, ...]] = ContextVar("scopes", default=())


class LivePoint(HookPoint):
    """A `HookPoint` on an activation inside an unmodified model. Unused, it costs nothing."""

    def __init__(self, run: Run, tap: Tap, *, pos_dim: int | None = 1) -> None:
        super().__init__()
        self.run, self.pos_dim, self._tap = run, pos_dim, tap
        self._untap: Callable[[], None] | None = None
        self._tap_number = 0

    def layer(self) -> int:
        """The number of the layer that it is in: the decoder's, or under `vision.` the tower's."""
        for part in filter(str.isdigit, str(self.name).split(".")):
            return int(part)
        raise InputError(f"{self.name} is in no layer")

    @property
    def positions(self) -> Positions:
        """Inside a hook function: masks of the tokens that its activation holds, each [batch, pos]."""
        now, shape, device = self._firing()
        return now.positions(now.length - now.past if self.pos_dim is None else shape[self.pos_dim], device)

    @property
    def key_positions(self) -> Positions:
        """Inside a hook function: masks of all tokens so far, which is the last axis of scores and patterns."""
        now, _, device = self._firing()
        return now.positions(None, device)

    def response(self, activation: Float[Tensor, "batch pos ..."]) -> Float[Tensor, "batch pos"]:
        """`positions.response` as ones and zeros in the activation's dtype."""
        return self.positions.response.to(activation)

    def _firing(self) -> tuple[Pass, torch.Size, torch.device]:
        if (firing := FIRING.get()) is None:
            raise InputError("hook.positions belongs to a running hook function; elsewhere use model.positions(x)")
        now, shape, device = firing
        return now or self.run.unseen(shape[0], shape[self.pos_dim or 1], device), shape, device

    def handles(self, direction: str) -> list[LensHandle]:
        """The hooks that the calling code sees: its own scopes', and those that `add_hook` added."""
        return [
            handle
            for handle in (self.fwd_hooks if direction == "fwd" else self.bwd_hooks)
            if (type(handle.context_level) is not Scope or handle.context_level in SCOPES.get())
            and handle.hook.id in (handle.hook.hooks_dict_ref() or ())
        ]

    def functions(self, direction: Literal["fwd", "bwd"]) -> list[Any]:
        """The hook functions of `handles`."""
        return [handle.user_hook for handle in self.handles(direction)]

    def add_hook(self, hook: Any, dir: Any = "fwd", *args: Any, **kwargs: Any) -> LensHandle:
        with self.run.lock:
            try:
                self._attach(True)  # first, so that an interruption cannot leave a hook that is listed but dead
                return super().add_hook(hook, dir, *args, **kwargs)
            except BaseException:
                self._attach(self.has_hooks())
                raise

    def remove_hooks(self, dir: Any = "fwd", including_permanent: bool = False, level: int | None = None) -> None:
        if self._untap is None:
            return
        with self.run.lock:
            if level is not None:
                super().remove_hooks(dir, including_permanent, level)
            for direction in ("fwd", "bwd") if dir == "both" else (dir,):
                for handle in self.handles(direction) if level is None else ():  # not another thread's scopes
                    if including_permanent or not handle.is_permanent:
                        handle.hook.remove()
                        (self.fwd_hooks if direction == "fwd" else self.bwd_hooks).remove(handle)
            self._attach(self.has_hooks())

    def reattach(self) -> None:
        """Find this point's module afresh, after the model's modules have changed."""
        if self._untap:
            self._untap()
            self._untap = self._tapped()

    def _tapped(self) -> Callable[[], None]:
        """Only the newest tap acts, since an interruption can leave an older one stuck on the model."""
        self._tap_number += 1
        return self._tap(partial(self._edit, self._tap_number))

    def _attach(self, wanted: bool) -> None:
        if wanted and self._untap is None:
            self._untap, self.run.points[self] = self._tapped(), None
        elif not wanted:
            untap, self._untap = self._untap, None
            self.run.points.pop(self, None)
            if untap:
                untap()
        self.run.update()

    def _edit(self, tap_number: int, activation: Tensor) -> Tensor:
        forward, backward = self.functions("fwd"), self.functions("bwd") if self.bwd_hooks else []
        if not (forward or backward) or tap_number != self._tap_number or self.run.quiet:
            return activation
        if now := self.run.current:
            now.due.discard(self)
        if backward and torch.is_grad_enabled() and not activation.requires_grad:  # frozen weights
            activation = activation.detach().requires_grad_()
        if not activation.requires_grad:
            return self._call(forward, now, activation)
        # Autograd may have saved the tensor, and hook functions and the model may both edit in place.
        activation = self._call(forward, now, activation.clone())
        if backward and activation.requires_grad:
            activation.register_hook(lambda gradient: self._call(backward, now, gradient.clone()))
        return activation.clone()

    def _call(self, functions: list[Any], now: Pass | None, activation: Tensor) -> Tensor:
        with FIRING.set((now, activation.shape, activation.device)):
            for function in functions:
                result = function(activation, hook=self)
                result = result[0] if isinstance(result, tuple) and len(result) == 1 else result
                if result is None:
                    continue
                if not isinstance(result, Tensor) or result.shape != activation.shape:
                    found = (
                        f"shape {list(result.shape)}" if isinstance(result, Tensor) else f"a {type(result).__name__}"
                    )
                    raise InputError(f"a hook on {self.name} returned {found}; return {list(activation.shape)} or None")
                activation = result.to(activation)
        return activation
