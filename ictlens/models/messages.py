"""Prompts and chat messages as checked conversations, with their images and videos opened."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from ictlens.core.errors import InputError
from ictlens.core.images import ImageLike
from ictlens.models.sources import image_from, source_of
from ictlens.models.videos import Clip, VideoLike, is_frames

type Messages = Sequence[Mapping[str, Any]]
"""One conversation in transformers' chat format."""

type OpenVideo = Callable[[VideoLike], Clip]

_ROLES = ("system", "user", "assistant", "tool")


@dataclass(frozen=True)
class Conversation:
    """Messages whose content is a list of parts. The parts of images and videos only keep their places."""

    messages: list[dict[str, Any]]
    images: Sequence[Image.Image] = ()
    videos: Sequence[Clip] = ()
    files: Sequence[Path] = ()
    """The image files that the messages name."""

    def parts(self, kind: str) -> list[dict[str, Any]]:
        return [part for message in self.messages for part in message["content"] if part["type"] == kind]

    @property
    def system(self) -> str:
        first = self.messages[0]
        return "".join(part.get("text", "") for part in first["content"]) if first["role"] == "system" else ""

    @property
    def prompt(self) -> Messages:
        """Its messages without a last one of the assistant's, which is a reply that the model is to continue."""
        return self.messages[:-1] if self.messages[-1]["role"] == "assistant" else self.messages


def asking(prompt: str, n_images: int, n_videos: int = 0) -> dict[str, Any]:
    """The user's turn for a bare prompt."""
    places = [{"type": "image"}] * n_images + [{"type": "video"}] * n_videos
    return {"role": "user", "content": [*places, {"type": "text", "text": prompt}]}


def is_batch(prompts: Any) -> bool:
    """Whether this is a list of prompts or of conversations, and not one conversation."""
    return isinstance(prompts, list | tuple) and not (prompts and isinstance(prompts[0], Mapping))


def conversations(
    prompts: Any, image: ImageLike, video: VideoLike, system: str | Sequence[str | None] | None, open_video: OpenVideo
) -> list[Conversation]:
    """A conversation for each row. `image`, `video` and `system` are one for all rows, or a list with an entry each."""
    rows = list(prompts) if is_batch(prompts) else [prompts]
    if not rows:
        raise InputError("the list of prompts is empty")

    def each_row(name: str, value: Any, read: Callable[[Any], Any], whole: Callable[[Any], bool]) -> list[list[Any]]:
        def several(item: Any) -> bool:
            return isinstance(item, list | tuple) and not whole(item)

        def opened(item: Any) -> list[Any]:
            return [read(one) for one in (item if several(item) else [item]) if one is not None]

        if not (is_batch(prompts) and several(value)):
            return [opened(value)] * len(rows)
        if len(value) != len(rows):
            raise InputError(f"{len(value)} {name} for {len(rows)} prompts; give one for all, or one entry for each")
        return list(map(opened, value))

    images = each_row("images", image, image_from, lambda _: False)
    videos = each_row("videos", video, open_video, lambda item: not item or is_frames(item))
    systems = each_row("system texts", system, lambda text: text, lambda _: False)
    return [_conversation(*each, open_video) for each in zip(rows, images, videos, systems, strict=True)]


def _conversation(
    prompt: Any, images: list[Image.Image], videos: list[Clip], system: list[Any], open_video: OpenVideo
) -> Conversation:
    if not isinstance(prompt, str | list | tuple):
        raise InputError(f"a prompt is a string or a list of messages, not a {type(prompt).__name__}")
    messages = list(map(_message, [asking(prompt, len(images), len(videos))] if isinstance(prompt, str) else prompt))
    if any(system):
        if len(system) > 1 or any(message["role"] == "system" for message in messages):
            raise InputError("a conversation takes one system text, in system= or as its first message")
        messages.insert(0, _message({"role": "system", "content": system[0]}))
    if not (asked := [message for message in messages if message["role"] == "user"]):
        raise InputError("a conversation needs a message whose role is 'user'")
    if messages[-1]["role"] == "assistant":
        if any(part["type"] != "text" for part in messages[-1]["content"]):
            raise InputError("a last message of the assistant's is a reply to continue, and holds text alone")
        if not any(part["text"] for part in messages[-1]["content"]):
            messages.pop()
    whole, opened, files = Conversation(messages), dict[str, Any](), list[Path]()
    for kind, given, read in (("video", videos, open_video), ("image", images, _image_in)):
        if given and not whole.parts(kind) and len(asked) == 1:
            asked[0]["content"][:0] = [{"type": kind} for _ in given]
        sources, rest = [source_of(part, kind) for part in whole.parts(kind)], iter(given)
        if (empty := sum(source is None for source in sources)) != len(given):
            raise InputError(
                f"the messages keep {empty} empty places for {kind}s, and {kind}= holds {len(given)}; "
                f'put each in its message, as {{"type": "{kind}", "{kind}": ...}}'
            )
        opened[kind] = [next(rest) if source_of(part, kind) is None else read(part) for part in whole.parts(kind)]
        files += files_among([each for each in sources if kind == "image" or isinstance(each, list | tuple)])
        for part in whole.parts(kind):
            part.clear()
            part["type"] = kind
    return Conversation(messages, opened["image"], opened["video"], files)


def _image_in(part: Mapping[str, Any]) -> Image.Image:
    if isinstance(source := source_of(part, "image"), list | tuple):
        raise InputError("a message's part holds one image; give each image a part of its own")
    return image_from(source)


def _message(message: Any) -> dict[str, Any]:
    """A copy whose content is a list of parts, since some templates drop a plain string."""
    if not isinstance(message, Mapping) or message.get("role") not in _ROLES:
        raise InputError(f"a message is a dict with 'content' and a 'role' among {_ROLES}, not {message!r:.80}")
    if (content := message.get("content")) is None and "tool_calls" not in message:
        raise InputError(f"the {message['role']}'s message has no 'content'")
    parts = content if isinstance(content, list | tuple) else [content or ""]
    return {**message, "content": list(map(_part, parts or [""]))}


def _part(part: Any) -> dict[str, Any]:
    part = {"type": "text", "text": part} if isinstance(part, str) else part
    kind = part.get("type") if isinstance(part, Mapping) else None
    if kind == "text" and isinstance(part.get("text"), str):
        return {"type": "text", "text": part["text"]}
    if kind in ("image", "image_url", "video"):
        return {**part, "type": kind.removesuffix("_url")}
    raise InputError(
        f'a message holds text or a list of parts such as {{"type": "text", "text": "..."}}, '
        f'{{"type": "image", "image": ...}} and {{"type": "video", "video": ...}}, not {part!r:.80}'
    )


def files_among(image: ImageLike) -> Iterator[Path]:
    """The files among images, those that a PIL image was opened from included."""
    if isinstance(image, list | tuple):
        yield from (file for each in image for file in files_among(each))
    elif (name := image if isinstance(image, str | os.PathLike) else getattr(image, "filename", None)) and (
        Path(name).is_file()
    ):
        yield Path(name).absolute()
