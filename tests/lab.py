"""A real JupyterLab on this machine, with one notebook open."""

import ast
import json
import os
import secrets
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import partial

import nbformat

KERNEL = "jupyterapp.shell.currentWidget.sessionContext.session.kernel"


def _in_kernel(tab, code="", value="None"):
    """Run code as a cell would, and give the JSON value of an expression."""
    request = {"code": code, "user_expressions": {"it": f"__import__('json').dumps({value})"}}
    reply = tab.evaluate(f"async request => (await {KERNEL}.requestExecute(request).done).content", request)
    found = reply.get("user_expressions", {}).get("it", reply)
    assert reply["status"] == found["status"] == "ok", found
    return json.loads(ast.literal_eval(found["data"]["text/plain"]))


@contextmanager
def running(tab, folder, code):
    """Opens a notebook of one cell in the browser's `tab`, and runs it. Gives a function that runs more code."""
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
            yield partial(_in_kernel, tab)
        finally:
            server.terminate()
