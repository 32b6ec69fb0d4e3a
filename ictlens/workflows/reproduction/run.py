"""Running the paper's experiments, under its protocol and under ours."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ictlens import viz
from ictlens.core.errors import InputError
from ictlens.core.files import check_checkpoints, check_resumable, remember, resumable
from ictlens.core.lock import LOCK, LOCK_NAME
from ictlens.core.page import Page, page_kind
from ictlens.core.processes import from_main, is_main
from ictlens.core.records import read_json
from ictlens.core.runner import RESUME_REMEDY
from ictlens.core.tables import Table
from ictlens.data.detectors.loading import load_detector
from ictlens.data.photos import pick
from ictlens.data.sources import REPOPE, Layout
from ictlens.evaluation.evaluate import evaluate
from ictlens.evaluation.folder import Folder
from ictlens.evaluation.folder_files import check_results_folder, settings_kind
from ictlens.evaluation.results import Results
from ictlens.evaluation.sweep import sweep
from ictlens.methods.choosing import WITH_STEERING, learned
from ictlens.methods.ict.fit import ICT
from ictlens.methods.ict.storage import STEERING
from ictlens.methods.method import Method
from ictlens.methods.registry import named
from ictlens.models.hooked import HookedLVLM
from ictlens.tasks.base import by_benchmark
from ictlens.tasks.pope import photos_of
from ictlens.workflows.reproduction import paper, tables, wordings
from ictlens.workflows.reproduction.latency import measure_latency
from ictlens.workflows.reproduction.plan import CALIBRATION, Plan

_FEWEST_FIT_PHOTOS = 8
_TIMED_PHOTOS = 5
_BESIDE_OPERA = "plain, asked as opera"
_PAGE = page_kind("a reproduction's page", "ICT reproduced on .*")


@dataclass(frozen=True)
class _Protocol:
    title: str
    name: str
    about: str
    fit: dict[str, Any]
    baselines: tuple[str, ...]
    wording: wordings.Wording | None = None
    """None keeps the checkpoint's chat template."""


_PAPER = _Protocol(
    "the paper's protocol",
    "paper",
    "fitted on POPE COCO-random's own photos with a detector's boxes, tuned over the paper's grid, asked as "
    "VCD's scripts ask, tested on all photos including the fitted ones, beside sampled baselines",
    {"grid": "paper"},
    ("sampled", "vcd+sampled"),
    wordings.VCD,
)
_OURS = _Protocol(
    "our protocol",
    "disjoint",
    "fitted and tuned on other COCO photos, over a grid scaled to the model, asked for a yes or no, beside "
    "greedy baselines too",
    {},
    ("sampled", "vcd", "vcd+sampled", "opera"),
)


def check_reproduction_folder(plan: Plan, out: Path) -> None:
    """Raise if any of the experiments would harm a file in `out`. It needs no model and changes nothing."""
    if not is_main():
        return
    settings_kind("reproduction").check(out / "settings.json")
    LOCK.check(out / LOCK_NAME)
    _PAGE.check(out / "index.html")
    check_checkpoints(out / "latency")
    pope = plan.inputs.pope
    experiments: dict[str, list[Any]] = {
        "pope": list(pope.values()),
        "mme": plan.inputs.mme,
        "transfer": [questions for name, questions in pope.items() if plan.transfer_from and name.startswith("gqa")],
        "sweep": list(pope.values())[:1],
    }
    check_results_folder(out / "setup", by_benchmark(plan.inputs.setup) if plan.inputs.setup else {}, methods=["*"])
    check_results_folder(out / _PAPER.name / "opera", by_benchmark(pope.values()), methods=["*"])
    for protocol in (_PAPER, _OURS):
        STEERING.check(file := out / protocol.name / "steering.safetensors")
        check_resumable(file)
        for name, questions in experiments.items():
            if questions:
                check_results_folder(file.with_name(name), by_benchmark(questions), methods=["*"])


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
    check_reproduction_folder(plan, out)
    other = plan.transfer_from and ICT.load(plan.transfer_from)
    if other:
        other.shift(transfer=True).check(model.host())
    folder, run = Folder(out, holds="reproduction"), _Run(model, plan, out, limit, seed, progress)
    settings = {"limit": str(limit), "seed": seed, "detector": plan.detector, "wordings": 1}
    with folder.held(model.shared_prefix(), None, settings):
        if run.worded[_PAPER.name][0] is not model:
            from_main(partial(_require_wordings, out / "settings.json"))
        run.preamble()
        if wordings.is_llava(model) and plan.inputs.setup:
            run.setup()
        run.fit(folder)
        run.pope()
        if plan.inputs.mme:
            run.mme()
        if other and "transfer" not in plan.inputs.missing:
            run.transfer(other)
        run.sweep()
        run.latency()
        run.page.save(out / "index.html", _PAGE)
    return run.printed


def _require_wordings(file: Path) -> None:
    """A steering file does not record its chat template, so nothing else would tell an older one from today's."""
    if file.exists() and "wordings" not in read_json(file):
        raise InputError(
            f"{file.parent}: was begun by ictlens 0.3 or before, whose prompts were not the baselines' own; "
            f"{RESUME_REMEDY}"
        )


class _Run:
    """The experiments. Each adds its part to the page and to what is printed."""

    def __init__(self, model: HookedLVLM, plan: Plan, out: Path, limit: int | None, seed: int, progress: bool) -> None:
        self.model, self.plan, self.inputs, self.out = model, plan, plan.inputs, out
        self.limit, self.seed, self.progress = limit, seed, progress
        self.page = Page(f"ICT reproduced on {model.cfg.model_name}")
        self.printed: list[Table | str] = []
        self.fits: list[tuple[_Protocol, ICT]] = []
        self.worded = {
            each.name: each.wording.on(model) if each.wording else (model, "yes-no") for each in (_PAPER, _OURS)
        }
        """For each protocol, the model behind its chat template, and the name of its instruction."""
        self._shared: dict[str, Any] = {"limit": limit, "seed": seed, "progress": progress}

    def _show(self, *things: Table | str) -> None:
        for thing in things:
            if isinstance(thing, Table):
                self.page.table(thing)
            else:
                self.page.text(thing)
        self.printed += things

    def _each(self, what: str) -> Iterator[tuple[_Protocol, HookedLVLM, dict[str, Any]]]:
        """Each protocol that has a fit, with its model and the options that evaluate it."""
        for protocol, ict in self.fits:
            options = {"steering": ict, "protocol": protocol.name, "out": self.out / protocol.name / what}
            yield protocol, self.worded[protocol.name][0], options | self._shared

    def _asked_as(self, wording: wordings.Wording, questions: Any, methods: list[str], out: Path) -> Results:
        model, prompt = wording.on(self.model)
        return evaluate(model, questions, methods=methods, prompt=prompt, controls=False, out=out, **self._shared)

    def preamble(self) -> None:
        if (samples := Layout(self.plan.data).samples_note.exists()) or self.limit:
            size = "sample photos, not POPE's" if samples else f"at most {self.limit} photos per benchmark"
            caveat = f"A quick run on {size}: it checks the mechanics, and is no result."
            self.page.text(caveat, notice=True)
            self.printed.append(caveat)
        self._show(*(f"Left out, {name}: {why}." for name, why in self.inputs.missing.items()))

    def setup(self) -> None:
        """It comes first, and is printed at once, so that a wrong set-up shows in minutes."""
        self.page.heading("Is the set-up right?")
        table = tables.setup_table(self._asked_as(wordings.LLAVA, self.inputs.setup, ["plain"], self.out / "setup"))
        self._show(table, paper.SETUP_NOTE)
        if self.progress and is_main():
            print(table, file=sys.stderr)

    def fit(self, folder: Folder) -> None:
        """Each protocol's steering, read back if an earlier run finished it."""
        self.page.heading("The fits")
        calibration = photos_of(self.inputs.pope.get(CALIBRATION, []))
        for protocol, photos in ((_PAPER, calibration), (_OURS, self.inputs.fit_photos)):
            if not photos:
                continue
            file = self.out / protocol.name / "steering.safetensors"
            if not from_main(file.exists):
                photos = pick(photos, self.limit and max(self.limit, _FEWEST_FIT_PHOTOS), self.seed)
                model, prompt = self.worded[protocol.name]
                options = {"prompt": prompt, "seed": self.seed, "progress": self.progress, **protocol.fit}
                if protocol is _PAPER:
                    options["detector"] = load_detector(self.plan.detector, device=self.model.cfg.device)
                folder.begin()  # only now, so that a detector that will not load can still be changed
                with resumable(file) as checkpoint:
                    ICT.fit(model, photos, checkpoint=checkpoint, **options).save(file)
            ict = from_main(partial(ICT.load, file))
            self.fits.append((protocol, ict))
            self._show(f"Under {protocol.title}, ICT is {protocol.about}. Tuned setting: {ict.setting}.")
            self.page.figure(viz.head_heatmap(ict))

    def pope(self) -> None:
        self.page.heading("POPE (Table 1)")
        questions = self.inputs.pope.values()
        results = {
            protocol.title: evaluate(
                model,
                questions,
                methods=[*WITH_STEERING, *learned(options["steering"]), *protocol.baselines],
                **options,
            )
            for protocol, model, options in self._each("pope")
        }
        joined = dict(results)
        if _PAPER.title in results:
            opera = self._asked_as(wordings.OPERA, questions, ["opera", "plain"], self.out / _PAPER.name / "opera")
            rows = [{**row, "method": _BESIDE_OPERA} if row["method"] == "plain" else row for row in opera.rows]
            joined[_PAPER.title] = Results([*results[_PAPER.title].rows, *rows])
            results["OPERA's protocol"] = opera
        self._show(*tables.pope_tables("Table 1", joined), *[paper.OPERA_NOTE] * (_PAPER.title in results))
        if any(subset in self.inputs.pope for subset in REPOPE):
            self._show(paper.REPOPE_NOTE)
        for title, each in results.items():
            self.printed += [f"Under {title}, {verdict}" for verdict in each.verdicts()]
            self.page.heading(f"POPE in full, under {title}")
            self.page.results(each)

    def mme(self) -> None:
        self.page.heading("MME (Figure 3)")
        for protocol, model, options in self._each("mme"):
            results = evaluate(
                model,
                self.inputs.mme,
                methods=["ict", *learned(options["steering"]), *protocol.baselines[:2]],
                **options,
            )
            self._show(tables.mme_table(protocol.title, results))
            self.page.figure(viz.mme_radar(results))
        self._show(paper.MME_NOTE)

    def transfer(self, other: ICT) -> None:
        self.page.heading("Transfer (Table 3)")
        shift = other.shift(transfer=True)
        borrowed = [
            Method("transfer", shift),
            Method("transfer-random", shift.randomised(seed=self.seed), control=True),
        ]
        gqa = [questions for name, questions in self.inputs.pope.items() if name.startswith("gqa")]
        results = {
            protocol.title: evaluate(model, gqa, methods=["ict", *borrowed], **options)
            for protocol, model, options in self._each("transfer")
        }
        self._show(f"Steering from {other.model} at {other.setting}, beside a random shift of its size.")
        self._show(*tables.pope_tables("Table 3", results))

    def sweep(self) -> None:
        self.page.heading("Strength and number of heads (Figure 6)")
        for protocol, model, options in self._each("sweep"):
            self.page.text(f"Under {protocol.title}:")
            self.page.figure(viz.sweep_curves(sweep(model, next(iter(self.inputs.pope.values())), **options)))
        self._show(paper.SWEEP_NOTE)

    def latency(self) -> None:
        self.page.heading("Latency (Table 2)")
        fit = self.fits[-1][1]
        if not fit.setting.steers:  # tuning chose no steering, which would time nothing
            fit = replace(fit, setting=fit.grid()[0])
        methods = [named(name, steering=fit, seed=self.seed) for name in paper.LATENCY_MS]
        images = list(dict.fromkeys(question.image for question in next(iter(self.inputs.pope.values()))))
        images, device = images[: self.limit][:_TIMED_PHOTOS], str(self.model.cfg.device)
        path = self.model.shared_prefix()
        work = partial(measure_latency, path, methods, images, paper.LATENCY_TOKENS, progress=self.progress)
        self._show(tables.latency_table(from_main(partial(remember, self.out / "latency", device, work)), device))
