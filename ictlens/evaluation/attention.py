"""Where the heads look from one word of a prompt or of a reply, plain or under a method."""

from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from ictlens.core.answers import Task
from ictlens.core.errors import InputError
from ictlens.core.images import ImageLike
from ictlens.core.interventions import FwdHooks
from ictlens.evaluation.preparing import steered_path
from ictlens.methods.choosing import Fit, resolve
from ictlens.methods.method import Method
lazy from ictlens.engine.example import Example
lazy from ictlens.engine.plain import hooks_for
lazy from ictlens.engine.scene import Scene
lazy from ictlens.models.hooked import HookedLVLM
lazy from ictlens.models.positions import Positions
lazy from ictlens.models.spelling import words_in


class Place(NamedTuple):
    """A word of a prompt; or of its reply, if that is given. With no word, it is the prompt's last token."""

    word: str | None = None
    occurrence: int = 0
    reply: str | None = None

    @property
    def number(self) -> int:
        """Its `occurrence` for `Positions.word`, which counts through the prompt and the reply together."""
        if self.reply is None:
            return self.occurrence
        if not 0 <= self.occurrence < (count := count_word(self.word or "", self.reply)):
            raise InputError(f"the reply has the word {self.word!r} {count} times; occurrences are counted from 0")
        return self.occurrence - count

    def tokens(self, at: Positions) -> Bool[Tensor, "batch pos"]:
        return at.last if self.word is None else at.word(self.word, occurrence=self.number)


def count_word(word: str, text: str) -> int:
    """How often a text has a whole word, in any letter case."""
    return [text[start:end].lower() for start, end in words_in(text)].count(word.lower())


def word_attention(
    model: HookedLVLM,
    prompt: str,
    *,
    image: ImageLike,
    word: str | None = None,
    occurrence: int = 0,
    reply: str | None = None,
    method: str | Method | None = None,
    steering: Fit | None = None,
    transfer: bool = False,
) -> Float[Tensor, "layer head image_token"]:
    """Each head's attention on each image token, from one word; float32, on the CPU. `viz.on_image` draws it.

    A word of the prompt is read at its last token. A word of the reply is read at the token before it, which is the
    step that wrote it. A head's weights sum to the share of its attention that is on the photo.

    Args:
        model: The model, with no hooks on it.
        prompt: A question, or a request for a description.
        image: The photo.
        word: A whole word, in any letter case. None reads from the prompt's last token.
        occurrence: Which of the places where the word stands, counted from 0.
        reply: The reply in which to find the word. Without it, the word is found in the prompt.
        method: A name or a `Method`, whose hooks act in the pass. Its side passes are not read.
        steering: The fit that a named method needs. The photo is prepared as in the fit.
        transfer: As for `ask`.
    """
    own, steering = resolve([method or "plain"], steering, seed=0)
    path, (chosen,) = steered_path(model, own, steering, transfer=transfer)
    return attention_at(Scene(path, image, seed=0), prompt, Place(word, occurrence, reply), chosen)


def attention_at(scene: Scene, prompt: str, place: Place, method: Method) -> Float[Tensor, "layer head image_token"]:
    """What `word_attention` gives, on a photo that is encoded already."""
    model, example, rows = scene.path.model, Example(scene, prompt, Task(max_new_tokens=1)), list[Tensor]()
    inputs = model.prepare(example.inputs, reply=place.reply or None)
    at = model.positions(inputs)
    tokens = place.tokens(at)[0].nonzero()[:, 0]
    query = int(tokens[0]) - 1 if place.word and place.reply else int(tokens[-1])

    def read(pattern: Float[Tensor, "1 head pos key_pos"], hook: Any) -> None:
        rows.append(pattern[0, :, query].float().cpu())

    reading: FwdHooks = [(block.attn.hook_pattern.name, read) for block in model.blocks]
    with scene.path.machine.running():
        hooks = hooks_for(scene.path.canonical(method.shift), example)
        with model.scope([*hooks, *reading]):
            model(inputs, return_type=None)
    return torch.stack(rows)[..., at.image[0].cpu()]
