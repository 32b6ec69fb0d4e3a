"""Time yes/no evaluation against batched transformers, on the same photos in one run.

python benchmarks/pope_speed.py QUESTIONS.json IMAGES/ [--steering S] [--rounds 3] [--photos 2]
"""

import argparse
from collections import defaultdict

import torch
from common import SMOLVLM, hardware, race, report

from ictlens import ICT, HookedLVLM, evaluate, load_pope
from ictlens.benchmarks.yesno import parse_answer
from ictlens.images import open_image

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("questions")
parser.add_argument("images")
parser.add_argument("--model", default=SMOLVLM)
parser.add_argument("--steering", help="also time the six methods together")
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--photos", type=int, default=2, help="per round; each round takes new ones")
arguments = parser.parse_args()

model = HookedLVLM.from_pretrained(arguments.model, tiling=False)
by_image = defaultdict(list)
for question in load_pope(arguments.questions, arguments.images):
    by_image[question.image].append(question)
groups = list(by_image.values())


def batch(number, per_photo):
    chosen = groups[number * arguments.photos : (number + 1) * arguments.photos]
    return [group[:per_photo] for group in chosen]


@torch.no_grad()
def peer(photos):
    """One padded batch per photo and a single new token, which is the least that transformers can do."""
    said = []
    for group in photos:
        texts = [model.prompter.chat(question.prompt("yes-no"), 1) for question in group]
        inputs = model.prompter.process(texts, [[open_image(group[0].image)]] * len(group))
        tokens = model.hf_model.generate(
            **inputs.placed(model.cfg.device, model.cfg.dtype), max_new_tokens=1, do_sample=False
        )
        said += map(parse_answer, model.tokenizer.batch_decode(tokens[:, -1:]))
    return said


def ours(photos, onednn=True, **options):
    torch.backends.mkldnn.enabled = onednn
    results = evaluate(model, photos, progress=False, **options)
    torch.backends.mkldnn.enabled = True
    return [parse_answer(text) for text in results.answers[photos[0][0].benchmark, "plain"].values()]


print(hardware())
peer([groups[-1][:1]]), ours([groups[-1]])  # warm up
for per_photo in (6, 1):
    jobs = {
        "transformers, batched": lambda number, n=per_photo: peer(batch(number, n)),
        "ictlens": lambda number, n=per_photo: ours(batch(number, n)),
        "ictlens, oneDNN off": lambda number, n=per_photo: ours(batch(number, n), onednn=False),
    }
    if arguments.steering:
        options = {"steering": ICT.load(arguments.steering), "protocol": "paper"}
        jobs["ictlens, six methods"] = lambda number, n=per_photo, options=options: ours(batch(number, n), **options)
    seconds, outputs = race(jobs, arguments.rounds)
    if any(output != outputs["transformers, batched"] for output in outputs.values()):
        raise SystemExit(f"the answers differ: {outputs}")
    report(f"{per_photo} questions on each of {arguments.photos} photos; the answers are equal", seconds)
