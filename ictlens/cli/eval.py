"""`ictlens eval`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import ictlens
from ictlens.cli.options import (
    Device,
    Dtype,
    Images,
    Limit,
    MaxPixels,
    Model,
    OptionalSteering,
    Pad,
    Prompt,
    Protocol,
    Quantize,
    Questions,
    ResultsFolder,
    Seed,
    Tiling,
    Transfer,
    Words,
    load_fit,
    load_model,
    load_question_files,
    required,
)
from ictlens.core.errors import InputError
lazy from ictlens.evaluation.controls import with_controls
lazy from ictlens.evaluation.folder_files import check_results_folder
lazy from ictlens.methods.choosing import resolve
lazy from ictlens.tasks.base import by_benchmark


def evaluate(
    model: Model,
    out: ResultsFolder,
    questions: Questions = None,
    images: Images = None,
    open_questions: Annotated[
        Path | None, Option("--open", help="Open questions: the replies go side by side.")
    ] = None,
    pope: Annotated[str | None, Option(help="POPE's hub copy, such as lmms-lab-encoder/POPE.")] = None,
    mme: Annotated[str | None, Option(help="MME's folder, or its hub copy, such as lmms-lab-encoder/MME.")] = None,
    mme_categories: Annotated[str, Option(help="all, paper, perception, cognition, or names with commas.")] = "all",
    mmmu: Annotated[list[str] | None, Option(help="A subject of MMMU, from its hub copy. May be repeated.")] = None,
    chair: Annotated[Path | None, Option(help="A COCO instances file: caption its photos and score CHAIR.")] = None,
    captions: Annotated[Path | None, Option(help="A COCO captions file, whose objects also count as true.")] = None,
    words: Words = None,
    steering: OptionalSteering = None,
    method: Annotated[
        list[str] | None,
        Option(
            help="plain, ict, ict-image, ict-object, yes-bias, random-shift (the default with --steering), "
            "ict-plus, look-again, random-window, vicrop, tiled, sampled, vcd, opera, pai, vista, "
            "joined as in ict+vcd, or my_file.py:name. May be repeated. "
            "Each comes with its controls."
        ),
    ] = None,
    alpha: Annotated[float | None, Option(help="In place of the tuned image-level strength.")] = None,
    beta: Annotated[float | None, Option(help="The object-level strength. It follows a given --alpha.")] = None,
    top_k: Annotated[int | None, Option(help="In place of the tuned number of heads.")] = None,
    prompt: Prompt = None,
    protocol: Protocol = "disjoint",
    transfer: Transfer = False,
    max_new_tokens: Annotated[int | None, Option(min=1, help="In place of each benchmark's own limit.")] = None,
    limit: Limit = None,
    tiling: Tiling = None,
    pad: Pad = None,
    max_pixels: MaxPixels = None,
    dtype: Dtype = None,
    quantize: Quantize = None,
    device: Device = None,
    seed: Seed = 0,
) -> None:
    """Score methods on benchmarks, with paired intervals."""
    items = load_question_files(questions, images)
    items += [ictlens.load_pope(pope)] if pope else []
    items += [ictlens.load_mme(mme, categories=mme_categories)] if mme else []
    items += [ictlens.load_mmmu(subject) for subject in mmmu or []]
    items += [ictlens.load_chair(chair, required(images), captions=captions, words=words)] if chair else []
    items += [ictlens.load_open(open_questions, required(images))] if open_questions else []
    if not items:
        raise InputError("give at least one of --questions, --open, --pope, --mme, --mmmu and --chair")
    if not steering and (alpha, beta, top_k) != (None, None, None):
        raise InputError("--alpha, --beta and --top-k need --steering")
    names = [name for given in method or [] for name in given.split(",")]
    fit = load_fit(steering, tiling, pad, transfer, max_pixels).at(alpha, beta, top_k) if steering else None
    options: dict[str, Any] = {
        "prompt": prompt,
        "protocol": protocol,
        "transfer": transfer,
        "limit": limit,
        "seed": seed,
    }
    chosen, _ = resolve(names, fit, seed=seed)
    methods = [each.name for each in with_controls(chosen, fit, seed=seed)]
    check_results_folder(out, by_benchmark(items), methods=methods, inputs=[steering, captions, words])
    hooked = load_model(model, dtype, device, tiling, pad, max_pixels, quantize)
    print(
        ictlens.evaluate(hooked, items, methods=chosen, steering=fit, out=out, max_new_tokens=max_new_tokens, **options)
    )
    print(f"Wrote {out / 'results.json'}.")
