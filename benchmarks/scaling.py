"""Time and memory at ten times the photos, and of refusing input that is over a limit.

python benchmarks/scaling.py DATA [--photos 4]
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

from common import SMOLVLM, clock, hardware, peak_memory
from PIL import Image

from ictlens import ICT, HookedLVLM, InputError, build_questions, evaluate, load_coco

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("data", type=Path)
parser.add_argument("--photos", type=int, default=4)
arguments = parser.parse_args()


def measured(title, work):
    with peak_memory() as peak:
        start = clock()
        outcome = work()
        seconds = clock() - start
    print(f"{title:34}{seconds:9.3f} s {peak[0]:6.0f} MB  {outcome if isinstance(outcome, str) else ''}", flush=True)
    return seconds


def refusal(prompt, image):
    try:
        model(prompt, image=image)
    except InputError as error:
        return str(error)
    raise SystemExit("it was not refused")


print(hardware())
model = HookedLVLM.from_pretrained(SMOLVLM, tiling=False)
with tempfile.TemporaryDirectory() as folder:
    Image.new("1", (30_000, 30_000)).save(huge := Path(folder, "huge.png"))
    measured("a 30,000 x 30,000 image", partial(refusal, "Why?", huge))
measured("a prompt of a million tokens", partial(refusal, "word " * 1_000_000, None))
measured("the longest that is tokenised", partial(refusal, "a " * 8 * model.cfg.n_ctx, None))

coco = load_coco(arguments.data / "coco/instances.json", arguments.data / "coco/images")
alike = [photo for photo in coco if len(photo.objects) == 2]  # so that every photo is the same work
jobs = {
    "evaluate": lambda photos: evaluate(model, build_questions(photos), progress=False),
    "fit": lambda photos: ICT.fit(model, photos, progress=False),
}
jobs["fit"](alike[-3:])  # warm up
for name, job in jobs.items():
    counts = (arguments.photos, 10 * arguments.photos)
    few, many = (measured(f"{name}, {count} photos", partial(job, alike[:count])) for count in counts)
    print(f"{name}: {many / few:.1f} times as long")
