"""Time `patch` and `knockout` beside a transformers loop, nnsight and TransformerLens's bridge.

python benchmarks/causal_speed.py DATA [JOB ...] [--model M] [--rounds N]

DATA is the folder of real test data; the jobs are stream, heads and knockout. Every peer makes a whole pass for each
change, which takes minutes. So all three first run a few changes, and only the fastest then runs the whole job.
"""

import argparse
from contextlib import ExitStack
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import torch
from common import SMOLVLM, clock, hardware, race
from peers import Peers

from ictlens import HookedLVLM, knockout, load_coco, logit_diff, noised_inputs, patch
from ictlens.tasks.presence import question_about

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("data", type=Path)
parser.add_argument("jobs", nargs="*", default=["stream", "heads", "knockout"])
parser.add_argument("--model", default=SMOLVLM)
parser.add_argument("--rounds", type=int, default=1)
arguments = parser.parse_intermixed_args()

torch.set_grad_enabled(False)
model = HookedLVLM.from_pretrained(arguments.model, tiling=False)
peers, cfg, metric = Peers(arguments.model, model), model.cfg, logit_diff(model, "Yes", "No")
photos = [
    each for each in load_coco(arguments.data / "coco/instances.json", arguments.data / "coco/images") if each.objects
]
LAYERS, WINDOW = range(cfg.n_layers), 5


class Case(NamedTuple):
    clean: dict
    corrupted: dict
    groups: dict


def case(photo):
    name, boxes = next(iter(photo.objects.items()))
    clean = model.prepare(question_about(name), image=photo.image)
    at, noised = model.positions(clean), noised_inputs(model, question_about(name), image=photo.image, boxes=boxes)
    inside = at.under(boxes)
    return Case(clean, noised, {"object": inside, "question": at.question, "last": at.last})


def window(layer):
    return range(max(0, layer - WINDOW // 2), min(cfg.n_layers, layer + WINDOW // 2 + 1))


def cut_mask(case):
    """The attention mask under which the last token cannot see the object's tokens."""
    length = case.clean.shape[1]
    causal = torch.ones(length, length, dtype=torch.bool, device=cfg.device).tril()
    return (causal & ~(case.groups["last"][0, :, None] & case.groups["object"][0]))[None, None]


def put(x, donor, where):
    x = x.clone()
    x[where] = donor[where]
    return x


class TorchHooks:
    """A loop over the bare model. With `keep`, each photo goes through the vision tower once."""

    def __init__(self, keep=False):
        self.keep, self.layers = keep, peers.hf.get_decoder().layers

    def given(self, inputs):
        if not self.keep:
            return dict(inputs)
        pixels = {name: inputs[name] for name in inputs if name.startswith("pixel")}
        features = peers.hf.model.get_image_features(**pixels, return_dict=True)
        return {name: inputs[name] for name in inputs if name not in pixels} | {
            "mm_encoder_outputs": {"image": features}
        }

    def module(self, site, layer):
        return self.layers[layer].self_attn.o_proj if site == "z" else self.layers[layer]

    def run(self, inputs, hooks=()):
        with ExitStack() as stack:
            for hook in hooks:
                stack.enter_context(hook)
            return peers.transformers(inputs)

    def read(self, inputs, site):
        kept = []
        self.run(
            inputs, [self.module(site, i).register_forward_pre_hook(lambda _, a: kept.append(a[0])) for i in LAYERS]
        )
        return kept

    def patched(self, inputs, site, layer, donor, where):
        hook = self.module(site, layer).register_forward_pre_hook(lambda _, args: (put(args[0], donor, where),))
        return self.run(inputs, [hook])

    def cut(self, inputs, layers, mask):
        def masked(_, args, kwargs):
            kwargs["attention_mask"] = mask

        return self.run(inputs, [self.layers[i].register_forward_pre_hook(masked, with_kwargs=True) for i in layers])


class Nnsight:
    given, run = staticmethod(dict), staticmethod(peers.by_nnsight)

    def module(self, site, layer):
        core = peers.nnsight.model
        block = (core.text_model if hasattr(core, "text_model") else core.language_model).layers[layer]
        return block.self_attn.o_proj if site == "z" else block

    def read(self, inputs, site):
        with peers.nnsight.trace(**inputs, logits_to_keep=1, use_cache=False):
            kept = torch.stack([self.module(site, layer).input for layer in LAYERS]).save()
        return kept

    def patched(self, inputs, site, layer, donor, where):
        with peers.nnsight.trace(**inputs, logits_to_keep=1, use_cache=False):
            self.module(site, layer).input[where] = donor[where]
            logits = peers.nnsight.output.logits[:, -1].save()
        return logits

    def cut(self, inputs, layers, mask):
        with peers.nnsight.trace(**inputs, logits_to_keep=1, use_cache=False):
            for layer in layers:
                args, kwargs = self.module("resid_pre", layer).inputs
                self.module("resid_pre", layer).inputs = args, {**kwargs, "attention_mask": mask}
            logits = peers.nnsight.output.logits[:, -1].save()
        return logits


class Bridge:
    given, run = staticmethod(dict), staticmethod(peers.by_bridge)

    def name(self, site, layer):
        return f"blocks.{layer}.attn.hook_z" if site == "z" else f"blocks.{layer}.hook_{site}"

    def read(self, inputs, site):
        rest, names = dict(inputs), [self.name(site, layer) for layer in LAYERS]
        cache = peers.bridge.run_with_cache(rest.pop("input_ids"), names_filter=names, **rest)[1]
        return [cache[name].flatten(2) for name in names]

    def patched(self, inputs, site, layer, donor, where):
        with peers.bridge.hooks([(self.name(site, layer), lambda x, hook: put(x.flatten(2), donor, where).view_as(x))]):
            return self.run(inputs)

    def cut(self, inputs, layers, mask):
        names = [f"blocks.{layer}.attn.hook_attn_scores" for layer in layers]
        with peers.bridge.hooks([(name, lambda x, hook: x.masked_fill(~mask, -torch.inf)) for name in names]):
            return self.run(inputs)


def patching(site, peer, case, layers):
    places = [(mask,) for mask in case.groups.values()]
    if site == "z":
        places = [(0, -1, slice(head * cfg.d_head, (head + 1) * cfg.d_head)) for head in range(cfg.n_heads)]
    donor, corrupted = peer.read(peer.given(case.clean), site), peer.given(case.corrupted)
    patched = [peer.patched(corrupted, site, layer, donor[layer], where) for layer, where in product(layers, places)]
    return metric(torch.cat(patched)) - metric(peer.run(corrupted))


def cutting(peer, case, layers):
    inputs, mask = peer.given(case.clean), cut_mask(case)
    return metric(torch.cat([peer.cut(inputs, window(layer), mask) for layer in layers])) - metric(peer.run(inputs))


def our_stream(case, **options):
    return patch(model, case.clean, case.corrupted, groups=case.groups, metric=metric, **options)


def our_heads(case, **options):
    return patch(model, case.clean, case.corrupted, site="z", metric=metric, **options)


def our_knockout(case, **options):
    source, target = case.groups["object"], case.groups["last"]
    return knockout(model, case.clean, source=source, target=target, window=WINDOW, metric=metric, **options)


JOBS = {
    "stream": (f"residual patching, {cfg.n_layers} layers x 3 groups", partial(patching, "resid_pre"), our_stream),
    "heads": ("every head at the last token", partial(patching, "z"), our_heads),
    "knockout": (f"a knockout scan, windows of {WINDOW}", cutting, our_knockout),
}
PEERS = {"a transformers loop": TorchHooks(), "nnsight": Nnsight(), "TransformerLens's bridge": Bridge()}


def same(first, second):
    return torch.allclose(first.cpu(), second.cpu(), atol=2e-4 if cfg.dtype == torch.float32 else 0.25)


def compare(title, theirs, ours):
    trial, seconds, layers = case(photos[-1]), {}, [cfg.n_layers // 2]
    expected = ours(trial, layers=layers).values.flatten()
    for name, peer in PEERS.items():
        start = clock()
        found = theirs(peer, trial, layers)
        seconds[name] = clock() - start
        print(f"{title}, one layer: {name} {seconds[name]:.1f} s, off by {(found.cpu() - expected).abs().max():.0e}")
    fastest, cases = min(seconds, key=seconds.get), list(map(case, photos[: arguments.rounds]))
    others = {
        "ictlens": lambda number: ours(cases[number]).values.flatten(),
        "ictlens, exact=False": lambda number: ours(cases[number], exact=False) and None,
        "a loop that keeps the image embeddings": lambda number: theirs(TorchHooks(keep=True), cases[number], LAYERS),
    }
    whole = {fastest: lambda number: theirs(PEERS[fastest], cases[number], LAYERS)}
    race(
        title, whole, others, rounds=arguments.rounds, same=same, count=False, before=lambda _: model.image_memo.clear()
    )


print(hardware())
for each in PEERS.values():  # loading, and the first pass, are not timed
    each.run(dict(case(photos[-1]).clean))
for job in arguments.jobs:
    compare(*JOBS[job])
