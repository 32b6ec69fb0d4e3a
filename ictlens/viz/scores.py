"""Figures of results."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from math import ceil
from typing import Any

import numpy as np
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from ictlens.core.errors import InputError
from ictlens.evaluation.findings import best_rows, points_of
from ictlens.evaluation.results import Results
from ictlens.evaluation.rows import BASELINES, Group, Row, comparable, method_label, metrics_of
from ictlens.tasks.metric import Metric
from ictlens.viz.look import SERIES, finish, line, text

# Looks only: the panels that come first, with their longer titles, and the symbols that papers use.
_TITLES = {"f1": "F1", "accuracy": "Accuracy", "yes_ratio": "Share of yes", "auroc": "AUROC"}
_SYMBOLS = {"alpha": "α", "beta": "β", "gamma": "γ", "top_k": "K"}  # noqa: RUF001
_BASELINE_DASHES = dict(zip(BASELINES.values(), ("dot", "dash"), strict=True))
_LEVEL = {"color": SERIES[-2]}
_RING = {
    "mode": "markers",
    "marker": {"symbol": "circle-open", "size": 15, "color": SERIES[-2], "line": {"width": 2}},
    "showlegend": False,
    "hovertemplate": None,
    "hoverinfo": "skip",
}
_TICK_GAP = 1 / 9  # of an axis


def sweep_curves(results: Results, *, benchmark: str | None = None) -> go.Figure:
    """Scores against a sweep's first setting that varies, with a line per value of its others (the paper's Figure 6).

    There is a panel for each headline metric, and for each that only describes the replies, such as the share of
    yes. Baselines are level lines, and a ring marks the best setting. Results with no sweep give one point, ICT's own
    setting. By default, the first benchmark is drawn.
    """
    benchmark = benchmark or results.rows[0]["benchmark"]
    rows = [row for row in results.rows if row["benchmark"] == benchmark]
    rows = [row for row in rows if row["method"] in _BASELINE_DASHES or not row.get("control")]
    if not any(row.get("swept") for row in rows):
        rows = [{**row, "swept": row.get("swept_method") == row["method"]} for row in rows]
    groups = [group for group in comparable(rows) if any(row.get("swept") for row in group.rows)]
    if not groups:
        raise InputError(f"these results hold no sweep of {benchmark!r}; make one with sweep()")
    curves, axis = _curves(groups)
    points = [point for curve in curves.values() for point in curve]
    ends, ticks = _sweep_axis([x for x, _ in points])
    lines: list[tuple[str, list[tuple[Any, Row]], dict[str, Any]]] = [
        (name, curve, {"mode": "lines+markers", "line": line(index)})
        for index, (name, curve) in enumerate(curves.items())
    ]
    lines += [
        (method_label(row) + group.mark, [(x, row) for x in ends], {"mode": "lines", "line": _LEVEL | {"dash": dash}})
        for group in groups
        for row in group.rows
        if (dash := _BASELINE_DASHES.get(row["method"]))
    ]
    picked = [row for group in groups if len(own := points_of(group)) > 1 for row in best_rows(own)[:1]]
    best = list({id(row): (x, row) for x, row in points if row in picked}.values())
    lines += [("best", best, _RING)] * bool(best)

    metrics = _panels([row for _, row in points])
    n_rows, titles = ceil(len(metrics) / 2), [text(_TITLES.get(metric.name, metric.label)) for metric in metrics]
    figure = make_subplots(n_rows, min(2, len(metrics)), subplot_titles=titles, vertical_spacing=0.4 / n_rows)
    for panel, metric in enumerate(metrics):
        place, percent = {"row": 1 + panel // 2, "col": 1 + panel % 2}, metric.scale == 100
        for name, curve, style in lines:
            x = [each if ticks["type"] == "linear" else text(each) for each, _ in curve]
            values = [row.get(metric.name) for _, row in curve]
            y = values if percent else [value and value * metric.scale for value in values]
            hover = f"{text(axis)}: %{{x}}<br>%{{y:{'.1%' if percent else '.4~g'}}}"
            shown = {"name": text(name), "legendgroup": name, "showlegend": panel == 0, "hovertemplate": hover}
            figure.add_scatter(x=x, y=y, **shown | style, **place)
        figure.update_yaxes(tickformat=".1~%" if percent else None, zeroline=False, **place)
        figure.update_xaxes(title={"text": text(axis), "standoff": 6}, zeroline=False, **ticks, **place)
    methods = " and ".join(dict.fromkeys(row["swept_method"] for _, row in points))
    by_heads = all(row["swept_over"] == "alpha,beta,top_k" for _, row in points)
    title = "Steering strength and number of heads" if by_heads else f"Settings of {methods}"
    about = f"{benchmark} · {points[0][1]['n']} questions" + " · ring: the best, picked on these photos" * bool(best)
    return finish(figure, title, about, height=160 + 260 * n_rows)


def _sweep_axis(values: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
    """The ends of a level line, and the axis. Numbers lie to scale, with ticks at those tried where there is room."""
    tried = [value for _, value in sorted(set(map(_order, values)))]
    if not all(type(value) in (int, float) for value in tried):
        return [tried[0], tried[-1]], {"type": "category", "categoryarray": list(map(text, tried))}
    low, high = (tried[0], tried[-1]) if len(tried) > 1 else (tried[0] - 1, tried[0] + 1)
    ticks: list[float] = []
    for value in sorted(tried, key=lambda value: (value not in (0, low, high), value)):
        if all(abs(value - tick) >= (high - low) * _TICK_GAP for tick in ticks):
            ticks.append(value)
    return [low, high], {"type": "linear", "tickvals": sorted(ticks), "tickformat": "~g", "tickangle": 0}


def _order(value: Any) -> tuple[bool, Any]:
    return (False, value) if isinstance(value, int | float) else (True, str(value))


def _curves(groups: Sequence[Group]) -> tuple[dict[str, list[tuple[Any, Row]]], str]:
    """Each line's (x, row) points in order, by its name in the legend; and the title of the x axis."""
    sweeps: defaultdict[tuple[str, str, str], list[Row]] = defaultdict(list)
    for group in groups:
        for row in (row for row in group.rows if row.get("swept")):
            sweeps[row["swept_method"], row["swept_over"], group.mark].append(row)
    curves: defaultdict[str, list[tuple[Any, Row]]] = defaultdict(list)
    axes = []
    for (method, over, mark), rows in sweeps.items():
        names = over.split(",")
        x = next((name for name in names if len({_order(row[name]) for row in rows}) > 1), names[0])
        others = [name for name in names if name != x]
        follower = others[0] if others and x == names[0] else None
        tied = [follower] if follower and all(row[follower] == row[x] for row in rows) else []
        others = others[len(tied) :][::-1]
        axes.append(axis := " = ".join(_SYMBOLS.get(name, name) for name in (x, *tied)))
        whose = [f"{method} by {axis}"] if len({key[:2] for key in sweeps}) > 1 else []
        lines = _lines(rows, x, others, None if tied else follower)
        for values in sorted(lines, key=lambda values: list(map(_order, values))):
            shown = [
                f"{_SYMBOLS.get(name, name)} = {f'{value:g}' if type(value) is float else value}"
                for name, value in zip(others, values, strict=True)
            ]
            ordered = sorted(lines[values], key=lambda row: _order(row[x]))
            curves[(", ".join(whose + shown) or method) + mark] += [(row[x], row) for row in ordered]
    return curves, " or ".join(dict.fromkeys(axes))


def _lines(rows: Sequence[Row], x: str, others: Sequence[str], follower: str | None) -> dict[tuple, list[Row]]:
    """Rows by their values of the `others`.

    In one run the `follower`, which is the last of those, may have equalled x, and in another have been fixed. The
    first run's rows then stay one line, and do not fall apart into a point for each value.
    """
    lines: defaultdict[tuple, list[Row]] = defaultdict(list)
    for row in rows:
        lines[tuple(_order(row[name])[1] for name in others)].append(row)
    if follower:
        equal = {values: [row for row in own if row[follower] == row[x]] for values, own in lines.items()}
        alone = [values for values, own in equal.items() if len(own) == len(lines[values])]
        for rest in {values[:-1] for values in alone}:
            joined = [row for values, own in equal.items() if values[:-1] == rest for row in own]
            lines[*rest, _SYMBOLS.get(x, x)] = joined
        for values in alone:
            del lines[values]
    return lines


def _panels(rows: Sequence[Row]) -> list[Metric]:
    metrics = {metric.name: metric for row in rows for metric in metrics_of(row)}
    ordered = [metrics[name] for name in dict.fromkeys([*_TITLES, *metrics]) if name in metrics]
    return [metric for metric in ordered if metric.headline or metric.better is None] or ordered


def mme_radar(results: Results) -> go.Figure:
    """Each method's MME score, out of 200, by category (the paper's Figure 3)."""
    groups = comparable(row for row in results.rows if "accuracy_plus" in row)
    if not groups:
        raise InputError("these results hold no MME scores")
    # Every category has its own truth. A ring takes each one's first, second ... truth under one scorer version.
    rings: defaultdict[str, list[Row]] = defaultdict(list)
    seen, versions = Counter[tuple[str, int]](), {group.version for group in groups}
    for group in groups:
        seen[group.benchmark, group.version] += 1
        number = seen[group.benchmark, group.version]
        mark = f", scorer version {group.version}" * (len(versions) > 1) + f", truth {number}" * (number > 1)
        for row in group.rows:
            rings[method_label(row) + mark].append(row)
    figure = go.Figure()
    for index, (name, rows) in enumerate(rings.items()):
        ring = [*rows, rows[0]]
        categories = [text(row["benchmark"].removeprefix("mme-").replace("_", " ")) for row in ring]
        figure.add_scatterpolar(r=[row["score"] for row in ring], theta=categories, name=text(name), line=line(index))
    figure.update_layout(polar={"radialaxis": {"range": [0, 200], "dtick": 50}, "angularaxis": {"rotation": 90}})
    return finish(figure, "MME", "100 x (accuracy + share of images with both answers right)", height=560)


def method_gains(results: Results, *, metric: str = "accuracy", against: str = "plain") -> go.Figure:
    """Each method's difference from `plain` or from `yes-bias` in a headline metric, with its paired 95% interval."""
    key = next((f"{metric}_{suffix}" for suffix, name in BASELINES.items() if name == against), "")
    series = [
        (group, own) for group in comparable(results.rows) if (own := [r for r in group.rows if f"{key}_low" in r])
    ]
    if not series:
        raise InputError(f"these results hold no interval of {metric!r} against {against!r}")
    declared = next((each for each in series[0][0].metrics if each.name == metric), Metric(metric))
    methods, figure = list(dict.fromkeys(method_label(row) for _, own in series for row in own)), go.Figure()
    for index, (group, own) in enumerate(series):
        gain, low, high = (declared.scale * np.array([row[key + end] for row in own]) for end in ("", "_low", "_high"))
        figure.add_scatter(
            x=gain,
            y=[methods.index(method_label(row)) + 0.7 * ((index + 0.5) / len(series) - 0.5) for row in own],
            error_x={"array": high - gain, "arrayminus": gain - low, "width": 0},
            name=text(group.title),
            mode="markers",
            marker={"color": line(index)["color"], "size": 9, "symbol": index},
            text=[declared.format(row[key], sign="+") for row in own],
            hovertemplate="%{text}",
            showlegend=True,
        )
    label, baseline = declared.label, " or ".join(dict.fromkeys(group.label(against) for group, _ in series))
    figure.update_xaxes(title=text(f"points of {label} over {baseline}"), zerolinewidth=2)
    labels = {"tickvals": list(range(len(methods))), "ticktext": list(map(text, methods))}
    figure.update_yaxes(range=[len(methods) - 0.5, -0.5], automargin=True, zeroline=False, showgrid=False, **labels)
    about = "bars: 95% intervals, by a paired bootstrap over photos" + " · lower is better" * (
        declared.better == "lower"
    )
    height = 200 + len(methods) * (22 + 10 * len(series))
    return finish(figure, f"{label[0].upper()}{label[1:]} against {baseline}", about, height=height)
