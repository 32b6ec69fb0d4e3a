"""Running the paper's experiments, under its protocol and under ours."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ictlens import viz
from ictlens.benchmarks.pope import photos_of
from ictlens.evaluation.folder import Folder
from ictlens.evaluation.methods import WITH_STEERING, Method, resolve
from ictlens.evaluation.runner import evaluate
from ictlens.ict import ICT
from ictlens.models.hooked import HookedLVLM
from ictlens.page import Page
from ictlens.pairs.boxes import DEFAULT_DETECTOR
from ictlens.pairs.load_detector import load_detector
from ictlens.reproduction import paper, tables
from ictlens.reproduction.latency import measure_latency
from ictlens.reproduction.plan import CALIBRATION, Plan
from ictlens.results import Results
from ictlens.samples import pick
from ictlens.store import remember, resumable
from ictlens.sweeps import sweep
from ictlens.tables import Table

_FEWEST_FIT_PHOTOS = 8
_TIMED_PHOTOS = 5


@dataclass(frozen=True)
class _Protocol:
    title: str
    name: str
    about: str
    fit: dict[str, Any]
    baselines: tuple[str, ...]


_PAPER = _Protocol(
    "paper's protocol",
    "paper",
    "fitted on POPE COCO-random's own photos with a detector's boxes, tuned over the paper's grid, asked with "
    "VCD's prompt, tested on all photos including the fitted ones, beside sampled baselines",
    {"grid": "paper", "prompt": "vcd"},
    ("sampled", "vcd+sampled", "opera"),
)
_OURS = _Protocol(
    "our protocol",
    "disjoint",
    "fitted and tuned on other COCO photos, over a grid scaled to the model, asked for a yes or no, beside "
    "greedy baselines too",
    {},
    ("sampled", "vcd", "vcd+sampled", "opera"),
)


def reproduce(
    model: HookedLVLM,
    plan: Plan,
    out: Path,
    *,
    limit: int | None = None,
    seed: int = 0,
    progress: bool = True,
) -> list[Table | str]:
    """Tables 1 to 3, MME and the sweep. Writes `out`/index.html, and returns the tables and notes in it.

    `limit` caps the photos per benchmark and per fit (a fit gets at least 8). The same call resumes.
    """
    plan.require()
    inputs, other = plan.inputs, plan.transfer_from and ICT.load(plan.transfer_from)
    if other:
        other.shift(transfer=True).check(model.id)
    page, printed = Page(f"ICT reproduced on {model.cfg.model_name}"), list[Table | str]()

    def show(*things: Table | str) -> None:
        for thing in things:
            page.table(thing) if isinstance(thing, Table) else page.text(thing)
        printed.extend(things)

    folder = Folder(out)
    with folder.held(
        {
            **model.shared_prefix().signature,
            "limit": str(limit),
            "seed": seed,
            "detector": plan.detector or DEFAULT_DETECTOR,
        }
    ):
        fits = _fits(model, plan, folder, limit and max(limit, _FEWEST_FIT_PHOTOS), seed, progress)
        show(*(f"Left out, {name}: {why}." for name, why in inputs.missing.items()))
        if limit:
            show(f"A quick run on at most {limit} photos per benchmark: it checks the mechanics, and is no result.")

        def run(job: Callable[..., Results], what: str, questions: Any, **options: Any) -> dict[str, Results]:
            shared = {"limit": limit, "seed": seed, "progress": progress}
            return {
                protocol.title: job(
                    model,
                    questions,
                    steering=ict,
                    protocol=protocol.name,
                    out=out / protocol.name / what,
                    **shared,
                    **{name: option(protocol) for name, option in options.items()},
                )
                for protocol, ict in fits
            }

        page.heading("The fits")
        for protocol, ict in fits:
            show(f"Under {protocol.title}, ICT is {protocol.about}. Tuned setting: {ict.setting}.")
            page.figure(viz.head_heatmap(ict))

        page.heading("POPE (Table 1)")
        pope = run(evaluate, "pope", inputs.pope.values(), methods=lambda each: [*WITH_STEERING, *each.baselines])
        show(*tables.pope_tables("Table 1", pope))
        for title, results in pope.items():
            printed.extend(f"Under {title}, {verdict}" for verdict in results.verdicts())
            page.text(f"Under {title}, with intervals:")
            page.results(results)

        if inputs.mme:
            page.heading("MME (Figure 3)")
            for title, results in run(
                evaluate, "mme", inputs.mme, methods=lambda each: ["ict", *each.baselines[:2]]
            ).items():
                show(tables.mme_table(title, results))
                page.figure(viz.mme_radar(results))
            show(paper.MME_NOTE)

        if other and "transfer" not in inputs.missing:
            page.heading("Transfer (Table 3)")
            shift = other.shift(transfer=True)
            methods = [
                "plain",
                "ict",
                Method("transfer", shift),
                Method("transfer-random", shift.randomised(seed=seed)),
            ]
            subsets = [questions for name, questions in inputs.pope.items() if name.startswith("gqa")]
            show(f"Steering from {other.model} at {other.setting}, beside a random shift of its size.")
            show(*tables.pope_tables("Table 3", run(evaluate, "transfer", subsets, methods=lambda _: methods)))

        page.heading("Strength and number of heads (Figure 6)")
        for title, results in run(sweep, "sweep", next(iter(inputs.pope.values()))).items():
            page.text(f"Under {title}:")
            page.figure(viz.sweep_curves(results))
        show(paper.SWEEP_NOTE)

        page.heading("Latency (Table 2)")
        show(_latency(model, fits[-1][1], plan, out, limit, progress))
        page.save(out / "index.html")
    return printed


def _fits(
    model: HookedLVLM, plan: Plan, folder: Folder, limit: int | None, seed: int, progress: bool
) -> list[tuple[_Protocol, ICT]]:
    """Each protocol's steering, read back if an earlier run finished it."""
    inputs, fits = plan.inputs, []
    for protocol, photos in (
        (_PAPER, photos_of(inputs.pope.get(CALIBRATION, []))),
        (_OURS, inputs.fit_photos),
    ):
        file = Path(str(folder.path)) / protocol.name / "steering.safetensors"
        if photos and not file.exists():
            detector = load_detector(plan.detector or DEFAULT_DETECTOR) if protocol is _PAPER else None
            folder.begin()
            with resumable(file) as checkpoint:
                options: dict[str, Any] = {
                    "detector": detector,
                    "seed": seed,
                    "checkpoint": checkpoint,
                    "progress": progress,
                }
                ICT.fit(model, pick(photos, limit, seed), **options, **protocol.fit).save(file)
        if photos:
            fits.append((protocol, ICT.load(file)))
    return fits


def _latency(model: HookedLVLM, ict: ICT, plan: Plan, out: Path, limit: int | None, progress: bool) -> Table:
    if not ict.shift().heads:  # tuning chose no steering, which would time nothing
        ict = replace(ict, setting=ict.grid()[0])
    methods = [
        method
        for method in resolve(list(paper.LATENCY_MS), ict, transfer=False, seed=0)[0]
        if method.name in paper.LATENCY_MS
    ]
    images = list(dict.fromkeys(question.image for question in next(iter(plan.inputs.pope.values()))))
    images, device = images[: min(_TIMED_PHOTOS, limit or _TIMED_PHOTOS)], str(model.cfg.device)
    work = partial(measure_latency, model.shared_prefix(), methods, images, paper.LATENCY_TOKENS, progress=progress)
    measured = remember(out / "latency", device, work)
    return tables.latency_table(measured, device)
