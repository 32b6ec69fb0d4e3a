"""The causal effect of each head on the yes/no margin."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from ictlens.analysis.causal.examples import Examples
from ictlens.analysis.causal.trial import Trial
from ictlens.analysis.effects import HeadEffects
from ictlens.core.errors import InputError
from ictlens.core.heads import hook_name
from ictlens.core.images import ImageLike, as_boxes, open_image
from ictlens.core.shift import Shift
from ictlens.engine.changes import Edit, Variant
from ictlens.engine.noise import Noiser
from ictlens.engine.prefix import PrefixPath
from ictlens.engine.recording import record
from ictlens.models.hooked import HookedLVLM
from ictlens.models.inputs import Inputs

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
    where, names = as_boxes(boxes), [hook_name("z", layer) for layer in range(model.cfg.n_layers)]
    for index, (text, source) in enumerate(zip(texts, images, strict=True)):
        if not index or source is not images[index - 1]:
            photo, pixels = open_image(source), None
        inputs = path.prompter(text, photo)
        trial = _margin_trial(path, inputs, names)
        _require_yes_or_no(trial, text)
        if shift:
            change = shift.vectors
        else:
            pixels = pixels or {
                "pixel_values": Noiser(path.prompter, photo, inputs, seed=seed)(where, step)["pixel_values"]
            }
            (noised,) = record(path.machine, inputs.changed(pixels), names)
            change = torch.stack([(noised.kept[at][-1].float() - trial.recording.kept[at][-1]).cpu() for at in names])
        variants = _each_head(trial, change)
        effect, floor = trial.estimates(variants)
        effects.append((trial.effects(variants, exact=True) if exact else effect).view(change.shape[:2]))
        floors.append(floor.view(change.shape[:2]) + (trial.jitter() if exact else 0))
    what = "steered by its shift" if shift else f"patched from the noised {'image' if where is None else 'boxes'}"
    about = f"each head {what} · {'exact' if exact else 'linear estimate'} · prompts: {len(texts)}"
    return HeadEffects(torch.stack(effects).mean(0), about, torch.stack(floors).mean(0))


def _margin_trial(path: PrefixPath, inputs: Inputs, names: Sequence[str]) -> Trial:
    """One prompt under log P(yes) - log P(no), with the activations of these hook points kept."""
    examples = Examples(path, inputs, "the prompt", names)
    return examples.trial(examples[0], path.vocabulary.margin, None)


def _require_yes_or_no(trial: Trial, prompt: str) -> None:
    path = trial.path
    first = int(path.machine.logits(trial.recording.hidden[-1:]).argmax())
    if first not in path.vocabulary.answers and not _ASKS_YES_OR_NO.search(prompt):
        raise InputError(
            f"the reply to {prompt!r} begins with {path.vocabulary.text([first])!r}, so a yes/no margin says nothing "
            f"about it; ask a yes/no question, and end it with 'Please answer yes or no.'"
        )


def _each_head(trial: Trial, change: Float[Tensor, "layer head d_head"]) -> list[Variant]:
    """For each head, the edit that adds its vector at the last token; none if that is zero."""
    heads = torch.arange(change.shape[1], device="cpu")[:, None]
    return [
        [Edit(hook_name("z", layer), layer, trial.reads, head, partial(Tensor.clone, vector), adds=True)]
        * bool(vector.any())
        for layer, vectors in enumerate(change)
        for head, vector in zip(heads, vectors, strict=True)
    ]
