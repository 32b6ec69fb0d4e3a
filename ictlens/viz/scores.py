"""Figures of results."""

from collections import defaultdict

import numpy as np
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from ictlens.core.errors import InputError
from ictlens.evaluation.results import BASELINES, COLUMNS, Results, Row
from ictlens.viz.look import SERIES, finish, line, text

_SWEPT = {"f1": "F1", "accuracy": "Accuracy", "yes_ratio": "Share of yes", "auroc": "AUROC"}


def sweep_curves(results: Results, *, benchmark: str | None = None) -> go.Figure:
    """Scores against alpha, a line per K (the paper's Figure 6). By default, of the first benchmark."""
    benchmark = benchmark or results.rows[0]["benchmark"]
    rows = [row for row in results.rows if row["benchmark"] == benchmark]
    swept = [row for row in rows if "alpha" in row]
    if not swept:
        raise InputError(f"these results hold no sweep of {benchmark!r}")
    tied = all(row["alpha"] == row["beta"] for row in swept)
    curves: defaultdict[str, list[Row]] = defaultdict(list)
    for row in sorted(swept, key=lambda row: (row["top_k"], 0 if tied else row["beta"], row["alpha"])):
        curves[f"K = {row['top_k']}" + ("" if tied else f", β = {row['beta']:g}")].append(row)

    metrics = [name for name in _SWEPT if name in swept[0]]
    figure = make_subplots(2, 2, subplot_titles=[_SWEPT[name] for name in metrics], vertical_spacing=0.16)
    for panel, metric in enumerate(metrics):
        alphas = [min(row["alpha"] for row in swept), max(row["alpha"] for row in swept)]
        traces = [
            (
                name,
                [row["alpha"] for row in curve],
                [row[metric] for row in curve],
                "lines+markers",
                line(index),
            )
            for index, (name, curve) in enumerate(curves.items())
        ]
        traces += [
            (
                row["method"],
                alphas,
                [row[metric]] * 2,
                "lines",
                {"color": SERIES[-2], "dash": dash},
            )
            for row in rows
            if (dash := {"plain": "dot", "yes-bias": "dash"}.get(row["method"]))
        ]
        for name, x, y, mode, style in traces:
            trace = go.Scatter(x=x, y=y, name=name, mode=mode, line=style, legendgroup=name, showlegend=panel == 0)
            figure.add_trace(trace, 1 + panel // 2, 1 + panel % 2)
    figure.update_xaxes(zeroline=False).update_xaxes(title="α = β" if tied else "α", row=2)  # noqa: RUF001
    figure.update_yaxes(tickformat=".0%", zeroline=False)
    return finish(
        figure, "Steering strength and number of heads", f"{benchmark} · {rows[0]['n']} questions", height=640
    )


def mme_radar(results: Results) -> go.Figure:
    """Each method's MME score, out of 200, by category (the paper's Figure 3)."""
    methods: defaultdict[str, list[Row]] = defaultdict(list)
    for row in results.rows:
        if "accuracy_plus" in row:
            methods[row["method"]].append(row)
    if not methods:
        raise InputError("these results hold no MME scores")
    figure = go.Figure()
    for index, (method, rows) in enumerate(methods.items()):
        ring = [*rows, rows[0]]
        categories = [text(row["benchmark"].removeprefix("mme-").replace("_", " ")) for row in ring]
        figure.add_scatterpolar(r=[row["score"] for row in ring], theta=categories, name=text(method), line=line(index))
    figure.update_layout(polar={"radialaxis": {"range": [0, 200], "dtick": 50}, "angularaxis": {"rotation": 90}})
    return finish(figure, "MME", "100 x (accuracy + share of images with both answers right)", height=560)


def method_gains(results: Results, *, metric: str = "accuracy", against: str = "plain") -> go.Figure:
    """Each method's difference from `plain` or from `yes-bias`, with its paired 95% interval."""
    key = next((f"{metric}_{suffix}" for suffix, name in BASELINES.items() if name == against), "")
    rows = [row for row in results.rows if f"{key}_low" in row]
    if not rows:
        raise InputError(f"these results hold no interval of {metric!r} against {against!r}")
    methods, figure = list(dict.fromkeys(row["method"] for row in rows)), go.Figure()
    benchmarks, scale = list(dict.fromkeys(row["benchmark"] for row in rows)), 1 if metric == "score" else 100
    for index, benchmark in enumerate(benchmarks):
        own = [row for row in rows if row["benchmark"] == benchmark]
        gain, low, high = (scale * np.array([row[key + end] for row in own]) for end in ("", "_low", "_high"))
        figure.add_scatter(
            x=gain,
            y=[methods.index(row["method"]) + 0.7 * ((index + 0.5) / len(benchmarks) - 0.5) for row in own],
            error_x={"array": high - gain, "arrayminus": gain - low, "width": 0},
            name=text(benchmark),
            mode="markers",
            marker={"color": line(index)["color"], "size": 9, "symbol": index},
            hovertemplate="%{x:+.1f}",
            showlegend=True,
        )
    figure.update_xaxes(title=text(f"points of {COLUMNS[metric]} over {against}"), zerolinewidth=2)
    labels = {"tickvals": list(range(len(methods))), "ticktext": list(map(text, methods))}
    figure.update_yaxes(range=[len(methods) - 0.5, -0.5], automargin=True, zeroline=False, showgrid=False, **labels)
    about = "bars: 95% intervals, by a paired bootstrap over photos"
    height = 200 + len(methods) * (22 + 10 * len(benchmarks))
    return finish(figure, f"{COLUMNS[metric][0].upper()}{COLUMNS[metric][1:]} against {against}", about, height=height)
