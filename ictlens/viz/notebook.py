"""Figures that outlast a notebook's export to HTML.

Plotly gives a notebook only JSON, which an extension of JupyterLab draws and an export drops. So HTML goes with it.
The HTML needs plotly's script, of 5 MB, which only one output of a kernel carries.
"""

import base64
import hashlib
import json
import sys
from functools import cache
from typing import Any
from uuid import uuid4

import plotly.graph_objects as go
import plotly.io
from plotly.offline import get_plotlyjs, get_plotlyjs_version

from ictlens.core.templating import render

_JSON = "application/vnd.plotly.v1+json"
_JSON_ONLY = ("plotly_mimetype", "jupyterlab", "vscode", "nteract")  # plotly's renderers


class _Script:
    """Which cell's output carries plotly's script."""

    def __init__(self) -> None:
        self._carrier: tuple[str | None, int] | None = None

    def is_needed(self, shell: Any) -> bool:
        """True for a kernel's first figure, and again once its cell is rerun, which clears its output."""
        cell, run = shell.get_parent().get("metadata", {}).get("cellId"), shell.execution_count
        if self._carrier and (cell is None or cell != self._carrier[0] or run == self._carrier[1]):
            return False
        self._carrier = cell, run
        return True


_SCRIPT = _Script()


@cache
def _published() -> dict[str, str]:
    """The attributes of a script element that fetches this very script from plotly, and runs no other."""
    digest = base64.b64encode(hashlib.sha256(get_plotlyjs().encode()).digest()).decode()
    source = f"https://cdn.plot.ly/plotly-{get_plotlyjs_version()}.min.js"
    return {"src": source, "integrity": f"sha256-{digest}", "crossOrigin": "anonymous"}


class Figure(go.Figure):
    """A plotly figure. A renderer or an option that the user chose is left to plotly."""

    def show(self, *arguments: Any, **options: Any) -> None:
        if arguments or options or not self._shown_with_html():
            super().show(*arguments, **options)

    def _ipython_display_(self) -> None:
        if not (plotly.io.renderers.render_on_display and self._shown_with_html()):
            super()._ipython_display_()

    def _shown_with_html(self) -> bool:
        shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
        if shell is None or not hasattr(shell, "kernel") or plotly.io.renderers.default not in _JSON_ONLY:
            return False
        config = {"showSendToCloud": False, "displaylogo": False, "responsive": True}
        drawn = json.loads(self.to_json()) | {
            "config": config | plotly.io.renderers[plotly.io.renderers.default].config
        }
        values = {"id": f"plot-{uuid4()}", "carries": _SCRIPT.is_needed(shell), "published": _published()}
        shell.display_pub.publish({_JSON: drawn, "text/html": render("notebook_figure.html", drawn=drawn, **values)})
        return True
