"""What a decoder is."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from ictlens.benchmarks.base import Answer, Task
from ictlens.interventions import Shift

if TYPE_CHECKING:
    from ictlens.pairs.scene import Scene

Replies = dict[tuple[int, int], Answer]
"""By the index of the shift, then of the prompt."""


class Decoder(Protocol):
    """A frozen dataclass, whose repr is recorded with its answers."""

    def __call__(self, scene: "Scene", prompts: Sequence[str], shifts: Sequence[Shift | None], task: Task) -> Replies:
        """Answer every prompt about one photo under every shift."""
        ...
