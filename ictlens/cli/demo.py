"""`ictlens demo`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from ictlens.cli.options import Model, load_model
lazy from ictlens.workflows.demo import check_demo_folder, run_demo


def demo(
    out: Annotated[Path, Option(help="The folder to write to.")] = Path("ictlens-demo"),
    model: Model = "HuggingFaceTB/SmolVLM-256M-Instruct",
) -> None:
    """Steer an answer about a built-in photo, and write a page on how that works and whether it helps."""
    check_demo_folder(out)
    print(f"Loading {model}, which is downloaded on first use.", flush=True)
    shown = run_demo(load_model(model, None, None, False, None), out)
    print(f"\n{shown}\n\nOpen {out / 'index.html'} in a browser.")
