"""Setting a model up for some methods: images are prepared as they were fitted, and other weights are refused."""

from collections.abc import Sequence
from typing import Any

from ictlens.core.provenance import Provenance
from ictlens.methods.choosing import Fit
from ictlens.methods.method import Method
lazy from ictlens.engine.prefix import PrefixPath
lazy from ictlens.models.hooked import HookedLVLM


def provenances(methods: Sequence[Method], steering: Fit | None) -> list[Provenance]:
    """What the fit, if there is one, and each method were made from."""
    return ([steering.provenance] if steering else []) + [method.provenance for method in methods]


def steered_path(
    model: HookedLVLM, methods: Sequence[Method], steering: Fit | None, *, transfer: bool
) -> tuple[PrefixPath, list[Method]]:
    """The model's path, and the methods as they run on it.

    With `transfer`, no weights are refused, and a `tiling`, `pad` or `max_pixels` that the model was loaded with holds.
    """
    # A fit too old to record image sizes was made at the checkpoint's own.
    switches: dict[str, Any] = {"max_pixels": None} if steering else {}
    for each in reversed(provenances(methods, steering)):
        switches |= each.switches
    if transfer:
        switches = {name: value for name, value in switches.items() if getattr(model.prompter, name) is None}
    path = model.shared_prefix(switches)
    if steering and not transfer:
        steering.provenance.require(path.host.provenance, "the steering")
    methods = [method.transferred() if transfer else method for method in methods]
    for method in methods:
        path.canonical(method.shift)
    return path, methods
