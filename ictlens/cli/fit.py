"""`ictlens fit`."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from ictlens.cli.options import (
    Device,
    Dtype,
    Exclude,
    Limit,
    MaxPixels,
    Model,
    Pad,
    Quantize,
    Seed,
    SteeringFile,
    Tiling,
    load_model,
)
lazy from ictlens.workflows.fit import fit_to_file


def fit(
    model: Model,
    images: Annotated[Path, Option(help="A folder of photos.")],
    out: SteeringFile,
    questions: Annotated[Path | None, Option(help="A POPE file: take the photos and objects that it names.")] = None,
    boxes: Annotated[Path | None, Option(help="A COCO instances file with the objects' boxes.")] = None,
    boxes_on: Annotated[
        str | None,
        Option(help="upright or stored: what boxes lie on where EXIF turns a photo and its size cannot tell."),
    ] = None,
    detector: Annotated[
        str | None, Option(help="A hub id, folder or .pth. Default without --boxes: Grounding DINO.")
    ] = None,
    exclude: Exclude = None,
    limit: Limit = None,
    recipe: Annotated[str, Option(help="paper, or released for what the authors' code does.")] = "paper",
    grid: Annotated[str, Option(help="The settings to try: scaled to this model, or the paper's.")] = "scaled",
    positions: Annotated[str, Option(help="Steer at the last prompt token and on, or at all.")] = "last",
    prompt: Annotated[str, Option(help="After a question: yes-no, llava, vcd, ict-release or none.")] = "yes-no",
    holdout: Annotated[float, Option(help="The share of photos that is held back for tuning.")] = 0.25,
    tiling: Tiling = None,
    pad: Pad = None,
    max_pixels: MaxPixels = None,
    dtype: Dtype = None,
    quantize: Quantize = None,
    device: Device = None,
    seed: Seed = 0,
) -> None:
    """Find the heads and their shifts, and tune the strength. The same command resumes an interrupted fit."""
    ict = fit_to_file(
        partial(load_model, model, dtype, device, tiling, pad, max_pixels, quantize),
        images,
        out,
        questions=questions,
        boxes=boxes,
        boxes_on=boxes_on,
        detector=detector,
        exclude=exclude or [],
        limit=limit,
        seed=seed,
        recipe=recipe,
        grid=grid,
        positions=positions,
        prompt=prompt,
        holdout=holdout,
    )
    print(f"{ict}\nWrote {out}.")
