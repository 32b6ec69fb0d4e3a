"""A comparison of models as a page."""

import os
from pathlib import Path
from typing import Any

from ictlens import viz
from ictlens.analysis.twins import DRAWS
from ictlens.core.album import Album, Folders
from ictlens.core.page import page_kind, write_page
from ictlens.core.photo_ids import ImageId
from ictlens.core.tables import Table
from ictlens.core.whereabouts import recorded_folders
from ictlens.evaluation.comparison import Comparison
from ictlens.evaluation.similarity import Similarity

COMPARISON = page_kind("a comparison page", "(?:Heads|Shift vectors) of .*")

_SUREST = 10
_SIDE = 220  # of a photo, in pixels


def write_comparison(out: str | os.PathLike[str], comparison: Comparison, *, images: Folders = None) -> None:
    """Write the page for what `compare` returned, on which a click on a head shows its twins.

    Args:
        out: A new file, or an earlier comparison.
        comparison: What `compare` returned.
        images: A folder of the fits' photos, or several, if they were fitted on another machine or have moved. Photos
            are matched by their bytes, and one that is not found is shown by its name.
    """
    COMPARISON.check(Path(out))
    recorded = [folder for fit in comparison.fits.values() for folder in recorded_folders(fit.origin.fit_images)]
    album, mapped = Album(images, recorded, side=_SIDE), comparison.mapped[0]
    write_page(
        Path(out),
        COMPARISON,
        "comparison.html",
        title=f"Heads of {' and '.join(comparison.fits)}",
        comparison=comparison,
        head_map=viz.head_map(comparison) if mapped else None,
        shift_maps={"t-SNE": viz.shift_map(comparison), "PCA": viz.shift_map(comparison, method="pca")},
        twins=_twins(comparison, album) if mapped else None,
        pairs=[
            {"pair": pair, "surest": _surest(pair), "heatmap": viz.cka_heatmap(comparison, pair=index)}
            if pair.cka is not None
            else {"pair": pair, "heatmap": None}
            for index, pair in enumerate(comparison.pairs)
        ],
        depth_curves=viz.depth_curves(comparison),
    )


def _surest(pair: Similarity) -> Table:
    twins = sorted(pair.twins[pair.names[0]].items(), key=lambda item: (-(item[1].sure or 0), -item[1].cka))
    rows = [
        [
            str(head),
            str(twin.head),
            f"{twin.cka:.2f}",
            "" if twin.sure is None else f"{twin.sure * 2 * DRAWS:.0f} of {2 * DRAWS}",
        ]
        for head, twin in twins[:_SUREST]
    ]
    return Table(f"The surest twins of the heads of {pair.names[0]}", ["head", "twin", "CKA", "halves"], rows)


def _twins(comparison: Comparison, album: Album) -> dict[str, Any]:
    """What templates/twins.js needs. Models, heads and photos are given by number, so the page holds a photo once."""
    names, numbers = list(comparison.fits), dict[ImageId, int]()
    grids = [fit.image.accuracy.shape for fit in comparison.fits.values()]
    twins: list[list[list[dict[str, Any]]]] = [[[] for _ in range(grid.numel())] for grid in grids]
    for pair in comparison.pairs:
        sure = pair.measures.get("sure")
        for own, other in (map(names.index, both) for both in (pair.names, pair.names[::-1])):
            for head, twin in pair.twins[names[own]].items():
                twins[own][head.layer * grids[own][1] + head.head].append(
                    {
                        "model": other,
                        "head": twin.head.layer * grids[other][1] + twin.head.head,
                        "cka": round(twin.cka, 2),
                        "chance": round(twin.chance, 2),
                        "beatsChance": twin.cka > twin.chance,
                        "sure": twin.sure,
                        "sureByChance": sure and round((sure.null_low + sure.null_high) / 2, 3),
                        "photos": [
                            [numbers.setdefault(photo, len(numbers)), round(first, 2), round(second, 2)]
                            for photo, first, second in twin.photos
                        ],
                    }
                )
    found = {photo: album.thumbnail(photo.name, photo.digest) for photo in numbers}
    return {
        "models": [{"name": name, "nHeads": grid[1]} for name, grid in zip(names, grids, strict=True)],
        "twins": twins,
        "nHalves": 2 * DRAWS,
        "photos": [{"name": photo.name, "source": small and small.source} for photo, small in found.items()],
    }
