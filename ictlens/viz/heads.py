"""Maps of heads."""

import plotly.graph_objects as go
from plotly.subplots import make_subplots

from ictlens.analysis.probes import ProbeScores
from ictlens.errors import InputError
from ictlens.ict import ICT
from ictlens.viz.look import finish

# Centred on chance: orange below it, and ever darker blue above.
_ACCURACY = [
    [0, "#b35806"],
    [0.5, "#ffffff"],
    [0.7, "#c6dbef"],
    [0.85, "#6baed6"],
    [0.95, "#2171b5"],
    [1, "#08306b"],
]


def head_heatmap(fit: ICT | ProbeScores, *, top_k: int | None = None) -> go.Figure:
    """Each head's held-out probe accuracy, with layers down the side and the `top_k` best heads marked.

    An `ICT` gives a panel per level and marks the heads that it steers; scores from `train_probes` give one.
    """
    panels: dict[str, ProbeScores]
    if isinstance(fit, ICT):
        panels = {"Image level": fit.image, "Object level": fit.object}
        top_k = fit.setting.top_k if top_k is None else top_k
        title = "Heads that tell a clean image from a corrupted one"
        notes = [fit.model.name, f"{len(fit.origin.fit_images)} photos"]
    elif isinstance(fit, ProbeScores):
        panels, title, notes = {"": fit}, "Heads that tell the two sides apart", []
    else:
        raise InputError(f"head_heatmap draws an ICT or what train_probes returns, not a {type(fit).__name__}")

    figure = make_subplots(1, len(panels), subplot_titles=list(panels), shared_yaxes=True, horizontal_spacing=0.04)
    for column, scores in enumerate(panels.values(), 1):
        ranks = {head: rank for rank, head in enumerate(scores.top_heads(scores.accuracy.numel()), 1)}
        n_layers, n_heads = scores.accuracy.shape
        heatmap = go.Heatmap(
            z=scores.accuracy.numpy(),
            customdata=[[ranks[layer, head] for head in range(n_heads)] for layer in range(n_layers)],  # type: ignore[index]
            hovertemplate="<b>L%{y}H%{x}</b><br>accuracy %{z:.1%}<br>rank %{customdata}<extra></extra>",
            coloraxis="coloraxis",
            xgap=1,
            ygap=1,
        )
        figure.add_trace(heatmap, 1, column)
        if top_k:
            layers, heads = zip(*scores.top_heads(top_k), strict=True)
            dot = {"size": 7, "color": "#f0e442", "line": {"color": "#000000", "width": 1}}
            figure.add_trace(go.Scatter(x=heads, y=layers, mode="markers", marker=dot, hoverinfo="skip"), 1, column)

    axis = {"showgrid": False, "zeroline": False}
    figure.update_xaxes(title="head", range=[-0.5, n_heads - 0.5], dtick=1 + n_heads // 17, **axis)
    figure.update_yaxes(range=[n_layers - 0.5, -0.5], dtick=1 + n_layers // 17, **axis)
    bar = {"title": {"text": "probe accuracy", "side": "right"}, "tickformat": ".0%", "thickness": 14}
    figure.update_layout(
        yaxis_title="layer",
        showlegend=False,
        coloraxis={"colorscale": _ACCURACY, "cmin": 0, "cmax": 1, "colorbar": bar},
    )
    notes += [f"dots: the top {top_k}"] if top_k else []
    return finish(figure, title, " · ".join(notes), height=min(900, max(340, 170 + 14 * n_layers)))
