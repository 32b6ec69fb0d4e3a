"""Score SmolVLM-256M's heads by how they point at small objects, on the first 24 COCO photos that have one.

python benchmarks/pointing.py COCO_FOLDER    # holds instances.json and images/
"""

import sys
from dataclasses import replace
from itertools import islice
from pathlib import Path

import torch
from common import SMOLVLM, hardware

from ictlens import HookedLVLM, load_coco, pointing_heads
from ictlens.core.images import Frame
from ictlens.models.geometry import covered

PHOTOS, SMALL, TINY = 24, 0.1, 0.02


def small_objects(photo):
    whole = torch.tensor([[0.0, 0.0, *Frame.of(photo.image).upright_size]])
    return {name: boxes for name, boxes in photo.objects.items() if 0 < covered(whole, boxes) <= SMALL}


def grown(photo):
    """Its small objects, with boxes that take in the whole of every token that they touch."""
    tokens = model.image_token_boxes(photo.image)
    objects = {name: tokens[covered(tokens, boxes) > 0].tolist() for name, boxes in small_objects(photo).items()}
    return replace(photo, objects=objects)


def report(title, photos, **options):
    found = pointing_heads(model, photos, **options, progress=False)
    print(f"\n{title}\n{found}")
    for head in found.top_heads(8):
        (low, high), (least, most) = ([end[head] for end in ends] for ends in (found.interval, found.ratio_interval))
        print(
            f"  {head!s:6} {found.share[head]:.1%} [{low:.1%}, {high:.1%}]"
            f"  {found.ratio[head]:.1f} [{least:.1f}, {most:.1f}] times the area",
            flush=True,
        )


folder = Path(sys.argv[1])
photos = list(islice(filter(small_objects, load_coco(folder / "instances.json", folder / "images")), PHOTOS))
model = HookedLVLM.from_pretrained(SMOLVLM, tiling=False)
print(hardware())
report("small objects", photos, max_area=SMALL)
report("from the last token", photos, max_area=SMALL, at="last")
report("tiny objects", photos, max_area=TINY)
report("boxes grown to whole tokens", list(map(grown, photos)))
