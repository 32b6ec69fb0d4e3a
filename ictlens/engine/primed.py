"""Keeping one prompt about one photo, so that each further shift of its last token costs one token."""

from collections.abc import Sequence
from typing import cast

import numpy as np

from ictlens.core.answers import Answer, Task
from ictlens.core.interventions import Intervention
from ictlens.core.shift import Shift
from ictlens.engine.decoder import Replies
from ictlens.engine.encoded import Encoded
from ictlens.engine.reply import Reply
from ictlens.engine.scene import Scene
from ictlens.engine.together import Tip, finish
from ictlens.engine.tree import Branch, Node, TokenTree


class Primed:
    """Greedy decoding that keeps the keys and values of the prompt that was asked last, in a tree of its own.

    A plain reply always runs the whole prompt, and a steered one its last token after that same pass. So not even the
    rounding of a reply depends on what was asked before.
    """

    def __init__(self) -> None:
        self._kept: dict[tuple[Scene, str], TokenTree] = {}

    @staticmethod
    def accepts(shift: Intervention | None) -> bool:
        """Whether it is a constant shift, or none, that leaves all before the prompt's last token alone."""
        return shift is None or (isinstance(shift, Shift) and {"last", "reply"}.issuperset(shift.phases or ["prefix"]))

    def __call__(
        self, scene: Scene, prompts: Sequence[str], shifts: Sequence[Intervention | None], task: Task
    ) -> Replies:
        return {
            (which, index): self._answer(scene, prompt, cast(Shift | None, shift), task)
            for index, prompt in enumerate(prompts)
            for which, shift in enumerate(shifts)
        }

    def _answer(self, scene: Scene, prompt: str, shift: Shift | None, task: Task) -> Answer:
        path, suffix, reply = scene.path, scene.path.suffix(prompt), Reply(scene.path.vocabulary, task, None)
        path.accept(shift)
        path.prompter.check_length(length := scene.clean.length + len(suffix))
        plain = shift is None or not shift.layers
        if plain or (tree := self._kept.get((scene, prompt))) is None:
            self._kept.clear()
            tree = _tree_of(scene, spare=len(suffix) + task.max_new_tokens)
        (root,) = tree.roots
        branch = Branch(root, suffix)
        if not plain:
            if not self._kept:
                tree.grow([branch])
            tree.rewind(length - 1)
            branch = Branch(Node(np.arange(length - 1), root.position + len(suffix) - 1, root.lane), suffix[-1:], shift)
        try:
            finish(path, tree, [Tip(reply, [branch])], None)
        finally:  # a watcher may have ended the reply
            if reply.tokens:
                self._kept[scene, prompt] = tree
        return Answer(reply.text, reply.margin)


def _tree_of(scene: Scene, *, spare: int) -> TokenTree:
    """A copy of the photo's prefix, which other questions about the photo do not write to."""
    path, prefix = scene.path, scene.clean
    home, roots = path.shelf.prefill([[prefix]], spare=0)
    tree = TokenTree(path.machine, [cast(Encoded, prefix.encoded)], spare=spare, tokens_per_pass=path.budget.tokens)
    tree.copy(0, home, roots[prefix])
    return tree
