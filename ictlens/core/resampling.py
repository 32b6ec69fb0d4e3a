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


def interval_of_mean(
    values: Float[np.ndarray, "item ..."], images: Sequence[Hashable], against: Float[np.ndarray, "item"] | None = None
) -> Float[np.ndarray, "2 ..."] | None:
    """The ends of the 95% interval of the values' mean, or of its ratio to the mean of `against`.

    None if there are too few images.
    """
    if len(set(images)) < FEWEST_IMAGES:
        return None
    rows, totals = values.reshape(len(values), -1), np.ones(len(values)) if against is None else against
    means = np.concatenate([counts @ rows / (counts @ totals)[:, None] for counts in resamples(images)])
    return np.quantile(means, [0.025, 0.975], axis=0).reshape(2, *values.shape[1:]).astype(values.dtype)
