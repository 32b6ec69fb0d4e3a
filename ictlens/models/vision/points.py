"""The vision side's hook points, and what follows the tower's runs while any of them is in use."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NoReturn

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformer_lens.hook_points import LensHandle

from ictlens.core.errors import InputError
from ictlens.models.points import Edit, LivePoint, Tap
from ictlens.models.run import Pass, Run
from ictlens.models.vision.tower import Tower
from ictlens.models.vision.views import view_lengths


class VisionPoint(LivePoint):
    """A point whose activation is [view, patch, ...], or for attention [view, head, patch, key_patch]."""

    def __init__(self, watch: Watch, tap: Tap) -> None:
        super().__init__(watch.run, watch.following(tap), pos_dim=None)
        self.has_fired = False

    @property
    def is_used(self) -> bool:
        """Whether it has a hook that the calling code sees."""
        return bool(self.handles("fwd") or self.handles("bwd"))

    def add_hook(self, *args: Any, **kwargs: Any) -> LensHandle:
        self.has_fired = False
        return super().add_hook(*args, **kwargs)

    def _firing(self) -> NoReturn:
        raise InputError(
            f"{self.name} holds patches of the image and not tokens, so it has no hook.positions; "
            f"model.patch_boxes(image) says where each patch lies"
        )

    def _call(self, functions: list[Any], now: Pass | None, activation: Tensor) -> Tensor:
        self.has_fired = True
        return super()._call(functions, now, activation)


def is_hooked(run: Run) -> bool:
    """Whether the calling code has a hook on the vision side."""
    return any(isinstance(point, VisionPoint) and point.is_used for point in list(run.points))


class _Thread(threading.local):
    def __init__(self) -> None:
        self.lengths: list[list[int]] = []
        """For each run of a flat tower that is under way, how many patches each of its views has."""
        self.was_given_features = False
        self.unused: Tensor | None = None


class Watch:
    """Follows the tower's runs. It is attached only while a `VisionPoint` is."""

    def __init__(self, run: Run, tower: Tower, decoder: nn.Module) -> None:
        self.run, self.tower, self._decoder = run, tower, decoder
        self._thread, self._attached, self._taps = _Thread(), ExitStack(), set[Edit]()

    def as_views(self, flat: Float[Tensor, "patch ..."], padding: float = 0) -> Float[Tensor, "view patch ..."]:
        """A flat tower's activation with a row for each view, and padding behind the smaller ones."""
        return pad_sequence(list(flat.split(self._lengths(len(flat)))), batch_first=True, padding_value=padding)

    def as_flat(self, views: Float[Tensor, "view patch ..."], count: int) -> Float[Tensor, "count ..."]:
        """The inverse of `as_views`."""
        return torch.cat([view[:length] for view, length in zip(views, self._lengths(count), strict=True)])

    def by_view(self, tap: Tap) -> Tap:
        """The same tap, which shows a flat tower's activation as any other tower holds it."""
        if not self.tower.is_flat:
            return tap
        return lambda edit: tap(lambda flat: self.as_flat(edit(self.as_views(flat)), len(flat)))

    def _lengths(self, count: int) -> list[int]:
        """How `count` patches, or tokens that were merged from patches, divide among the views."""
        patches = self._thread.lengths[-1] if self._thread.lengths else [count]  # a block may be called by itself
        return [each * count // sum(patches) for each in patches]

    def following(self, tap: Tap) -> Tap:
        """The same tap, with this attached for as long as it is."""

        def followed(edit: Edit) -> Callable[[], None]:
            untap = tap(edit)
            if not self._taps:
                self._attach()
            self._taps.add(edit)

            def undo() -> None:
                untap()
                self._taps.discard(edit)
                if not self._taps:
                    self._attached.close()

            return undo

        return followed

    def _attach(self) -> None:
        tower, enter = self.tower, self._attached.enter_context
        self._module_ids = list(map(id, tower.core().modules()))
        enter(tower.core().register_forward_pre_hook(self._begin_pass, with_kwargs=True))
        enter(tower.place().register_forward_pre_hook(self._begin_tower, with_kwargs=True))
        enter(tower.place().register_forward_hook(self._end_tower, always_call=True))
        enter(self._decoder.register_forward_pre_hook(self._require_fired))
        if tower.n_layers_used < len(tower.blocks):
            enter(tower.blocks[-1]().register_forward_hook(self._keep_unused))
            enter(tower.projector().register_forward_pre_hook(self._join_unused))

    def _begin_pass(self, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        self._thread.was_given_features = bool(kwargs.get("mm_encoder_outputs"))

    def _begin_tower(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # `generate` runs the tower ahead of its first pass, which is too early for `Run` to follow these changes.
        if (modules := list(map(id, self.tower.core().modules()))) != self._module_ids:
            self._module_ids = modules
            for point in list(self.run.points):
                point.reattach()
        for block in (place() for place in self.tower.blocks):
            if block.training and getattr(block, "gradient_checkpointing", False):
                self._attached.callback(setattr, block, "gradient_checkpointing", True)
                block.gradient_checkpointing = False
        if self.tower.is_flat:
            self._thread.lengths.append(view_lengths(kwargs.get("grid_thw", args[-1])))

    def _end_tower(self, *_: Any) -> None:
        del self._thread.lengths[-1:]

    def _keep_unused(self, _: nn.Module, args: Any, output: Tensor) -> None:
        self._thread.unused = output if output.requires_grad else None

    def _join_unused(self, _: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
        """Adds an empty sum, so that blocks whose output the model drops get their gradient of zero."""
        unused, self._thread.unused = self._thread.unused, None
        return None if unused is None else (args[0] + unused[..., :0].sum().to(args[0]), *args[1:])

    def _require_fired(self, *_: Any) -> None:
        """Refuse a pass whose image did not go through the hooks. One without an image owes them nothing."""
        now = self.run.current
        if now is None or self.run.quiet or now.is_step:
            return
        missed = [
            str(point.name)
            for point in now.due
            if isinstance(point, VisionPoint) and point.is_used
            if not (point.has_fired and self._thread.was_given_features)
        ]
        if missed and now.rows.parts.is_visual(now.rows.ids[:, now.past :]).any():
            raise InputError(
                f"the hook on {min(missed)} did not fire; pass the pixels and not image features, "
                f"and check that this part of the model has not been replaced"
            )
