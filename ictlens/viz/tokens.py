"""Figures with a column per token."""

from collections.abc import Sequence
from typing import Any

import plotly.graph_objects as go
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from ictlens.core.errors import InputError
from ictlens.core.images import ImageLike
from ictlens.core.interventions import FwdHooks
from ictlens.viz.look import BLUES, SERIES, colour_axis, finish, token
lazy from ictlens.methods.choosing import Fit
lazy from ictlens.models.hooked import HookedLVLM
lazy from ictlens.models.inputs import Inputs


def image_attention(
    model: HookedLVLM, prompt: str, *, image: ImageLike, steering: Fit | FwdHooks, transfer: bool = False
) -> go.Figure:
    """Each text token's share of attention on the image, plain and steered (the paper's Figure 5).

    The share is the mean over all heads. An `ICT` steers every position here, since at the last token alone it
    would leave the others as they are; pass `fwd_hooks` for anything else. `transfer` is as for `ICT.hooks`.
    """
    inputs = model.prepare(prompt, image=image)
    is_image = model.image_token_mask(inputs)[0]
    if not is_image.any():
        raise InputError("attention on the image needs an image")
    start, about = int(is_image.nonzero()[-1]) + 1, "mean of all heads"
    if not isinstance(steering, Sequence):
        everywhere = steering.at(positions="all")
        steering, about = everywhere.hooks(transfer=transfer), f"{about} · {everywhere.setting}"
    labels = list(map(token, model.to_str_tokens(inputs)[start:]))
    figure = go.Figure()
    for name, hooks, colour in (("plain", [], SERIES[-1]), ("steered", steering, SERIES[0])):
        shares = _image_shares(model, inputs, is_image, hooks)[start:]
        hover = "%{hovertext}: %{y:.1%}"
        figure.add_bar(y=shares.numpy(), name=name, marker_color=colour, hovertext=labels, hovertemplate=hover)
    figure.update_xaxes(
        tickvals=list(range(len(labels))), ticktext=labels, tickangle=-45, ticklabeloverflow="allow", automargin=True
    )
    figure.update_yaxes(title="attention on image tokens", tickformat=".0%")
    return finish(figure, "How much each token attends to the image", about, height=460)


def _image_shares(
    model: HookedLVLM, inputs: Inputs, is_image: Bool[Tensor, "pos"], hooks: FwdHooks
) -> Float[Tensor, "pos"]:
    shares = []

    def read(pattern: Float[Tensor, "1 head pos pos"], hook: Any) -> None:
        shares.append((pattern[0].float().mean(0) @ is_image.to(pattern.device).float()).cpu())

    with torch.no_grad(), model.hooks([*hooks, (lambda name: name.endswith("hook_pattern"), read)]):
        model(inputs, return_type=None)
    return torch.stack(shares).mean(0)


def logit_lens(model: HookedLVLM, prompt: str, *, image: ImageLike = None, last: int = 8) -> go.Figure:
    """The token that each layer would predict, and how surely, at the prompt's `last` positions."""
    if last < 1:
        raise InputError(f"last={last}; choose 1 or more")
    inputs = model.prepare(prompt, image=image)
    with torch.no_grad():
        options: dict[str, Any] = {"pos_slice": (-last, None), "return_type": None, "device": model.cfg.device}
        cache = model.run_with_cache(inputs, names_filter=lambda name: name.endswith("resid_post"), **options)[1]
        best = [model.unembed(model.ln_final(resid[0])).float().softmax(-1).max(-1) for resid in cache.values()]
    words = [list(map(token, model.to_str_tokens(each.indices))) for each in best]
    heatmap = go.Heatmap(
        z=torch.stack([each.values.cpu() for each in best]).numpy(),
        text=words,
        texttemplate="%{text}",
        textfont={"size": 11, "color": "#1c2330"},
        hovertemplate="after layer %{y}: %{text}<br>probability %{z:.1%}<extra></extra>",
        coloraxis="coloraxis",
        xgap=1,
        ygap=1,
    )
    figure = go.Figure([heatmap], {"coloraxis": colour_axis(BLUES[:3], 0, 1, "probability", ".0%")})
    labels = list(map(token, model.to_str_tokens(inputs)[-last:]))
    figure.update_xaxes(title="input token", tickvals=list(range(len(labels))), ticktext=labels, zeroline=False)
    figure.update_yaxes(title="after layer", autorange="reversed", zeroline=False, dtick=1 + len(best) // 17)
    return finish(figure, "Logit lens", prompt, height=max(340, 180 + 18 * len(best)))
