"""`ictlens demo`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from ictlens.cli.options import Model, load_model
lazy from ictlens.workflows.demo import CAVEAT, check_demo_folder, run_demo


def demo(
    out: Annotated[Path, Option(help="The folder to write to.")] = Path("ictlens-demo"),
    model: Model = "HuggingFaceTB/SmolVLM-256M-Instruct",
) -> None:
    """Run the whole job on a few built-in photos, and write an HTML page."""
    check_demo_folder(out)
    print(f"Loading {model}, which is downloaded on first use.", flush=True)
    hooked = load_model(model, None, None, False, None)
    ict, results = run_demo(hooked, out)
    print(f"{ict}\n\n{results}\n\n{CAVEAT}\nOpen {out / 'index.html'} in a browser.")
