"""Time every job that users wait for, beside each peer.

python benchmarks/speed.py DATA [JOB ...] [--model M] [--rounds N] [--photos N]

DATA is the folder of real test data. Each round takes photos of its own, and nothing is kept between rounds.
"""

import argparse
import subprocess
import sys
import tempfile
import timeit
from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from common import SMOLVLM, clock, hardware, in_memory, limits, race
from peers import Peers

from ictlens import ICT, HookedLVLM, Method, Recipe, Shift, collect, evaluate, load_coco, load_pope, noised_inputs
from ictlens.core.answers import parse_answer
from ictlens.core.files import json_lines
from ictlens.core.photo_ids import ImageId
from ictlens.core.records import read_records
from ictlens.methods.ict.pairs import WHAT_IS_IT, Subject, gather, pairs_of
from ictlens.tasks.base import Item
from ictlens.tasks.chair import DESCRIBE

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("data", type=Path)
parser.add_argument("jobs", nargs="*")
parser.add_argument("--model", default=SMOLVLM)
parser.add_argument("--steering", default="smolvlm-256m", help="for the job `generation`")
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--photos", type=int, default=1, help="per round; captions take 16 times as many")
arguments = parser.parse_intermixed_args()

torch.set_grad_enabled(False)
model = HookedLVLM.from_pretrained(arguments.model, tiling=False)
peers, run = (
    Peers(arguments.model, model),
    partial(race, rounds=arguments.rounds, before=lambda _: model.image_memo.clear()),
)
pope = defaultdict(list)
for split in ("random", "popular", "adversarial"):
    for each in load_pope(arguments.data / f"coco_pope/coco_pope_{split}.json", arguments.data / "coco_pope/images"):
        pope[each.image].append(each)
images = list(pope)
coco = load_coco(arguments.data / "coco/instances.json", arguments.data / "coco/images")


def photos(number, among=images, times=1):
    count = arguments.photos * times
    return among[number * count : (number + 1) * count]


def theirs(logits, per_photo):
    """A job from a function of (prompts, image)."""

    def job(number):
        asked = [([each.prompt("yes-no") for each in pope[image][:per_photo]], image) for image in photos(number)]
        return [word for prompts, image in asked for word in peers.said(logits(prompts, image))]

    return job


def ours(per_photo, methods=("plain",), onednn=True):
    def job(number):
        questions = [question for image in photos(number) for question in pope[image][:per_photo]]
        with torch.backends.mkldnn.flags(enabled=onednn, allow_tf32=None):
            answers = evaluate(
                model, questions, methods=methods, max_new_tokens=1, controls=False, progress=False
            ).answers
        names = [getattr(method, "name", method) for method in methods]
        return [answers[each.benchmark, name][each.id] for name in names for each in questions]

    return job


def batches(size, forward=peers.transformers):
    return partial(peers.batched, forward, size=size)


def all_peers(count):
    ways = {"transformers": peers.transformers, "TransformerBridge": peers.by_bridge, "nnsight": peers.by_nnsight}
    for forward in ways.values():  # load and warm up
        forward(peers.inputs(["Why?"], images[-1]))
    return {name: theirs(batches(count, forward), count) for name, forward in ways.items()}


def one_split():
    others = all_peers(6) | {"transformers, one by one": theirs(batches(1), 6)}
    run("POPE, 6 questions per photo", others, {"ictlens": ours(6), "ictlens, oneDNN off": ours(6, onednn=False)})


def by_hand():
    run("POPE, against a prefix cache by hand", {"transformers": theirs(peers.prefix_by_hand, 6)}, {"ictlens": ours(6)})


def three_splits():
    others = {"transformers, one by one": theirs(batches(1), 18), "transformers": theirs(batches(6), 18)}
    run("POPE, 18 questions per photo", others, {"ictlens": ours(18)})


def one_question():
    run("One question per photo", all_peers(1), {"ictlens": ours(1), "ictlens, oneDNN off": ours(1, onednn=False)})


def sweep():
    direction = Shift(torch.randn(model.id.shape, generator=torch.Generator().manual_seed(0)))
    heads = direction.heads
    shifts = [alpha * direction.keep(heads[:: 2**step]) for alpha in (0.01, 0.02, 0.04, 0.08) for step in (2, 3, 4, 5)]

    def passes(number):
        said = []
        for shift in shifts:
            with peers.steered(shift):
                said += theirs(batches(1), 6)(number)
        return said

    methods = [Method(f"setting {index}", shift) for index, shift in enumerate(shifts)]
    own = {"ictlens": ours(6, methods), "ictlens, one plain pass": lambda number: ours(6)(number) and None}
    run("A sweep of 16 settings", {"transformers, 16 passes": passes}, own)


def vcd():
    run("POPE with VCD", {"transformers, two passes": theirs(peers.vcd, 6)}, {"ictlens": ours(6, ["vcd"])})


def close(first, second):
    return (first.float().cpu() - second.float().cpu()).norm() < 1e-3 * first.float().norm()


def collection():
    rich = [photo for photo in coco if len(photo.objects) >= 3]

    def nine_passes(number):
        rows = []
        for photo in photos(number, rich):
            whole = noised_inputs(model, "", image=photo.image)["pixel_values"]
            for name, boxes in list(photo.objects.items())[:3]:
                inputs = peers.inputs([WHAT_IS_IT] * 3, photo.image, name)
                noised = [whole, noised_inputs(model, "", image=photo.image, boxes=boxes)["pixel_values"]]
                inputs["pixel_values"][1:] = torch.cat(noised)
                rows.append(peers.z_by_transformers(inputs, last_only=True))
        return torch.stack(rows)

    def five_encodes(number):
        chosen = [
            Subject(each, ImageId.of(each.image), [*each.objects.items()][:3], ()) for each in photos(number, rich)
        ]
        with tempfile.TemporaryDirectory() as folder:
            store = gather(model.shared_prefix(), chosen, Path(folder), recipe=Recipe(), seed=0)
            whole, boxes = (pairs_of(store, level, chosen) for level in ("image", "object"))
            sides = [in_memory(side) for side in (whole.trusted, whole.untrusted, boxes.untrusted)]
        return torch.stack(sides, 1).flatten(3)

    run("Collection, 3 objects per photo", {"transformers": nine_passes}, {"ictlens": five_encodes}, same=close)


def louder(z, hook):
    """A naive hook, about which ictlens can know nothing."""
    z[:, -1] *= 1.2


def any_hooks():
    layers = range(0, model.cfg.n_layers, 3)

    def batched(number):
        with peers.hooked(louder, layers):
            return theirs(batches(6), 6)(number)

    method = Method("louder", [(f"blocks.{layer}.attn.hook_z", louder) for layer in layers])
    run("POPE with any hooks, 6 questions per photo", {"transformers": batched}, {"ictlens": ours(6, [method])})


def collecting():
    names = [f"blocks.{layer}.attn.hook_z" for layer in range(model.cfg.n_layers)]

    def batched(number):
        asked = [([each.prompt("yes-no") for each in pope[image][:6]], image) for image in photos(number)]
        return torch.cat([peers.z_by_transformers(peers.inputs(*each), last_only=True) for each in asked])

    def own(number):
        found = collect(model, [each for image in photos(number) for each in pope[image][:6]], names, progress=False)
        return torch.stack([found[name].flatten(1) for name in names], 1)

    run("collect, 6 prompts per photo", {"transformers": batched}, {"ictlens": own}, same=close)


def single_passes(seen):
    """`run_with_cache` and a hooked pass, each from the photo's file."""
    layers = range(0, model.cfg.n_layers, 3)

    def before(number):
        model.image_memo.clear()
        for image in photos(number) if seen else ():
            model("What is this?", image=image, return_type=None)

    def each(work):
        return lambda number: torch.cat([work(image) for image in photos(number)])

    def peer(work):
        return each(lambda image: work(peers.inputs([DESCRIBE], image)))

    def cached(image):
        kept = model.run_with_cache(DESCRIBE, image=image, names_filter=lambda name: name.endswith("hook_z"))[1]
        return kept.last_token_z().flatten(2)

    def hooked(image):
        hooks = [(f"blocks.{layer}.attn.hook_z", louder) for layer in layers]
        return model.run_with_hooks(DESCRIBE, image=image, fwd_hooks=hooks)[:, -1]

    def by_torch_hooks(inputs):
        with peers.hooked(louder, layers):
            return peers.hf(**inputs, use_cache=False).logits[:, -1]

    all_peers(1)
    readers = {
        "transformers": peer(peers.z_by_transformers),
        "TransformerBridge": peer(peers.z_by_bridge),
        "nnsight": peer(peers.z_by_nnsight),
    }
    writers = {
        "transformers": peer(by_torch_hooks),
        "TransformerBridge": peer(partial(peers.hooked_by_bridge, hook=louder, layers=layers)),
    }
    which = "a photo seen before" if seen else "a new photo"
    run(f"run_with_cache of hook_z, {which}", readers, {"ictlens": each(cached)}, same=close, before=before)
    run(f"run_with_hooks, {which}", writers, {"ictlens": each(hooked)}, same=close, before=before)


def new_photo():
    single_passes(seen=False)


def seen_photo():
    single_passes(seen=True)


def captioned(chosen, method, tokens):
    items = [Item(number, image, DESCRIBE) for number, image in enumerate(chosen)]
    results = evaluate(model, items, methods=[method], max_new_tokens=tokens, controls=False, progress=False)
    return list(*(each.values() for each in results.answers.values()))


def opera():
    """OPERA's caption is not beam search's, so these are not compared; tests/methods/test_decoding.py checks it."""

    def beams(number):
        for image in photos(number):
            peers.generate(DESCRIBE, image, 80, num_beams=5)

    run("OPERA, 80 tokens", {"transformers, 5 beams": beams}, {"ictlens": lambda n: captioned(photos(n), "opera", 80)})


def captions():
    chosen = partial(photos, among=[photo.image for photo in coco], times=16)
    other = {"transformers, a generate each": lambda n: [peers.generate(DESCRIBE, image, 64) for image in chosen(n)]}
    run("Captions of 64 tokens for many photos", other, {"ictlens": lambda n: captioned(chosen(n), "plain", 64)})


def generation():
    """Only the passes after the prompt's are timed, which leaves the image out."""
    ict, tokens = ICT.load(arguments.steering), 64

    def steered(hooks, image):
        with model.hooks(hooks):
            return model.generate(DESCRIBE, image=image, max_new_tokens=tokens)

    def bare(image, shift=0 * ict.shift()):  # noqa: B008
        with peers.steered(shift):
            return peers.generate(DESCRIBE, image, tokens)

    ways = {
        "the bare model": (peers.hf.lm_head, bare),
        "transformers with torch hooks": (peers.hf.lm_head, partial(bare, shift=ict.shift())),
        "TransformerBridge": (
            peers.bridge.unembed,
            lambda i: peers.generate_by_bridge(DESCRIBE, i, tokens, ict.hooks()),
        ),
        "ictlens, ict": (model.unembed, partial(steered, ict.hooks())),
        "ictlens, ict-plus hooks": (model.unembed, partial(steered, ict.plus.hooks())),
    }
    steps = defaultdict(list)
    for number in range(arguments.rounds):
        texts = {}
        for name in list(ways)[:: -1 if number % 2 else 1]:
            (head, generate), ticks = ways[name], []
            with head.register_forward_hook(lambda *_, ticks=ticks: ticks.append(clock())):
                texts[name] = generate(images[number])
            steps[name].append(torch.tensor(ticks, dtype=torch.float64).diff().median())
        plain, *ict_texts, plus = (texts[name] for name in ways)
        if plain != plus or len(set(ict_texts)) > 1:
            raise SystemExit(f"the captions differ: {texts}")
    print("\nSteered generation: time per token, and its ratio to the bare model's")
    for name in ways:
        ratios = torch.stack(steps[name]) / torch.stack(steps["the bare model"])
        spread = f"{ratios.median():.3f}x ({ratios.min():.3f} to {ratios.max():.3f})"
        print(f"  {name:44}{1000 * torch.stack(steps[name]).median():8.1f} ms {spread}")


def ictlens(*options):
    subprocess.run([sys.executable, "-m", "ictlens", *options], check=True, capture_output=True)


def command():
    """`ictlens eval` from a shell, loading included, against the same call in a running Python."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "questions.jsonl")
        questions = [replace(each, benchmark="questions") for image in images[:20] for each in pope[image][:6]]
        file.write_bytes(json_lines(each.row(each.image.name) for each in questions))

        def shell(number):
            out = Path(folder, str(number))
            options = ["--model", arguments.model, "--no-tiling", "--images", images[0].parent, "--questions", file]
            ictlens("eval", *options, "--out", out)
            return [parse_answer(row.get("answer")) for row in read_records(out / "answers/questions/plain.jsonl")[1:]]

        def python(_):
            return list(
                map(parse_answer, evaluate(model, questions, progress=False).answers["questions", "plain"].values())
            )

        run("POPE on 20 photos", {"Python": python}, {"the command line": shell}, count=False)


def without_a_model():
    answers = arguments.data / "pope_answers"
    score = ["score", "--questions", answers / "llava_pope_test.jsonl", "--labels", answers / "labels"]
    commands = {"--help": ["--help"], "score, 8,910 answers": [*score, "--answers", answers / "llava-v1.5-13b.jsonl"]}
    print("\nCommands without a model")
    for name, options in commands.items():
        seconds = sorted(timeit.repeat(partial(ictlens, *options), number=1, repeat=7))
        print(f"  {name:44}{seconds[3]:8.2f} s ({seconds[0]:.2f} to {seconds[-1]:.2f})")


JOBS = [
    one_split,
    by_hand,
    three_splits,
    sweep,
    vcd,
    one_question,
    collection,
    any_hooks,
    collecting,
    new_photo,
    seen_photo,
    opera,
    captions,
    generation,
    command,
    without_a_model,
]
rate, bandwidth = limits(model.cfg.device, model.cfg.dtype)
print(f"{hardware()}; {rate / 1e9:.0f} GFLOP/s, {bandwidth / 1e9:.0f} GB/s\n{model}")
ours(1)(len(images) // arguments.photos - 1), peers.transformers(peers.inputs(["Why?"], images[-1]))  # warm up
for name in arguments.jobs or [job.__name__ for job in JOBS]:
    {job.__name__: job for job in JOBS}[name]()
