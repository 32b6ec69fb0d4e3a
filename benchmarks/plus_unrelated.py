"""Count the replies to unrelated prompts that ict-plus and a second look change.

python benchmarks/plus_unrelated.py STEERING INSTANCES.json IMAGES/ [--photos 48]
"""

import argparse
from collections import Counter

import torch

from ictlens import ICT, HookedLVLM, evaluate, load_coco
from ictlens.tasks.base import Item

# None of these is among the wordings that ict-plus learns from.
PROMPTS = {
    "colour": (
        "Which colour would you call the {name}?",
        "Tell me the dominant shade in this photograph.",
        "Is the {name} purple? Please answer yes or no.",
        "Does the {name} have a grey colour? Answer yes or no.",
    ),
    "counting": (
        "Give the number of {name}s that you can find.",
        "How many people can you count?",
        "Can you find exactly six {name}s here? Please answer yes or no.",
        "Does the picture show at least three {name}s? Answer yes or no.",
    ),
    "text": (
        "Which letters or digits appear here?",
        "Quote any sign or label in this photograph.",
        'Does the writing here read "exit"? Please answer yes or no.',
        "What brand name is printed on the {name}?",
    ),
}
WITHOUT_IMAGE = ("Is there a {name} in the image? Please answer yes or no.", "What is a {name} used for?")
TOKENS = 16

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("steering")
parser.add_argument("instances")
parser.add_argument("images")
parser.add_argument("--photos", type=int, default=48)
arguments = parser.parse_args()

ict = ICT.load(arguments.steering)
model = HookedLVLM.from_pretrained(ict.model.name, dtype=torch.float32, **ict.origin.preprocessing)
used = {image.name for image in (*ict.origin.fit_images, *ict.origin.tuning_images)}
photos = [photo for photo in load_coco(arguments.instances, arguments.images) if photo.objects]
named = [(photo, next(iter(photo.objects))) for photo in photos if photo.image.name not in used][: arguments.photos]
items = [
    Item(f"{number}.{which}", photo.image, templates[which].format(name=name), benchmark=kind)
    for kind, templates in PROMPTS.items()
    for number, (photo, name) in enumerate(named)
    for which in (number % 2, 2 + number // 2 % 2)
]
methods = ["plain", "ict-plus+look-again"]
answers = evaluate(model, items, methods=methods, steering=ict, controls=False, max_new_tokens=TOKENS).answers
pairs = [(item.benchmark, item.text, *(answers[item.benchmark, each][item.id] for each in methods)) for item in items]

texts = sorted({template.format(name=name) for template in WITHOUT_IMAGE for _, name in named})
plain = model.generate(texts, max_new_tokens=TOKENS)
with model.hooks(ict.plus.hooks()):
    pairs += zip(["no image"] * len(texts), texts, plain, model.generate(texts, max_new_tokens=TOKENS), strict=True)

changed = [pair for pair in pairs if pair[2] != pair[3]]
for kind, count in Counter(pair[0] for pair in pairs).items():
    print(f"{kind}: {sum(pair[0] == kind for pair in changed)} of {count} changed")
print(f"{1 - len(changed) / len(pairs):.1%} of {len(pairs)} replies are unchanged", *changed, sep="\n")
