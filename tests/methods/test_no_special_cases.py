"""Outside methods/, ICT and ict-plus are methods like any other."""

import ast
import re
from pathlib import Path

import ictlens

NAMED = re.compile(r"(?<![\w-])(ict|plus)\b", re.IGNORECASE)


def conditions(tree):
    for node in ast.walk(tree):
        yield from getattr(node, "ifs", ())
        yield from (
            getattr(node, part) for part in ("test", "subject", "pattern", "guard") if getattr(node, part, None)
        )
        if isinstance(node, ast.Compare) or ast.unparse(getattr(node, "func", ast.Pass())) in (
            "isinstance",
            "issubclass",
        ):
            yield node


def special_cases(source):
    return {text for text in map(ast.unparse, conditions(ast.parse(source))) if NAMED.search(text)}


def test_the_search_finds_each_kind_of_condition():
    lines = [
        "a if fit.plus else b",
        "isinstance(x, ICT)",
        "name == 'ict-plus'",
        "[x for x in y if ict]",
        "if ictlens: 1",
    ]
    assert [bool(special_cases(line)) for line in lines] == [True, True, True, True, False]


def test_no_condition_outside_methods_names_ict_or_plus():
    root = Path(ictlens.__file__).parent
    files = [file for file in root.rglob("*.py") if not file.is_relative_to(root / "methods")]
    assert not {(file.name, text) for file in files for text in special_cases(file.read_text(encoding="utf-8"))}
