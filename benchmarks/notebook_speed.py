"""Time a heatmap, and weigh the figures that a notebook stores.

python benchmarks/notebook_speed.py
"""

import json
import statistics
import time

import torch
from common import SMOLVLM, hardware

import ictlens
from ictlens import viz
from ictlens.analysis.probes import ProbeScores


def summary(seconds):
    return f"{statistics.median(seconds):.3f} s ({min(seconds):.3f} to {max(seconds):.3f})"


print(hardware())
scores, seconds = ProbeScores(*torch.rand(2, 32, 32)), []
for _ in range(6):
    start = time.perf_counter()
    viz.head_heatmap(scores, top_k=32)
    seconds.append(time.perf_counter() - start)
print(f"a 32 x 32 heatmap: {seconds[0]:.3f} s the first time, then {summary(seconds[1:])}")

ict, model = ictlens.ICT.load("smolvlm-256m"), ictlens.HookedLVLM.from_pretrained(SMOLVLM, tiling=False)
photo, prompt = ictlens.sample_photos()["coffee"], "Is there a spoon in the image?"
figures = [
    *(viz.head_heatmap(ict, show=show) for show in ("accuracy", "shift", "agreement")),
    viz.head_activations(ict, (16, 7)),
    viz.noised_views(model, photo.image, boxes=photo.objects["spoon"]),
    viz.attention_on_image(model, prompt, image=photo.image, head=(16, 7)),
    viz.image_attention(model, prompt, image=photo.image, steering=ict),
    viz.logit_lens(model, prompt, image=photo.image),
    viz.marked_caption("A cup and a fork.", truth=photo.objects, image=photo.image),
    viz.shift_map(ictlens.compare(ict, "smolvlm-500m"), method="pca"),
]
size = sum(len(json.dumps(json.loads(figure.to_json()), indent=1)) for figure in figures)
print(f"{len(figures)} figures, as a notebook stores them: {size / 1e6:.2f} MB")
