"""The patches of a photo that a word of a reply rests on."""

from dataclasses import replace

import plotly.graph_objects as go

from ictlens.core.errors import InputError
from ictlens.core.images import ImageLike
from ictlens.viz.photos import on_image
lazy from ictlens.analysis.causal.knockout import knockout
lazy from ictlens.analysis.causal.metrics import Tokens, log_prob
lazy from ictlens.models.hooked import HookedLVLM
lazy from ictlens.models.inputs import Prompts


def word_on_image(
    model: HookedLVLM, prompt: Prompts, word: Tokens, *, image: ImageLike = None, exact: bool = True
) -> go.Figure:
    """How much log-probability a word of the reply loses when each image token in turn is hidden from all the text.

    Blue patches speak for the word, and orange ones against it. `knockout` with `source="image_tokens"` and
    `window=None` gives the same numbers, with the other sign.

    Args:
        model: The model, with no hooks on it.
        prompt: What `model.prepare(..., reply=...)` gave for one photo. If it has no reply, the model's own is used.
        word: A word or phrase, taken where the reply first has it; or a mask of tokens.
        image: The photo, if `prompt` is a text.
        exact: False estimates the effects from one backward pass.
    """
    inputs = model.prepare(prompt, image=image)
    if list(map(len, inputs.pictures)) != [1]:
        raise InputError("word_on_image draws one prompt about one photo, as model.prepare makes it")
    if not model.positions(inputs).reply.any():
        inputs = model.prepare(inputs, reply=model.generate(inputs))
    at, metric = model.positions(inputs), log_prob(model, word)
    effects = knockout(model, inputs, source="image_tokens", target=~at.image, window=None, metric=metric, exact=exact)
    reply = model.to_string(inputs["input_ids"][at.reply]).strip()
    return on_image(
        replace(effects, each=-effects.each),
        title=f"What {metric.label} rests on",
        about=f"it is {effects.baseline[0]:.2f} with the whole photo · reply: {reply}",
        unit="log-probability lost without this token",
    )
