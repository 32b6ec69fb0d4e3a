"""`ictlens reproduce`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from ictlens.cli.options import Device, Dtype, Limit, MaxPixels, Model, Pad, Quantize, Seed, Tiling, load_model
lazy from ictlens.workflows.reproduction.plan import Plan
lazy from ictlens.workflows.reproduction.run import check_reproduction_folder
lazy from ictlens.workflows.reproduction.run import reproduce as run_experiments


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
    max_pixels: MaxPixels = None,
    dtype: Dtype = None,
    quantize: Quantize = None,
    device: Device = None,
    seed: Seed = 0,
) -> None:
    """Run the paper's experiments under its protocol and under ours, beside its figures."""
    plan = Plan(data, mme, detector or Plan.detector, transfer_from)
    if dry_run:
        print(plan.checklist(model))
        return
    plan.require()
    check_reproduction_folder(plan, out)
    hooked = load_model(model, dtype, device, tiling, pad, max_pixels, quantize)
    print("\n\n".join(map(str, run_experiments(hooked, plan, out, limit=limit, seed=seed))))
    print(f"\nOpen {out / 'index.html'} in a browser.")
