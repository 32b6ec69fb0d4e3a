"""The logit lens of image tokens, on their photo."""

from typing import Any

import plotly.graph_objects as go
import torch
from jaxtyping import Float, Int
from torch import Tensor

from ictlens.core.errors import InputError
from ictlens.core.heads import hook_name
from ictlens.core.images import ImageLike, open_image
from ictlens.viz.look import text, visible
from ictlens.viz.overlay import Overlay
lazy from ictlens.models.hooked import HookedLVLM

_LOGITS_AT_ONCE = 2**24


def patch_lens(model: HookedLVLM, image: ImageLike, *, word: str | None = None, top_k: int = 5) -> go.Figure:
    """The word that each image token stands for after each layer, written on the photo, with a slider for the layer.

    A token's residual stream goes through the final norm and the vocabulary projection. No prompt is needed, since
    image tokens come before the question and cannot see it. The colour is the likeliest word's probability. The slider
    starts at the layer with the most different words, or where `word` is likeliest.

    Args:
        model: The model. Hooks on it act as in any run.
        image: One photo.
        word: Colour by this word's probability, summed over its spellings with and without a leading space or a
            capital. A word of several tokens is stood for by its first. The figure names the tokens.
        top_k: How many words to list on hover, with their probabilities.
    """
    if not 1 <= top_k <= model.cfg.d_vocab:
        raise InputError(f"top_k={top_k}; choose 1 to {model.cfg.d_vocab}, the size of the vocabulary")
    picture, wanted = open_image(image), [] if word is None else _spellings(model.tokenizer, word)
    chances, ids, of_word = _read(model, picture, top_k, wanted)
    known = sorted({*ids.unique().tolist(), *wanted})
    names = dict(zip(known, map(visible, model.to_str_tokens(ids.new_tensor(known))), strict=True))

    def listed(top: list[int], their_chances: list[float]) -> str:
        return "<br>".join(f"{text(names[id_])} {each:.1%}" for id_, each in zip(top, their_chances, strict=True))

    words = [[names[id_].strip() for id_ in layer] for layer in ids[..., 0].tolist()]
    overlay = Overlay(
        (of_word if wanted else chances[..., 0]).numpy(),
        model.image_token_boxes(picture).numpy(),
        picture,
        unit=f"probability of {repr(word) if wanted else 'the likeliest word'}",
        layers=range(len(ids)),
        format=".1%",
        start=None if wanted else max(range(len(words)), key=lambda layer: len(set(words[layer]))),
        details=[list(map(listed, *layer, strict=True)) for layer in zip(ids.tolist(), chances.tolist(), strict=True)],
        words=words,
    )
    summed = [f"colour: {' + '.join(repr(names[id_]) for id_ in wanted)}"] * bool(wanted)
    return overlay.figure("What each image token reads as", " · ".join(["the logit lens after each layer", *summed]))


def _spellings(tokenizer: Any, word: str) -> list[int]:
    """The tokens that spell a word by themselves, or else the one with which it starts after a space."""
    if not (word := word.strip()):
        raise InputError("word= is empty; give a word, or leave it out")
    forms = [space + form for form in (word, word.lower(), word.capitalize()) for space in (" ", "")]
    encoded = (tokenizer.encode(form, add_special_tokens=False) for form in forms)
    firsts = [next(id_ for id_ in ids if tokenizer.decode([id_]).strip()) for ids in encoded]
    whole = [id_ for id_ in dict.fromkeys(firsts) if tokenizer.decode([id_]).strip().lower() == word.lower()]
    return whole or firsts[:1]


@torch.no_grad()
def _read(
    model: HookedLVLM, picture: ImageLike, top_k: int, wanted: list[int]
) -> tuple[Float[Tensor, "layer token k"], Int[Tensor, "layer token k"], Float[Tensor, "layer token"]]:
    """The likeliest tokens' probabilities and ids, and the probability of those `wanted`; on the CPU.

    All the logits of a large model would take gigabytes, so a few rows exist at a time.
    """
    cfg, inputs = model.cfg, model.prepare("", image=picture)
    names, places = [hook_name("resid_post", layer) for layer in range(cfg.n_layers)], model.image_token_mask(inputs)[0]
    options: dict[str, Any] = {"pos_slice": places.nonzero()[:, 0].tolist(), "stop_at_layer": cfg.n_layers}
    cache, found = model.run_with_cache(inputs, names_filter=names, device="cpu", **options)[1], []
    for name in names:
        for rows in cache[name][0].split(max(1, _LOGITS_AT_ONCE // cfg.d_vocab)):
            chances = model.unembed(model.ln_final(rows.to(cfg.device))).float().softmax(-1)
            found.append([each.cpu() for each in (*chances.topk(top_k), chances[:, wanted].sum(1))])
    best, ids, of_word = (torch.cat(parts).unflatten(0, (len(names), -1)) for parts in zip(*found, strict=True))
    return best, ids, of_word
