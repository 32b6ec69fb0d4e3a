"""The changes that a recorded pass can be run again with. All indices and masks are on the CPU."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxtyping import Bool, Int
from torch import Tensor


class Edit(NamedTuple):
    """New values for some tokens, and perhaps some heads, of one hook point."""

    name: str
    layer: int
    tokens: Int[Tensor, "token"]
    heads: Int[Tensor, "head"] | None
    values: Callable[[], Tensor]
    """Gives [token, head, width] or [token, width], or what broadcasts to it. A scan holds too many to keep them."""
    adds: bool = False
    """Whether the values are added to the activation, in place of replacing it."""

    def slots(self, offset: int) -> tuple[Tensor, ...]:
        """Where it acts in a row in which the recording's token 0 would stand at `offset`."""
        tokens = self.tokens + offset
        return (tokens,) if self.heads is None else (tokens[:, None], self.heads)


class Cut(NamedTuple):
    """In one layer, some tokens do not attend to some others."""

    layer: int
    tokens: Int[Tensor, "token"]
    source: Bool[Tensor, "key_pos"]
    head: int | None = None
    """The one head that is cut, or None for all."""

    @property
    def name(self) -> str:
        """The hook point that it changes."""
        return f"blocks.{self.layer}.attn.hook_pattern"


type Variant = Sequence[Edit | Cut]
"""Changes that are made together."""
