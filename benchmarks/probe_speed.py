"""Time the batched probes against LinearSVC on all cores, and compare their accuracies on real activations.

python benchmarks/probe_speed.py INSTANCES.json IMAGES/ [--limit 100] [--keep DIR]
"""

import argparse
import tempfile
from pathlib import Path

import torch
from common import SMOLVLM, hardware, in_memory, race
from peers import linear_svc

from ictlens import HookedLVLM, Recipe, load_coco, train_probes
from ictlens.data.photos import pick
from ictlens.methods.ict.pairs import gather, pairs_of
from ictlens.methods.ict.split import split

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("instances")
parser.add_argument("images")
parser.add_argument("--model", default=SMOLVLM)
parser.add_argument("--limit", type=int, default=100)
parser.add_argument("--keep", type=Path, help="a folder that keeps the activations for the next run")
arguments = parser.parse_args()


def compare(title, trusted, untrusted, groups):
    gaps = []

    def same(first, second):
        gaps.append(float((first - second).abs().max()))
        return gaps[-1] < 0.02

    race(
        f"{title}, {trusted[0, ..., 0].numel()} heads x {2 * len(trusted)} rows x {trusted.shape[-1]}",
        {"LinearSVC, all cores": lambda _: linear_svc(trusted, untrusted, groups)},
        {"ictlens": lambda _: train_probes(trusted.to(device), untrusted.to(device), groups=groups).accuracy},
        rounds=3,
        same=same,
        count=False,
    )
    print(f"  accuracies differ by at most {max(gaps):.4f}")


print(hardware())
model = HookedLVLM.from_pretrained(arguments.model, tiling=False)
device = model.cfg.device
photos = pick(load_coco(arguments.instances, arguments.images), arguments.limit, 0)
subjects = split(photos, detector=None, recipe=Recipe(), holdout=0, prompt="yes-no", seed=0, progress=True).subjects
with tempfile.TemporaryDirectory() as spare:
    store = gather(
        model.shared_prefix(), subjects, arguments.keep or Path(spare), recipe=Recipe(), seed=0, progress=True
    )
    for name in ("image", "object"):
        pairs = pairs_of(store, name, subjects)
        real = [in_memory(side) for side in (pairs.trusted, pairs.untrusted)]
        compare(f"{name} level", *real, [image.digest for image in pairs.images])

generator = torch.Generator().manual_seed(0)
trusted, untrusted = torch.randn(2, 1500, 32, 32, 128, generator=generator)
trusted += 0.3 * torch.rand(32, 32, 1, generator=generator)
compare("white noise with an offset", trusted, untrusted, None)
# Two real heads side by side make one of LLaVA's width. Each further row is a blend of two real ones.
real = torch.stack(real).flatten(2, 3)
heads = torch.randint(real.shape[2], (32, 32, 2), generator=generator)
for row in range(1500):
    first, second = real[:, torch.randint(real.shape[1], (2,), generator=generator)].unbind(1)
    blend = first.lerp(second, torch.rand(1, generator=generator))
    trusted[row], untrusted[row] = blend[:, heads].flatten(3) + 0.3 * real.std(1)[:, heads].flatten(3) * torch.randn(
        2, 32, 32, 128, generator=generator
    )
compare("blends of real activations", trusted, untrusted, None)
