"""PAI (Liu et al., arXiv 2407.21771): pay more attention to the image, and less to what the text alone would say."""

import torch
from jaxtyping import Float
from torch import Tensor

from ictlens.core.errors import InputError
from ictlens.core.interventions import FwdHooks
from ictlens.engine.rules import LogitRule, SidePass
from ictlens.methods.method import Method
from ictlens.methods.registry import register
lazy from ictlens.engine.example import Example
lazy from ictlens.models.points import LivePoint


@register("pai", grid={"alpha": (0, 0.1, 0.2, 0.5), "gamma": (1, 1.1, 1.5)})
def pai(alpha: float = 0.2, gamma: float = 1.1, start: float = 2 / 32, cutoff: float = 0.1) -> Method:
    """The defaults are the authors', for LLaVA-1.5.

    Args:
        alpha: From the last prompt token on, each attention score s on an image token becomes s + alpha |s|.
        gamma: Log-probabilities become u + gamma (c - u), with c from the photo and u from the text alone.
        start: The first layer whose scores are raised, as a share of the model's depth.
        cutoff: A token needs this share of the top probability to be chosen.
    """

    if not 0 <= start <= 1:
        raise InputError(f"PAI's start={start} is a share of the depth, from 0 to 1")

    def boost(scores: Float[Tensor, "batch head pos key_pos"], hook: LivePoint) -> Tensor:
        where = hook.positions.response[:, None, :, None] & hook.key_positions.image[:, None, None, :]
        return torch.where(where & scores.isfinite(), scores + alpha * scores.abs(), scores)

    def hooks(example: Example) -> FwdHooks:
        depth = example.model.cfg.n_layers
        return [(f"blocks.{layer}.attn.hook_attn_scores", boost) for layer in range(round(start * depth), depth)]

    def guide(seeing: Float[Tensor, "row d_vocab"], blind: Float[Tensor, "row d_vocab"]) -> Tensor:
        return blind.log_softmax(-1).lerp(seeing.log_softmax(-1), gamma)

    details = {"alpha": alpha, "gamma": gamma, "start": start, "cutoff": cutoff}
    return Method("pai", hooks, rule=LogitRule([SidePass.no_image()], guide, cutoff), details=details)
