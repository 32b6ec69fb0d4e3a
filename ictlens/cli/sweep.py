"""`ictlens sweep`."""

from contextlib import suppress
from typing import Annotated, Any

from typer import Option

import ictlens
from ictlens.cli.options import (
    Device,
    Dtype,
    Images,
    Limit,
    MaxPixels,
    Model,
    OptionalSteering,
    Pad,
    Prompt,
    Protocol,
    Quantize,
    Questions,
    ResultsFolder,
    Tiling,
    Transfer,
    load_fit,
    load_model,
    load_question_files,
    numbers,
)
from ictlens.core.errors import InputError
lazy from ictlens.evaluation.folder_files import check_results_folder
lazy from ictlens.methods.choosing import swept
lazy from ictlens.tasks.base import by_benchmark
lazy from ictlens.viz.report import SWEEP_PAGE, write_sweep


def _value(text: str) -> Any:
    """A number, True or False if the text spells one, and else the text."""
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return {"true": True, "false": False}.get(text.strip().lower(), text.strip())


def sweep(
    model: Model,
    out: ResultsFolder,
    steering: OptionalSteering = None,
    method: Annotated[str | None, Option(help="A name or my_file.py:name. Default: ict.")] = None,
    setting: Annotated[list[str] | None, Option("--set", help="NAME=1,2,3: values to try. May be repeated.")] = None,
    questions: Questions = None,
    images: Images = None,
    alpha: Annotated[list[str] | None, Option(help="Numbers, with commas. Default: scaled to the model.")] = None,
    beta: Annotated[list[str] | None, Option(help="Each is tried with each alpha. Default: equal to alpha.")] = None,
    top_k: Annotated[list[str] | None, Option(help="Numbers of heads. Default: 1/32 to 1/4 of them.")] = None,
    prompt: Prompt = None,
    protocol: Protocol = "disjoint",
    transfer: Transfer = False,
    limit: Limit = None,
    tiling: Tiling = None,
    pad: Pad = None,
    max_pixels: MaxPixels = None,
    dtype: Dtype = None,
    quantize: Quantize = None,
    device: Device = None,
) -> None:
    """Score every setting of a method, such as ICT's alpha x beta x K, and draw the curves."""
    items = load_question_files(questions, images)
    given = {"alpha": (alpha, float), "beta": (beta, float), "top_k": (top_k, int)}
    grid = {name: numbers(texts, kind, f"--{name.replace('_', '-')}") for name, (texts, kind) in given.items() if texts}
    for name, _, values in (each.partition("=") for each in setting or []):
        if not values:
            raise InputError(f"--set takes NAME=1,2,3, not {name!r}")
        grid[name.strip()] = list(map(_value, values.split(",")))
    fit = load_fit(steering, tiling, pad, transfer, max_pixels) if steering else None
    names = ["plain", "yes-bias", *(each.name for each in swept(method, fit, grid, seed=0)[0])]
    check_results_folder(out, by_benchmark(items), methods=names, inputs=[steering])
    SWEEP_PAGE.check(out / "sweep.html")
    options: dict[str, Any] = {"prompt": prompt, "protocol": protocol, "transfer": transfer, "limit": limit}
    hooked = load_model(model, dtype, device, tiling, pad, max_pixels, quantize)
    ictlens.sweep(hooked, items, method, steering=fit, grid=grid, out=out, **options)
    results = ictlens.Results.load(out)  # with the settings of earlier runs
    write_sweep(out / "sweep.html", results)
    print(f"{results}\nWrote {out / 'results.json'} and {out / 'sweep.html'}.")
