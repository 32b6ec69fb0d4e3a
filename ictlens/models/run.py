"""Following the passes of a Hugging Face model while it has hooks, whoever starts them."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial, update_wrapper
from typing import Any
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Int
from torch import Tensor, nn

from ictlens.core.errors import InputError
from ictlens.models.contents import Content, contents_of
from ictlens.models.eager import uncompiled
from ictlens.models.parts import Parts
from ictlens.models.positions import UNKNOWN, Positions, TokenRows, locate
from ictlens.models.private import in_backward_pass
from ictlens.models.template import Template

_LOCKS: WeakKeyDictionary[nn.Module, threading.RLock] = WeakKeyDictionary()
_HISTORY = "ictlens_history"  # an attribute of a KV cache, so that a copy of the cache has it too


@dataclass
class _Drive:
    """A call of a wrapper, which may make many passes."""

    run: Run
    checked: bool = False
    """Whether the fitted hooks have accepted the model already."""


_DRIVE: ContextVar[_Drive | None] = ContextVar("drive", default=None)
_PROMPT: ContextVar[TokenRows | None] = ContextVar("prompt", default=None)
FIRING: ContextVar[tuple[Pass | None, torch.Size, torch.device] | None] = ContextVar("firing", default=None)
"""While a hook function runs: its pass, and its activation's shape and device."""


@dataclass(frozen=True)
class _History:
    """The tokens in a KV cache."""

    ids: Int[Tensor, "batch pos"]
    spans: Int[Tensor, "batch 3"]
    of_prompt: bool
    contents: Sequence[Content]


@dataclass
class Pass:
    """One forward pass."""

    rows: TokenRows
    """All tokens so far: those in the KV cache, then this pass's own."""
    past: int
    is_step: bool = False
    """Whether it feeds one generated token."""
    due: set[Any] = field(default_factory=set)
    """The hook points that were in use when it began, and have not fired yet."""
    of_prompt: bool = False
    """Whether it continues the prompt that `generate` or the wrapper was given."""
    outer: Pass | None = None
    """The pass whose hook function started this one."""
    _positions: dict[tuple[int | None, torch.device], Positions] = field(default_factory=dict)

    @property
    def length(self) -> int:
        return self.rows.ids.shape[1]

    def positions(self, count: int | None, device: torch.device) -> Positions:
        """Masks of the last `count` tokens, or of all."""
        if (count, device) not in self._positions:
            self._positions[count, device] = Positions(self.rows, count, device, of_pass=True)
        return self._positions[count, device]


class _Following:
    """Stands in for a method of a model, and calls it inside a context that is made from its arguments."""

    def __init__(self, model: Any, name: str, around: Callable[..., AbstractContextManager[Any]]) -> None:
        update_wrapper(self, getattr(model, name), updated=())
        self._model, self._name, self._around, self._active = model, name, around, True
        self._method, self._replaced = getattr(model, name), vars(model).get(name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        ids = args[0] if args else kwargs.get("input_ids", kwargs.get("inputs"))
        with self._around(ids, kwargs) if self._active and ids is not None else nullcontext():
            return self._method(*args, **kwargs)

    def __enter__(self) -> None:
        setattr(self._model, self._name, self)

    def __exit__(self, *_: Any) -> None:
        self._active = False
        # Two wrappers of one model may let go in either order.
        while isinstance(top := vars(self._model).get(self._name), _Following) and not top._active:
            delattr(self._model, self._name)
            if top._replaced:
                setattr(self._model, self._name, top._replaced)


class Run:
    """Tracks the tokens of each forward pass, for `hook.positions`. It is attached only while there are hooks."""

    def __init__(self, parts: Parts, template: Template, check_hooks: Callable[[], None]) -> None:
        self._parts, self._template, self._check_hooks = parts, template, check_hooks
        self.lock = _LOCKS.setdefault(parts.core, threading.RLock())
        """Held while a wrapper runs the model or changes its hooks, since transformers keeps state on the model."""
        self.points: dict[Any, None] = {}
        self._attached: ExitStack | None = None
        self._module_ids: list[int] = []
        self._thread = threading.local()

    def rows(self, inputs: Mapping[str, Any]) -> TokenRows:
        """The tokens of a model's inputs."""
        find = partial(locate, reply_lengths=getattr(inputs, "reply_lengths", None))
        ids, mask = inputs["input_ids"], inputs.get("attention_mask")
        return TokenRows(self._parts, self._template, ids, mask, find, contents_of(inputs))

    def _generating(self, ids: Tensor, options: Mapping[str, Any]) -> AbstractContextManager[Any]:
        """Note the prompt of a `generate`: without a KV cache, no pass shows where a reply began."""
        return _PROMPT.set(_PROMPT.get() or self.rows({**options, "input_ids": ids}))

    @contextmanager
    def _stepping(self, ids: Tensor, _: Any) -> Iterator[None]:
        """Note the tokens before a step of `generate`: beams swap their pasts, which the step's own pass cannot see."""
        self._thread.so_far = ids
        yield

    @contextmanager
    def driving(self, inputs: Mapping[str, Any] | None = None, *, checked: bool = False) -> Iterator[None]:
        """Mark the passes inside as this wrapper's, and as those of these inputs and their continuation."""
        outer = _DRIVE.get()
        drive = _Drive(self, checked or bool(outer and outer.run is self and outer.checked))
        with self.lock, _DRIVE.set(drive), FIRING.set(None), _PROMPT.set(None if inputs is None else self.rows(inputs)):
            before, self._thread.current = self.current, None
            try:
                yield
            finally:
                self._thread.current = before

    @property
    def quiet(self) -> bool:
        """Whether our hooks must not fire: another wrapper is running the model, or autograd is repeating a layer."""
        drive = _DRIVE.get()
        return (drive is not None and drive.run is not self) or in_backward_pass()

    @property
    def current(self) -> Pass | None:
        """This thread's pass. None if a part of the model was called by itself."""
        return getattr(self._thread, "current", None)

    def unseen(self, batch: int, count: int, device: torch.device) -> Pass:
        """A pass of which only the size is known."""
        ids = torch.full((batch, count), UNKNOWN, device=device)
        return Pass(TokenRows(self._parts, self._template, ids, None, locate), 0)

    def update(self) -> None:
        """Attach to the model if any point is in use, and leave it as it was if none is."""
        if self.points and self._attached is None:
            with ExitStack() as stack:
                core, full = self._parts.core, self._parts.full
                stack.enter_context(uncompiled())
                stack.enter_context(core.register_forward_pre_hook(self._begin, with_kwargs=True))
                stack.enter_context(core.register_forward_hook(self._remember))
                stack.enter_context(full.register_forward_hook(self._end))
                stack.enter_context(_Following(full, "generate", self._generating))
                stack.enter_context(_Following(full, "prepare_inputs_for_generation", self._stepping))
                self._module_ids, self._attached = list(map(id, full.modules())), stack.pop_all()
        elif not self.points and self._attached is not None:
            attached, self._attached, self._thread.current = self._attached, None, None
            attached.close()

    def _begin(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        so_far, self._thread.so_far = getattr(self._thread, "so_far", None), None
        if self.quiet:
            return
        ids, cache = args[0] if args else kwargs.get("input_ids"), kwargs.get("past_key_values")
        if ids is None:
            embeds = kwargs["inputs_embeds"]
            ids = torch.full(embeds.shape[:2], UNKNOWN, device=embeds.device)
        past = 0 if cache is None else int(cache.get_seq_length())
        history = getattr(cache, _HISTORY, None)
        if history and so_far is not None and so_far.shape == (len(ids), past + ids.shape[1]):
            history = replace(history, ids=so_far)
        self._thread.current = self._pass(ids, kwargs, past, history)
        if not past:
            self._follow_changes()

    def _pass(
        self, ids: Int[Tensor, "batch new"], given: Mapping[str, Any], past: int, history: _History | None
    ) -> Pass:
        outer, prompt = (self.current, None) if FIRING.get() else (None, _PROMPT.get())
        new, mask = ids.shape[1], given.get("attention_mask")
        if history and not (past and history.ids.shape[1] >= past and len(ids) % len(history.ids) == 0):
            history = None
        if prompt and len(ids) % len(prompt.ids):
            prompt = None
        if past:
            known = history or prompt
            before = ids.new_empty(1, 0) if known is None else known.ids[:, :past].to(ids.device)
            before = nn.functional.pad(_stretched(before, len(ids)), (0, past - before.shape[1]), value=UNKNOWN)
            ids = torch.cat([before, ids], 1)
            prompt = prompt if history is None or history.of_prompt else None
        elif prompt and new < prompt.ids.shape[1] and not torch.equal(ids[0], prompt.ids[0, :new].to(ids.device)):
            prompt = None  # a pass on the side, as for classifier-free guidance
        is_step = past > 0 and new == 1 and not (prompt and past < prompt.ids.shape[1])

        def spans(rows: TokenRows) -> Int[Tensor, "batch 3"]:
            if prompt:
                return _stretched(prompt.spans, len(ids)).to(ids.device)
            if is_step:  # part of the reply, whether or not the prompt had a template
                earlier = history.spans if history else ids.new_tensor([[0, 0, past - 1]])
                return locate(rows, otherwise=_stretched(earlier, len(ids)))
            return locate(rows)

        if not (isinstance(mask, Tensor) and mask.shape == ids.shape):  # a static cache's mask has four axes
            mask = None if prompt is None else _stretched(prompt.real, len(ids))
            mask = None if mask is None else nn.functional.pad(mask, (0, ids.shape[1] - mask.shape[1]), value=True)
        contents = source.contents if (source := prompt or history) else contents_of(given)
        rows = TokenRows(self._parts, self._template, ids, mask, spans, contents)
        return Pass(rows, past, is_step, set(self.points), prompt is not None, outer)

    def _follow_changes(self) -> None:
        """Before a prompt: the model may have got an adapter, other weights or checkpointing since it got its hooks."""
        if (modules := list(map(id, self._parts.full.modules()))) != self._module_ids:
            self._module_ids = modules
            for point in list(self.points):
                point.reattach()
        if not ((drive := _DRIVE.get()) and drive.checked):
            self._check_hooks()
            if drive:
                drive.checked = True
        for layer in self._parts.decoder.layers if self._parts.decoder.training else ():
            if self._attached and getattr(layer, "gradient_checkpointing", False):
                # A checkpointed layer runs again in the backward pass, when the hooks may be gone.
                self._attached.callback(setattr, layer, "gradient_checkpointing", True)
                layer.gradient_checkpointing = False

    def _remember(self, _: nn.Module, args: Any, output: Any) -> None:
        cache, now = getattr(output, "past_key_values", None), self.current
        if cache is not None and now and not self.quiet:
            setattr(cache, _HISTORY, _History(now.rows.ids, now.rows.spans, now.of_prompt, now.rows.contents))

    def _end(self, *_: Any) -> None:
        self.finish()

    def finish(self, skipped: Any = None) -> None:
        """End this thread's pass, and refuse it if a hook did not fire, other than one on the `skipped` point."""
        if self.quiet or (now := self.current) is None:
            return
        self._thread.current = now.outer
        if missed := [p.name for p in now.due if p is not skipped and p.pos_dim is not None and p.functions("fwd")]:
            raise InputError(f"the hook on {min(missed)} did not fire; has that part of the model been replaced?")


def _stretched(rows: Tensor, batch: int) -> Tensor:
    """Each row repeated as beams or several samples repeat it."""
    return rows if len(rows) == batch else rows.repeat_interleave(batch // len(rows), 0)
