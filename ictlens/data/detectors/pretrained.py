"""Object detectors from transformers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torchvision.ops import box_convert

from ictlens.core.errors import InputError
from ictlens.core.files import digest
from ictlens.core.hashing import tensor_hashes
from ictlens.core.images import Box, open_image
from ictlens.data.boxes import Found, only
from ictlens.data.lexicon import Lexicon

_MAX_TEXT_TOKENS = 256


def _found(names: Sequence[str | None], scores: Tensor, boxes: Float[Tensor, "box 4"], size: tuple[int, int]) -> Found:
    """Boxes in pixels by name, clipped to the image, the surest first."""
    found: dict[str, list[Box]] = {}
    boxes = boxes.cpu().clamp(min=0).minimum(torch.tensor(size * 2))
    for index in scores.argsort(descending=True).tolist():
        name, box = names[index], Box(*boxes[index].tolist())
        if name is not None and box.x1 > box.x0 and box.y1 > box.y0:
            found.setdefault(name, []).append(box)
    return found


class ObjectDetector:
    """A detector with a fixed list of classes, such as DETR. An object outside that list gets no box."""

    def __init__(self, model: Any, processor: Any, *, threshold: float = 0.7) -> None:
        self._model, self._processor, self._threshold = model.eval(), processor, threshold
        self.name: str = model.name_or_path
        self.key: str | None = (
            f"{digest(tensor_hashes(model.state_dict().values()))} {processor.to_json_string()} {threshold}"
        )
        self._labels = {index: label.lower() for index, label in model.config.id2label.items()}
        self.vocabulary: Sequence[str] = [label for label in dict.fromkeys(self._labels.values()) if label != "n/a"]

    def detect(self, images: Sequence[Path], names: Sequence[Sequence[str]]) -> list[Found]:
        photos = [open_image(image) for image in images]
        with torch.no_grad():
            outputs = self._model(**self._processor(images=photos, return_tensors="pt").to(self._model.device))
        sizes = [photo.size[::-1] for photo in photos]
        results = self._processor.post_process_object_detection(outputs, threshold=self._threshold, target_sizes=sizes)
        found: list[Found] = []
        for photo, wanted, result in zip(photos, names, results, strict=True):
            labels = [self._labels[label] for label in result["labels"].tolist()]
            boxes = _found(labels, result["scores"], result["boxes"], photo.size)
            found.append(only(wanted, boxes))
        return found


class PhraseDetector:
    """Grounding DINO's rule: all of an image's objects go in one caption, and so in one pass.

    A box belongs to the phrase whose token it scores highest on, if that score reaches the threshold.
    """

    def __init__(self, model: Any, tokenizer: Any, name: str, threshold: float) -> None:
        self._model, self._tokenizer, self._threshold = model.eval(), tokenizer, threshold
        self.name = name
        self.key: str | None = f"{digest(tensor_hashes(model.state_dict().values()))} {threshold}"
        self.vocabulary: Sequence[str] = list(dict.fromkeys(Lexicon.load().classes.values()))

    def _run(
        self, photos: list[Any], captions: list[str]
    ) -> tuple[Float[Tensor, "image query token"], Float[Tensor, "image query 4"]]:
        """Logits, and boxes as centre and size in fractions of the image."""
        raise NotImplementedError

    def detect(self, images: Sequence[Path], names: Sequence[Sequence[str]]) -> list[Found]:
        photos = [open_image(image) for image in images]
        phrases = [[name.lower().replace(".", " ").replace("?", " ") + "." for name in wanted] for wanted in names]
        owners = [self._owners(parts, wanted) for parts, wanted in zip(phrases, names, strict=True)]
        with torch.no_grad():
            logits, boxes = self._run(photos, [" ".join(parts) for parts in phrases])
        found = []
        for photo, owner, scores, where in zip(photos, owners, logits.cpu().sigmoid(), boxes.cpu(), strict=True):
            words = [token for token, name in enumerate(owner) if name is not None]
            best, token = scores[:, words].max(1)
            sure = best >= self._threshold
            pixels = box_convert(where[sure], "cxcywh", "xyxy") * torch.tensor(photo.size * 2)
            found.append(_found([owner[words[at]] for at in token[sure].tolist()], best[sure], pixels, photo.size))
        return found

    def _owners(self, phrases: list[str], names: Sequence[str]) -> list[str | None]:
        """The object that each token of the caption belongs to; None for the start, the stops and the end."""
        owners: list[str | None] = [None]
        for phrase, name in zip(phrases, names, strict=True):
            owners += [name] * (len(self._tokenizer.tokenize(phrase)) - 1) + [None]
        if len(owners) >= _MAX_TEXT_TOKENS:
            raise InputError(f"{len(names)} objects in one photo pass Grounding DINO's {_MAX_TEXT_TOKENS} tokens")
        return owners


class GroundingDino(PhraseDetector):
    """Grounding DINO through transformers."""

    def __init__(self, model: Any, processor: Any, *, threshold: float = 0.35) -> None:
        super().__init__(model, processor.tokenizer, model.name_or_path, threshold)
        self._processor = processor

    def _run(self, photos: list[Any], captions: list[str]) -> tuple[Tensor, Tensor]:
        inputs = self._processor(images=photos, text=captions, padding=True, return_tensors="pt")
        outputs = self._model(**inputs.to(self._model.device))
        return outputs.logits, outputs.pred_boxes
