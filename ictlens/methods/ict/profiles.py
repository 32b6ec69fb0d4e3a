"""Response profiles: how each photo moves each head, in a few bits. Heads of different models compare by these."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, UInt8
from torch import Tensor

from ictlens.core.photo_ids import ImageId

MOST_BYTES = 2_490_000
"""For one level, so that both, with their headers, stay within 5 MB."""

_MOST_AXES, _MOST_BITS = 32, 128
_BYTES_PER_AXIS, _BYTES_PER_PHOTO = 8, 4  # a head's centre and step; a photo's number in the file
_RANGES = (1.0, 0.8, 0.64, 0.5, 0.4, 0.3, 0.22, 0.15, 0.1)  # of the largest coordinate; what lies beyond is clipped


@dataclass(frozen=True, eq=False, repr=False)
class Profiles:
    """Every head's response to every photo, along that head's own main axes.

    A response is trusted minus untrusted, averaged over the photo's pairs. The axes are not kept: lengths and angles
    between one head's responses are all that another model's heads can be compared with.
    """

    photos: tuple[ImageId, ...]
    bits: tuple[int, ...]
    """How many bits a coordinate has on each axis."""
    codes: UInt8[Tensor, "layer byte"]
    """The coordinates, rounded and packed in the order photo, head, axis."""
    centre: Float[Tensor, "layer head axis"]
    step: Float[Tensor, "layer head axis"]

    def __post_init__(self) -> None:
        n_layers, n_heads, n_axes = self.centre.shape
        n_bytes = -(-len(self.photos) * n_heads * sum(self.bits) // 8)
        if (self.codes.shape, self.step.shape, n_axes) != ((n_layers, n_bytes), self.centre.shape, len(self.bits)):
            raise ValueError("the parts of its profiles do not fit together")

    @classmethod
    def of_layer(
        cls, responses: Float[Tensor, "photo head d_head"], photos: Sequence[ImageId], bits: Sequence[int]
    ) -> Profiles:
        """The profiles of one layer's heads, on the CPU. `joined` makes a model's from these."""
        values = responses.cpu().double().nan_to_num(0, 0, 0).transpose(0, 1)
        axes = torch.linalg.eigh(values.mT @ values).eigenvectors.flip(-1)[..., : len(bits)]
        coordinates = (values @ axes).transpose(0, 1).float()
        centre = coordinates.mean(0)
        codes, step = _rounded(coordinates - centre, bits)
        places = np.unpackbits(codes.numpy()[..., None], axis=-1, bitorder="little")[..., _used(bits)]
        return cls(tuple(photos), tuple(bits), torch.from_numpy(np.packbits(places))[None], centre[None], step[None])

    @classmethod
    def joined(cls, layers: Sequence[Profiles]) -> Profiles:
        tensors = (torch.cat([getattr(layer, name) for layer in layers]) for name in ("codes", "centre", "step"))
        return cls(layers[0].photos, layers[0].bits, *tensors)

    def values(self) -> Float[Tensor, "photo layer head axis"]:
        """The responses, as nearly as they were kept."""
        shape, used, layers = (len(self.photos), self.centre.shape[1]), _used(self.bits), []
        for packed in self.codes.numpy():
            places = np.zeros((*shape, *used.shape), np.uint8)
            places[..., used] = np.unpackbits(packed, count=shape[0] * shape[1] * sum(self.bits)).reshape(*shape, -1)
            layers.append(torch.from_numpy(np.packbits(places, axis=-1, bitorder="little")[..., 0]))
        return (torch.stack(layers, 1) - _top(self.bits) / 2) * self.step + self.centre

    def __repr__(self) -> str:
        return f"Profiles({len(self.photos)} photos, {len(self.bits)} axes, {sum(self.bits)} bits a head and photo)"


def room(n_photos: int, n_layers: int, n_heads: int, d_head: int) -> tuple[int, tuple[int, ...]]:
    """How many photos one level's profiles can hold, and the bits on each axis.

    Axes and bits are given up first. Photos are left out only if a single bit for each would be too much.
    """

    def most_photos(bits: tuple[int, ...]) -> int:
        left = MOST_BYTES - n_layers * (n_heads * len(bits) * _BYTES_PER_AXIS + 1)
        return 8 * left // (n_layers * n_heads * sum(bits) + 8 * _BYTES_PER_PHOTO)

    choices = (shared_out(total, d_head) for total in range(_MOST_BITS, 0, -1))
    bits = next((each for each in choices if most_photos(each) >= n_photos), (1,))
    return min(n_photos, most_photos(bits)), bits


def shared_out(total: int, d_head: int) -> tuple[int, ...]:
    """Bits for each axis, each going where it removes most error, if the nth axis has 1/n of the first's variance.

    >>> shared_out(8, 128)
    (2, 1, 1, 1, 1, 1, 1)
    """
    bits = [0] * min(_MOST_AXES, d_head)
    for _ in range(min(total, 8 * len(bits))):
        bits[min((axis for axis, own in enumerate(bits) if own < 8), key=lambda at: (at + 1) * 4 ** bits[at])] += 1
    return tuple(filter(None, bits))


def _top(bits: Sequence[int]) -> Float[Tensor, "axis"]:
    return torch.tensor([2.0**each - 1 for each in bits], dtype=torch.float32, device="cpu")


def _used(bits: Sequence[int]) -> np.ndarray:
    """[axis, 8]: which bits of each axis's byte are in use."""
    return np.arange(8) < np.array(bits)[:, None]


def _rounded(
    centred: Float[Tensor, "photo head axis"], bits: Sequence[int]
) -> tuple[UInt8[Tensor, "photo head axis"], Float[Tensor, "head axis"]]:
    """Codes for evenly spaced values around zero, and the spacing that gave each axis the least squared error."""
    top = _top(bits)
    widest = (2 * centred.abs().amax(0) / top).clamp_min(1e-30)

    def codes(step: Tensor) -> Tensor:
        return (centred / step + top / 2).round().clamp_min(0).minimum(top)

    steps = torch.stack([share * widest for share in _RANGES])
    errors = torch.stack([((codes(step) - top / 2) * step - centred).square().sum(0) for step in steps])
    step = steps.gather(0, errors.argmin(0, keepdim=True))[0]
    return codes(step).to(torch.uint8), step
