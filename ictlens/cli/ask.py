"""`ictlens ask`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import ictlens
from ictlens.cli.options import (
    FITTED_ON,
    Device,
    Dtype,
    MaxPixels,
    OptionalSteering,
    Pad,
    Quantize,
    Tiling,
    Transfer,
    load_fit,
    load_model,
)
from ictlens.core.errors import InputError
lazy from ictlens.core.images import open_image
lazy from ictlens.methods.choosing import resolve


def ask(
    image: Annotated[Path, Argument(help="A photo.")],
    question: Annotated[str, Argument(help="A question about it, or a request for a description.")],
    steering: OptionalSteering = None,
    model: Annotated[str | None, Option(help=f"A hub id or a folder. {FITTED_ON}")] = None,
    method: Annotated[str | None, Option(help="Any that eval takes. Default: the best that the steering has.")] = None,
    max_new_tokens: Annotated[int, Option(min=1, help="The longest reply.")] = 128,
    transfer: Transfer = False,
    tiling: Tiling = None,
    pad: Pad = None,
    max_pixels: MaxPixels = None,
    dtype: Dtype = None,
    quantize: Quantize = None,
    device: Device = None,
) -> None:
    """Print the plain and the steered answer, with the confidence in a yes or no and in each object named."""
    photo, fit = open_image(image), load_fit(steering, tiling, pad, transfer, max_pixels) if steering else None
    if not (fit or method) or not (name := model or (fit and fit.model.name)):
        raise InputError("give --steering, or --model and --method")
    chosen = resolve([method], fit, seed=0)[0][0] if method else None
    hooked = load_model(name, dtype, device, tiling, pad, max_pixels, quantize)
    options: dict[str, Any] = {"method": chosen, "transfer": transfer, "max_new_tokens": max_new_tokens}
    print(ictlens.ask(hooked, question, image=photo, steering=fit, **options))
