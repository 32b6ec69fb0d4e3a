"""Put ict-plus beside harder controls, and test whether its gain is about seeing.

python benchmarks/plus_study.py STEERING INSTANCES.json RESULTS/ IMAGES/ [IMAGES/ ...]

RESULTS is a folder from `ictlens eval --method ict,vcd,ict-plus`, and the first IMAGES holds the fit's photos.
Everything that is learned here is learned on the photos that the steering was fitted on.
"""

import argparse
import random
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import torch
from sklearn.linear_model import LogisticRegression

from ictlens import ICT, HookedLVLM, Question, load_coco
from ictlens.analysis.sparse import sparse_logistic
from ictlens.core.answers import Answer
from ictlens.core.progress import track
from ictlens.core.records import read_records
from ictlens.core.tables import Table
from ictlens.engine.scene import Scene
from ictlens.evaluation.intervals import score
from ictlens.evaluation.results import cell
from ictlens.methods.plus.prompts import lessons
from ictlens.methods.plus.training import Readings, fit_correction
from ictlens.tasks.pope import object_of, with_article
from ictlens.tasks.replies import to_answer
from ictlens.tasks.yesno import label_of

# None of these is among the wordings that ict-plus learns from.
REWORDED = (
    "Can {a} be seen anywhere in this photograph? Answer with yes or no.",
    "I am looking for {a}. Is one shown here? Yes or no?",
    "Did the camera capture {a}? Please answer yes or no.",
    "Would you say that this scene includes {a}? Reply yes or no.",
)
STORED = ("plain", "yes-bias", "ict", "vcd", "ict-plus")
PROBED = ("balanced", "adversarial")

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("steering")
parser.add_argument("instances")
parser.add_argument("results", type=Path)
parser.add_argument("images", type=Path, nargs="+")
arguments = parser.parse_args()

ict = ICT.load(arguments.steering)
model = HookedLVLM.from_pretrained(ict.model.name)
path, prompt = model.shared_prefix(ict.origin.preprocessing), ict.origin.prompt
files = {file.name: file for folder in arguments.images for file in folder.iterdir()}


def read(prefix, texts):
    """Head outputs, the final residual stream (as if it were one head), and margins."""
    z, hidden = prefix.read_with_hidden([path.suffix(text) for text in texts])
    return z.half(), hidden[:, None, None].cpu(), path.margin(hidden)


by_name = {photo.image.name: photo for photo in load_coco(arguments.instances, arguments.images[0])}
plan = lessons([by_name[image.name] for image in ict.origin.fit_images], prompt=prompt, seed=ict.origin.seed)
plan = {image: [lesson for lesson in each if lesson.weight] for image, each in plan.items()}
taught = [lesson for each in plan.values() for lesson in each]
readings = [
    read(Scene(path, image, seed=0).clean, [lesson.text for lesson in plan[image]])
    for image in track([image for image in plan if plan[image]], "Fitting the controls", show=True)
]
z, resid, margin = map(torch.cat, zip(*readings, strict=True))
present, weight = (torch.tensor([getattr(lesson, field) for lesson in taught]) for field in ("present", "weight"))
names = sorted({lesson.name for lesson in taught})


def with_name(margins, asked):
    return torch.cat([margins[:, None], torch.tensor([[name == each for each in names] for name in asked])], 1)


name_bias = LogisticRegression().fit(with_name(margin, [each.name for each in taught]), present, weight / weight.mean())
resid_weights, resid_bias = sparse_logistic(resid, [(0, 0)], present, weight, 10)


def half_of(name):
    return random.Random(name).random() < 0.5


def without(half):
    """ict-plus with a presence probe that never met half of the classes. The gates and the shift stay."""
    kept = weight * torch.tensor([half_of(lesson.name) != half for lesson in taught])
    # Every fit has as much yes as no, which dropping classes would upset.
    kept = kept / torch.where(present, kept[present].sum(), kept[~present].sum())
    kept = [lesson._replace(weight=share) for lesson, share in zip(taught, kept.tolist(), strict=True)]
    weights, bias = ict.plus.weights.clone(), ict.plus.bias.clone()
    weights[..., 0], bias[0] = fit_correction(Readings(kept, z, margin, torch.ones(1)))
    return replace(ict.plus, weights=weights, bias=bias)


halves = [without(False), without(True)]
benchmarks, answers, about = {}, defaultdict(dict), defaultdict(dict)
for folder in sorted((arguments.results / "answers").iterdir()):
    if folder.name in PROBED or folder.name.startswith("coco_pope"):
        rows = read_records(folder / "_questions.jsonl")
        benchmarks[folder.name] = [
            Question(r.get("question_id"), files[r.get("image")], r.get("text"), label_of(r)) for r in rows
        ]
        for method in STORED:
            stored = {row.get("question_id"): to_answer(row) for row in read_records(folder / f"{method}.jsonl")[1:]}
            answers[folder.name][method] = [[stored[question.id] for question in benchmarks[folder.name]]]

photos = sorted({question.image for name in PROBED for question in benchmarks[name]})
other_photo = dict(zip(photos, photos[len(photos) // 2 :] + photos[: len(photos) // 2], strict=True))
VARIANTS = {
    "reworded": lambda q: (
        q.image,
        random.Random(q.image.name + q.text).choice(REWORDED).format(a=with_article(object_of(q))),
    ),
    "photos shuffled": lambda q: (other_photo[q.image], q.prompt(prompt)),
}
for name, questions in benchmarks.items():
    for question in questions:
        about[question.image][question.prompt(prompt)] = object_of(question)
        for image, text in (variant(question) for variant in VARIANTS.values() if name in PROBED):
            about[image][text] = object_of(question)

found = {}
for image in track(about, "Asking", show=True):
    texts, prefix = list(about[image]), Scene(path, image, seed=0).clean
    suffixes, hidden = [path.suffix(text) for text in texts], {}
    for tree, group in prefix.passes(suffixes, [None, ict.plus, *halves]):
        hidden |= zip(group, tree.grow(list(group.values())).hidden, strict=True)
    hidden = torch.stack([hidden[key] for key in sorted(hidden)])
    plain, plus, *left_out = path.margin(hidden).view(4, -1)
    columns = {
        "plain": plain,
        "yes-bias": plain + ict.tuning.yes_bias,
        "ict-plus": plus,
        "bias per name": torch.tensor(name_bias.decision_function(with_name(plain, about[image].values()))),
        "residual probe": hidden[: len(texts)].cpu() @ resid_weights.flatten() + resid_bias,
        "ict-plus, class left out": torch.where(
            torch.tensor(list(map(half_of, about[image].values()))), *left_out[::-1]
        ),
    }
    found |= {
        (method, image, text): v
        for method, each in columns.items()
        for text, v in zip(texts, each.tolist(), strict=True)
    }


def said(method, asked):
    return [[Answer("Yes" if found[method, *each] > 0 else "No", found[method, *each]) for each in asked]]


def show(title, questions, replies):
    rows = score(questions, [question.image.name for question in questions], replies)
    gaps = ("accuracy_vs_yes_bias", "auroc_vs_plain")
    cells = [
        [method, cell(row, "accuracy"), cell(row, "auroc"), *(cell(row, gap, sign="+", interval=True) for gap in gaps)]
        for method, row in rows.items()
    ]
    header = ["method", "accuracy", "AUROC", "accuracy vs yes-bias", "AUROC vs plain"]
    print(
        Table(f"{title}: {len(questions)} questions on {rows['plain']['images']} photos", header, cells).markdown(),
        end="\n\n",
    )


for name, questions in benchmarks.items():
    asked = [(question.image, question.prompt(prompt)) for question in questions]
    extra = {method: said(method, asked) for method in ("ict-plus, class left out", "bias per name", "residual probe")}
    show(name, questions, answers[name] | extra)
    for title, variant in VARIANTS.items() if name in PROBED else ():
        replies = {method: said(method, list(map(variant, questions))) for method in ("plain", "yes-bias", "ict-plus")}
        show(f"{name}, {title}", questions, replies)
