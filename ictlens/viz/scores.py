"""Figures of results."""

from collections import defaultdict

import plotly.graph_objects as go
from plotly.subplots import make_subplots

from ictlens.errors import InputError
from ictlens.results import Results, Row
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
