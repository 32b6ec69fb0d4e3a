"""One call of a processor, which notes where it puts images and reuses the pixels of the call before."""

import copy
import threading
from collections.abc import Sequence
from typing import Any

from PIL import Image

from ictlens.core.images import pixel_digest

_MAX_BYTES = 128 * 2**20

TOKENIZING = threading.Lock()
"""A tokenizer changes its own padding from call to call, so threads take turns with it."""


class _Remembering:
    """Stands in for an image processor. Its last output is kept by the pixels and every setting, so is never stale."""

    def __init__(self, own: Any, images: Sequence[Sequence[Image.Image]], kept: dict[Any, Any]) -> None:
        self._own, self._kept = own, kept
        self._shown = repr([[(image.size, pixel_digest(image)) for image in row] for row in images])

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)

    def __call__(self, *images: Any, **options: Any) -> Any:
        key = self._shown, type(self._own), repr([vars(self._own), options])
        if (pixels := self._kept.get(key)) is None:
            TOKENIZING.release()  # pixels are most of the work, and need no tokenizer
            try:
                pixels = self._own(*images, **options)
            finally:
                TOKENIZING.acquire()
            self._kept.clear()
            if sum(getattr(value, "nbytes", 0) for value in pixels.values()) > _MAX_BYTES:
                return pixels
            self._kept[key] = pixels
        return copy.deepcopy(pixels)


def processed(processor: Any, kept: dict[Any, Any], **arguments: Any) -> tuple[Any, list[list[dict[str, Any]]]]:
    """The processor's output; and for each row, the `type` and the `replacement` text of each image and video.

    Its own option for the latter fails in several families when the first row has no image.
    """
    watched, placed = copy.copy(processor), list[list[dict[str, Any]]]()

    def replace(*args: Any, **kwargs: Any) -> Any:
        texts, placed[:] = processor.get_text_with_replacements(*args, **kwargs)
        return texts, placed

    watched.get_text_with_replacements = replace
    watched.image_processor = _Remembering(processor.image_processor, arguments.get("images", ()), kept)
    with TOKENIZING:
        return watched(**arguments), placed
