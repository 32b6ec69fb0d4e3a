"""A signature of what an image shows, which survives saving it again, and finding the signatures that are alike.

A signature holds a sketch of the image's colours (at 16 x 16) and one of its detail (at 128 x 128). A sketch is 32
sums with random signs. The distance between two sketches estimates the root-mean-square difference between the
thumbnails, in grey levels, while a thumbnail cannot be worked out from so few numbers.
"""

import base64
import hashlib
from collections.abc import Sequence
from functools import cache

import numpy as np
from jaxtyping import Float
from PIL import Image
lazy from scipy.ndimage import gaussian_filter
lazy from scipy.spatial import KDTree

from ictlens.core.errors import InputError
from ictlens.core.images import pixel_digest

# Fits store signatures, so nothing in `signature` may change.
_COLOUR_SIDE, _DETAIL_SIDE, _SUMS = 16, 128, 32
_LUMA_AND_CHROMA = np.array([[0.299, 0.587, 0.114], [-0.042, -0.083, 0.125], [0.125, -0.105, -0.020]])
"""JPEG's three channels, with chroma at a quarter of its weight, since encoders keep it worst."""
_VIEW = np.dtype(
    [
        ("size", "<u4", 2),
        ("drawn", "?"),  # whether it has a plain background, as pages, screenshots and charts do
        ("pixels", "<u4"),  # a hash of a lossless drawing's pixels; 0 for any other image
        ("contrast", "<f2"),  # the standard deviation of its colours
        ("texture", "<f2"),  # the mean absolute value of its detail
        ("strength", "<f2"),  # the standard deviation of its detail
        ("colours", "<f2", _SUMS),
        ("detail", "<f2", _SUMS),
    ]
)
_BACK_TO_STORED = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}
_BACKGROUND = 0.25  # the share of a drawing that has one grey level
_FLAT = 0.001  # grey levels; blank pictures are alike only in the very same colour


def signature(upright: Image.Image, *, orientation: int = 1, lossless: bool = False) -> str:
    """196 characters that describe an RGB image.

    If EXIF's `orientation` turned it, as many again describe its stored pixels, which a copy without the tag shows.
    """
    views = [upright, upright.transpose(_BACK_TO_STORED[orientation])] if orientation > 1 else [upright]
    return base64.b64encode(np.array([_view(each, lossless) for each in views], _VIEW).tobytes()).decode()


def _view(image: Image.Image, lossless: bool) -> tuple[object, ...]:
    size = (_DETAIL_SIDE, _DETAIL_SIDE)
    small = image.resize(size, Image.Resampling.BILINEAR, reducing_gap=2)
    colours = np.asarray(small.reduce(_DETAIL_SIDE // _COLOUR_SIDE)) @ _LUMA_AND_CHROMA.T
    grey = np.asarray(small.convert("L"), np.float32)
    detail = grey - gaussian_filter(grey, 2)
    drawn = max(image.resize(size, Image.Resampling.NEAREST).convert("L").histogram()) > _BACKGROUND * grey.size
    pixels = int(pixel_digest(image)[:8], 16) | 1 if drawn and lossless else 0
    spreads = np.sqrt(colours.var((0, 1)).mean()), np.abs(detail).mean(), detail.std()
    return image.size, drawn, pixels, *spreads, _sketch(colours), _sketch(detail)


def _sketch(values: np.ndarray) -> Float[np.ndarray, " sum"]:
    return _signs(values.size) @ values.ravel().astype(np.float32) / np.sqrt(values.size * _SUMS)


@cache
def _signs(count: int) -> Float[np.ndarray, "sum value"]:
    """Taken from a hash, since NumPy's generators may change between versions."""
    data = hashlib.shake_128(b"ictlens picture").digest(_SUMS * count // 8)
    return np.unpackbits(np.frombuffer(data, np.uint8)).reshape(_SUMS, count).astype(np.float32) * 2 - 1


def _views(signature: str) -> np.ndarray:
    try:
        return np.frombuffer(base64.b64decode(signature, validate=True), _VIEW)
    except ValueError:
        raise InputError(f"a photo's signature is damaged ({signature[:16]!r}...); fit again") from None


class Pictures:
    """Signatures, indexed by their colours. None stands for a picture that is not known, and is never found."""

    def __init__(self, signatures: Sequence[str | None]) -> None:
        views = [_views(each or "") for each in signatures]
        self._views = np.concatenate([_views(""), *views])
        self._owners = np.repeat(np.arange(len(views)), [len(each) for each in views])
        self._tree = KDTree(self._views["colours"])

    def like(self, signature: str) -> set[int]:
        """The places in the list of those that show the same picture."""
        found: set[int] = set()
        for view in _views(signature):
            near = self._tree.query_ball_point(view["colours"], _colour_tolerance(view, view, side=1))
            found.update(self._owners[near][_difference(view, self._views[near]) <= 1].tolist())
        return found


def _difference(view: np.ndarray, others: np.ndarray) -> Float[np.ndarray, " other"]:
    """How far each of the others is from a view, where 1 is the most that saving or resizing it explains."""

    def distance(sketch: str) -> np.ndarray:
        return np.linalg.norm(others[sketch].astype(float) - view[sketch], axis=-1)

    side = np.minimum(view["size"].min(), others["size"].min(-1))
    resized = (view["size"] != others["size"]).any(-1)
    colours = distance("colours") / _colour_tolerance(view, others, side)
    detail = distance("detail") / _detail_tolerance(view, others, side)
    # Careless resizing scrambles a photo's detail, but other photos are far off. Drawings differ in detail alone.
    drawings = view["drawn"] & others["drawn"]
    detail /= np.where(drawings, np.where(resized, 0.8, 1), np.where(resized, 2, 1.5))
    # That may be one digit. Without loss and at one size, any change makes another picture.
    redrawn = ~resized & (view["pixels"] > 0) & (others["pixels"] > 0) & (view["pixels"] != others["pixels"])
    return np.where(redrawn, np.inf, np.maximum(colours, detail))


# Each tolerance is a share of what the picture holds, plus some grey levels for rounding. A faint picture gets fewer
# of those, or all faint ones would be alike. A small picture gets more of both: an encoder or a resampling changes
# a thumbnail's pixel more when few of the picture's lie under it.


def _colour_tolerance(view: np.ndarray, others: np.ndarray, side: np.ndarray | int) -> np.ndarray:
    contrast, _, strength = _lesser_spreads(view, others)
    smallness = 1 + np.minimum(2.5 * _COLOUR_SIDE / side, 1)
    return smallness * (0.03 * contrast + np.minimum(1.5, np.maximum(contrast, strength) / 4)) + _FLAT


def _detail_tolerance(view: np.ndarray, others: np.ndarray, side: np.ndarray) -> np.ndarray:
    contrast, texture, strength = _lesser_spreads(view, others)
    smallness = np.maximum(_DETAIL_SIDE / side, 0.2)
    return 0.55 * smallness * texture + np.minimum(3.5 * smallness, np.maximum(contrast / 4, 0.6 * strength)) + _FLAT


def _lesser_spreads(view: np.ndarray, others: np.ndarray) -> list[np.ndarray]:
    return [np.minimum(view[name], others[name], dtype=float) for name in ("contrast", "texture", "strength")]
