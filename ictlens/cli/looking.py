"""Commands that look at fits: `ask`, `compare`, `report` and `transfer`."""

import gc
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import ictlens
from ictlens.cli.options import Device, Dtype, Limit, Model, Pad, Seed, Steering, Tiling, check_out, load_model
lazy from ictlens.core.image_files import images_in
lazy from ictlens.core.images import open_image
lazy from ictlens.data.photos import pick
lazy from ictlens.tasks.question_files import without_images_of

_FITTED_ON = "Default: the model that the steering was fitted on."


def ask(
    image: Annotated[Path, Argument(help="A photo.")],
    question: Annotated[str, Argument(help="A question about it, or a request for a description.")],
    steering: Steering,
    model: Annotated[str | None, Option(help=f"A hub id or a folder. {_FITTED_ON}")] = None,
    method: Annotated[str | None, Option(help="ict-plus (the default, if the steering has it) or ict.")] = None,
    max_new_tokens: Annotated[int, Option(min=1, help="The longest reply.")] = 128,
    dtype: Dtype = None,
    device: Device = None,
) -> None:
    """Print the plain and the steered answer, with the confidence in a yes or no and in each object named."""
    photo, ict = open_image(image), ictlens.ICT.load(steering)
    hooked = load_model(model or ict.model.name, dtype, device, None, None)
    print(ictlens.ask(hooked, question, image=photo, steering=ict, method=method, max_new_tokens=max_new_tokens))


def compare(
    steering: Annotated[list[Path], Argument(help="Two or more steering files, or names of shipped ones.")],
    out: Annotated[Path, Option(help="The HTML file to write.")] = Path("comparison.html"),
    seed: Seed = 0,
) -> None:
    """Compare models' shift vectors, each measure beside its null. No model is loaded."""
    check_out(out, *steering)
    comparison = ictlens.compare(*steering, seed=seed)
    print(comparison, flush=True)
    ictlens.write_comparison(out, comparison)
    print(f"Open {out} in a browser.")


def report(
    steering: Steering,
    results: Annotated[list[Path] | None, Option(help="A folder from `eval` or `sweep`. May be repeated.")] = None,
    out: Annotated[Path, Option(help="The HTML file to write.")] = Path("report.html"),
) -> None:
    """Write one HTML file of a fit and its results, which opens with no network and no Python."""
    check_out(out, steering, *(folder / "results.json" for folder in results or []))
    ictlens.write_report(out, steering, *results or [])
    print(f"Open {out} in a browser.")


def transfer(
    steering: Steering,
    model: Model,
    images: Annotated[Path, Option(help="A folder of photos to learn the map on. They need no labels.")],
    out: Annotated[Path, Option(help="The steering file to write.")],
    source: Annotated[str | None, Option(help=f"The model to carry the shifts from. {_FITTED_ON}")] = None,
    exclude: Annotated[list[Path] | None, Option(help="Leave out the photos that this question file names.")] = None,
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
