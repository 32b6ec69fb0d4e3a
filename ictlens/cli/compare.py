"""`ictlens compare`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

import ictlens
from ictlens.cli.options import PageFile, Seed
lazy from ictlens.viz.comparison_page import COMPARISON


def compare(
    steering: Annotated[list[Path], Argument(help="Two or more steering files, or names of shipped ones.")],
    out: PageFile = Path("comparison.html"),
    seed: Seed = 0,
) -> None:
    """Compare models' shift vectors, each measure beside its null. No model is loaded."""
    COMPARISON.check(out, steering)
    comparison = ictlens.compare(*steering, seed=seed)
    print(comparison, flush=True)
    ictlens.write_comparison(out, comparison)
    print(f"Open {out} in a browser.")
