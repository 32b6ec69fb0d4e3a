"""The explorer: one session and one front end, shown as a widget or by a server on this machine."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

lazy from ictlens.core.images import ImageLike
lazy from ictlens.methods.ict.fit import ICT
lazy from ictlens.methods.method import Method
lazy from ictlens.models.hooked import HookedLVLM
lazy from ictlens.viz.explorer.session import Session
lazy from ictlens.viz.explorer.subject import Subject
lazy from ictlens.viz.explorer.widget import Explorer


def explore(
    ict: ICT | str | os.PathLike[str] | None = None,
    model: HookedLVLM | None = None,
    *,
    photos: ImageLike | Sequence[Any] | Mapping[str, Any] = None,
    prompt: str | None = None,
    methods: Sequence[str | Method] = (),
    max_new_tokens: int = 128,
    transfer: bool = False,
) -> Explorer:
    """A widget to ask a model about a photo, set any method beside it, and see which heads look where.

    Args:
        ict: A fit, a steering file, or a shipped name such as `smolvlm-256m`. It brings the probes and the sliders.
        model: The model that it was fitted on. Without one, only the fit's heads can be explored.
        photos: What to choose from: an image, a folder, a list, or a dict by name. By default, the sample photos.
            More can be uploaded in the widget.
        prompt: The prompt to begin with. By default it asks for a description, or about the first sample photo.
        methods: Names and `Method`s to list before ictlens's own. The first is chosen.
        max_new_tokens: The longest reply. One that is cut says so, and can be continued.
        transfer: Allow another model of the same shape. Images are then prepared as that model prepares them.
    """
    subject = Subject(ict, model, photos, methods, transfer=transfer)
    return Explorer(Session(subject, {"prompt": prompt, "max_new_tokens": max_new_tokens}))
