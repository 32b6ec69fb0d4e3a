"""What hook functions may know about the forward pass that they are in."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

_DRIVER: ContextVar[Run | None] = ContextVar("driver", default=None)


def last_real(attention_mask: Int[Tensor, "batch pos"]) -> Int[Tensor, "batch"]:
    """The position of each row's last token that is not padding."""
    return attention_mask.long().cumsum(1).argmax(1)


class Run:
    """Watches the inputs of the Hugging Face model while any of one wrapper's hook points is in use."""

    def __init__(self, core: Any) -> None:
        self._core = core
        self._users = 0
        self._handle: RemovableHandle | None = None
        self._prompt_length: int | None = None
        self._observe(core, (), {})

    def _observe(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        mask, cache = kwargs.get("attention_mask"), kwargs.get("past_key_values")
        self.input_ids: Int[Tensor, "batch pos"] | None = args[0] if args else kwargs.get("input_ids")
        self.past = 0 if cache is None else int(cache.get_seq_length())
        self.attention_mask = mask if isinstance(mask, Tensor) and mask.ndim == 2 else None
        self._response: Tensor | None = None

    def acquire(self) -> None:
        if not self._users:
            self._handle = self._core.register_forward_pre_hook(self._observe, with_kwargs=True)
        self._users += 1

    def release(self) -> None:
        self._users -= 1
        if not self._users and self._handle:
            self._handle.remove()
            self._observe(self._core, (), {})

    @contextmanager
    def driving(self, prompt_length: int | None = None) -> Iterator[None]:
        """Mark the passes inside as this wrapper's. Tokens from `prompt_length` on are generated ones."""
        token, before = _DRIVER.set(self), self._prompt_length
        self._prompt_length = prompt_length
        try:
            yield
        finally:
            self._prompt_length = before
            _DRIVER.reset(token)

    @property
    def foreign(self) -> bool:
        """Whether another wrapper of the same model is running it, in which case our hooks stay quiet."""
        return _DRIVER.get() not in (None, self)

    def response(self, like: Float[Tensor, "batch pos ..."]) -> Float[Tensor, "#batch pos"]:
        """1 at the last prompt token and at every generated one, and 0 elsewhere."""
        n = like.shape[1]
        if self._response is None or self._response.shape[1] != n:
            positions = torch.arange(n, device=like.device)[None]
            if self._prompt_length is not None:
                self._response = positions + self.past >= self._prompt_length - 1
            elif self.attention_mask is not None:
                self._response = positions == last_real(self.attention_mask[:, -n:]).to(like.device)[:, None]
            else:
                self._response = positions == n - 1
        self._response = self._response.to(like)
        return self._response

    def image_prompt_end(self, like: Float[Tensor, "batch pos ..."]) -> Bool[Tensor, "#batch pos"] | None:
        """True at the last token of each prompt that has an image. None in a pass of generated tokens."""
        n, length = like.shape[1], self._prompt_length
        if self.past and (n == 1 if length is None else self.past >= length):
            return None
        response = self.response(like).bool()
        end = response & (response.cumsum(1) == 1)
        if self.past or self.input_ids is None:  # the image, if any, is not in this pass
            return end
        return end & (self.input_ids == self._core.config.image_token_id).any(1, keepdim=True).to(end.device)
