"""The explorer's front end, as one script and one style sheet."""

import re
from pathlib import Path

PAGE = Path(__file__).with_name("page")
_MODULES = ("dom", "link", "asking", "photo", "heads", "panel", "explorer")  # each imports only from those before it


def script() -> str:
    """The modules joined, since a widget's script cannot import its neighbours."""
    joined = "\n".join((PAGE / f"{name}.js").read_text(encoding="utf-8") for name in _MODULES)
    return re.sub(r"^import .*\n", "", joined, flags=re.MULTILINE)


def style() -> str:
    return (PAGE / "explorer.css").read_text(encoding="utf-8")
