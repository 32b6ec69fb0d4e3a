"""Score ict-plus and look-again on the photos that a fit held back, which leaves the test photos unused.

python benchmarks/held_back.py STEERING DATA WORK

Neither the probes nor the pointing heads learned from these photos. The yes-bias and the weights of the two looks did.
"""

import sys
from pathlib import Path

from ictlens import ICT, HookedLVLM, build_questions, evaluate, load_coco

ict, data, work = ICT.load(sys.argv[1]), Path(sys.argv[2]), Path(sys.argv[3])
by_name = {photo.image.name: photo for photo in load_coco(data / "coco/instances.json", data / "coco/images")}
held, fitted = ([by_name[each.name] for each in ids] for ids in (ict.origin.tuning_images, ict.origin.fit_images))
images = {photo.image for photo in held}
questions = [
    [question for question in build_questions(held + fitted, sampling=sampling) if question.image in images]
    for sampling in ("balanced", "adversarial")
]
methods = ["plain", "yes-bias", "ict-plus", "look-again", "ict-plus+look-again"]
model = HookedLVLM.from_pretrained(ict.model.name, dtype="float32")
print(evaluate(model, questions, methods=methods, steering=ict, protocol="paper", controls=False, out=work))
