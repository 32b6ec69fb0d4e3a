"""Trace a yes/no answer from an object's image tokens to the logits: the figures of docs/tracing.md.

python benchmarks/tracing.py DATA [--photos N] [--figures FOLDER]

DATA is the folder of real test data. Each photo gives one question, about its largest object that covers 2% to 25% of
it; the corrupted photo has noise on that object's boxes. Photos are not chosen by what the model answers. Heads are
ranked on the first 24 photos, and all that is reported comes from the N after those.
"""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from common import SMOLVLM

from ictlens import HookedLVLM, ablate, knockout, load_coco, logit_diff, noised_inputs, patch, path_patch, viz
from ictlens.core.images import Frame
from ictlens.models.geometry import covered
from ictlens.tasks.presence import question_about

RANKING_PHOTOS, WINDOW = 24, 5


class Case(NamedTuple):
    clean: object
    noised: object
    groups: dict


def cases(model, photos):
    for photo in photos:
        whole = torch.tensor([[0.0, 0, *Frame.of(photo.image).upright_size]])
        areas = {name: float(covered(whole, boxes)) for name, boxes in photo.objects.items()}
        if name := max((name for name in areas if 0.02 <= areas[name] <= 0.25), key=areas.get, default=None):
            prompt, boxes = question_about(name), photo.objects[name]
            clean, noised = (
                model.prepare(prompt, image=photo.image),
                noised_inputs(model, prompt, image=photo.image, boxes=boxes),
            )
            at = model.positions(clean)
            inside, word = at.under(boxes), at.word(name)
            after = (word.cumsum(1) > 0) & ~word & ~at.last
            groups = {
                "object": inside,
                "rest of image": at.image & ~inside,
                "word": word,
                "later text": after,
                "last": at.last,
            }
            yield Case(clean, noised, groups)


def measure(model, photos, count):
    metric, made = logit_diff(model, "Yes", "No"), cases(model, photos)
    first, rest = ([next(made) for _ in range(size)] for size in (RANKING_PHOTOS, count))
    ranking = patch(model, [each.clean for each in first], [each.noised for each in first], site="z", metric=metric)
    clean, noised, groups = map(list, zip(*rest, strict=True))
    named = {name: [each[name] for each in groups] for name in groups[0]}
    text = [each["word"] | each["later text"] for each in groups]
    found = {
        "ranking": ranking,
        "stream": patch(model, clean, noised, groups=named, metric=metric),
        "heads": patch(model, clean, noised, site="z", metric=metric),
        "heads at the word": patch(model, clean, noised, site="z", groups=named["word"], metric=metric),
        "direct": path_patch(model, clean, noised, receiver="logits", metric=metric),
        "curve": ablate(
            model,
            clean,
            mode="mean",
            reference=noised,
            groups="last",
            ranking=ranking.top_heads(ranking.values.numel()),
            metric=metric,
        ).curve,
    }
    for source, target, name in [
        (named["object"], text, "object to text"),
        (named["object"], "last", "object to last"),
        (text, "last", "text to last"),
    ]:
        found[name] = knockout(model, clean, source=source, target=target, window=WINDOW, metric=metric)
    return found


def report(found, figures):
    stream = found["stream"]
    gap = float((stream.clean - stream.baseline).mean())
    print(f"{len(stream.each)} photos: {stream.clean.mean():+.2f} clean, {stream.baseline.mean():+.2f} noised")
    for name, effects in found.items():
        table = effects.to_frame()
        if "head" in effects.axes:
            table = table.loc[table.effect.abs().nlargest(8).index]
        print(f"\n{name}\n{table.assign(share=table.effect / gap).round(2).to_string(index=False)}")
    chosen = found["ranking"].top_heads(8)
    print(
        "\nthe heads that were ranked first, on the other photos:",
        {head: round(float(found["heads"].values[head]), 2) for head in chosen},
    )
    if figures:
        cuts = side_by_side({name: found[name] for name in ("object to text", "object to last")})
        heads = side_by_side({"at the word": found["heads at the word"], "at the last token": found["heads"]})
        for name, effects in {"stream": stream, "knockout": cuts, "heads": heads}.items():
            viz.effects(effects).write_image(figures / f"tracing-{name}.png", width=860)


def side_by_side(named):
    first, each = next(iter(named.values())), torch.stack([effects.each for effects in named.values()], -1)
    return replace(first, each=each, axes={**first.axes, "group": list(named)})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--photos", type=int, default=60)
    parser.add_argument("--figures", type=Path)
    arguments = parser.parse_args()
    coco = load_coco(arguments.data / "coco/instances.json", arguments.data / "coco/images")
    report(measure(HookedLVLM.from_pretrained(SMOLVLM, tiling=False), coco, arguments.photos), arguments.figures)
