"""`ictlens ask`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import ictlens
from ictlens.cli.options import FITTED_ON, Device, Dtype, OptionalSteering, Transfer, load_model
from ictlens.core.errors import InputError
lazy from ictlens.core.images import open_image


def ask(
    image: Annotated[Path, Argument(help="A photo.")],
    question: Annotated[str, Argument(help="A question about it, or a request for a description.")],
    steering: OptionalSteering = None,
    model: Annotated[str | None, Option(help=f"A hub id or a folder. {FITTED_ON}")] = None,
    method: Annotated[
        str | None, Option(help="Any that eval takes. Default: ict-plus if the steering has it, else ict.")
    ] = None,
    max_new_tokens: Annotated[int, Option(min=1, help="The longest reply.")] = 128,
    transfer: Transfer = False,
    dtype: Dtype = None,
    device: Device = None,
) -> None:
    """Print the plain and the steered answer, with the confidence in a yes or no and in each object named."""
    photo, fit = open_image(image), ictlens.ICT.load(steering) if steering else None
    if not (name := model or (fit and fit.model.name)):
        raise InputError("give --steering, or --model and --method")
    hooked = load_model(name, dtype, device, None, None)
    options: dict[str, Any] = {"method": method, "transfer": transfer, "max_new_tokens": max_new_tokens}
    print(ictlens.ask(hooked, question, image=photo, steering=fit, **options))
