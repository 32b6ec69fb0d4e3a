"""One photo on the shared-prefix path: clean, or corrupted in any of the ways that methods use."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

from jaxtyping import Bool, Float
from PIL import Image, ImageFilter
from torch import Tensor

from ictlens.core.corruption import Corruption
from ictlens.core.images import Box, ImageLike, open_image, painted, pixel_digest
from ictlens.core.workers import Ahead
from ictlens.engine.noise import Noiser
from ictlens.engine.prefix import Prefix, PrefixPath
from ictlens.engine.rules import SidePass, cropped
from ictlens.models.geometry import boxes_for
from ictlens.models.inputs import Inputs

_BLUR_RADIUS = 5


class Scene:
    """A photo, encoded at most once for each way of showing it. The model is shown a `second` image after it."""

    def __init__(self, path: PrefixPath, image: ImageLike, *, seed: int, second: Image.Image | None = None) -> None:
        self.path, self.seed = path, seed
        self.image = open_image(image)
        self.inputs = path.prepare(self.image if second is None else [self.image, second])
        self._beside: dict[SidePass, Prefix] = {}

    @property
    def is_image(self) -> Bool[Tensor, "pos"]:
        """Which of the prefix's tokens are the image's."""
        return self.inputs["input_ids"][0] == self.path.prompter.image_token

    @property
    def views(self) -> Float[Tensor, "view 3 h w"]:
        """The pictures that the vision tower encodes: one, or each tile."""
        prompter = self.path.prompter
        return prompter.family.to_views(self.inputs, prompter.processor.image_processor)

    @cached_property
    def token_boxes(self) -> Float[Tensor, "image_token 4"]:
        """The rectangle of the photo under each image token, in pixels; NaN for a token that shows none of it."""
        return boxes_for(self.path.prompter, self.path.model.parts.core, self.image.size)

    @property
    def nbytes(self) -> int:
        """About how much of the host's memory it takes."""
        return 4 * self.image.width * self.image.height + self.inputs["pixel_values"].nbytes * (
            1 + 2 * len(self._beside)
        )

    @cached_property
    def digest(self) -> str:
        """A hash of its pixels."""
        return pixel_digest(self.image)

    @cached_property
    def clean(self) -> Prefix:
        return self.path.encode(self.inputs)

    @cached_property
    def noiser(self) -> Noiser:
        return Noiser(self.path.prompter, self.image, self.inputs, seed=self.seed)

    def shown(self, side: SidePass) -> Inputs:
        """The prefix's inputs in a side pass that is noised or cropped."""
        if isinstance(side.box, tuple):
            return self.path.prepare(cropped(self.image, side.box))
        return self.noiser(None, side.step or 0)

    def beside(self, side: SidePass) -> Prefix:
        """The encoded prefix of a noised or cropped side pass. It is computed once for each side pass."""
        if side not in self._beside:
            self._beside[side] = self.path.encode(self.shown(side))
        return self._beside[side]

    def shows(self, boxes: Sequence[Box]) -> bool:
        """Whether the model sees any of these boxes, which a centre crop may have cut off."""
        return bool(boxes) and bool(self.noiser.mask(boxes).any())

    def corrupted(self, boxes: Sequence[Box] | None, corruption: Corruption, step: int) -> Prefix:
        """The photo with noise on it or on `boxes`; for `blur`, blurred or with `boxes` blacked out."""
        if corruption == "noise":
            return self.path.encode(self.noiser(boxes, step))
        if boxes is None:
            return self.path.encode(self.path.prepare(self.image.filter(ImageFilter.GaussianBlur(_BLUR_RADIUS))))
        return self.path.encode(self.path.prepare(painted(self.image, boxes, "black")))


def prepared[T](path: PrefixPath, make: Callable[[T], Scene], each: Iterable[T]) -> list[Scene]:
    """`make` of each. While a GPU does the model's work, the CPU's cores make them side by side."""
    with Ahead(make, each, threads=path.budget.threads) as ready:
        return list(ready)
