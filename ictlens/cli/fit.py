"""`ictlens fit`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from ictlens.cli.options import (
    Device,
    Dtype,
    Exclude,
    Limit,
    Model,
    Pad,
    Seed,
    SteeringFile,
    Tiling,
    check_out,
    load_model,
)
from ictlens.core.errors import InputError
lazy from ictlens.core.files import resumable
lazy from ictlens.core.image_files import images_in
lazy from ictlens.data.boxes import CocoBoxes
lazy from ictlens.data.coco import load_coco
lazy from ictlens.data.photos import Photo, pick
lazy from ictlens.methods.ict.fit import ICT
lazy from ictlens.tasks.pope import load_pope, photos_of
lazy from ictlens.tasks.question_files import without_images_of


def fit(
    model: Model,
    images: Annotated[Path, Option(help="A folder of photos.")],
    out: SteeringFile,
    questions: Annotated[Path | None, Option(help="A POPE file: take the photos and objects that it names.")] = None,
    boxes: Annotated[Path | None, Option(help="A COCO instances file with the objects' boxes.")] = None,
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
    dtype: Dtype = None,
    device: Device = None,
    seed: Seed = 0,
) -> None:
    """Find the heads and their shifts, and tune the strength. The same command resumes an interrupted fit."""
    if boxes and detector:
        raise InputError("give --boxes or --detector, not both")
    check_out(out, questions, boxes, *exclude or [])
    if questions:
        photos = photos_of(load_pope(questions, images))
    else:
        photos = load_coco(boxes, images) if boxes else [Photo(image) for image in images_in(images)]
    photos = pick(without_images_of(exclude or [], photos), limit, seed)
    finder = CocoBoxes(boxes) if boxes and questions else detector

    hooked = load_model(model, dtype, device, tiling, pad)
    options: dict[str, Any] = {"recipe": recipe, "grid": grid, "positions": positions, "prompt": prompt}
    with resumable(out) as checkpoint:
        ict = ICT.fit(hooked, photos, detector=finder, holdout=holdout, seed=seed, checkpoint=checkpoint, **options)
        ict.save(out)
    print(f"{ict}\nWrote {out}.")
