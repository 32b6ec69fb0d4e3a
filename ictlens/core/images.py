"""Any image that a user brings, as upright 8-bit RGB."""

import base64
import hashlib
import io
import os
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps
lazy from pillow_heif import register_heif_opener

from ictlens.core.errors import InputError, first_line

MAX_PIXELS = 150_000_000

_QUIET = threading.Lock()  # the warning filters belong to all threads

type ImageLike = Any
"""A PIL image, a path, or an array or tensor: [height, width], channels last, or channels first."""


class Box(NamedTuple):
    """A rectangle in pixels of the upright image."""

    x0: float
    y0: float
    x1: float
    y1: float


def as_boxes(boxes: Iterable[Iterable[float]] | None) -> list[Box] | None:
    """Boxes as users give them, each x0, y0, x1, y1. None, which stands for the whole image, stays None."""
    return None if boxes is None else [Box(*map(float, box)) for box in boxes]


def open_image(source: ImageLike) -> Image.Image:
    """The image as people see it: turned by its EXIF tag, transparency over white, 8-bit RGB."""
    if isinstance(source, str | os.PathLike):
        return open_file(Path(source), source)
    if not isinstance(source, Image.Image):
        source = _from_array(source)
    _check_size(*source.size)
    image = ImageOps.exif_transpose(source)
    if image.mode in ("I", "F") or image.mode.startswith("I;16"):
        image = _from_array(np.asarray(image))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def open_file(file: Path | BinaryIO, name: object) -> Image.Image:
    """A file's image, upright and in RGB as `open_image` gives it. Errors call the file `name`."""
    with opened(file, name) as image:
        return open_image(image)


def is_lossless(image: Image.Image) -> bool:
    """Whether an opened file is of a kind that keeps exact pixels. A palette may have merged colours."""
    return image.format in ("PNG", "BMP", "TIFF") and image.mode != "P" and image.info.get("compression") != "jpeg"


def pixel_digest(image: Image.Image) -> str:
    """A hash of the pixels, to seed what is random about an image whatever its name or place in a list."""
    return hashlib.sha256(image.tobytes()).hexdigest()


def shrunk(image: Image.Image, side: int) -> Image.Image:
    """A copy that is at most `side` pixels wide and high."""
    image = image.copy()
    image.thumbnail((side, side))
    return image


def data_uri(image: Image.Image) -> str:
    """The image as a JPEG that a page can hold."""
    data = io.BytesIO()
    image.save(data, "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(data.getvalue()).decode()}"


def painted(image: Image.Image, boxes: Iterable[Box], colour: str) -> Image.Image:
    """A copy with the boxes filled in."""
    image = image.copy()
    for x0, y0, x1, y1 in boxes:
        image.paste(colour, (round(x0), round(y0), round(x1), round(y1)))
    return image


@cache
def _register_heif() -> None:
    """Phones save their photos as HEIC."""
    register_heif_opener()


@contextmanager
def opened(file: Path | BinaryIO, name: object) -> Iterator[Image.Image]:
    """The file as Pillow opens it, not yet decoded. A failure to read it becomes an `InputError` about `name`."""
    _register_heif()
    try:
        with _QUIET, warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(file)
        with image:
            yield image
    except FileNotFoundError:
        raise InputError(f"image {name} does not exist") from None
    except Image.DecompressionBombError:
        raise InputError(f"image {name} is over the limit of {MAX_PIXELS:,} pixels") from None
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(f"image {name} cannot be read: {first_line(error)}") from error


def _check_size(width: int, height: int) -> None:
    if not 0 < width * height <= MAX_PIXELS:
        raise InputError(f"an image must have 1 to {MAX_PIXELS:,} pixels, not {width} x {height}")


def _from_array(source: Any) -> Image.Image:
    if hasattr(source, "detach"):
        source = source.detach().cpu()
        source = source.float() if source.is_floating_point() else source
    array = np.asarray(source)
    if array.ndim == 3 and array.shape[-1] not in (1, 3, 4) and array.shape[0] in (1, 3, 4):
        array = np.moveaxis(array, 0, -1)
    if array.dtype.kind not in "buif" or array.ndim < 2 or array.shape[2:] not in ((), (1,), (3,), (4,)):
        raise InputError(
            f"an image is a PIL image, a path or an array with 1, 3 or 4 channels, "
            f"not a {type(source).__name__} of shape {array.shape}"
        )
    _check_size(array.shape[1], array.shape[0])
    if array.shape[2:] == (1,):
        array = array[..., 0]
    if array.dtype != np.uint8:
        array = np.rint(array.astype(np.float32) * (255 / _white(array))).clip(0, 255).astype(np.uint8)
    return Image.fromarray(array)


def _white(array: np.ndarray) -> int:
    """The value that stands for white."""
    if array.dtype.kind == "u" and array.itemsize == 2:
        return 65535
    low, high = float(array.min()), float(array.max())
    for white in {"b": (1,), "f": (1, 255)}.get(array.dtype.kind, (255, 65535)):
        slack = 0.05 * white if array.dtype.kind == "f" else 0  # resampling overshoots a little
        if -slack <= low and high <= white + slack:
            if white == 255 and array.dtype.kind == "f" and high < 4:
                break  # neither 0..1 nor a plausible 0..255: most likely already normalised
            return white
    raise InputError(f"pixel values run from {low:g} to {high:g}; scale them to 0..1 or 0..255")


@dataclass(frozen=True)
class Frame:
    """An image file's stored size, and the EXIF orientation (1 to 8) that makes it upright."""

    width: int
    height: int
    orientation: int

    @classmethod
    def of(cls, path: Path) -> Frame:
        """Read from the file's header alone."""
        with opened(path, path) as image:
            return cls.of_image(image)

    @classmethod
    def of_image(cls, image: Image.Image) -> Frame:
        """The frame of an opened file that is not yet decoded."""
        tag = image.getexif().get(ExifTags.Base.Orientation, 1)
        orientation, (width, height) = int(tag) if tag in range(1, 9) else 1, image.size
        if image.format == "TIFF" and orientation >= 5:  # Pillow gives a TIFF's upright size
            width, height = height, width
        return cls(width, height, orientation)

    @property
    def upright_size(self) -> tuple[int, int]:
        """Width and height once the image is upright."""
        return (self.height, self.width) if self.orientation >= 5 else (self.width, self.height)

    def upright(self, box: Box) -> Box:
        """Where a box on the stored pixels lies once the image is upright."""
        x0, y0, x1, y1 = box
        if self.orientation in (2, 3, 7, 8):
            x0, x1 = self.width - x1, self.width - x0
        if self.orientation in (3, 4, 6, 7):
            y0, y1 = self.height - y1, self.height - y0
        return Box(y0, x0, y1, x1) if self.orientation >= 5 else Box(x0, y0, x1, y1)
