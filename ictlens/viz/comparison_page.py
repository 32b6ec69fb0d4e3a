"""A comparison of models as a page."""

import os
from pathlib import Path
from typing import Any

from ictlens import viz
from ictlens.core.page import page_kind, write_page
from ictlens.core.tables import Table
from ictlens.evaluation.comparison import Comparison

COMPARISON = page_kind("a comparison page", "Shift vectors of .*")

_MATCHES = 10


def write_comparison(out: str | os.PathLike[str], comparison: Comparison) -> None:
    """Write the page for what `compare` returned. `out` must be a new file, or an earlier comparison."""
    COMPARISON.check(Path(out))
    pairs: list[dict[str, Any]] = []
    for index, pair in enumerate(comparison.pairs):
        pairs.append({"measures": pair.table(), "heatmap": None})
        if pair.cka is not None:
            rows = [[str(first), str(second), f"{value:.3f}"] for first, second, value in pair.matches[:_MATCHES]]
            pairs[-1]["heatmap"] = viz.cka_heatmap(comparison, pair=index)
            pairs[-1]["closest"] = Table("The closest pairs of heads", [*pair.names, "CKA"], rows)
    figures = [viz.depth_curves(comparison), viz.shift_map(comparison), viz.shift_map(comparison, method="pca")]
    title = f"Shift vectors of {' and '.join(comparison.fits)}"
    write_page(Path(out), COMPARISON, "comparison.html", title=title, pairs=pairs, figures=figures)
