"""Which of a benchmark's questions are asked."""

from collections.abc import Mapping
from pathlib import Path

from ictlens.core.errors import InputError
from ictlens.core.photo_ids import ImageId, PhotoSet
from ictlens.data.photos import identify
from ictlens.tasks.base import Item

FLATTERED = "kept, which flatters the result"


def select(
    benchmarks: Mapping[str, list[Item]], seen: PhotoSet, disjoint: bool, limit: int | None
) -> tuple[dict[str, list[Item]], dict[Path, ImageId], dict[str, list[str]]]:
    """The items to ask, their checked images, and each benchmark's notes on what was left out."""
    ids: dict[Path, ImageId] = {}
    selected, notes = {}, {}
    for name, items in benchmarks.items():
        kept, overlap = set[Path](), set[Path]()
        if limit is None:
            ids |= identify(item for item in items if item.image not in ids)
        for item in items:
            if len(kept) == limit:
                break
            if item.image not in ids:
                ids |= identify([item])
            if item.image not in kept and item.image not in overlap and ids[item.image] in seen:
                overlap.add(item.image)
            if not (disjoint and item.image in overlap):
                kept.add(item.image)
        if not kept:
            raise InputError(
                f"{name}: the steering was fitted or tuned on all {len(overlap)} of its photos, so none is left to "
                f"test on; fit on other photos, or pass protocol='paper' (--protocol paper)"
            )
        notes[name] = [overlap_note(name, len(overlap), left_out=disjoint)] if overlap else []
        selected[name] = [item for item in items if item.image in kept]
    return selected, ids, notes


def overlap_note(benchmark: str, count: int, *, left_out: bool) -> str:
    """The note under a table that says how many fitted photos were left out, or kept."""
    fate = "left out" if left_out else FLATTERED
    return f"{benchmark}: {count} photos that the steering was fitted or tuned on were {fate}."
