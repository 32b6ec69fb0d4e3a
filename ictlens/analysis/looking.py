"""Where in a photo each head looks, from a word of a prompt or from its last token."""

from collections.abc import Iterable, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from ictlens.core.errors import InputError
lazy from ictlens.engine.reading import Suffix, read
lazy from ictlens.engine.scene import Scene
lazy from ictlens.models.template import Template


def attention_from(
    scene: Scene, prompts: Sequence[str], words: Sequence[str] | None = None
) -> Float[Tensor, "prompt layer head image_token"]:
    """Each head's attention on each image token, for several prompts about one photo; float32, on the CPU.

    It is read at the last token of each prompt's word in `words`, or with no words at the prompt's last token. The
    weights sum to the share of the head's attention that is on the image. The photo is encoded and prefilled once,
    and nothing after a word is run.
    """
    return attention_of([(scene, prompts, words)], range(scene.path.host.shape[0]))[0]


def attention_of(
    asked: Sequence[tuple[Scene, Sequence[str], Sequence[str] | None]], layers: Iterable[int]
) -> list[Float[Tensor, "prompt layer head image_token"]]:
    """`attention_from` for several photos at once, each with at least one prompt, in these layers only."""
    if not asked:
        return []
    path = asked[0][0].path
    names = [path.model.blocks[layer].attn.hook_pattern.name for layer in layers]
    cut = [(each[0].clean, _up_to_words(*each)) for each in asked]
    found = path.within_memory(lambda: read(cut, keep=names, margins=False))
    return [
        torch.stack(each.kept, 1).float()[..., scene.is_image.cpu()]
        for (scene, _, _), each in zip(asked, found, strict=True)
    ]


def _up_to_words(scene: Scene, prompts: Sequence[str], words: Sequence[str] | None) -> list[Suffix]:
    suffixes = [scene.path.suffix(prompt) for prompt in prompts]
    if words is None:
        return suffixes
    template, ids = scene.path.prompter.template, scene.inputs["input_ids"][0].tolist()
    return [
        suffix[: word_end(template, [*ids, *suffix], word, len(ids)) + 1 - len(ids)]
        for suffix, word in zip(suffixes, words, strict=True)
    ]


def word_end(template: Template, ids: Sequence[int], word: str, start: int) -> int:
    """The position of a word's last token, where it first stands from `start` on, found as `Positions.word` does."""
    places = template.occurrences(ids, word, ()) if word.strip() else []
    if not (ends := [each[-1] for each in places if each[-1] >= start]):
        raise InputError(f"{word!r} is not in the prompt as a whole word, so attention cannot be read from it")
    return ends[0]
