"""One photo on the shared-prefix path: clean, or corrupted in any of the ways that methods use."""

from collections.abc import Iterable, Sequence
from functools import cached_property, partial

from jaxtyping import Bool
from PIL import ImageFilter
from torch import Tensor

from ictlens.core.corruption import Corruption
from ictlens.core.images import Box, ImageLike, open_image, painted, pixel_digest
from ictlens.core.workers import Ahead
from ictlens.engine.noise import Noiser
from ictlens.engine.prefix import Prefix, PrefixPath
from ictlens.engine.rules import SidePass, cropped
from ictlens.models.inputs import Inputs

_BLUR_RADIUS = 5


class Scene:
    """A photo, encoded at most once for each way of showing it."""

    def __init__(self, path: PrefixPath, image: ImageLike, *, seed: int) -> None:
        self.path, self.seed = path, seed
        self.image = open_image(image)
        self.inputs = path.prepare(self.image)
        self._beside: dict[SidePass, Prefix] = {}

    @property
    def is_image(self) -> Bool[Tensor, "pos"]:
        """Which of the prefix's tokens are the image's."""
        return self.inputs["input_ids"][0] == self.path.prompter.image_token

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


def scenes(path: PrefixPath, images: Iterable[ImageLike], *, seed: int) -> list[Scene]:
    """A scene for each image. While a GPU does the model's work, the CPU's cores prepare them side by side."""
    with Ahead(partial(Scene, path, seed=seed), images, threads=path.budget.threads) as ready:
        return list(ready)
