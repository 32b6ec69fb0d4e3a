"""From prompts and images to what a model takes."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Int
from PIL import Image
from torch import Tensor
from transformers import BatchFeature

from ictlens.core.errors import InputError
from ictlens.core.images import ImageLike, open_image
from ictlens.models.families import Family
from ictlens.models.template import Template

type Prompts = str | Sequence[str] | Mapping[str, Any] | Tensor
"""A prompt, a list of prompts, a processor's output (used as it is), or token ids."""

type Replies = str | Sequence[str]

TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
PER_TOKEN = ("input_ids", "attention_mask", *TOKEN_TYPES)
_IMAGE_SETTING = re.compile(
    r".*size|m(in|ax)_(pixels|patches)|image_(mean|std|grid_pinpoints)|resample|rescale_factor|pan_and_scan_.*"
    r"|do_(resize|center_crop|rescale|normalize)"
)
_MAX_CHARS_PER_TOKEN = 16  # lets an absurd prompt be refused without tokenising it


class Inputs(BatchFeature):
    """A processor's output. It has its tokens' `shape`, so `transformer_lens.patching` takes it as tokens."""

    images: Sequence[Path] = ()
    """The image files that it was made from."""
    _replies: tuple[torch.Size | None, Sequence[int] | None] = None, None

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
        """A copy with some of its tensors replaced."""
        other = Inputs({**self, **values})
        other.reply_lengths, other.images = self.reply_lengths, self.images
        return other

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

    def __post_init__(self) -> None:
        if self.tiling is False and self.family.always_tiles:
            raise InputError(f"{self.family.name} always tiles its images, so tiling=False cannot be had")
        if self.pad is not None and not self.family.pad:
            raise InputError(f"pad={self.pad} is for LLaVA-1.5, which crops; {self.family.name} does not")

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
        return {name: value for name, value in own.items() if _IMAGE_SETTING.fullmatch(name)}

    def _image_options(self) -> dict[str, bool]:
        return {getattr(self.family, option): value for option, value in self.preprocessing.items()}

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
        if len(prompt) > _MAX_CHARS_PER_TOKEN * self.n_ctx:
            raise InputError(f"a prompt of {len(prompt):,} characters is over the limit of {self.n_ctx:,} tokens")
        if self.processor.image_token in prompt:
            raise InputError(
                f"the prompt holds {self.processor.image_token}, which the chat template adds itself; "
                f"pass the bare question with image=, or the processor's own output"
            )
        if not self.processor.chat_template:
            raise InputError("the processor has no chat template; pass its own output in place of a prompt")
        if self.template.is_applied(prompt):
            if n_images:
                raise InputError("the prompt has the chat template but no place for an image; pass the bare question")
            return prompt
        content = [*[{"type": "image"}] * n_images, {"type": "text", "text": prompt}]
        text = self.processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        return text + (" " if reply and not (text[-1].isspace() or reply[0].isspace()) else "") + reply

    def text_options(self, text: str) -> dict[str, bool]:
        """A template that writes the start token itself must not get a second one."""
        start = self.tokenizer.bos_token
        return {"add_special_tokens": not (start and text.startswith(start))}

    def process(self, texts: list[str], images: list[list[Image.Image]]) -> Inputs:
        """Templated texts with each one's images, padded on the left."""
        start = self.tokenizer.bos_token
        if len({self.text_options(text)["add_special_tokens"] for text in texts}) > 1:  # some came with a template
            adds = self.tokenizer.bos_token_id in self.tokenizer.encode("")
            texts = [text if text.startswith(start) or not adds else start + text for text in texts]
            options: dict[str, Any] = {"add_special_tokens": False}
        else:
            options = self.text_options(texts[0])
        if any(images):
            options |= {"images": [list(map(self._squared, row)) for row in images], **self._image_options()}
        padding = {"padding": True, "padding_side": "left"} if len(texts) > 1 else {}
        return Inputs(dict(self.processor(text=texts, return_tensors="pt", **padding, **options)))

    def pixels(self, image: Image.Image) -> Mapping[str, Tensor]:
        """One image through the image processor alone."""
        return self.processor.image_processor([self._squared(image)], return_tensors="pt", **self._image_options())

    def __call__(self, prompts: Prompts, image: ImageLike = None, reply: Replies | None = None) -> Inputs:
        """Checked inputs for the model, on the CPU unless they came from elsewhere."""
        if isinstance(prompts, Mapping):
            if image is not None:
                raise InputError("a processor's output already holds its images; leave out image=")
            inputs = prompts.changed({}) if isinstance(prompts, Inputs) else Inputs(dict(prompts))
        elif isinstance(prompts, Tensor):
            inputs = self._from_tokens(torch.atleast_2d(prompts), image)
        else:
            texts: list[Any] = list(prompts) if isinstance(prompts, list | tuple) else [prompts]
            images = _images_per_prompt(image, len(texts), one_prompt=isinstance(prompts, str))
            inputs = self.process([self.chat(text, len(row)) for text, row in zip(texts, images, strict=True)], images)
            inputs.reply_lengths = None if any(map(self.template.is_applied, texts)) else [0] * len(texts)
        inputs.images = inputs.images or tuple(_files(image))
        self._check(inputs)
        if reply is not None:
            self._check(inputs := self._with_replies(inputs, reply))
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
        if any(self.image_token in row for row in tokens):
            raise InputError(f"a reply cannot hold {self.processor.image_token}, which stands for an image's features")
        width, pad = max(map(len, tokens)), self.tokenizer.pad_token_id or 0
        more = ids.new_tensor([row + [pad] * (width - len(row)) for row in tokens])
        real = ids.new_tensor([[1] * len(row) + [0] * (width - len(row)) for row in tokens])
        added = {"input_ids": more, "attention_mask": real} | {name: 0 * more for name in TOKEN_TYPES if name in inputs}
        start = {"attention_mask": torch.ones_like(ids), **inputs}
        longer = inputs.changed({name: torch.cat([start[name], value], 1) for name, value in added.items()})
        longer.reply_lengths = [had + len(row) for had, row in zip(self.reply_lengths(inputs), tokens, strict=True)]
        return left_padded(longer)

    def _from_tokens(self, tokens: Tensor, image: ImageLike) -> Inputs:
        inputs = self([""] * len(tokens), image)
        inputs.reply_lengths = None
        is_image = tokens == self.image_token
        if image is not None and is_image.sum() != (made := (inputs["input_ids"] == self.image_token).sum()):
            raise InputError(f"the tokens have room for {is_image.sum()} image tokens, but the images make {made}")
        return inputs.changed({name: is_image.long() for name in TOKEN_TYPES if name in inputs} | self.masked(tokens))

    def masked(self, tokens: Int[Tensor, "batch pos"]) -> dict[str, Tensor]:
        """Bare token ids with an attention mask, in which pad tokens at either end of a row are padding."""
        pad = self.tokenizer.pad_token_id
        real = torch.ones_like(tokens) if pad in (None, self.tokenizer.bos_token_id) else tokens != pad
        inside = (real.cumsum(1) > 0) & (real.flip(1).cumsum(1).flip(1) > 0)
        return {"input_ids": tokens, "attention_mask": inside.long()}

    def check_length(self, n_tokens: int) -> None:
        if n_tokens > self.n_ctx:
            raise InputError(f"a prompt of {n_tokens:,} tokens is over this model's limit of {self.n_ctx:,}")

    def _check(self, inputs: Inputs) -> None:
        ids = inputs.get("input_ids")
        if not isinstance(ids, Tensor) or ids.ndim != 2 or ids.is_floating_point():
            raise InputError("inputs need input_ids as a [batch, pos] tensor; pass return_tensors='pt'")
        self.check_length(ids.shape[1])
        has_tokens, has_pixels = bool((ids == self.image_token).any()), inputs.get("pixel_values") is not None
        if has_tokens and not has_pixels:
            raise InputError("the input has image tokens but no pixels; pass the image too")
        if has_pixels and not has_tokens:
            raise InputError("the input has pixels but no image tokens; put the text through the chat template")
        for name in self.family.needs if has_pixels else ():
            if name not in inputs:
                raise InputError(f"{self.family.name} needs {name} with an image; pass all the processor's output")


def _files(image: ImageLike) -> Iterator[Path]:
    """The files among the images, those that a PIL image was opened from included."""
    if isinstance(image, list | tuple):
        yield from (file for each in image for file in _files(each))
    elif name := image if isinstance(image, str | os.PathLike) else getattr(image, "filename", None):
        yield Path(name).absolute()


def _images_per_prompt(image: ImageLike, n_prompts: int, *, one_prompt: bool) -> list[list[Image.Image]]:
    def opened(item: ImageLike) -> list[Image.Image]:
        return [open_image(one) for one in (item if isinstance(item, list | tuple) else [item]) if one is not None]

    if not n_prompts:
        raise InputError("the list of prompts is empty")
    if one_prompt or not isinstance(image, list | tuple):
        return [opened(image)] * n_prompts
    if len(image) != n_prompts:
        raise InputError(f"{len(image)} images for {n_prompts} prompts; give one for all, or one entry for each")
    return [opened(item) for item in image]


def left_padded(inputs: Inputs) -> Inputs:
    """The same batch with all padding in front, as generation needs."""
    mask = inputs.get("attention_mask")
    if mask is None or (mask.long().diff() >= 0).all():
        return inputs
    order = mask.long().argsort(dim=1, stable=True)
    return inputs.changed({name: value.gather(1, order) for name, value in inputs.items() if name in PER_TOKEN})
