"""`ictlens data`."""

from pathlib import Path
from typing import Annotated

from typer import Option

lazy from ictlens.data.fetch import PARTS, fetch
lazy from ictlens.workflows.sample_data import write_samples


def data(
    out: Annotated[Path, Option(help="The folder to fill.")] = Path("data"),
    only: Annotated[list[str] | None, Option(help="pope, gqa or fit. May be repeated. Default: all three.")] = None,
    gqa: Annotated[
        str, Option(help="Where GQA's photos are: a hub copy, or a folder of yours.")
    ] = "lmms-lab-encoder/GQA",
    fit_photos: Annotated[int, Option(min=4, help="How many annotated COCO photos to fetch for fitting.")] = 700,
    samples: Annotated[
        bool, Option("--samples", help="Fetch nothing: use the nine sample photos, for a trial.")
    ] = False,
) -> None:
    """Fetch POPE with RePOPE's labels, and other COCO photos to fit on. The same command resumes."""
    print("\n".join(write_samples(out) if samples else fetch(out, parts=only or PARTS, gqa=gqa, fit_photos=fit_photos)))
