"""Compare steering at the last token with steering at all positions, on a fit's own held-back photos.

python benchmarks/positions.py STEERING.safetensors INSTANCES.json IMAGES/
"""

import sys

from ictlens import ICT, HookedLVLM, Method, build_questions, evaluate, load_coco

steering, instances, images = sys.argv[1:]
ict = ICT.load(steering)
by_name = {photo.image.name: photo for photo in load_coco(instances, images)}
held_back = [by_name[image.name] for image in ict.origin.tuning_images]
questions = build_questions(held_back, sampling="balanced", seed=ict.origin.seed)
fewest = ict.image.head_counts[:2]
methods = [
    Method(
        f"{positions},alpha={each.alpha:g},top_k={each.top_k}",
        ict.shift(each.alpha, top_k=each.top_k, positions=positions),
    )
    for positions in ("last", "all")
    for each in sorted(ict.grid(), key=lambda each: (each.top_k, each.alpha))
    if each.top_k in fewest
]
model = HookedLVLM.from_pretrained(ict.model.name)
print(
    evaluate(
        model,
        questions,
        methods=["plain", "yes-bias", *methods],
        steering=ict,
        protocol="paper",
        controls=False,
        max_new_tokens=1,
    )
)
