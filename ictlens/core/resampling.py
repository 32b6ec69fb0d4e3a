"""The bootstrap over photos that every interval comes from."""

from collections.abc import Hashable, Iterator, Sequence

import numpy as np
from jaxtyping import Float

FEWEST_IMAGES = 8
"""Fewer photos than this often resample to one value, which would pass for certainty."""

_RESAMPLES, _AT_ONCE = 2000, 100


def resamples(images: Sequence[Hashable], seed: int = 0) -> Iterator[Float[np.ndarray, "resample item"]]:
    """How often each item is drawn when whole images are resampled, a few resamples at a time.

    `images` names each item's photo. The same images and seed give the same draws.
    """
    index = np.unique([str(image) for image in images], return_inverse=True)[1]
    count, rng = index.max() + 1, np.random.default_rng(seed)
    for _ in range(_RESAMPLES // _AT_ONCE):
        yield rng.multinomial(count, [1 / count] * count, _AT_ONCE).astype(float)[:, index]
