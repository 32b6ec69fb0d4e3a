"""HTML from the Jinja2 templates in ictlens/templates. Every value is escaped, so that text stays text."""

import json
from functools import cache
from html import unescape
from typing import Any

lazy import jinja2
lazy from plotly.offline import get_plotlyjs

_TITLE_HEIGHT, _SUBTITLE_LINE, _LEAST_MARGIN = 90, 17, 10  # pixels


def render(template: str, /, **values: Any) -> str:
    """A template, filled in. A value that it needs and is not given is an error."""
    return _environment().get_template(template).render(values)


def method_in_words(name: str) -> str:
    """What a method does, as plain text; empty for one that ictlens does not know."""
    return unescape(vars(_environment().get_template("words.html").module)["method"](name))


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("ictlens"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["captioned"] = _captioned
    environment.globals["plotly_script"] = lambda: get_plotlyjs()  # so a page with no figure imports no plotly
    return environment


def _captioned(figure: Any) -> dict[str, Any]:
    """A plotly figure as JSON values, with its titles taken out: plotly cannot wrap them, and a browser can."""
    drawn = json.loads(figure.to_json())
    layout = drawn["layout"]
    title = layout.pop("title", {})
    lines = title.get("subtitle", {}).get("text", "").split("<br>")
    if title and (top := layout.get("margin", {}).get("t")) and "height" in layout:
        layout["margin"]["t"] = max(_LEAST_MARGIN, top - _TITLE_HEIGHT - _SUBTITLE_LINE * (len(lines) - 1))
        layout["height"] -= top - layout["margin"]["t"]
    about = layout.get("meta", {}).get("about", unescape(" ".join(lines)))
    return {"title": unescape(title.get("text", "")), "about": about, "drawn": drawn}
