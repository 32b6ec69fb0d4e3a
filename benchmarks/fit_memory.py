"""Peak memory of a fit with the paper's shape: 1,500 pairs a level, of 32 layers x 32 heads x 128.

PYTHONPATH=tests python benchmarks/fit_memory.py [PHOTOS]

The model has random weights and LLaVA-7B's heads on a narrow residual stream, so it is quick and stores as much.
"""

import inspect
import resource
import sys
import tempfile
from pathlib import Path

import psutil
import tiny
from common import clock
from conftest import picture

from ictlens import ICT, HookedLVLM, Photo
from ictlens.methods.plus import prompts

CLASSES = ("cat", "dog", "cup", "kite", "boat", "bird")
count = int(sys.argv[1]) if sys.argv[1:] else 500
heads = {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 1, "head_dim": 128}
tiny.WORDS += inspect.getsource(prompts) + " ".join(CLASSES)  # or the fit's prompts would take a token per letter
model = HookedLVLM(*tiny.randomise(*tiny.llava(**heads)))
with tempfile.TemporaryDirectory() as folder:
    photos = []
    for number in range(count + 8):
        picture(number, (32, 32)).save(file := Path(folder, f"{number}.png"))
        names = [CLASSES[(number + step) % len(CLASSES)] for step in range(3)]
        objects = {name: [(8 * at, 4, 8 * at + 12, 28)] for at, name in enumerate(names)}
        photos.append(Photo(file, objects, checked=CLASSES))
    before, start = psutil.Process().memory_info().rss, clock()
    ict = ICT.fit(model, photos, holdout=8 / len(photos), grid=[(1, 32)])
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
print(f"{ict.image.n_pairs} and {ict.object.n_pairs} pairs of {model.id.shape}, ict-plus: {ict.plus is not None}")
print(f"{(peak - before) / 1e9:.2f} GB at the peak beside the model, mapped files included; {clock() - start:.0f} s")
