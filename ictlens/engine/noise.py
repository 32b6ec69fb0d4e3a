"""Forward-diffusion noise on the pixels that a model sees."""

from collections.abc import Sequence

import torch
from jaxtyping import Bool
from PIL import Image
from torch import Tensor

from ictlens.core.corruption import NOISE_STEPS, check_noise_step
from ictlens.core.errors import InputError
from ictlens.core.files import seed_from
from ictlens.core.images import Box, ImageLike, as_boxes, pixel_digest
from ictlens.models.geometry import Geometry
from ictlens.models.hooked import HookedLVLM
from ictlens.models.inputs import Inputs, Prompter, Prompts


def diffusion_weights(step: int) -> tuple[float, float]:
    """The weights of image and noise after `step` (0 to 999) of VCD's schedule.

    >>> [round(weight, 3) for weight in diffusion_weights(999)]
    [0.285, 0.959]
    """
    check_noise_step(step)
    betas = 1e-5 + (5e-3 - 1e-5) * torch.linspace(-6, 6, NOISE_STEPS, dtype=torch.float64, device="cpu").sigmoid()
    kept = float((1 - betas[: step + 1]).prod())
    return kept**0.5, (1 - kept) ** 0.5


class Noiser:
    """Noised copies of the inputs for one image. The noise depends on its pixels and the seed alone."""

    def __init__(self, prompter: Prompter, image: Image.Image, inputs: Inputs, *, seed: int) -> None:
        self._prompter, self._inputs = prompter, inputs
        self._geometry = Geometry(prompter, image.size)
        self._masks: dict[tuple[Box, ...] | None, Tensor] = {}
        self._clean = prompter.family.to_views(inputs, prompter.processor.image_processor)
        generator = torch.Generator().manual_seed(seed_from(pixel_digest(image), seed))
        self._noise = torch.randn(self._clean.shape, generator=generator, device="cpu")

    def mask(self, boxes: Sequence[Box] | None) -> Bool[Tensor, "view 1 h w"]:
        """Where the noise for these boxes, or for the whole image, goes."""
        key = None if boxes is None else tuple(boxes)
        if key not in self._masks:
            self._masks[key] = self._geometry.mask(key)
        return self._masks[key]

    def __call__(self, boxes: Sequence[Box] | None, step: int) -> Inputs:
        if not self.mask(boxes).any():
            raise InputError(f"the model sees nothing of {boxes}: they are empty, outside the image or cropped off")
        signal, noise = diffusion_weights(step)
        views = torch.where(self.mask(boxes), signal * self._clean + noise * self._noise, self._clean)
        pixels = self._prompter.family.from_views(views, self._inputs, self._prompter.processor.image_processor)
        return self._inputs.changed({"pixel_values": pixels})


def noised_inputs(
    model: HookedLVLM,
    prompt: Prompts,
    *,
    image: ImageLike = None,
    boxes: Sequence[Sequence[float]] | None = None,
    step: int = 999,
    seed: int = 0,
) -> Inputs:
    """What `model.prepare` gives, with noise on the whole image or on boxes (x0, y0, x1, y1) in it.

    `prompt` is a prompt or a conversation with one photo, or what `model.prepare` gave for it, whose system text and
    reply are kept. The noise goes on the resized, normalised pixels and is not clipped, as in VCD. Padding stays clean.
    """
    inputs = model.prompter(prompt, image).placed(torch.device("cpu"), torch.float32)
    shown = [visual for row in inputs.contents for visual in row.visuals]
    if inputs.shape[0] != 1 or len(shown) != 1 or shown[0].grid:
        raise InputError(
            "noised_inputs takes one prompt with one still photo: a text and image=, or what model.prepare gave"
        )
    noiser = Noiser(shown[0].prompter, shown[0].picture, inputs, seed=seed)
    return model.prepare(noiser(as_boxes(boxes), step))
