"""Prefix sharing: an image is encoded and prefilled once, for all its prompts and shifts."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Float
from PIL import Image
from torch import Tensor

from ictlens.errors import InputError
from ictlens.interventions import Shift
from ictlens.models.families import ADDING_A_FAMILY
from ictlens.models.hookable import Hookable
from ictlens.models.inputs import PER_TOKEN, Inputs, Prompter
from ictlens.models.parts import Parts, inputs_of
from ictlens.models.run import Run
from ictlens.models.tree import Branch, Machine, TokenTree
from ictlens.models.vocabulary import Vocabulary

Suffix = tuple[int, ...]
"""The tokens of a prompt that follow its last image token."""

_TOKENS_PER_PASS = 512  # attention in a packed row is quadratic, so long lists go in pieces


class PrefixPath:
    """Splits prompts about one image into the prefix that they share and a suffix each."""

    def __init__(self, model: Hookable, parts: Parts, run: Run, prompter: Prompter) -> None:
        if attached := list(model.list_hooks(dir="fwd")):
            raise InputError(
                f"the model has a hook on {attached[0]}, which would see many prompts packed into one row; "
                f"call model.reset_hooks(), and pass steering as a method"
            )
        self.machine, self.prompter = Machine(model, parts, run), prompter
        self._suffixes: dict[tuple[str, str], Suffix] = {}

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.prompter.tokenizer, self.machine.parts.full.generation_config)

    @cached_property
    def _image_end(self) -> str:
        """How the processor ends an image's placeholder, from its last image token on."""
        prompter = self.prompter
        placeholder = prompter.processor.image_token
        ids = prompter.process([placeholder], [[Image.new("RGB", (64, 64))]])["input_ids"][0].tolist()
        return prompter.tokenizer.decode(ids[self._split(ids) - 1 :])

    def _split(self, ids: list[int]) -> int:
        return len(ids) - ids[::-1].index(self.prompter.image_token)

    def suffix(self, prompt: str, reply: str = "") -> Suffix:
        """A prompt's suffix, optionally followed by the start of a reply. It is the same for every image."""
        if (prompt, reply) not in self._suffixes:
            prompter = self.prompter
            text = prompter.chat(prompt, 1, reply).replace(prompter.processor.image_token, self._image_end)
            ids = prompter.tokenizer(text, **prompter.text_options(text), verbose=False)["input_ids"]
            prompter.check_length(len(ids))
            self._suffixes[prompt, reply] = tuple(ids[self._split(ids) :])
        return self._suffixes[prompt, reply]

    def prepare(self, image: Image.Image) -> Inputs:
        """The model's inputs up to an image's last token, on the CPU."""
        inputs = self.prompter("?", image)
        ids = inputs["input_ids"][0].tolist()
        split = self._split(ids)
        if tuple(ids[split:]) != self.suffix("?") or self.suffix("?") == self.suffix("Why not?"):
            raise InputError(f"this chat template does not put the image before the text; {ADDING_A_FAMILY}")
        return Inputs({name: value[:, :split] if name in PER_TOKEN else value for name, value in inputs.items()})

    def encode(self, inputs: Inputs) -> "Prefix":
        """Run the vision tower on what `prepare` returned, perhaps with its pixels changed."""
        parts = self.machine.parts
        inputs = Inputs(dict(inputs)).to(device=parts.device, dtype=parts.dtype)
        with self.machine.running():
            _, encoded = inputs_of(parts.decoder, lambda: parts.full(**inputs, use_cache=False))
        return Prefix(self, encoded)


class Prefix:
    """One encoded image, ready to be continued."""

    def __init__(self, path: PrefixPath, encoded: dict[str, Any]) -> None:
        self.path, self._encoded = path, encoded

    @cached_property
    def _unsteered(self) -> TokenTree:
        return TokenTree(self.path.machine, self._encoded)

    def passes(
        self, suffixes: Sequence[Suffix], shifts: Sequence[Shift | None]
    ) -> Iterator[tuple[TokenTree, dict[tuple[int, int], Branch]]]:
        """Every pairing of shift and suffix, by their indices, in groups that one pass of a tree can take.

        Last-token shifts share the prefix and all of a suffix but its last token. A shift at all positions
        changes the prefix, and so shares the vision tower's work only. Finish with a group before the next.
        """
        longest = max(map(len, suffixes), default=0)
        self.path.prompter.check_length(self._encoded["inputs_embeds"].shape[1] + longest)
        sharing: dict[Shift | None, dict[int, Shift | None]] = {}
        distinct: list[Shift] = []
        for index, shift in enumerate(shifts):
            if shift is not None:
                shift.check(self.path.machine.model.id)
                shift = _canonical(shift, distinct)
            sharing.setdefault(shift if shift and shift.positions == "all" else None, {})[index] = shift

        for on_prefix, members in sharing.items():
            tree = TokenTree(self.path.machine, self._encoded, on_prefix) if on_prefix else self._unsteered
            size = max(1, _TOKENS_PER_PASS // (longest + len(members)))
            for start in range(0, len(suffixes), size):
                tree.rewind()
                yield tree, {
                    (which, index): Branch(tree.root, suffix, shift)
                    for index, suffix in enumerate(suffixes[start : start + size], start)
                    for which, shift in members.items()
                }

    def read(self, suffixes: Sequence[Suffix]) -> Float[Tensor, "suffix layer head d_head"]:
        """`hook_z` at each suffix's last token, on the CPU. The vocabulary projection is not run."""
        grown = [tree.grow(list(group.values()), keep_z=True) for tree, group in self.passes(suffixes, [None])]
        return torch.cat([growth.z.cpu() for growth in grown if growth.z is not None])


def _canonical(shift: Shift, distinct: list[Shift]) -> Shift | None:
    """One object for equal shifts and None for a zero one, so that they share tokens and agree exactly."""
    if not shift.vectors.any():
        return None
    for other in distinct:
        if other.positions == shift.positions and torch.equal(other.vectors, shift.vectors):
            return other
    distinct.append(shift)
    return shift
