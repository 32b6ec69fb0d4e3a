"""The head explorer, a widget for JupyterLab, VS Code and Colab."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ictlens.core.errors import InputError
from ictlens.core.image_files import images_in
from ictlens.core.images import ImageLike
from ictlens.data.samples import sample_photos
from ictlens.methods.ict.fit import ICT
from ictlens.viz.explorer.widget import Explorer
lazy from ictlens.models.hooked import HookedLVLM
lazy from ictlens.viz.explorer.live import Live


def explore(
    ict: ICT | str | os.PathLike[str],
    model: HookedLVLM | None = None,
    *,
    photos: ImageLike | Sequence[Any] | Mapping[str, Any] = None,
    prompt: str = "Is there a spoon in the image? Please answer yes or no.",
    transfer: bool = False,
) -> Explorer:
    """A widget to click through a fit's heads; with its model, also to steer by hand and watch the answer.

    Args:
        ict: A fit, a steering file, or a shipped name such as `smolvlm-256m`.
        model: The model that it was fitted on.
        photos: What to choose from: an image, a folder, a list, or a dict by name. By default, the sample photos.
            More can be uploaded in the widget.
        prompt: The prompt to begin with.
        transfer: Allow another model of the same shape. Images are then prepared as that model prepares them.
    """
    ict = ICT.given(ict)
    if model is None:
        if photos is not None:
            raise InputError("photos can be explored only with a model")
        return Explorer(ict, transfer=transfer)
    return Explorer(
        ict,
        Live(model, ict, transfer=transfer),
        _named(sample_photos() if photos is None else photos),
        prompt,
        transfer,
    )


def _named(photos: Any) -> dict[str, ImageLike]:
    if isinstance(photos, str | os.PathLike) and Path(photos).is_dir():
        return {str(path.relative_to(photos)): path for path in images_in(photos)}
    if isinstance(photos, Mapping):
        named = {str(name): getattr(photo, "image", photo) for name, photo in photos.items()}
    else:
        images = [getattr(each, "image", each) for each in (photos if isinstance(photos, list | tuple) else [photos])]
        named = {
            f"{number}. {Path(image).name if isinstance(image, str | os.PathLike) else 'image'}": image
            for number, image in enumerate(images, 1)
        }
    if not named:
        raise InputError("the list of photos is empty")
    return named
