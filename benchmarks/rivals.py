"""PAI and VISTA on SmolVLM-256M: choose their settings on the shipped fit's photos, then score them on others.

python benchmarks/rivals.py DATA WORK [--tune 20] [--test 40]

The same command resumes from WORK.
"""

import argparse
from pathlib import Path

from common import SMOLVLM

from ictlens import ICT, HookedLVLM, build_questions, evaluate, load_coco, sweep
from ictlens.methods.registry import find

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("data", type=Path)
parser.add_argument("work", type=Path)
parser.add_argument("--tune", type=int, default=20, help="photos to choose the settings on")
parser.add_argument("--test", type=int, default=40, help="photos to report on")
arguments = parser.parse_args()

model, ict = HookedLVLM.from_pretrained(SMOLVLM, tiling=False), ICT.load("smolvlm-256m")
photos = load_coco(arguments.data / "coco/instances.json", arguments.data / "coco/images")
questions = build_questions(photos, sampling="balanced")
held_back = {image.name for image in ict.origin.tuning_images}
tuning = [each for each in questions if each.image.name in held_back]

chosen = []
for name in ("pai", "vista"):
    tried = sweep(model, tuning, name, limit=arguments.tune, out=arguments.work / name)
    best = max((row for row in tried.rows if row.get("swept")), key=lambda row: (row["accuracy"], row["auroc"]))
    settings = {setting: best[setting] for setting in find(name).grid}
    print(f"{tried}\nChosen for {name}: {settings}", flush=True)
    chosen.append(find(name)(settings))
print(evaluate(model, questions, methods=chosen, steering=ict, limit=arguments.test, out=arguments.work / "test"))
