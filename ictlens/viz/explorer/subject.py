"""What is being explored: a fit, a model or both, with the photos and the methods to choose from."""

import os
from collections.abc import Container, Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from ictlens.core.errors import InputError
from ictlens.core.image_files import images_in
from ictlens.core.images import ImageLike, open_image
from ictlens.data.samples import sample_photos
from ictlens.evaluation.controls import is_cross_fitted
from ictlens.methods.choosing import learned, resolve
from ictlens.methods.ict.dials import ADJUSTABLE, Dials
from ictlens.methods.method import Method
from ictlens.methods.registry import named, names
from ictlens.methods.tiled import has_tiles_to_add
from ictlens.viz.explorer.controls import Limits
from ictlens.viz.explorer.uploads import Upload
from ictlens.viz.grids import SHOWN
lazy from ictlens.models.hooked import HookedLVLM
lazy from ictlens.viz.explorer.live import Live

PLAIN = "plain"
_ABOUT_THE_SAMPLE = {"prompt": "Is there a spoon in the image? Please answer yes or no.", "word": "spoon"}


class Subject:
    """The arguments of `explore`, checked."""

    def __init__(self, steering: Any, model: HookedLVLM | None, photos: Any, methods: Any, *, transfer: bool) -> None:
        if model is None and (steering is None or photos is not None or methods):
            raise InputError("give a fit, a model or both; photos and methods can be explored only with a model")
        if model is not None and not isinstance(model, HookedLVLM):
            raise InputError(f"model= takes a HookedLVLM, not a {type(model).__name__}")
        given = list(methods) if isinstance(methods, list | tuple) else [methods]
        own, self.fit = resolve(given or [PLAIN], steering, seed=0)
        self.fit_file = steering if isinstance(steering, str | os.PathLike) else None
        self.transfer = transfer
        self.explorer: Any = None
        """The widget that shows it, if any."""
        self.live = None if model is None else Live(model, self.fit, own, transfer=transfer)
        self.photos: dict[str, ImageLike] = named_photos(photos) if self.live else {}
        self.methods: dict[str, Method] = {}
        self.origins: dict[str, Any] = {}
        """What the user gave for each method: its name, or the object itself."""
        for each in given:
            self.offer(each)
        first = [ADJUSTABLE[0], *learned(self.fit)] if self.fit else [PLAIN]
        for name in (*first, *sorted(names(), key=PLAIN.__eq__)):
            with suppress(InputError):  # it needs a fit, or a part that this one lacks
                if self._suits(named(name, steering=self.fit, seed=0)):
                    self.offer(name)

        sizes: list[Any] = [tuple(self.fit.image.accuracy.shape)] if self.fit else []
        fitted = next(iter(sizes), None)
        sizes += [self.live.model.cfg.shape[:2]] if self.live else []
        self.of_heads = self.fit is None or self.fit.origin.recipe.site == "z"
        """False if the fit's "heads" are slices of a wider activation."""
        self.pointers = self.fit.look.heads if self.fit and self.fit.look and self.of_heads and not transfer else []
        """The heads of this model that the fit found to point at named objects, best first."""
        shows = [*SHOWN[:1] * bool(self.fit), *["effect"] * bool(self.live)]
        shows += ["pointing"] * bool(self.live or self.pointers)
        shows += [*["steering"] * bool(self.live and self.of_heads), *SHOWN[1:]] if self.fit else []
        attending = [*["pointing"] * bool(self.pointers), "head", "all"]
        choices = {"photo": self.photos, "method": self.methods, "show": shows, "attending": attending}
        self.limits = Limits(choices, max(sizes), fitted)

    def _suits(self, method: Method) -> bool:
        tiles = getattr(method.decoders[0], "replaces_photo", False)
        return not tiles or (self.live is not None and has_tiles_to_add(self.live.path))

    def defaults(self) -> dict[str, Any]:
        """Where the controls start."""
        start = {name: next(iter(each)) for name, each in self.limits.choices.items() if each}
        start |= _ABOUT_THE_SAMPLE if start.get("photo") == "coffee" else {"prompt": "Describe the image."}
        if self.fit:
            setting, best = self.fit.setting, ((self.live and self.pointers) or self.fit.object.top_heads(1))[0]
            return start | {"alpha": setting.alpha, "beta": setting.beta, "top_k": setting.top_k, "head": best}
        return start | {"attending": "all"}

    def offer(self, given: Any) -> str:
        """Add a method to the list, and give its name there. One that was changed gets a new name."""
        for name in (given, given.strip().lower()) if isinstance(given, str) else ():
            if name in self.methods:
                return name
        (method,), _ = resolve([given if isinstance(given, str | Method) else Method("hooks", given)], self.fit, seed=0)
        method = method.transferred() if self.transfer else method
        if is_cross_fitted(method):
            raise InputError("a yes-bias for one question needs a fit that tuned it on this model")
        name = _unused(method.name, self.methods if isinstance(given, str) else {*self.methods, *names()})
        self.methods[name], self.origins[name] = method, given
        return name

    def dials(self, controls: Any) -> Dials | None:
        """The sliders and the switched heads, if the chosen method has any. `controls` may be a `Reading`."""
        if self.fit is None or controls.method not in ADJUSTABLE:
            return None
        return Dials(self.fit, controls.method, controls.alpha, controls.beta, controls.top_k, controls.switched)

    def method(self, controls: Any) -> Method:
        """The method that the controls stand for."""
        if (dials := self.dials(controls)) is None:
            return self.methods[controls.method]
        return dials.method().transferred() if self.transfer else dials.method()

    def add_photo(self, photo: Upload) -> str:
        if self.live is None:
            raise InputError("photos can be explored only with a model")
        self.photos[name := _unused(photo.name, self.photos)] = photo
        return name

    def image(self, name: str) -> Any:
        """A photo, upright."""
        return photo.open() if isinstance(photo := self.photos[name], Upload) else open_image(photo)


def _unused(name: str, taken: Container[str]) -> str:
    return next(each for number in count(1) if (each := f"{name} {number}" if number > 1 else name) not in taken)


def named_photos(photos: Any) -> dict[str, ImageLike]:
    """What `photos=` stands for, by name. The first is opened, so that a wrong path is reported where it is given."""
    named: dict[str, ImageLike]
    photos = sample_photos() if photos is None else photos
    if isinstance(photos, str | os.PathLike) and Path(photos).is_dir():
        named = {str(path.relative_to(photos)): path for path in images_in(photos)}
    elif isinstance(photos, Mapping):
        named = {str(name): getattr(photo, "image", photo) for name, photo in photos.items()}
    else:
        images = [getattr(each, "image", each) for each in (photos if isinstance(photos, list | tuple) else [photos])]
        named = {
            f"{number}. {Path(image).name if isinstance(image, str | os.PathLike) else 'image'}": image
            for number, image in enumerate(images, 1)
        }
    if not named:
        raise InputError("there are no photos to explore; give an image, or a list or a folder that has some")
    open_image(next(iter(named.values())))
    return named
