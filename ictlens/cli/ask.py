"""`ictlens ask`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import ictlens
from ictlens.cli.options import FITTED_ON, Device, Dtype, Steering, load_model
lazy from ictlens.core.images import open_image


def ask(
    image: Annotated[Path, Argument(help="A photo.")],
    question: Annotated[str, Argument(help="A question about it, or a request for a description.")],
    steering: Steering,
    model: Annotated[str | None, Option(help=f"A hub id or a folder. {FITTED_ON}")] = None,
    method: Annotated[str | None, Option(help="ict-plus (the default, if the steering has it) or ict.")] = None,
    max_new_tokens: Annotated[int, Option(min=1, help="The longest reply.")] = 128,
    dtype: Dtype = None,
    device: Device = None,
) -> None:
    """Print the plain and the steered answer, with the confidence in a yes or no and in each object named."""
    photo, ict = open_image(image), ictlens.ICT.load(steering)
    hooked = load_model(model or ict.model.name, dtype, device, None, None)
    print(ictlens.ask(hooked, question, image=photo, steering=ict, method=method, max_new_tokens=max_new_tokens))
