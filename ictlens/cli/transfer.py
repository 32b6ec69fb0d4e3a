"""`ictlens transfer`."""

import gc
from pathlib import Path
from typing import Annotated

from typer import Option

import ictlens
from ictlens.cli.options import (
    FITTED_ON,
    Device,
    Dtype,
    Exclude,
    Limit,
    Model,
    Pad,
    Seed,
    Steering,
    SteeringFile,
    Tiling,
    check_out,
    load_model,
)
lazy from ictlens.core.image_files import images_in
lazy from ictlens.data.photos import pick
lazy from ictlens.tasks.question_files import without_images_of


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
    dtype: Dtype = None,
    device: Device = None,
    seed: Seed = 0,
) -> None:
    """Carry steering to a model of another shape, through a map learned on shared photos."""
    check_out(out, steering, *exclude or [])
    ict = ictlens.ICT.load(steering)
    photos = pick(without_images_of(exclude or [], map(ictlens.Photo, images_in(images))), limit, seed)
    hooked = load_model(source or ict.model.name, dtype, device, None, None)
    before = ictlens.head_outputs(hooked, photos, steering=ict)
    del hooked  # so that the two models never share the memory
    gc.collect()
    carried = ictlens.transfer(ict, before, ictlens.head_outputs(load_model(model, dtype, device, tiling, pad), photos))
    carried.save(out)
    print(f"{carried}\nWrote {out}. `ictlens eval` scores it beside a random shift.")
