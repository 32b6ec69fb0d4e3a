"""Object detectors from transformers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from jaxtyping import Float
from PIL import Image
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
    boxes = boxes.clamp(min=0).minimum(boxes.new_tensor(size * 2)).cpu()
    for index in scores.argsort(descending=True).tolist():
        name, box = names[index], Box(*boxes[index].tolist())
        if name is not None and box.x1 > box.x0 and box.y1 > box.y0:
            found.setdefault(name, []).append(box)
    return found


class ModelDetector:
    """A detector that runs a model, on one photo at a time.

    In a batch, pixels and captions are padded to the largest, and that changes the boxes of the others.
    """

    vocabulary: Sequence[str]

    def __init__(self, model: Any, name: str, threshold: float, settings: Sequence[Any]) -> None:
        """`settings` are JSON values that hold all that the boxes depend on beside the weights and the threshold."""
        self._model, self._threshold, self.name = model.eval(), threshold, name
        weights = tensor_hashes(model.state_dict().values())
        self.key: str | None = digest(type(self).__name__, transformers.__version__, weights, threshold, settings)

    def detect(self, images: Sequence[Path], names: Sequence[Sequence[str]]) -> list[Found]:
        # Processors and models expect new tensors on the CPU, whatever `torch.set_default_device` says.
        with torch.no_grad(), torch.device("cpu"):
            return [
                self._detect(open_image(image), wanted) if wanted else {}
                for image, wanted in zip(images, names, strict=True)
            ]

    def _detect(self, photo: Image.Image, names: Sequence[str]) -> Found:
        raise NotImplementedError


def _settings(model: Any, image_processor: Any) -> list[str]:
    return [model.config.to_json_string(), type(image_processor).__name__, image_processor.to_json_string()]


class ObjectDetector(ModelDetector):
    """A detector with a fixed list of classes, such as DETR. An object outside that list gets no box."""

    def __init__(self, model: Any, processor: Any, *, threshold: float = 0.7) -> None:
        super().__init__(model, model.name_or_path, threshold, _settings(model, processor))
        self._processor = processor
        self._labels = {index: label.lower() for index, label in model.config.id2label.items()}
        self.vocabulary = [label for label in dict.fromkeys(self._labels.values()) if label != "n/a"]

    def _detect(self, photo: Image.Image, names: Sequence[str]) -> Found:
        outputs = self._model(**self._processor(images=[photo], return_tensors="pt").to(self._model.device))
        (result,) = self._processor.post_process_object_detection(
            outputs, threshold=self._threshold, target_sizes=[photo.size[::-1]]
        )
        labels = [self._labels[label] for label in result["labels"].tolist()]
        return only(names, _found(labels, result["scores"], result["boxes"], photo.size))


class PhraseDetector(ModelDetector):
    """Grounding DINO's rule: all of an image's objects go in one caption, and so in one pass.

    A box belongs to the phrase whose token it scores highest on, if that score reaches the threshold.
    """

    def __init__(self, model: Any, tokenizer: Any, name: str, threshold: float, settings: Sequence[Any]) -> None:
        super().__init__(model, name, threshold, [*settings, tokenizer.backend_tokenizer.to_str()])
        self._tokenizer = tokenizer
        self.vocabulary = list(dict.fromkeys(Lexicon.load().classes.values()))

    def _run(self, photo: Image.Image, caption: str) -> tuple[Float[Tensor, "query token"], Float[Tensor, "query 4"]]:
        """Logits, and boxes as centre and size in fractions of the image."""
        raise NotImplementedError

    def _detect(self, photo: Image.Image, names: Sequence[str]) -> Found:
        phrases = [name.lower().replace(".", " ").replace("?", " ") + "." for name in names]
        owners = self._owners(phrases, names)
        logits, boxes = (each.cpu() for each in self._run(photo, " ".join(phrases)))
        words = [token for token, name in enumerate(owners) if name is not None]
        best, token = logits[:, words].sigmoid().max(1)
        sure = best >= self._threshold
        pixels = box_convert(boxes[sure], "cxcywh", "xyxy") * boxes.new_tensor(photo.size * 2)
        return _found([owners[words[at]] for at in token[sure].tolist()], best[sure], pixels, photo.size)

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
        settings = _settings(model, processor.image_processor)
        super().__init__(model, processor.tokenizer, model.name_or_path, threshold, settings)
        self._processor = processor

    def _run(self, photo: Image.Image, caption: str) -> tuple[Tensor, Tensor]:
        inputs = self._processor(images=[photo], text=[caption], return_tensors="pt")
        outputs = self._model(**inputs.to(self._model.device))
        return outputs.logits[0], outputs.pred_boxes[0]
