"""ICT's marks on rows of results, and giving them to the rows that versions 0.1 and 0.2 stored."""

from collections.abc import Mapping
from typing import Any

SETTINGS = frozendict({"swept_method": "ict", "swept_over": "alpha,beta,top_k"})
"""Says that a row is one point among ICT's settings."""


def upgraded(row: Mapping[str, Any]) -> Mapping[str, Any]:
    """A stored row, with its marks as a control or as a point of a sweep."""
    if "scorer_version" in row:
        return row
    if row["method"] in ("random-shift", "transfer-random"):
        return {**row, "control": True}
    if not row.keys() >= {"alpha", "beta", "top_k"}:
        return row
    return {**row, **SETTINGS, "swept": True} if str(row["method"]).startswith("alpha=") else {**row, **SETTINGS}
