"""Pairing two models' heads by how the same photos move them, and testing how steady the pairs are."""

from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from ictlens.analysis.similarity import FEWEST_ROWS, unit_grams

DRAWS = 20
"""How many times the photos are shuffled for a null, and how many times they are halved."""

_MOST_PAIRS = 2**15  # of photos; all pairs of 256

type Responses = Float[Tensor, "head level photo axis"]


def profile_vectors(responses: Responses, photos: Int[Tensor, "some"] | None = None) -> Float[Tensor, "head pair"]:
    """A unit vector for each head. The dot product of two is their CKA, averaged over the levels.

    Args:
        responses: Beyond 256 photos, these are dealt into blocks, so that the vectors grow no longer.
        photos: Which photos to use, in which order. The default is all of them.
    """
    n_photos = responses.shape[2]
    photos = torch.arange(n_photos, device="cpu") if photos is None else photos
    n_blocks = min(-(-n_photos * (n_photos - 1) // (2 * _MOST_PAIRS)), len(photos) // FEWEST_ROWS)
    vectors = unit_grams(responses.flatten(0, 1), photos.tensor_split(n_blocks)).view(len(responses), -1)
    return vectors.div_(vectors.norm(dim=1, keepdim=True).clamp_min(1e-12))


def orders(n_photos: int, seed: int, count: int = DRAWS) -> list[Int[Tensor, "photo"]]:
    """Random orders of the photos. Such an order changes nothing in how a model's own heads lie to each other."""
    generator = torch.Generator().manual_seed(seed)
    return [torch.randperm(n_photos, generator=generator, device="cpu") for _ in range(count)]


def shuffled_cka(a: Responses, b: Responses, seed: int) -> Float[Tensor, "draw head_a head_b"]:
    """CKA between each two heads, first as it is and then for each draw of the null."""
    own = profile_vectors(a)
    return torch.stack([own @ profile_vectors(b, order).T for order in (None, *orders(b.shape[2], seed))])


@dataclass(frozen=True, eq=False)
class Twinning:
    """Every head's twin: the other model's head with the largest CKA.

    `head` counts the first model's heads and then the second's. A head that no photo moves has the twin -1.
    """

    cka: Float[Tensor, "draw head_a head_b"]
    """As `shuffled_cka` returns it."""
    twins: Int[Tensor, "draw head"]
    on_halves: Int[Tensor, "split 2 head"] | None
    """The twins on two disjoint halves of the photos. None if a half would be too small."""
    on_shuffled_halves: Int[Tensor, "split 2 head"] | None
    """The same for each draw of the null, which is halved once."""

    @classmethod
    def of(cls, a: Responses, b: Responses, seed: int) -> Twinning:
        cka, n_photos = shuffled_cka(a, b, seed), a.shape[2]
        twins = torch.stack(list(map(_nearest, cka)))
        if n_photos < 2 * FEWEST_ROWS:
            return cls(cka, twins, None, None)
        found = []
        for shuffle, split in zip(orders(n_photos, seed), orders(n_photos, seed + 1), strict=True):
            for half in split.chunk(2):
                own = profile_vectors(a, half)
                found += [_nearest(own @ profile_vectors(b, photos).T) for photos in (half, shuffle[half])]
        return cls(cka, twins, *torch.stack(found).unflatten(0, (DRAWS, 2, 2)).unbind(2))

    def best(self) -> Float[Tensor, "draw head"]:
        """Each head's CKA with its twin."""
        return torch.cat([self.cka.amax(2), self.cka.amax(1)], 1)


def _nearest(cka: Float[Tensor, "head_a head_b"]) -> Int[Tensor, "head"]:
    sides = (each.masked_fill(~each.any(0), -torch.inf).argmax(1).where(each.any(1), -1) for each in (cka, cka.T))
    return torch.cat(list(sides))
