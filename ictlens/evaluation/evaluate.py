"""`evaluate`: every method on every benchmark, with paired intervals."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Literal

from ictlens.core.errors import InputError
from ictlens.core.files import digest
from ictlens.core.photo_ids import ImageId, PhotoSet
from ictlens.data.photos import identify, located
from ictlens.evaluation.answering import Job, answer_all
from ictlens.evaluation.folder import Folder
from ictlens.evaluation.intervals import FEWEST_IMAGES, score
from ictlens.evaluation.results import Results
from ictlens.evaluation.side_by_side import write_page, write_sheet
from ictlens.methods.ict.fit import ICT
from ictlens.methods.registry import Method, resolve
from ictlens.models.hooked import HookedLVLM
from ictlens.tasks.base import Item, by_benchmark
from ictlens.tasks.yesno import check_prompt


def evaluate(
    model: HookedLVLM,
    questions: Iterable[Any],
    *,
    methods: Sequence[str | ICT | Method] | None = None,
    steering: ICT | None = None,
    out: str | os.PathLike[str] | None = None,
    prompt: str | None = None,
    protocol: Literal["disjoint", "paper"] = "disjoint",
    transfer: bool = False,
    max_new_tokens: int | None = None,
    limit: int | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Results:
    """Score methods on the same questions, with paired intervals.

    Args:
        model: The model, with no hooks on it.
        questions: What `load_pope` or another loader returned, or a list of such lists.
        methods: Names (`plain`, `ict`, `ict-image`, `ict-object`, `yes-bias`, `random-shift`, `ict-plus`,
            `sampled`, `vcd`, `opera`, or joined as in `ict+vcd`), an `ICT`, or `Method`s of your own. Plain
            decoding, the yes-bias and a random shift are always added beside ICT. By default, the first six.
        steering: The fit that named methods use. Its prompt and preprocessing apply to all methods.
        out: A folder for answers and results.json. The same call resumes from it.
        prompt: The name of the instruction after a yes/no question, in place of the steering's or `yes-no`.
        protocol: `disjoint` leaves out the photos that the steering was fitted or tuned on; `paper` keeps them.
        transfer: Allow steering that was fitted on another model of the same shape.
        max_new_tokens: In place of each benchmark's own limit.
        limit: Use only each benchmark's first so many photos.
        seed: Decides sampling, VCD's noise and the random shift.
        progress: Show a progress bar.
    """
    chosen, steering = resolve(methods, steering, transfer=transfer, seed=seed)
    prompt = prompt or (steering.origin.prompt if steering else "yes-no")
    check_prompt(prompt)
    if protocol not in ("disjoint", "paper"):
        raise InputError(f"unknown protocol {protocol!r}; choose 'disjoint' or 'paper'")
    if any(number is not None and number < 1 for number in (max_new_tokens, limit)):
        raise InputError("max_new_tokens and limit must be at least 1")
    if steering and not transfer:
        steering.model.require(model.id)
    path = model.shared_prefix(steering.origin.preprocessing if steering else None)
    for method in chosen:
        path.canonical(method.shift)

    seen = frozenset[ImageId]().union(*(method.shift.seen for method in chosen if method.shift))
    seen |= steering.origin.seen if steering else frozenset()
    benchmarks, ids, notes = _select(by_benchmark(questions), PhotoSet(seen), protocol == "disjoint", limit)
    for item in (item for items in benchmarks.values() for item in items):
        with located(item.source):
            path.suffix(item.prompt(prompt))
    if steering:
        notes.append(f"Steering: {steering.setting}; prompt {prompt!r}.")

    folder = Folder(None if out is None else Path(out), benchmarks)
    fit = steering and digest(steering.shift(1, 1, 1).digest, asdict(steering.setting), steering.tuning.yes_bias)[:16]
    with folder.held(
        {"model": model.cfg.model_name, **path.signature, "prompt": prompt, "seed": seed, "steering": fit}
    ):
        jobs = {name: _jobs(folder, items, ids, chosen, max_new_tokens) for name, items in benchmarks.items()}
        folder.begin()
        answer_all(path, benchmarks, ids, jobs, prompt=prompt, seed=seed, progress=progress)
        return _report(folder, benchmarks, ids, jobs, notes)


def _select(
    benchmarks: Mapping[str, list[Item]], seen: PhotoSet, disjoint: bool, limit: int | None
) -> tuple[dict[str, list[Item]], dict[Path, ImageId], list[str]]:
    """The items to ask, their checked images, and notes on what was left out."""
    ids: dict[Path, ImageId] = {}
    selected, notes = {}, []
    for name, items in benchmarks.items():
        kept, overlap = set[Path](), set[Path]()
        if limit is None:
            ids |= identify(item for item in items if item.image not in ids)
        for item in items:
            if len(kept) == limit:
                break
            if item.image not in ids:
                ids |= identify([item])
            if ids[item.image] in seen:
                overlap.add(item.image)
            if not (disjoint and item.image in overlap):
                kept.add(item.image)
        if not kept:
            raise InputError(
                f"{name}: the steering was fitted or tuned on all {len(overlap)} of its photos, so none is left to "
                f"test on; fit on other photos, or pass protocol='paper' (--protocol paper)"
            )
        if overlap:
            fate = "left out" if disjoint else "kept, which flatters the result"
            notes.append(f"{name}: {len(overlap)} photos that the steering was fitted or tuned on were {fate}.")
        selected[name] = [item for item in items if item.image in kept]
    return selected, ids, notes


def _jobs(
    folder: Folder,
    items: list[Item],
    ids: Mapping[Path, ImageId],
    methods: list[Method],
    max_new_tokens: int | None,
) -> list[Job]:
    benchmark, task = items[0].benchmark, items[0].task
    task = replace(task, max_new_tokens=max_new_tokens or task.max_new_tokens)
    folder.ask(benchmark, [{**item.row(item.image.name), "sha256": ids[item.image].digest} for item in items])
    jobs = []
    for method in methods:
        for repeat, decoder in enumerate(method.decoders if task.yes_no or method.yes_bias is None else ()):
            settings = {
                "method": method.name,
                "decoding": repr(decoder),
                **asdict(task),
                "steering": method.shift and method.shift.digest,
                "yes_bias": method.yes_bias,
                **method.details,
            }
            file = folder.answer_file(benchmark, method.name + f"#{repeat}" * (len(method.decoders) > 1), settings)
            jobs.append(Job(benchmark, method, decoder, task, file))
    if not jobs:
        raise InputError(f"{benchmark}: a yes-bias applies to yes/no questions only")
    return jobs


def _report(
    folder: Folder,
    benchmarks: Mapping[str, list[Item]],
    ids: Mapping[Path, ImageId],
    jobs: Mapping[str, list[Job]],
    notes: list[str],
) -> Results:
    rows = []
    texts: dict[tuple[str, str], dict[int | str, str]] = {}
    for name, items in benchmarks.items():
        answers, details = defaultdict(list), {job.method.name: job.method.details for job in jobs[name]}
        for job in jobs[name]:
            answers[job.method.name].append([job.file.answers[item.id] for item in items])
        scored = score(items, [ids[item.image].digest for item in items], answers)
        rows += [{"benchmark": name, "method": method, **row, **details[method]} for method, row in scored.items()]
        replies = {
            method: {item.id: answer.text for item, answer in zip(items, repeats[0], strict=True)}
            for method, repeats in answers.items()
        }
        texts |= {(name, method): each for method, each in replies.items()}
        if items[0].scorer.headline and rows[-1]["images"] < FEWEST_IMAGES:
            notes.append(f"{name}: intervals need at least {FEWEST_IMAGES} photos.")
        if folder.path:
            write_sheet(folder.sheet(name), items, replies)
        if folder.path and not items[0].scorer.headline:
            write_page(page := folder.page(name), items, replies)
            notes.append(f"{name}: the replies stand side by side in {page}.")
    folder.write_results(rows)
    return Results(rows, notes, texts)
