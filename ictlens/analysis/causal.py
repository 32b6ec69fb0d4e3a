"""The causal effect of each head on the yes/no margin."""

import re
from collections.abc import Sequence
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor
from transformer_lens.hook_points import HookPoint

from ictlens.analysis.effects import HeadEffects
from ictlens.core.errors import InputError
from ictlens.core.heads import hook_name
from ictlens.core.images import ImageLike, as_boxes
from ictlens.core.interventions import FwdHooks
from ictlens.core.shift import Shift
from ictlens.engine.prefix import Prefix, PrefixPath, Suffix
from ictlens.engine.scene import Scene
from ictlens.engine.tree import Branch
lazy from ictlens.models.hooked import HookedLVLM

_HEADS_PER_PASS = 128
_STEPS, _NULL_PATCHES, _SPREADS = 16, 24, 5
_ASKS_YES_OR_NO = re.compile(r"^\s*(is|are) there\b|\byes (or|/) no\b", re.IGNORECASE)


@torch.inference_mode(False)
def causal_effects(
    model: HookedLVLM,
    prompts: str | Sequence[str],
    *,
    image: ImageLike,
    shift: Shift | Float[Tensor, "layer head d_head"] | None = None,
    boxes: Sequence[Sequence[float]] | None = None,
    exact: bool = False,
    step: int = 999,
    seed: int = 0,
    transfer: bool = False,
) -> HeadEffects:
    """How far each head alone, changed at the last prompt token, moves log P(yes) - log P(no).

    A probe shows what a head knows. This shows whether the model uses it.

    Args:
        model: The model, with no hooks on it.
        prompts: One yes/no prompt, or several, whose effects are averaged. An open question is refused.
        image: One image for all prompts, or a list with one each.
        shift: Steer each head by its own vector of this, such as `ict.object.shift`. Without it, each head is
            patched: it gets the output that it has on the noised image.
        boxes: For patching, put the noise on these boxes (x0, y0, x1, y1) and not on the whole image.
        exact: Really change each head, which costs a token per head. The default is attribution patching: a
            linear estimate for all heads from one backward pass.
        step: The noise step, 0 to 999.
        seed: Decides the noise.
        transfer: Allow a shift from another model of the same shape.
    """
    texts = [prompts] if isinstance(prompts, str) else list(prompts)
    images = list(image) if isinstance(image, list | tuple) else [image] * len(texts)
    if not texts or len(images) != len(texts) or any(each is None for each in images):
        raise InputError("give at least one prompt, and one image for all or one for each")
    if shift is not None:
        shift = shift if isinstance(shift, Shift) else Shift(shift)
        if boxes is not None or (shift.site, shift.positions) != ("z", "last"):
            raise InputError("shift= takes a last-token shift of hook_z, and no boxes")
        shift = replace(shift.transferred() if transfer else shift, vectors=shift.vectors.detach().float().cpu())
    path, effects, floors = model.shared_prefix(shift.provenance.switches if shift else None), [], []
    path.accept(shift)
    where = as_boxes(boxes)
    for index, (text, source) in enumerate(zip(texts, images, strict=True)):
        if not index or source is not images[index - 1]:
            scene = Scene(path, source, seed=seed)
            noised = scene.clean if shift else scene.corrupted(where, "noise", step)
        suffix = path.suffix(text)
        (z,), hidden = scene.clean.read_with_hidden([suffix])
        _require_yes_or_no(path, text, hidden)
        change = shift.vectors if shift else noised.read([suffix])[0].float() - z.float()
        gradient = margin_gradient(scene.clean, suffix)
        effects.append(_one_by_one(scene.clean, suffix, Shift(change)) if exact else (gradient * change).sum(-1))
        floors.append(_noise_floor(scene.clean, suffix, z.float(), change, gradient, exact=exact))
    what = "steered by its shift" if shift else f"patched from the noised {'image' if where is None else 'boxes'}"
    about = f"each head {what} · {'exact' if exact else 'linear estimate'} · prompts: {len(texts)}"
    return HeadEffects(torch.stack(effects).mean(0), about, torch.stack(floors).mean(0))


def _require_yes_or_no(path: PrefixPath, prompt: str, hidden: Float[Tensor, "1 d_model"]) -> None:
    first = int(path.machine.logits(hidden).argmax())
    if first not in path.vocabulary.answers and not _ASKS_YES_OR_NO.search(prompt):
        raise InputError(
            f"the reply to {prompt!r} begins with {path.vocabulary.text([first])!r}, so a yes/no margin says nothing "
            f"about it; ask a yes/no question, and end it with 'Please answer yes or no.'"
        )


def _noise_floor(
    prefix: Prefix,
    suffix: Suffix,
    z: Float[Tensor, "layer head d_head"],
    change: Float[Tensor, "layer head d_head"],
    gradient: Float[Tensor, "layer head d_head"],
    *,
    exact: bool,
) -> Float[Tensor, "layer head"]:
    """How large an effect the rounding of the model's dtype could give each head.

    Rounding blurs a head's change and the way that it is read, by a few steps of the dtype times their lengths. A
    real patch also makes all later layers round otherwise, which is measured with patches of one step's size.
    """
    step = torch.finfo(prefix.path.model.parts.dtype).eps
    floor = _STEPS * step * gradient.norm(dim=-1) * (z.norm(dim=-1) + change.norm(dim=-1)) / z.shape[-1] ** 0.5
    if not exact:
        return floor
    layers = torch.linspace(0, len(z) // 2, _NULL_PATCHES, device="cpu").long().tolist()
    nulls = [Shift(step * z).keep([layer]).randomised(seed=seed) for seed, layer in enumerate(layers)]
    return floor + _SPREADS * prefix.margins([suffix], [None, *nulls]).std()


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


def _one_by_one(prefix: Prefix, suffix: Suffix, shift: Shift) -> Float[Tensor, "layer head"]:
    effect, heads = torch.zeros(shift.vectors.shape[:2], device="cpu"), shift.heads
    for start in range(0, len(heads), _HEADS_PER_PASS):
        some = heads[start : start + _HEADS_PER_PASS]
        margins = prefix.margins([suffix], [None, *(shift.keep([head]) for head in some)])[:, 0]
        effect[tuple(zip(*some, strict=True))] = margins[1:] - margins[0]
    return effect
