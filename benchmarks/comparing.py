"""Remake the tables and pictures of docs/comparing.md from the shipped fits. No model is loaded.

python benchmarks/comparing.py [results] [forms]

`results` compares the two fits, and needs Chromium. `forms` reduces their profiles to other forms, and finds how often
each form gives a head the same twin on two disjoint halves of the photos.
"""

import re
import sys
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import normalize

from ictlens import ICT, compare, viz
from ictlens.analysis.twins import orders, profile_vectors
from ictlens.core.shipped import SHIPPED
from ictlens.core.tables import Table
from ictlens.evaluation.responses import Shared
from ictlens.methods.ict.profiles import Profiles, shared_out

DOCS = Path(__file__).parents[1] / "docs"
SPLITS = 10


def packed(bits):
    def form(x):  # [head, level, photo, axis]
        kept = Profiles.of_layer(x.flatten(0, 1).transpose(0, 1), [None] * x.shape[2], bits).values()
        return kept[:, 0].transpose(0, 1).unflatten(0, x.shape[:2]).contiguous()

    return form


FORMS = {
    "as stored": lambda x: x,
    "only the image level": lambda x: x[:, :1],
    "only the object level": lambda x: x[:, 1:],
    "the response's length": lambda x: x.norm(dim=-1, keepdim=True),
    "its projection on the shift": lambda x: (x * x.mean(2, keepdim=True)).sum(-1, keepdim=True),
    "its direction": lambda x: normalize(x, dim=-1),
    "8 random projections": lambda x: x @ torch.randn(x.shape[-1], 8, generator=torch.Generator().manual_seed(0)),
    "8 main axes, each scaled to one variance": lambda x: torch.linalg.svd(x - x.mean(2, keepdim=True), False).U[
        ..., :8
    ],
    "1 main axis, 8 bits": packed([8]),
    **{f"{len(bits := shared_out(n, 64))} main axes, {n} bits": packed(bits) for n in (8, 32)},
}


def same_twin(a, b, split, shuffle):
    first, second = (profile_vectors(a, half) @ profile_vectors(b, shuffle[half]).T for half in split.chunk(2))
    return float(torch.cat([first.argmax(side) == second.argmax(side) for side in (0, 1)]).float().mean())


def forms():
    shared, rows = Shared.by(list(map(ICT.load, SHIPPED))), []
    n = len(shared.photos)
    for name, form in FORMS.items():
        a, b = map(form, shared.responses)
        draws = zip(orders(n, 100, SPLITS), orders(n, 101, SPLITS), strict=True)
        found = [[same_twin(a, b, split, each) for each in (torch.arange(n), shuffle)] for split, shuffle in draws]
        means, errors = 100 * np.mean(found, 0), 100 * np.std(found, 0, ddof=1) / SPLITS**0.5
        rows.append([name, *(f"{mean:.1f} ± {error:.1f}" for mean, error in zip(means, errors, strict=True))])
    return Table(f"{n} photos, {SPLITS} splits", ["form", "same twin, %", "with shuffled photos, %"], rows)


def results():
    comparison = compare(*SHIPPED)
    viz.head_map(comparison).write_image(DOCS / "images" / "head-map.png", width=950)
    viz.shift_map(comparison).write_image(DOCS / "images" / "shifts.png", width=950)
    return comparison.pairs[0].table()


if __name__ == "__main__":
    for part in sys.argv[1:] or ("results", "forms"):
        print(table := {"results": results, "forms": forms}[part](), flush=True)
        page, old = DOCS / "comparing.md", rf"\*\*.*\*\*\n\n\| {table.header[0]} \|.*(?:\n\|.*)+"
        text, count = re.subn(old, table.markdown(), page.read_text(encoding="utf-8"))
        assert count == 1, f"{page} has no such table"
        page.write_text(text, encoding="utf-8")
