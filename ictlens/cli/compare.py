"""`ictlens compare`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import ictlens
from ictlens.cli.options import PageFile, Seed
lazy from ictlens.core.album import Album
lazy from ictlens.viz.comparison_page import COMPARISON


def compare(
    steering: Annotated[list[Path], Argument(help="Two or more steering files, or names of shipped ones.")],
    images: Annotated[
        list[Path] | None,
        Option(help="The fits' photos, if they were fitted elsewhere or have moved. May be repeated."),
    ] = None,
    out: PageFile = Path("comparison.html"),
    seed: Seed = 0,
) -> None:
    """Find each head's twin in the other models, with each measure beside its null. No model is loaded."""
    COMPARISON.check(out, steering)
    Album(images)  # refuses a missing folder before the work
    comparison = ictlens.compare(*steering, seed=seed)
    print(comparison, flush=True)
    ictlens.write_comparison(out, comparison, images=images)
    print(f"Open {out} in a browser.")
