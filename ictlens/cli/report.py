"""`ictlens report`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import ictlens
from ictlens.cli.options import OptionalSteering, PageFile


def report(
    steering: OptionalSteering = None,
    results: Annotated[
        list[Path] | None, Option(help="A folder from `eval` or `sweep`, or its results.json. May be repeated.")
    ] = None,
    images: Annotated[
        list[Path] | None, Option(help="The photos' folder, if they have moved. May be repeated.")
    ] = None,
    out: PageFile = Path("report.html"),
) -> None:
    """Write one HTML file of a fit, of results or of both, which opens with no network and no Python."""
    ictlens.write_report(out, steering, *results or [], images=images)
    print(f"Open {out} in a browser.")
