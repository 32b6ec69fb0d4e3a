"""`ictlens transfer`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from ictlens.cli.options import (
    FITTED_ON,
    Device,
    Dtype,
    Exclude,
    Limit,
    MaxPixels,
    Model,
    Pad,
    Quantize,
    Seed,
    Steering,
    SteeringFile,
    Tiling,
    load_model,
)
lazy from ictlens.workflows.fit import transfer_to_file


def transfer(
    steering: Steering,
    model: Model,
    images: Annotated[Path, Option(help="A folder of photos to learn the map on. They need no labels.")],
    out: SteeringFile,
    source: Annotated[str | None, Option(help=f"The model to carry the shifts from. {FITTED_ON}")] = None,
    exclude: Exclude = None,
    limit: Limit = None,
    tiling: Tiling = None,
    pad: Pad = None,
    max_pixels: MaxPixels = None,
    dtype: Dtype = None,
    quantize: Quantize = None,
    device: Device = None,
    seed: Seed = 0,
) -> None:
    """Carry steering to a model of another shape, through a map learned on shared photos."""
    carried = transfer_to_file(
        lambda fitted_on: load_model(source or fitted_on, dtype, device, None, None, None, quantize),
        lambda: load_model(model, dtype, device, tiling, pad, max_pixels, quantize),
        steering,
        images,
        out,
        exclude=exclude or [],
        limit=limit,
        seed=seed,
    )
    print(f"{carried}\nWrote {out}. `ictlens eval` scores it beside a random shift.")
