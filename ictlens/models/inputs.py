"""From prompts and images to what a model takes."""

import copy
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Int
from PIL import Image
from torch import Tensor
from transformers import BatchFeature

from ictlens.core.errors import InputError, first_line
from ictlens.core.images import ImageLike
from ictlens.models.contents import Content, contents_from, contents_of, note_contents
from ictlens.models.families import Family
from ictlens.models.messages import Conversation, Messages, asking, conversations, files_among
from ictlens.models.processing import processed
from ictlens.models.rendering import is_templated, rendered, reply_length
from ictlens.models.template import Template
from ictlens.models.videos import FEWER_FRAMES, Clip, VideoLike, open_video

type Prompts = str | Messages | Sequence[str | Messages] | Mapping[str, Any] | Tensor
"""A prompt or a conversation, a list of those, a processor's output (used as it is), or token ids."""

type Systems = str | Sequence[str | None]
type Replies = str | Sequence[str]

TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
PER_TOKEN = ("input_ids", "attention_mask", *TOKEN_TYPES)
_IMAGE_SETTING = re.compile(
    r".*size|m(in|ax)_(pixels|patches)|image_(mean|std|grid_pinpoints)|resample|rescale_factor|pan_and_scan_.*"
    r"|do_(resize|center_crop|rescale|normalize)"
)


class Inputs(BatchFeature):
    """A processor's output. It has its tokens' `shape`, so `transformer_lens.patching` takes it as tokens."""

    images: Sequence[Path] = ()
    """The image files that it was made from."""
    _replies: tuple[torch.Size | None, Sequence[int] | None] = None, None
    _contents: Sequence[Content] = ()

    @property
    def contents(self) -> Sequence[Content]:
        """What each row was made from. It is empty if that is not known."""
        return self._contents

    @contents.setter
    def contents(self, contents: Sequence[Content]) -> None:
        rows = self.shape[0]
        self._contents = tuple(contents) * rows if len(contents) == 1 else contents if len(contents) == rows else ()
        note_contents(self, self._contents)

    @property
    def pictures(self) -> list[list[Image.Image]]:
        """For each row, the upright images that it shows, in order; for a video, its first frame.

        The list is empty for a processor's own output. Pixels that were changed since, as by noise, do not show.
        """
        return [[visual.picture for visual in row.visuals] for row in self.contents]

    @property
    def reply_lengths(self) -> Sequence[int] | None:
        """How many of each row's tokens follow its prompt. None leaves it to be found from the chat template.

        It is forgotten once tokens are added or taken away.
        """
        shape, lengths = self._replies
        return lengths if lengths is not None and shape == self.shape else None

    @reply_lengths.setter
    def reply_lengths(self, lengths: Sequence[int] | None) -> None:
        self._replies = (None, None) if lengths is None else (self.shape, lengths)

    def changed(self, values: Mapping[str, Any]) -> Inputs:
        """A copy with some of its tensors replaced. A single row may be repeated, and each copy is known as it was."""
        other = Inputs({**self, **values})
        other.images, other._replies = self.images, self._replies
        if (lengths := self.reply_lengths) and len(lengths) == 1 and other.shape[1:] == self.shape[1:]:
            other.reply_lengths = [*lengths] * other.shape[0]
        other.contents = contents_of(values) or contents_of(self)  # pixels from other inputs bring their own
        return other

    def __deepcopy__(self, memo: dict[int, Any]) -> Inputs:
        return self.changed(copy.deepcopy(dict(self), memo))

    @property
    def shape(self) -> torch.Size:
        return self["input_ids"].shape

    def __getitem__(self, key: Any) -> Any:
        """An input by its name; any other index is into the token ids."""
        return super().__getitem__(key) if isinstance(key, str) else self["input_ids"][key]

    def placed(self, device: torch.device, dtype: torch.dtype) -> Inputs:
        """A copy on a device, with its floating-point tensors in a dtype."""
        return self.changed(BatchFeature(dict(self)).to(device=device, dtype=dtype))


@dataclass(frozen=True)
class Prompter:
    """A processor with its chat template, and the choices made about images."""

    processor: Any
    family: Family
    image_token: int
    n_ctx: int
    template: Template
    tiling: bool | None = None
    pad: bool | None = None
    max_pixels: int | None = None
    tiles: int | None = None
    """A bound on the tiles, as `Family.limited` reads it, in place of the checkpoint's."""
    among_others: bool = False
    """Whether `pixels` prepares an image as one of several in a prompt, which LLaVA-OneVision does not tile."""
    kept_boxes: dict[Any, Tensor] = field(default_factory=dict, compare=False, repr=False)
    """For `geometry.boxes_for`."""
    kept_pixels: dict[Any, Any] = field(default_factory=dict, compare=False, repr=False)
    """For `processing.processed`."""

    def __post_init__(self) -> None:
        if self.tiling is False and self.family.always_tiles:
            raise InputError(f"{self.family.name} always tiles its images, so tiling=False cannot be had")
        if self.pad is not None and not self.family.pad:
            raise InputError(f"pad={self.pad} is for LLaVA-1.5, which crops; {self.family.name} does not")
        if self.max_pixels is not None and not self.family.any_size:
            raise InputError(f"max_pixels is for Qwen2-VL and later; {self.family.name} gives images a size of its own")
        if self.max_pixels is not None and not (type(self.max_pixels) is int and self.max_pixels >= self.token_pixels):
            least = f"{self.token_pixels}, which is one image token"
            raise InputError(f"max_pixels={self.max_pixels!r}; give a whole number of pixels, and at least {least}")

    @property
    def token_pixels(self) -> int:
        """In a family of `any_size`, the pixels that one image token shows."""
        own = self.processor.image_processor
        return (own.patch_size * own.merge_size) ** 2

    @property
    def tokenizer(self) -> Any:
        return self.processor.tokenizer

    @property
    def preprocessing(self) -> dict[str, bool]:
        """The switches that this family has (`tiling`, `pad`), as chosen or as the checkpoint sets them."""
        defaults = {**vars(self.processor.image_processor), **getattr(self.processor, "images_kwargs", {})}
        chosen = {}
        for option in ("tiling", "pad"):
            if switch := getattr(self.family, option):
                value = getattr(self, option)
                chosen[option] = bool(defaults.get(switch) if value is None else value)
        return chosen

    @property
    def image_settings(self) -> dict[str, Any]:
        """The image processor's other settings that decide what the model sees of a photo."""
        own = json.loads(self.processor.image_processor.to_json_string())
        if size := self._size():
            own |= size | {"max_pixels": self.max_pixels}
        return {name: value for name, value in own.items() if _IMAGE_SETTING.fullmatch(name)}

    def _size(self) -> dict[str, dict[str, int]]:
        """The image processor's option for a `max_pixels` that is not its own."""
        if self.max_pixels is None or self.max_pixels == (own := self.processor.image_processor.size)["longest_edge"]:
            return {}
        return {"size": {"shortest_edge": min(own["shortest_edge"], self.max_pixels), "longest_edge": self.max_pixels}}

    def _image_options(self) -> dict[str, Any]:
        limit = self.family.limited(self.processor.image_processor, self.tiles) if self.tiles else {}
        return {getattr(self.family, option): value for option, value in self.preprocessing.items()} | limit

    def _squared(self, image: Image.Image) -> Image.Image:
        """Padded here, since the CLIP processor that LLaVA-1.5's checkpoints name cannot pad to a square."""
        if not self.pad:
            return image
        side, mean = max(image.size), self.processor.image_processor.image_mean
        square = Image.new("RGB", (side, side), tuple(int(255 * channel) for channel in mean))
        square.paste(image, ((side - image.width) // 2, (side - image.height) // 2))
        return square

    def chat(self, prompt: str, n_images: int, reply: str = "") -> str:
        """The chat template around a prompt, up to where the model speaks, then the start of a reply."""
        if not isinstance(prompt, str):
            raise InputError(f"a prompt is a string, not a {type(prompt).__name__}")
        text = rendered(Conversation([asking(prompt, n_images)]), self.processor, self.template, self.n_ctx)
        if not reply or self.template.is_applied(prompt):
            return text
        return text + ("" if text[-1].isspace() or reply[0].isspace() else " ") + reply

    def text_options(self, text: str) -> dict[str, bool]:
        """A template that writes the start token itself must not get a second one."""
        start = self.tokenizer.bos_token
        return {"add_special_tokens": not (start and text.startswith(start))}

    def process(self, texts: list[str], images: Sequence[Sequence[Image.Image]]) -> Inputs:
        """Templated texts with each one's images, padded on the left."""
        return self._process(texts, images)[0]

    def _process(
        self, texts: list[str], images: Sequence[Sequence[Image.Image]], clips: Sequence[Clip] = ()
    ) -> tuple[Inputs, Any]:
        start = self.tokenizer.bos_token
        if len({self.text_options(text)["add_special_tokens"] for text in texts}) > 1:  # some came with a template
            adds = self.tokenizer.bos_token_id in self.tokenizer.encode("")
            texts = [text if text.startswith(start) or not adds else start + text for text in texts]
            options: dict[str, Any] = {"add_special_tokens": False}
        else:
            options = self.text_options(texts[0])
        if any(images):
            options |= {"images": [list(map(self._squared, row)) for row in images], **self._image_options()}
            options |= {"images_kwargs": size} if (size := self._size()) else {}  # a bare `size` would reach videos too
        if clips:
            frames, metadata = map(list, zip(*clips, strict=True))
            options |= {"videos": frames, "video_metadata": metadata, "do_sample_frames": False}
        options |= {"padding": True, "padding_side": "left"} if len(texts) > 1 else {}
        output, placed = processed(self.processor, self.kept_pixels, text=texts, return_tensors="pt", **options)
        return Inputs(dict(output)), placed

    def pixels(self, image: Image.Image) -> Mapping[str, Tensor]:
        """One image through the image processor alone."""
        images: list[Any] = [[image, image]] if self.among_others else [self._squared(image)]
        pixels = self.processor.image_processor(images, return_tensors="pt", **self._image_options(), **self._size())
        return {name: value[:1] for name, value in pixels.items()} if self.among_others else pixels

    def __call__(
        self,
        prompts: Prompts,
        image: ImageLike = None,
        reply: Replies | None = None,
        *,
        video: VideoLike = None,
        system: Systems | None = None,
    ) -> Inputs:
        """Checked inputs for the model, on the CPU unless they came from elsewhere."""
        if isinstance(prompts, Mapping) and "role" in prompts:
            prompts = [prompts]
        if isinstance(prompts, Mapping | Tensor) and system is not None:
            raise InputError("these inputs are tokens already; give system= where they are made, as to model.prepare")
        if isinstance(prompts, Mapping):
            if image is not None or video is not None:
                raise InputError("a processor's output already holds its images; leave out image= and video=")
            inputs = prompts if isinstance(prompts, Inputs) else Inputs(dict(prompts))
            self._check(inputs)
            inputs = inputs.changed({})
        elif isinstance(prompts, Tensor):
            self._check(inputs := self._from_tokens(torch.atleast_2d(prompts), image, video))
        else:
            self._check(inputs := self._from_chats(conversations(prompts, image, video, system, self._open_video)))
            inputs.images = (*inputs.images, *files_among(image))
        if reply is not None:
            self._check(inputs := self._with_replies(inputs, reply))
        return inputs

    def _open_video(self, video: VideoLike) -> Clip:
        if getattr(self.processor, "video_processor", None) is None:
            raise InputError(f"{self.family.name} takes no video; pass some of its frames as a list in image=")
        return open_video(video, self.processor.video_processor, samples_files=self.family.samples_video)

    def _from_chats(self, chats: list[Conversation]) -> Inputs:
        texts = [rendered(chat, self.processor, self.template, self.n_ctx) for chat in chats]
        images, clips = [chat.images for chat in chats], [clip for chat in chats for clip in chat.videos]
        if clips and any(images) and not self.family.mixes_video:
            raise InputError(f"{self.family.name} cannot take images and video at once; pass frames as images")
        try:
            inputs, placed = self._process(texts, images, clips)
        except (ValueError, RuntimeError) as error:
            if not (clips or isinstance(error, ValueError)):  # such as a lack of memory
                raise
            advice = "; give videos of 2 frames or more, and of one length" if clips else ""
            raise InputError(f"{self.family.name}'s processor refuses this: {first_line(error)}{advice}") from error
        self.check_length(inputs.shape[1], f"; {FEWER_FRAMES}" if clips else "")
        inputs.contents = contents_from(self, chats, placed, inputs)
        inputs.images = tuple(file for chat in chats for file in chat.files)
        if not any(is_templated(chat, self.template) for chat in chats):
            inputs.reply_lengths = [reply_length(chat, self.processor) for chat in chats]
        return inputs

    def reply_tokens(self, reply: str) -> list[int]:
        """The tokens of a reply, as they would follow a prompt."""
        before, after = (
            self.tokenizer.encode(self.chat("?", 0, each), add_special_tokens=False) for each in ("", reply)
        )
        stable = after[: len(before)] == before
        return list(after[len(before) :] if stable else self.tokenizer.encode(reply, add_special_tokens=False))

    def reply_lengths(self, inputs: Inputs) -> Sequence[int]:
        """How many tokens of a reply each row holds already. A row with no cue to reply is all prompt."""
        if inputs.reply_lengths is not None:
            return inputs.reply_lengths
        ids = inputs["input_ids"]
        real = inputs.get("attention_mask", torch.ones_like(ids)).bool()
        rows = [row[kept].tolist() for row, kept in zip(ids, real, strict=True)]
        return [len(row) - 1 - spans.last if (spans := self.template.find(row)) else 0 for row in rows]

    def _with_replies(self, inputs: Inputs, reply: Replies) -> Inputs:
        ids, replies = inputs["input_ids"], [reply] * inputs.shape[0] if isinstance(reply, str) else list(reply)
        if len(replies) != len(ids) or not all(isinstance(each, str) for each in replies):
            raise InputError(f"reply= takes one text for all prompts, or a list of {len(ids)} texts")
        tokens = list(map(self.reply_tokens, replies))
        if held := [token for row in tokens for token in row if token in self.template.visual_tokens]:
            raise InputError(f"a reply cannot hold {self.tokenizer.decode(held[:1])}, which stands for image features")
        width, pad = max(map(len, tokens)), self.tokenizer.pad_token_id or 0
        more = ids.new_tensor([row + [pad] * (width - len(row)) for row in tokens])
        real = ids.new_tensor([[1] * len(row) + [0] * (width - len(row)) for row in tokens])
        added = {"input_ids": more, "attention_mask": real} | {name: 0 * more for name in TOKEN_TYPES if name in inputs}
        start = {"attention_mask": torch.ones_like(ids), **inputs}
        longer = inputs.changed({name: torch.cat([start[name], value], 1) for name, value in added.items()})
        longer.reply_lengths = [had + len(row) for had, row in zip(self.reply_lengths(inputs), tokens, strict=True)]
        return left_padded(longer)

    def _from_tokens(self, tokens: Tensor, image: ImageLike, video: VideoLike) -> Inputs:
        if image is not None and video is not None:
            raise InputError("token ids take image= or video=, not both; pass what model.prepare gives")
        inputs = self([""] * len(tokens), image, video=video)
        inputs.reply_lengths = None
        inputs.contents = [row._replace(system=None) for row in inputs.contents]
        types, own = self._types(tokens), self._types(inputs["input_ids"])
        if own.any() and (room := types.count_nonzero()) != (made := own.count_nonzero()).item():
            raise InputError(f"the tokens have room for {room} image tokens, but the images make {made}")
        return inputs.changed({name: types for name in TOKEN_TYPES if name in inputs} | self.masked(tokens))

    def _types(self, ids: Int[Tensor, "batch pos"]) -> Int[Tensor, "batch pos"]:
        """0 for text, 1 for an image's tokens and 2 for a video's, if it has tokens of its own."""
        return torch.where(ids == self.image_token, 1, 2 * (ids == self.template.visual_tokens[-1]))

    def masked(self, tokens: Int[Tensor, "batch pos"]) -> dict[str, Tensor]:
        """Bare token ids with an attention mask, in which pad tokens at either end of a row are padding."""
        pad = self.tokenizer.pad_token_id
        real = torch.ones_like(tokens) if pad in (None, self.tokenizer.bos_token_id) else tokens != pad
        inside = (real.cumsum(1) > 0) & (real.flip(1).cumsum(1).flip(1) > 0)
        return {"input_ids": tokens, "attention_mask": inside.long()}

    def check_length(self, n_tokens: int, advice: str = "") -> None:
        if n_tokens > self.n_ctx:
            raise InputError(f"a prompt of {n_tokens:,} tokens is over this model's limit of {self.n_ctx:,}{advice}")

    def _check(self, inputs: Inputs) -> None:
        ids = inputs.get("input_ids")
        if not isinstance(ids, Tensor) or ids.ndim != 2 or ids.is_floating_point():
            raise InputError("inputs need input_ids as a [batch, pos] tensor; pass return_tensors='pt'")
        self.check_length(ids.shape[1])
        types = self._types(ids)
        for number, (kind, pixels) in enumerate((("image", "pixel_values"), ("video", "pixel_values_videos")), 1):
            has_tokens, has_pixels = bool((types == number).any()), inputs.get(pixels) is not None
            if has_tokens and not has_pixels:
                raise InputError(f"the input has {kind} tokens but no pixels; pass the {kind} too")
            if has_pixels and not has_tokens:
                raise InputError(f"the input has pixels but no {kind} tokens; put the text through the chat template")
            for name in self.family.needs if has_pixels else ():
                if name not in inputs:
                    raise InputError(f"{self.family.name} needs {name} with an image; pass all the processor's output")


def left_padded(inputs: Inputs) -> Inputs:
    """The same batch with all padding in front, as generation needs."""
    mask = inputs.get("attention_mask")
    if mask is None or (mask.long().diff() >= 0).all():
        return inputs
    order = mask.long().argsort(dim=1, stable=True)
    return inputs.changed({name: value.gather(1, order) for name, value in inputs.items() if name in PER_TOKEN})
