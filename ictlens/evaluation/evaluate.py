"""`evaluate`: every method on every benchmark, with its controls and paired intervals."""

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from ictlens.core.errors import InputError
from ictlens.core.photo_ids import ImageId, PhotoSet
from ictlens.core.processes import from_main
from ictlens.core.resampling import FEWEST_IMAGES
from ictlens.data.photos import located
from ictlens.evaluation.answer_file import NO_DIGEST
from ictlens.evaluation.answering import Answering, Job
from ictlens.evaluation.controls import is_cross_fitted, with_controls, with_plain_to_fit_on
from ictlens.evaluation.folder import Folder
from ictlens.evaluation.preparing import provenances, steered_path
from ictlens.evaluation.results import Results
from ictlens.evaluation.rows import Row
from ictlens.evaluation.scoring import Entrant, earlier_entrants, score_all
from ictlens.evaluation.seconds import Seconds
from ictlens.evaluation.selection import select
from ictlens.evaluation.side_by_side import write_replies, write_sheet
from ictlens.methods.choosing import Fit, resolve
from ictlens.methods.method import Method
from ictlens.methods.tiled import has_tiles_to_add
from ictlens.models.hooked import HookedLVLM
from ictlens.tasks.base import Item, by_benchmark
from ictlens.tasks.yesno import check_prompt


def evaluate(
    model: HookedLVLM,
    questions: Iterable[Any],
    *,
    methods: Sequence[str | Fit | Method] | None = None,
    steering: Fit | None = None,
    out: str | os.PathLike[str] | None = None,
    prompt: str | None = None,
    protocol: Literal["disjoint", "paper"] = "disjoint",
    transfer: bool = False,
    controls: bool = True,
    max_new_tokens: int | None = None,
    limit: int | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Results:
    """Score methods on the same questions, with paired intervals.

    Args:
        model: The model, with no hooks on it.
        questions: What `load_pope` or another loader returned, or a list of such lists.
        methods: `Method`s of your own, an `ICT`, or names: `plain`, `ict`, `ict-image`, `ict-object`, `yes-bias`,
            `random-shift`, `ict-plus`, `look-again`, `random-window`, `vicrop`, `tiled`, `sampled`, `vcd`, `opera`,
            `pai`, `vista`, several joined as in `ict+vcd`, or
            `my_file.py:name`. By default `plain`, and with `steering` the first six.
        steering: The fit that named methods use. Its prompt and preprocessing apply to all methods.
        out: A folder for answers and results.json. The same call resumes from it.
        prompt: The name of the instruction after a yes/no question, in place of the steering's or `yes-no`.
        protocol: `disjoint` leaves out the photos that any method was fitted or tuned on; `paper` keeps them.
        transfer: Allow steering that was fitted on another model of the same shape, or on images prepared otherwise.
            The yes-bias is then cross-fitted, since the fit's was tuned for its own model.
        controls: Add plain decoding, the yes-bias, for each shift a random one of the same norm, and for a method
            that looks closer a random window and the model's own tiling.
        max_new_tokens: In place of each benchmark's own limit.
        limit: Use only each benchmark's first so many photos.
        seed: Decides sampling, VCD's noise and the random shift.
        progress: Show a progress bar.
    """
    own, steering = resolve(methods, steering, seed=seed)
    prompt = prompt or (steering and steering.provenance.prompt) or "yes-no"
    check_prompt(prompt)
    if protocol not in ("disjoint", "paper"):
        raise InputError(f"unknown protocol {protocol!r}; choose 'disjoint' or 'paper'")
    if any(number is not None and number < 1 for number in (max_new_tokens, limit)):
        raise InputError("max_new_tokens and limit must be at least 1")
    path, chosen = steered_path(model, own, steering, transfer=transfer)

    seen = PhotoSet(photo for each in provenances(own, steering) for photo in each.photos)
    benchmarks, ids, notes = select(by_benchmark(questions), seen, protocol == "disjoint", limit)
    for name, items in benchmarks.items():
        for item in items:
            with located(item.source):
                path.suffix(item.prompt(prompt))
        if steering:
            moved = f"; transferred from {steering.model.name}" * transfer
            setting = "swept" if any(method.details.get("swept") for method in own) else steering.setting
            notes[name].append(f"Steering: {setting}; prompt {prompt!r}{moved}.")

    folder = Folder(None if out is None else Path(out), benchmarks)
    settings = {"seed": seed, "steering": steering and steering.digest, "fit": steering and steering.fit_digest}
    with folder.held(path, prompt, settings):
        if controls:
            stored, tiles = from_main(folder.shifts), has_tiles_to_add(path)
            chosen = with_controls(chosen, None if transfer else steering, seed=seed, stored=stored, tiles=tiles)
        chosen = with_plain_to_fit_on(chosen)
        jobs = [job for items in benchmarks.values() for job in _jobs(folder, items, ids, chosen, max_new_tokens)]
        running = [method.name for method in chosen]
        earlier = {name: earlier_entrants(folder, items, running) for name, items in benchmarks.items()}
        answering = Answering(path, benchmarks, ids, jobs, prompt=prompt, seed=seed)
        hooked = bool(folder.path and path.provenance.exact["torch hooks"])
        folder.vouched |= from_main(lambda: answering.recheck(job for job in jobs if hooked or job.opaque))
        folder.begin()
        answering.finish(progress=progress)

        def report() -> Results:
            rows, remarks = list[Row](), list[str]()
            replies: dict[tuple[str, str], dict[int | str, str]] = {}
            for name, items in benchmarks.items():
                entrants = _entrants(items, ids, chosen, jobs, notes[name], path.host.name)
                scored, answers = score_all(items, [ids[item.image].digest for item in items], entrants | earlier[name])
                folder.write_results(list(scored.values()))
                texts = {
                    method: {item.id: answer.text for item, answer in zip(items, answers[method], strict=True)}
                    for method in entrants
                    if method in scored
                }
                rows += [scored[method] for method in texts]
                replies |= {(name, method): each for method, each in texts.items()}
                if folder.path:
                    write_sheet(folder.sheet(name), items, texts)
                if folder.path and not items[0].scorer.headline:
                    write_replies(page := folder.page(name), items, texts)
                    remarks.append(f"{name}: the replies stand side by side in {page}.")
            seconds = folder.write_seconds(_seconds(jobs, rows))
            return Results(rows, remarks, replies, folder.settings, folder.path, seconds)

        return from_main(report)


def _seconds(jobs: Sequence[Job], rows: Sequence[Row]) -> Seconds:
    """Each row's mean time per photo in this run. A cross-fitted yes-bias takes as long as plain decoding."""
    timed = {(job.benchmark, job.method.name): fmean(job.seconds) for job in jobs if job.seconds}
    sources = {(row["benchmark"], row["method"]): "plain" if row.get("cross_fitted") else row["method"] for row in rows}
    return {key: timed[key[0], source] for key, source in sources.items() if (key[0], source) in timed}


def _applies(method: Method, items: Sequence[Item]) -> bool:
    return items[0].task.yes_no or not (method.yes_bias is not None or is_cross_fitted(method))


def _details(method: Method) -> dict[str, Any]:
    """Its settings as JSON values."""
    text = json.dumps(dict(method.details), default=lambda x: x.tolist() if hasattr(x, "tolist") else _stable(str(x)))
    return json.loads(text)


def _stable(text: str) -> str:
    """Without memory addresses, which differ from run to run."""
    return re.sub(r" at 0x\w+", "", text)


def _jobs(
    folder: Folder, items: list[Item], ids: Mapping[Path, ImageId], methods: list[Method], max_new_tokens: int | None
) -> list[Job]:
    benchmark, task = items[0].benchmark, items[0].task
    task = replace(task, max_new_tokens=max_new_tokens or task.max_new_tokens)
    folder.ask(benchmark, [{**item.row(item.image.name), "sha256": ids[item.image].digest} for item in items])
    jobs = []
    for method in (each for each in methods if _applies(each, items) and not is_cross_fitted(each)):
        for repeat, decoder in enumerate(method.decoders):
            settings = {
                **_details(method),
                "method": method.name,
                "version": method.version,
                "decoding": _stable(repr(decoder)),
                **asdict(task),
                "steering": method.shift and getattr(method.shift, "digest", NO_DIGEST),
                "yes_bias": method.yes_bias,
                "details": _details(method),
            }
            file = folder.answer_file(benchmark, method.name + f"#{repeat}" * (len(method.decoders) > 1), settings)
            jobs.append(Job(benchmark, method, decoder, task, file))
    if not jobs:
        raise InputError(f"{benchmark}: a yes-bias applies to yes/no questions only")
    return jobs


def _entrants(
    items: list[Item], ids: Mapping[Path, ImageId], methods: list[Method], jobs: list[Job], notes: list[str], model: str
) -> dict[str, Entrant]:
    benchmark, entrants = items[0].benchmark, {}
    if items[0].scorer.headline and len({ids[item.image].digest for item in items}) < FEWEST_IMAGES:
        notes = [*notes, f"{benchmark}: intervals need at least {FEWEST_IMAGES} photos."]
    for method in (each for each in methods if _applies(each, items)):
        fitted = is_cross_fitted(method) or bool(method.details.get("own_bias") and items[0].task.yes_no)
        whose = "The yes-bias" if is_cross_fitted(method) else f"The yes-bias of {method.name}"
        own = [f"{whose} is cross-fitted: each photo's answers use the number that is best on other photos."]
        marks = {"model": model, "version": method.version, "notes": "\n".join(notes + own * fitted)}
        answers = [job.file.answers for job in jobs if job.benchmark == benchmark and job.method is method]
        entrants[method.name] = Entrant(
            answers, _details(method) | marks | ({"control": True} if method.control else {})
        )
    return entrants
