"""`ictlens sweep`."""

from typing import Annotated, Any

from typer import Option

import ictlens
from ictlens.cli.options import (
    Device,
    Dtype,
    Images,
    Limit,
    Model,
    Prompt,
    Protocol,
    Questions,
    ResultsFolder,
    Steering,
    Transfer,
    load_model,
    load_question_files,
    numbers,
)
lazy from ictlens.evaluation.folder_files import check_results_folder
lazy from ictlens.tasks.base import by_benchmark
lazy from ictlens.viz.report import SWEEP_PAGE, write_sweep


def sweep(
    model: Model,
    steering: Steering,
    out: ResultsFolder,
    questions: Questions = None,
    images: Images = None,
    alpha: Annotated[list[str] | None, Option(help="Numbers, with commas. Default: scaled to the model.")] = None,
    beta: Annotated[list[str] | None, Option(help="Each is tried with each alpha. Default: equal to alpha.")] = None,
    top_k: Annotated[list[str] | None, Option(help="Numbers of heads. Default: 1/32 to 1/4 of them.")] = None,
    prompt: Prompt = None,
    protocol: Protocol = "disjoint",
    transfer: Transfer = False,
    limit: Limit = None,
    dtype: Dtype = None,
    device: Device = None,
) -> None:
    """Score every alpha x beta x K in about one pass, and draw the curves."""
    items = load_question_files(questions, images)
    options: dict[str, Any] = {
        "alphas": numbers(alpha, float, "--alpha"),
        "betas": numbers(beta, float, "--beta"),
        "top_ks": numbers(top_k, int, "--top-k"),
        "prompt": prompt,
        "protocol": protocol,
    }
    check_results_folder(out, by_benchmark(items), methods=["plain", "yes-bias", "alpha=*"], inputs=[steering])
    SWEEP_PAGE.check(out / "sweep.html")
    ict = ictlens.ICT.load(steering)
    results = ictlens.sweep(
        load_model(model, dtype, device, None, None),
        items,
        ict,
        out=out,
        transfer=transfer,
        limit=limit,
        **options,
    )
    write_sweep(out / "sweep.html", results)
    print(f"{results}\nWrote {out / 'results.json'} and {out / 'sweep.html'}.")
