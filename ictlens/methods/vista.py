"""VISTA (Li et al., arXiv 2502.03628): steer each reply along what its own photo adds, and read late layers too."""

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import cosine_similarity, normalize

from ictlens.core.errors import InputError
from ictlens.core.interventions import FwdHooks
from ictlens.engine.rules import SidePass
from ictlens.methods.method import Method
from ictlens.methods.registry import register
lazy from ictlens.engine.example import Example
lazy from ictlens.models.points import LivePoint


@register("vista", grid={"strength": (0, 0.01, 0.05, 0.17), "mix": (0, 0.3)})
def vista(strength: float | None = None, mix: float = 0.3, first: float = 25 / 32, last: float = 30 / 32) -> Method:
    """The defaults are the authors', for LLaVA-1.5.

    Args:
        strength: How far MLP outputs are turned (lambda). By default 0.01 on yes/no benchmarks, and else 0.17.
        mix: The share of the logits that is read from earlier layers, without the final norm.
        first: The first of those layers, as a share of the model's depth.
        last: The last of them.
    """

    if not 0 <= first <= last <= 1:
        raise InputError(f"VISTA's first={first} and last={last} are shares of the depth, rising from 0 to 1")

    def hooks(example: Example) -> FwdHooks:
        model, depth = example.model, example.model.cfg.n_layers
        size = strength if strength is not None else 0.01 if example.yes_no else 0.17
        residuals = [f"blocks.{layer}.hook_resid_post" for layer in range(depth)]
        seeing, blind = (
            model.run_with_cache(inputs, names_filter=residuals, pos_slice=-1, return_type=None)[1]
            for inputs in (example.inputs, example.side(SidePass.no_image()))
        )
        read: dict[int, Tensor] = {}

        def turn(x: Float[Tensor, "batch pos d_model"], hook: LivePoint) -> Tensor:
            x, name = x.float(), residuals[hook.layer()]
            towards = normalize(seeing[name].float() - blind[name].float(), dim=-1).to(x.device)
            pull = size * (1 + (-cosine_similarity(x, towards, dim=-1)).relu()[..., None])
            return normalize(normalize(x, dim=-1) + pull * towards, dim=-1) * x.norm(dim=-1, keepdim=True)

        def note(x: Float[Tensor, "batch pos d_model"], hook: LivePoint) -> None:
            read[hook.layer()] = x[:, -1:].clone()

        def blend(logits: Float[Tensor, "batch 1 d_vocab"], hook: LivePoint) -> Tensor:
            mean = torch.stack([each.to(logits.device).float() for each in read.values()]).mean(0)
            return logits.lerp(model.unembed.forward(mean.to(logits.dtype)), mix)

        late = residuals[min(round(first * depth), depth - 1) : round(last * depth) + 1]
        turning: FwdHooks = [(f"blocks.{layer}.hook_mlp_out", turn) for layer in range(depth)]
        return [*turning, *((name, note) for name in late), ("hook_unembed", blend)]

    return Method("vista", hooks, details={"strength": strength, "mix": mix, "first": first, "last": last})
