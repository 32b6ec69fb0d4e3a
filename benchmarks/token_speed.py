"""Milliseconds per generated token in `ask` and `evaluate`, against the matrix products in it.

python benchmarks/token_speed.py [--model NAME] [--tokens 48] [--rounds 5] [--cpu-time]

The products are every linear layer of the decoder and the vocabulary projection, each run once on one row, on the
faster of `torch.mm` and oneDNN. The time of the first token, which includes the photo, is left out.
"""

import argparse
import statistics
import time
from itertools import pairwise

import torch
from PIL import Image

from ictlens import HookedLVLM, Stepwise
from ictlens.core.answers import Task
from ictlens.engine.scene import Scene
from ictlens.engine.watching import WATCHER
from ictlens.models.private import onednn_linear

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
parser.add_argument("--tokens", type=int, default=48)
parser.add_argument("--rounds", type=int, default=5)
parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
options = parser.parse_args()
clock = time.process_time if options.cpu_time else time.perf_counter

model = HookedLVLM.from_pretrained(options.model, device="cpu", tiling=False)
scene = Scene(model.shared_prefix(), Image.effect_mandelbrot((640, 480), (-2, -1, 1, 1), 50), seed=0)
scene.path.vocabulary.ends = frozenset()  # so that every reply has its full length
linears = [each for each in model.parts.decoder.modules() if isinstance(each, torch.nn.Linear)]
linears.append(model.hf_model.get_output_embeddings())
operands = [(torch.randn(1, each.in_features), each.weight.detach()) for each in linears]


def median_gap(times):
    return 1e3 * statistics.median(after - before for before, after in pairwise(times))


def token():
    times = []
    with WATCHER.set(lambda *_: times.append(clock())):
        Stepwise()(scene, ["Describe the image."], [None], Task(options.tokens))
    return median_gap(times)


@torch.no_grad()
def products(multiply, operands):
    times = [clock()]
    for _ in range(options.tokens // 4):
        for each in operands:
            multiply(*each)
        times.append(clock())
    return median_gap(times)


kernels = [(torch.mm, [(row, weight.T) for row, weight in operands])]
kernels += [(onednn_linear, operands)] * torch.backends.mkldnn.is_available()
rounds = [(token(), [products(*each) for each in kernels]) for _ in range(options.rounds)]
ratios = sorted(ours / min(floors) for ours, floors in rounds)
floors = [statistics.median(each) for each in zip(*(floors for _, floors in rounds), strict=True)]
print(f"a token: {statistics.median(ours for ours, _ in rounds):.1f} ms on {torch.get_num_threads()} threads")
print(f"its matrix products: {min(floors):.1f} ms (by kernel: {', '.join(f'{each:.1f}' for each in floors)})")
print(f"ratio: {statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})")
