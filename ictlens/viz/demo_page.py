"""The demo's page. Its pictures are drawn by the template, so it is small and needs no plotly."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ictlens.core.album import Thumbnail
from ictlens.core.answers import parse_answer
from ictlens.core.images import Frame
from ictlens.core.page import page_kind, write_page
from ictlens.evaluation.findings import BETTER, PLAIN, WORSE, finding, is_control, standing, tally
from ictlens.evaluation.results import Results
from ictlens.evaluation.rows import Group, Row, comparable, lead_metric
from ictlens.methods.ict.fit import ICT
from ictlens.methods.plus.objects import Said
from ictlens.tasks.yesno import Question
from ictlens.viz.report import benchmarks_of

DEMO_PAGE = page_kind("a demo page", "ictlens demo")
METHOD = "ict"
"""The method that the demo explains."""

_HERO = 560  # pixels


@dataclass(frozen=True)
class Example:
    """The question that the page leads with, and how it stands among all that were asked."""

    question: Question
    said: Mapping[str, Said]
    """By method: plain, the one that is explained, and `ask`'s default."""
    n_asked: int
    n_wrong: int
    """Without steering."""
    n_fixed: int
    n_broken: int


@dataclass(frozen=True, eq=False)
class Demo:
    """All that the page shows. `str()` gives its gist."""

    fit: ICT
    steering: str
    """What `--steering` takes for it."""
    is_shipped: bool
    example: Example
    noised: Sequence[Thumbnail]
    held_out: Results
    """Shipped results, which are of another model unless the fit is shipped too."""

    def findings(self) -> list[str]:
        """What the held-out results say of the method that is explained, and of all."""
        own = [row for row in self.held_out.rows if row["method"] == METHOD and standing(row)]
        against_bias = {words for row in own for baseline, words in standing(row).items() if baseline != PLAIN}
        meaning = " So here it gains no more than a push towards yes does." * (
            bool(against_bias) and BETTER not in against_bias
        )
        return [f"ICT {tally(own)}.{meaning}"] * bool(own) + [finding(comparable(self.held_out.rows))]

    def __str__(self) -> str:
        question, width = self.example.question, max(map(len, self.example.said)) + 1
        lines = [f"{question.image.name}: {question.text} (The true answer is {'yes' if question.label else 'no'}.)"]
        lines += [f"  {f'{method}:':{width}} {said}" for method, said in self.example.said.items()]
        lines += ["", f"One example is not a result. On held-out photos, with {self.held_out.settings['model']}:"]
        return "\n".join(lines + [f"  {sentence}" for sentence in self.findings()])


def write_demo(out: Path, demo: Demo) -> None:
    question = demo.example.question
    size = Frame.of(question.image).upright_size * 2
    answers = [
        {"method": method, "said": said, "right": parse_answer(said.text) == question.label}
        for method, said in demo.example.said.items()
    ]
    windows = [
        ("second look", [edge / whole for edge, whole in zip(window, size, strict=True)])
        for said in demo.example.said.values()
        if (window := getattr(said, "window", None))
    ]
    write_page(
        out,
        DEMO_PAGE,
        "demo.html",
        title="ictlens demo",
        demo=demo,
        photo=Thumbnail.of(question.image, side=_HERO),
        answers=answers,
        windows=windows,
        heads=_heads(demo.fit),
        shift=_shift(demo.fit),
        benchmarks=[each | {"board": _board(each["group"])} for each in benchmarks_of(demo.held_out) if each["lead"]],
        steering=shlex.quote(demo.steering),
        model=shlex.quote(demo.fit.model.name),
    )


def _heads(fit: ICT) -> dict[str, Any]:
    """How well each head notices noise on an object, from 0 at chance to 1, and the heads that are steered."""
    steered = {head for level in (fit.image, fit.object) for head in level.top_heads(fit.setting.top_k)}
    notices = ((fit.object.accuracy - fit.object.chance) / (1 - fit.object.chance)).clamp(0, 1)
    return {"notices": notices.tolist(), "steered": sorted(steered)}


def _shift(fit: ICT) -> dict[str, Any]:
    """The best head's outputs on clean and noised photos, and their means, in a square from 0 to 1."""
    head = fit.object.top_heads(1)[0]
    points = fit.object.along_shift(head)
    low, high = torch.aminmax(points.flatten(0, 1), dim=0)
    points = (points - low) / (high - low).clamp_min(1e-12)
    return {"head": head, "clean": points[0].tolist(), "noised": points[1].tolist(), "means": points.mean(1).tolist()}


def _board(group: Group) -> list[dict[str, Any]]:
    """Each method's gain over plain, best first, with its interval as shares of an axis that holds them all."""
    metric = lead_metric(group.rows[0])
    assert metric
    rows = [row for row in group.rows if metric.name in row]
    rows.sort(key=lambda row: row[metric.name], reverse=metric.better != "lower")
    gaps = [[row.get(f"{metric.name}_vs_plain{end}", 0.0) for end in ("_low", "", "_high")] for row in rows]
    low, high = min(0, *map(min, gaps)), max(0, *map(max, gaps))
    return [
        {
            "row": row,
            "score": metric.format(row[metric.name]),
            "places": [(value - low) / (high - low or 1) for value in (0, *gap)],
            "has_interval": PLAIN in standing(row),
            "is_control": is_control(row),
            "verdict": _verdict(row),
        }
        for row, gap in zip(rows, gaps, strict=True)
    ]


def _verdict(row: Row) -> tuple[str, str]:
    """A row's standing in a few words, and its tone."""
    words = standing(row)
    if is_control(row) or PLAIN not in words:
        return "control" * (is_control(row) and row["method"] != PLAIN), "faint"
    if words[PLAIN] == WORSE:
        return f"{WORSE} {PLAIN}", "bad"
    if words[PLAIN] != BETTER:
        return "no clear gain", "faint"
    if unbeaten := [baseline for baseline, each in words.items() if each != BETTER]:
        return f"beats {PLAIN}, but not {' or '.join(unbeaten)}", "partly"
    return f"beats {' and '.join(words)}", "good"
