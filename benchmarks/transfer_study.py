"""Add a transferred shift, and a random one of its size, to the results in a folder of remake_shipped.sh.

python benchmarks/transfer_study.py WORK IMAGES/
"""

import sys
from pathlib import Path

import torch

from ictlens import ICT, HookedLVLM, Method, evaluate, load_pope

work, images = map(Path, sys.argv[1:])
own, carried = (ICT.load(work / f"{name}.safetensors") for name in ("steering", "carried"))
shift, paired = carried.shift(), carried.object.shift.any(-1)
cosines = torch.cosine_similarity(carried.object.shift, own.object.shift, dim=-1)[paired]
print(f"Mean cosine of the {len(cosines)} carried object-level shifts with the model's own: {cosines.mean():.2f}")
methods = ["plain", "yes-bias", Method("transfer", shift), Method("transfer-random", shift.randomised(), control=True)]
questions = [load_pope(work / f"{name}.jsonl", images) for name in ("balanced", "adversarial")]
print(
    evaluate(
        HookedLVLM.from_pretrained(own.model.name),
        questions,
        methods=methods,
        steering=own,
        controls=False,
        out=work / "results",
    )
)
