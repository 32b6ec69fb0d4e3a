"""Which form of response profile pairs the two SmolVLMs' heads most steadily?

python benchmarks/profile_forms.py WORK [DATA]

The first run needs DATA, the folder of real test data that docs/contributing.md describes. It reads both models' whole
responses to the shipped fits' photos, and keeps them in WORK. Then the photos are dealt into two halves, and each half
is reduced to a form by itself. A head's twin is the other model's head with the largest CKA.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from common import in_memory

from ictlens import ICT, HookedLVLM, load_coco
from ictlens.analysis.similarity import unit_grams
from ictlens.core.tables import Table
from ictlens.methods.ict.levels import LEVELS
from ictlens.methods.ict.pairs import Subject, gather, pairs_of
from ictlens.methods.ict.profiles import Profiles, shared_out

SPLITS = 6


def collect(size, data, file):
    fit = ICT.load(f"smolvlm-{size}")
    origin, photos = fit.origin, load_coco(data / "coco/instances.json", data / "coco/images")
    named = {photo.image.name: photo for photo in photos}
    subjects = [
        Subject(named[each.name], each, list(named[each.name].objects.items())[: origin.recipe.objects_per_photo], ())
        for each in origin.fit_images
    ]
    path, levels = HookedLVLM.from_pretrained(fit.model.name, tiling=False).shared_prefix(), []
    with TemporaryDirectory() as folder:
        store = gather(path, subjects, Path(folder), recipe=origin.recipe, seed=origin.seed, progress=True)
        for pairs in (pairs_of(store, level, subjects) for level in LEVELS):
            moved = (in_memory(pairs.trusted) - in_memory(pairs.untrusted)).flatten(1, 2)
            means = [moved[[image == each.id for image in pairs.images]].mean(0) for each in subjects]
            levels.append(torch.stack(means).nan_to_num())
    mean = (whole := torch.stack(levels, 1)).mean(0)
    scale = (whole - mean).abs().amax((0, 3), keepdim=True).clamp_min(1e-12) / 127
    file.parent.mkdir(parents=True, exist_ok=True)
    np.savez(file, q=((whole - mean) / scale).round().to(torch.int8), scale=scale, mean=mean)


def responses(size):
    """[photo, level, head, d_head]"""
    if not (file := Path(sys.argv[1], f"profiles-{size}.npz")).exists():
        collect(size, Path(sys.argv[2]), file)
    stored = np.load(file)
    return torch.from_numpy(stored["q"] * stored["scale"] + stored["mean"]).float()


def packed(bits):
    return lambda x: Profiles.of_layer(x.flatten(1, 2), [None] * len(x), bits).values().view(*x.shape[:3], -1)


def sketch(size):
    return lambda x: x @ torch.randn(x.shape[-1], size, generator=torch.Generator().manual_seed(0))


FORMS = {
    "the whole response": lambda x: x,
    "its length": lambda x: x.norm(dim=-1, keepdim=True),
    "its projection on the shift": lambda x: (x * x.mean(0)).sum(-1, keepdim=True),
    "8 random projections": sketch(8),
    "1 main axis, 8 bits": packed([8]),
    "8 main axes, 64 bits": packed([8] * 8),
    **{f"{len(bits := shared_out(n, 64))} main axes, {n} bits": packed(bits) for n in (8, 64)},
}


def similarity(a, b):
    return sum(unit_grams(a[:, level].transpose(0, 1)) @ unit_grams(b[:, level].transpose(0, 1)).T for level in (0, 1))


def same_twin(first, second):
    return torch.cat([first.argmax(side) == second.argmax(side) for side in (0, 1)]).float().mean()


if __name__ == "__main__":
    a, b, rows = responses("256M"), responses("500M"), []
    for name, form in FORMS.items():
        generator, found = torch.Generator().manual_seed(0), []
        for _ in range(SPLITS):
            halves = [(form(a[half]), form(b[half])) for half in torch.randperm(len(a), generator=generator).chunk(2)]
            real = [similarity(x, y) for x, y in halves]
            null = [similarity(x, y[torch.randperm(len(y), generator=generator)]) for x, y in halves]
            found.append([same_twin(*real), same_twin(*null)])
        means, errors = 100 * np.mean(found, 0), 100 * np.std(found, 0, ddof=1) / SPLITS**0.5
        rows.append([name, *(f"{mean:.1f} ± {error:.1f}" for mean, error in zip(means, errors, strict=True))])
    title = f"{len(a)} photos, {SPLITS} splits; in %, ± the standard error over splits"
    print(Table(title, ["form", "same twin", "null"], rows))
