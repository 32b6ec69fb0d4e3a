"""A trial run that a model of an unlisted family must pass before it is trusted."""

import re
from functools import partial
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from ictlens.core.errors import InputError, first_line
from ictlens.models.families import ADDING_A_FAMILY
from ictlens.models.geometry import Geometry

_PROMPTS = ["Is there a cat in the image?", "Describe it."]


def self_check(model: Any) -> None:
    """Refuse a `HookedLVLM` whose hooks would not mean what their names say, or whose fast path is off."""
    try:
        with torch.no_grad():
            _trial(model)
    except Exception as error:  # an unknown architecture can fail in any way
        kind = model.parts.full.config.model_type
        raise InputError(
            f"model type {kind!r} is not listed and failed the self-check ({first_line(error)}); {ADDING_A_FAMILY}"
        ) from error


def tower_passes(model: Any) -> bool:
    """Whether the hook points under `vision.` mean what their names say, in the tower's first layer."""
    names = [name for name in model.hook_dict if name.startswith("vision.") and not re.search(r"\.[1-9]", name)]
    try:
        with torch.no_grad():
            _, cache = model.run_with_cache(_PROMPTS[0], image=_picture(), names_filter=names, stop_at_layer=0)
        _require_residual(model, cache, "vision.", 0)
        pattern, v, z = (cache[f"vision.{kind}", 0].float() for kind in ("pattern", "v", "z"))
        _agree(model, "the pattern mixes the values", (pattern @ v.transpose(1, 2)).transpose(1, 2), z)
        return z.shape[:2] == model.patch_boxes(_picture()).shape[:2]
    except Exception:  # an unknown architecture can fail in any way
        return False


def _picture() -> Image.Image:
    return Image.radial_gradient("L").resize((96, 64)).convert("RGB")


def _agree(model: Any, claim: str, found: Tensor, expected: Tensor) -> None:
    tolerance, expected = max(1e-3, 8 * torch.finfo(model.cfg.dtype).eps), expected.float().cpu()
    if not (found.float().cpu() - expected).norm() <= tolerance * expected.norm():
        raise InputError(f"it is not true that {claim}")


def _require_residual(model: Any, cache: Any, side: str, layer: int) -> None:
    pre, mid, post = (cache[f"{side}resid_{at}", layer] for at in ("pre", "mid", "post"))
    _agree(model, "attention adds to the residual stream", pre + cache[f"{side}attn_out", layer], mid)
    _agree(model, "the MLP adds to the residual stream", mid + cache[f"{side}mlp_out", layer], post)


def _trial(model: Any) -> None:
    image, agree = _picture(), partial(_agree, model)
    logits, cache = model.run_with_cache(_PROMPTS[0], image=image, pos_slice=-1, device="cpu")
    for layer in range(model.cfg.n_layers):
        _require_residual(model, cache, "", layer)
    final = cache["ln_final.hook_in"]
    normed = final / cache["scale"] * model.ln_final.weight.cpu()
    agree("its norms are RMS norms", normed, model.ln_final(final.to(logits.device)))

    path = model.shared_prefix()
    _, hidden = path.encode(path.prepare(image)).read_with_hidden(list(map(path.suffix, _PROMPTS)))
    for prompt, found in zip(_PROMPTS, path.machine.logits(hidden), strict=True):
        agree("a shared prefix gives the same logits", found, model(prompt, image=image)[0, -1])

    mask = Geometry(model.prompter, image.size).mask(None)
    if model.prompter.pixels(image)["pixel_values"].shape[-3] != 3 or not mask.any():
        raise InputError("its pixels are not a stack of RGB views")
    if model.prompter.tiling is False and len(mask) > 1:
        raise InputError("it tiles its images, and its switch for that is not known")
