"""What a row of tokens was made from, as far as the tokens cannot tell."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from PIL import Image
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ictlens.models.families.base import VideoGrid
from ictlens.models.messages import Conversation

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


def contents_from(prompter: Any, chats: list[Conversation], placed: Any, inputs: Mapping[str, Any]) -> list[Content]:
    """The content of each conversation, from the text that the processor `placed` for each image and video."""
    tokens = set(prompter.tokenizer.convert_ids_to_tokens(list(prompter.template.visual_tokens))) - {None}
    contents, n_videos = [], 0
    for row, chat in enumerate(chats):
        images, clips, visuals = iter(chat.images), iter(chat.videos), []
        for place in placed[row] if placed else ():
            count = sum(map(place["replacement"].count, tokens))
            if place["type"] == "image":
                visuals.append(Visual(prompter, next(images), count, among_others=len(chat.images) > 1))
            else:
                frames, processor = next(clips).frames, prompter.processor.video_processor
                grid = prompter.family.video_grid(inputs, n_videos, len(frames), count, processor)
                visuals.append(Visual(prompter, Image.fromarray(frames[0]), count, n_frames=len(frames), grid=grid))
                n_videos += 1
        contents.append(Content(tuple(visuals), chat.system))
    return contents


def _pixels(inputs: Mapping[str, Any]) -> list[Tensor]:
    return [each for name in ("pixel_values", "pixel_values_videos") if isinstance(each := inputs.get(name), Tensor)]


def note_contents(inputs: Mapping[str, Any], contents: Sequence[Content]) -> None:
    """Let the pixels stand for the contents, since a call such as `hf_model(**inputs)` passes on tensors alone."""
    for pixels in _pixels(inputs) if contents else ():
        _BY_PIXELS.setdefault(pixels, contents)


def contents_of(inputs: Mapping[str, Any]) -> Sequence[Content]:
    """What the rows of a model's inputs were made from; nothing if that is not known."""
    return getattr(inputs, "contents", ()) or next(filter(None, map(_BY_PIXELS.get, _pixels(inputs))), ())
