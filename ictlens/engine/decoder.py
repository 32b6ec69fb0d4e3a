"""What a decoder is."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import NamedTuple, Protocol

from ictlens.core.answers import Answer, Task
from ictlens.core.interventions import Intervention
lazy from ictlens.engine.scene import Scene

type Replies = dict[tuple[int, int], Answer]
"""By the index of the shift, then of the prompt."""


class Request(NamedTuple):
    """Every prompt about one photo, under every shift."""

    scene: Scene
    prompts: Sequence[str]
    shifts: Sequence[Intervention | None]


class Decoder(Protocol):
    """A frozen dataclass, whose repr is recorded with its answers.

    One that can share passes between photos also has `together(requests, task)`, which gives a `Replies` for each.
    One that builds on another's replies has that one as its field `inner`, and then combines with any other method.
    Its `prepare(scene, task)`, if it has one, may run earlier and in another thread, for work that needs no model.
    """

    def __call__(
        self, scene: Scene, prompts: Sequence[str], shifts: Sequence[Intervention | None], task: Task
    ) -> Replies:
        """Answer every prompt about one photo under every shift."""
        ...


class Together(ABC):
    """A decoder that answers about several photos at once."""

    @abstractmethod
    def together(self, requests: Sequence[Request], task: Task) -> list[Replies]:
        """The replies to each request."""

    def __call__(
        self, scene: Scene, prompts: Sequence[str], shifts: Sequence[Intervention | None], task: Task
    ) -> Replies:
        return self.together([Request(scene, prompts, shifts)], task)[0]


def decode(decoder: Decoder, requests: Sequence[Request], task: Task) -> list[Replies]:
    """The replies to each request."""
    if hasattr(decoder, "together"):
        return decoder.together(requests, task)
    return [decoder(*request, task) for request in requests]


def encodes(decoder: Decoder, scene: Scene, answers: Collection[Answer]) -> float:
    """How many views of a photo these answers needed in all. A decoder that needs others has its own `encodes`."""
    return decoder.encodes(scene, answers) if hasattr(decoder, "encodes") else len(scene.views)
