"""Is the gain about seeing? ict-plus, alone and with a second look, on harder versions of the test questions.

python benchmarks/plus_study.py STEERING DATA WORK [--parts unseen reworded shuffled controls]

unseen     the presence probe is fitted on a random half of the classes and asked about the others, both ways round
reworded   four wordings that no fit learns from
shuffled   each question is asked about another photo
controls   a bias for each object's name, and a probe on the final residual stream, in place of ict-plus

All that is learned here is learned on the photos that the steering was fitted on. The same command resumes from WORK.
"""

import argparse
import random
from dataclasses import replace
from functools import cache
from itertools import batched
from pathlib import Path

import torch
from sklearn.linear_model import LogisticRegression

from ictlens import ICT, HookedLVLM, build_questions, evaluate, load_coco, load_pope
from ictlens.analysis.sparse import sparse_logistic
from ictlens.core.answers import Answer
from ictlens.core.heads import hook_name
from ictlens.core.tables import Table
from ictlens.engine.reading import read
from ictlens.engine.scene import Scene, prepared
from ictlens.evaluation.answer_file import AnswerFile
from ictlens.evaluation.intervals import score
from ictlens.evaluation.rows import cell
from ictlens.methods.plus.prompts import lessons
from ictlens.methods.plus.training import Readings, with_presence_probe
from ictlens.tasks.pope import object_of, with_article

REWORDED = (
    "Can {a} be seen anywhere in this photograph? Answer with yes or no.",
    "I am looking for {a}. Is one shown here? Yes or no?",
    "Did the camera capture {a}? Please answer yes or no.",
    "Would you say that this scene includes {a}? Reply yes or no.",
)
METHODS = ["plain", "yes-bias", "ict-plus", "ict-plus+look-again"]
PARTS = ("unseen", "reworded", "shuffled", "controls")

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("steering")
parser.add_argument("data", type=Path)
parser.add_argument("work", type=Path)
parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
parser.add_argument("--dtype", default="float32")
arguments = parser.parse_args()

ict, data = ICT.load(arguments.steering), arguments.data
model = HookedLVLM.from_pretrained(ict.model.name, dtype=getattr(torch, arguments.dtype))
path, prompt = model.shared_prefix(ict.origin.preprocessing), ict.origin.prompt
photos, seen = load_coco(data / "coco/instances.json", data / "coco/images"), {each.name for each in ict.origin.seen}
own = {
    sampling: [each for each in build_questions(photos, sampling=sampling) if each.image.name not in seen]
    for sampling in ("balanced", "adversarial")
}
pope = [load_pope(file, data / "coco_pope/images") for file in sorted(data.glob("coco_pope/coco_pope_*.json"))]
everything = own | {questions[0].benchmark: questions for questions in pope}


def readings(asked, layers=()):
    """For (image, prompt) pairs in order: these layers' head outputs, the final residual stream, and the margins."""
    texts, found = {}, {}
    for image, text in asked:
        texts.setdefault(image, {})[text] = None
    for images in batched(texts, 16, strict=False):
        scenes = prepared(path, lambda image: Scene(path, image, seed=0), images)
        prefixes = [
            (scene.clean, [*map(path.suffix, texts[image])]) for scene, image in zip(scenes, images, strict=True)
        ]
        for image, each in zip(images, read(prefixes, keep=[hook_name("z", layer) for layer in layers]), strict=True):
            z = torch.stack(each.kept, 1).half() if layers else each.margins
            rows = zip(z, each.hidden.float().cpu(), each.margins, strict=True)
            found |= {(image, text): row for text, row in zip(texts[image], rows, strict=True)}
    return [torch.stack(column) for column in zip(*(found[each] for each in asked), strict=True)]


@cache
def taught():
    """The fit's lessons about presence, and their `readings`."""
    by_name = {photo.image.name: photo for photo in photos}
    plan = lessons([by_name[image.name] for image in ict.origin.fit_images], prompt=prompt, seed=ict.origin.seed)
    asked = [(image, lesson) for image, each in plan.items() for lesson in each if lesson.weight]
    return [each for _, each in asked], *readings(
        [(image, each.text) for image, each in asked], range(model.cfg.n_layers)
    )


def answered(name, benchmarks, steering=ict, **options):
    """Each benchmark's answers, by method and then by question id."""
    out, options = arguments.work / name, {"controls": False, "progress": False, **options}
    evaluate(model, list(benchmarks.values()), methods=METHODS, steering=steering, out=out, **options)
    return {
        benchmark: {method: AnswerFile(out / "answers" / benchmark / f"{method}.jsonl").answers for method in METHODS}
        for benchmark in benchmarks
    }


def show(title, questions, answers):
    replies = {method: [[each[question.id] for question in questions]] for method, each in answers.items()}
    rows = score(questions, [question.image.name for question in questions], replies)
    gaps = ("accuracy_vs_yes_bias", "auroc_vs_plain")
    cells = [
        [method, cell(row, "accuracy"), cell(row, "auroc"), *(cell(row, gap, sign="+", interval=True) for gap in gaps)]
        for method, row in rows.items()
    ]
    header = ["method", "accuracy", "AUROC", "accuracy vs yes-bias", "AUROC vs plain"]
    print(Table(f"{title}: {len(questions)} questions", header, cells).markdown(), end="\n\n", flush=True)


def half_of(name):
    return random.Random(name).random() < 0.5


def unseen():
    (asked, z, _, margin), halves = taught(), []
    present = torch.tensor([lesson.present for lesson in asked])
    for half in (False, True):
        weight = torch.tensor([lesson.weight * (half_of(lesson.name) != half) for lesson in asked])
        weight /= torch.where(
            present, weight[present].sum(), weight[~present].sum()
        )  # as much yes as no, as in any fit
        kept = [lesson._replace(weight=share) for lesson, share in zip(asked, weight.tolist(), strict=True)]
        plus = with_presence_probe(ict.plus, Readings(kept, z, margin, torch.ones(1)))
        others = {name: [q for q in each if half_of(object_of(q)) == half] for name, each in everything.items()}
        halves.append(answered(f"unseen-{half:d}", others, replace(ict, plus=plus)))
    for name, questions in everything.items():
        show(
            f"{name}, unseen classes",
            questions,
            {each: halves[0][name][each] | halves[1][name][each] for each in METHODS},
        )


def changed(title, change, **options):
    benchmarks = {name: list(map(change, questions)) for name, questions in own.items()}
    for name, answers in answered(title, benchmarks, **options).items():
        show(f"{name}, {title}", benchmarks[name], answers)


def reworded():
    def change(question):
        wording = random.Random(question.image.name + question.text).choice(REWORDED)
        return replace(question, text=wording.format(a=with_article(object_of(question))))

    changed("reworded", change, prompt="none")


def shuffled():
    images = sorted({question.image for questions in own.values() for question in questions})
    other = dict(zip(images, images[len(images) // 2 :] + images[: len(images) // 2], strict=True))
    changed("shuffled", lambda question: replace(question, image=other[question.image]))


def controls():
    asked, _, resid, margin = taught()
    present, weight = (torch.tensor([getattr(lesson, field) for lesson in asked]) for field in ("present", "weight"))
    names = sorted({lesson.name for lesson in asked})

    def with_name(margins, objects):
        return torch.cat([margins[:, None], torch.tensor([[name == each for each in names] for name in objects])], 1)

    by_name = LogisticRegression().fit(
        with_name(margin, [each.name for each in asked]), present, weight / weight.mean()
    )
    weights, bias = sparse_logistic(resid[:, None, None], [(0, 0)], present, weight, 10)
    questions = [question for each in everything.values() for question in each]
    _, resid, margin = readings([(question.image, question.prompt(prompt)) for question in questions])
    margins = {
        "plain": margin,
        "yes-bias": margin + ict.tuning.yes_bias,
        "bias per name": by_name.decision_function(with_name(margin, map(object_of, questions))),
        "residual probe": resid @ weights.flatten() + bias,
    }
    for name, own_questions in everything.items():
        answers = {
            method: {
                question.id: Answer("Yes" if value > 0 else "No", value)
                for question, value in zip(questions, values.tolist(), strict=True)
                if question.benchmark == name
            }
            for method, values in margins.items()
        }
        show(f"{name}, controls", own_questions, answers)


for part in arguments.parts:
    globals()[part]()
