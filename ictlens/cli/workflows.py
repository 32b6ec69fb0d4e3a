"""Commands that run a whole workflow."""

from pathlib import Path
from typing import Annotated

from typer import Option

from ictlens.cli.options import Device, Dtype, Limit, Model, Pad, Seed, Tiling, load_model
lazy from ictlens.core.files import check_writable
lazy from ictlens.data.fetch import PARTS, fetch
lazy from ictlens.workflows.demo import CAVEAT, run_demo
lazy from ictlens.workflows.reproduction.plan import Plan
lazy from ictlens.workflows.reproduction.run import reproduce as run_experiments
lazy from ictlens.workflows.sample_data import write_samples


def demo(
    out: Annotated[Path, Option(help="The folder to write to.")] = Path("ictlens-demo"),
    model: Model = "HuggingFaceTB/SmolVLM-256M-Instruct",
) -> None:
    """Run the whole job on a few built-in photos, and write an HTML page."""
    check_writable(out / "index.html")
    print(f"Loading {model}, which is downloaded on first use.", flush=True)
    hooked = load_model(model, None, None, False, None)
    ict, results = run_demo(hooked, out)
    print(f"{ict}\n\n{results}\n\n{CAVEAT}\nOpen {out / 'index.html'} in a browser.")


def data(
    out: Annotated[Path, Option(help="The folder to fill.")] = Path("data"),
    only: Annotated[list[str] | None, Option(help="pope, gqa or fit. May be repeated. Default: all three.")] = None,
    gqa: Annotated[str, Option(help="Where GQA's photos are: a hub copy, or a folder of yours.")] = "lmms-lab/GQA",
    fit_photos: Annotated[int, Option(min=4, help="How many annotated COCO photos to fetch for fitting.")] = 700,
    samples: Annotated[
        bool, Option("--samples", help="Fetch nothing: use the nine sample photos, for a trial.")
    ] = False,
) -> None:
    """Fetch POPE's questions and photos, and other COCO photos to fit on. The same command resumes."""
    print("\n".join(write_samples(out) if samples else fetch(out, parts=only or PARTS, gqa=gqa, fit_photos=fit_photos)))


def reproduce(
    model: Model,
    data: Annotated[Path, Option(help="The folder that `ictlens data` filled.")] = Path("data"),
    out: Annotated[Path, Option(help="The folder to write to. The same command resumes from it.")] = Path(
        "reproduction"
    ),
    mme: Annotated[str | None, Option(help="MME's folder or hub copy. Default: DATA/mme, if it is there.")] = None,
    detector: Annotated[str | None, Option(help="For the paper's protocol. Default: Grounding DINO.")] = None,
    transfer_from: Annotated[Path | None, Option(help="Another model's steering, for Table 3.")] = None,
    limit: Limit = None,
    dry_run: Annotated[bool, Option("--dry-run", help="List what is needed and missing, and stop.")] = False,
    tiling: Tiling = None,
    pad: Pad = None,
    dtype: Dtype = None,
    device: Device = None,
    seed: Seed = 0,
) -> None:
    """Run the paper's experiments under its protocol and under ours, beside its figures."""
    plan = Plan(data, mme, detector or Plan.detector, transfer_from)
    if dry_run:
        print(plan.checklist(model))
        return
    plan.require()
    hooked = load_model(model, dtype, device, tiling, pad)
    print("\n\n".join(map(str, run_experiments(hooked, plan, out, limit=limit, seed=seed))))
    print(f"\nOpen {out / 'index.html'} in a browser.")
