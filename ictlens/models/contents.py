"""What a row of tokens was made from, as far as the tokens cannot tell."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from PIL import Image
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ictlens.models.families.base import VideoGrid

_BY_PIXELS: Any = WeakIdKeyDictionary()


@dataclass(frozen=True, eq=False)
class Visual:
    """One image or video in a prompt."""

    prompter: Any
    """The `Prompter` that prepared it."""
    picture: Image.Image
    """The upright image, or a video's first frame."""
    n_tokens: int
    among_others: bool = False
    """Whether its prompt has more images."""
    n_frames: int = 1
    grid: VideoGrid | None = None
    """None for a still image."""

    def __deepcopy__(self, _: Any) -> Self:
        return self  # a copy of a KV cache needs no copy of the processor


class Content(NamedTuple):
    """One row's images and videos in the order of their tokens, and its system text, which is None if not known."""

    visuals: tuple[Visual, ...] = ()
    system: str | None = None


def _pixels(inputs: Mapping[str, Any]) -> list[Tensor]:
    return [each for name in ("pixel_values", "pixel_values_videos") if isinstance(each := inputs.get(name), Tensor)]


def note_contents(inputs: Mapping[str, Any], contents: Sequence[Content]) -> None:
    """Let the pixels stand for the contents, since a call such as `hf_model(**inputs)` passes on tensors alone."""
    for pixels in _pixels(inputs) if contents else ():
        _BY_PIXELS.setdefault(pixels, contents)


def contents_of(inputs: Mapping[str, Any]) -> Sequence[Content]:
    """What the rows of a model's inputs were made from; nothing if that is not known."""
    return getattr(inputs, "contents", ()) or next(filter(None, map(_BY_PIXELS.get, _pixels(inputs))), ())
