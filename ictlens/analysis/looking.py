"""Where in a photo each head looks, from a word of a prompt or from its last token."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from ictlens.core.errors import InputError
lazy from ictlens.engine.scene import Scene


def attention_from(
    scene: Scene, prompts: Sequence[str], words: Sequence[str] | None = None
) -> Float[Tensor, "prompt layer head image_token"]:
    """Each head's attention on each image token, for several prompts about one photo; float32, on the CPU.

    It is read at the last token of each prompt's word in `words`, or with no words at the prompt's last token. The
    weights sum to the share of the head's attention that is on the image. The photo is encoded and prefilled once,
    and nothing after a word is run.
    """
    path, is_image = scene.path, scene.is_image.cpu()
    suffixes = [path.suffix(prompt) for prompt in prompts]
    for index, (prompt, word) in enumerate(zip(prompts, words, strict=True) if words else ()):
        if word not in prompt:
            raise InputError(f"{word!r} is not in the prompt {prompt!r}, so attention cannot be read from it")
        suffixes[index] = suffixes[index][: word_end(path.prompter.tokenizer, suffixes[index], word) + 1]
    names = [block.attn.hook_pattern.name for block in path.model.blocks]

    def read() -> list[Tensor]:
        return [
            torch.stack(tree.grow(list(group.values()), keep=names).kept, 1)[..., : len(is_image)].float().cpu()
            for tree, group in scene.clean.passes(suffixes, [None])
        ]

    return torch.cat(path.within_memory(read))[..., is_image]


def word_end(tokenizer: Any, ids: Sequence[int], word: str) -> int:
    """The place among `ids` of the token that completes a word: where it first stands alone, or else within another."""
    text, pattern = tokenizer.decode(ids), re.escape(word.strip())
    found = re.search(rf"(?<!\w){pattern}(?!\w)", text) or re.search(pattern, text)
    if not (found and pattern):
        raise InputError(f"{word!r} is not in the prompt; give a word as it is written there")
    return next(end for end in range(len(ids)) if tokenizer.decode(ids[: end + 1]).startswith(text[: found.end()]))
