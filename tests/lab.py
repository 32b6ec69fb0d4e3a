"""A real JupyterLab on this machine, with one notebook open."""

import json
import os
import secrets
import subprocess
import sys
import time
from contextlib import contextmanager

import nbformat


@contextmanager
def running(tab, folder, code):
    """Opens a notebook of one cell in the browser's `tab`, and runs it."""
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(
        nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)], metadata=kernel), folder / "a.ipynb"
    )
    private = {f"JUPYTER_{name}_DIR": str(folder / name) for name in ("CONFIG", "DATA", "RUNTIME")}
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", "--expose-app-in-browser"]
    offline = ["--LabApp.news_url=None", "--LabApp.extension_manager=readonly"]
    offline += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    command, token = [sys.executable, "-m", "jupyterlab", *options, *offline], secrets.token_hex()
    with subprocess.Popen(command, cwd=folder, env={**os.environ, **private, "JUPYTER_TOKEN": token}) as server:
        try:
            while not any((folder / "RUNTIME").glob("jpserver-*.html")):  # written after the file that is read next
                assert server.poll() is None, "JupyterLab did not start"
                time.sleep(0.1)
            url = json.loads(next((folder / "RUNTIME").glob("jpserver-*.json")).read_text())["url"]
            tab.set_default_timeout(180_000)
            tab.goto(f"{url}lab/tree/a.ipynb?token={token}")
            tab.wait_for_function(
                "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
            )
            tab.evaluate("void jupyterapp.commands.execute('notebook:run-all-cells')")
            yield
        finally:
            server.terminate()
