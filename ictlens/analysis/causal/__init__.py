"""Causal tools: change one part of a run, and see how a metric moves."""

import torch
from jaxtyping import Float
from torch import Tensor
from transformer_lens.hook_points import HookPoint

from ictlens.core.heads import hook_name
from ictlens.core.interventions import FwdHooks
from ictlens.engine.prefix import Prefix, Suffix
from ictlens.engine.tree import Branch


@torch.inference_mode(False)
def margin_gradient(prefix: Prefix, suffix: Suffix) -> Float[Tensor, "layer head d_head"]:
    """The gradient of the yes/no margin with respect to each head's output at the last prompt token."""
    path, nudges = prefix.path, list[Tensor]()
    tree, _ = next(prefix.passes([suffix], [None]))
    node = tree.grow([Branch(tree.roots[0], suffix[:-1])]).nodes[0]

    def nudge(z: Tensor, hook: HookPoint) -> Tensor:
        nudges.append(torch.zeros_like(z, requires_grad=True))
        return z + nudges[-1]

    tree = tree.differentiable()
    hooks: FwdHooks = [(hook_name("z", layer), nudge) for layer in range(len(path.machine.parts.decoder.layers))]
    with torch.enable_grad():
        hidden = tree.grow([Branch(node, suffix[-1:])], hooks=hooks).hidden
        gradients = torch.autograd.grad(path.vocabulary.margin(tree.machine.logits(hidden)).sum(), nudges)
    return torch.cat([each[0].float().cpu() for each in gradients])
