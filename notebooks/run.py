"""Run notebooks top to bottom, each in a fresh kernel, and save them with still images of their figures.

python notebooks/run.py [--check] [NOTEBOOK ...]

An exercise is three cells: a stub, a check, and a folded solution. After the check has met the stub, the solution
and the check are run too, so a wrong solution fails here. Those extra cells are not saved.
"""

import argparse
import os
import re
import tempfile
import time
from base64 import b64encode
from pathlib import Path

import nbformat
from nbclient import NotebookClient

IMAGES = Path(__file__).parents[1] / "docs" / "images"
SOLUTION = re.compile(r"<details>.*?```python\n(.*?)```", re.DOTALL)


def run(path, *, save):
    notebook = nbformat.read(path, 4)
    written, notebook.cells = notebook.cells, []
    for cell in written:
        notebook.cells.append(cell)
        if cell.cell_type == "markdown" and (solution := SOLUTION.search(cell.source)):
            check = nbformat.v4.new_code_cell(f"{solution[1]}\n{notebook.cells[-2].source}", metadata={"solved": True})
            notebook.cells.append(check)
    with tempfile.TemporaryDirectory() as folder:
        options = {"record_timing": False, "store_widget_state": False, "resources": {"metadata": {"path": folder}}}
        NotebookClient(notebook, timeout=1800, **options).execute()
    for cell in notebook.cells:
        if cell.metadata.get("solved") and "Right." not in "".join(each.get("text", "") for each in cell.outputs):
            raise SystemExit(f"{path}: a check did not accept its solution:\n{cell.source}")
    notebook.cells = written
    for number, cell in enumerate((cell for cell in written if cell.cell_type == "code"), 1):
        # Progress bars and live widgets mean nothing in a saved notebook.
        cell.outputs = [
            each
            for each in cell.outputs
            if each.get("name") != "stderr" and "widget" not in str([*each.get("data", ())])
        ]
        for each in (cell, *cell.outputs):
            each.update({"execution_count": number} if "execution_count" in each else {})
    for cell in written:
        # A picture of the manual's is copied in, since Jupyter cannot show a file from outside its own folder.
        if names := re.findall(r"\(attachment:(.+?)\)", cell.source):
            cell.attachments = {name: {"image/png": b64encode((IMAGES / name).read_bytes()).decode()} for name in names}
    if save:
        nbformat.write(notebook, path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("notebooks", nargs="*", type=Path, default=sorted(Path(__file__).parent.glob("*.ipynb")))
    parser.add_argument("--check", action="store_true", help="run them, but leave the files as they are")
    arguments = parser.parse_args()
    if not arguments.check:
        os.environ["PLOTLY_RENDERER"] = "png"
        os.environ["IPYTHONDIR"] = profile = tempfile.mkdtemp()
        startup = Path(profile, "profile_default", "startup")
        startup.mkdir(parents=True)
        (startup / "stills.py").write_text("__import__('plotly.io').io.renderers['png'].width = 950")
    for each in arguments.notebooks:
        start = time.perf_counter()
        run(each, save=not arguments.check)
        print(f"{each.name}: {time.perf_counter() - start:.0f} s", flush=True)
