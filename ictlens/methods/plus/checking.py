"""Descriptions under `ict-plus`: each object is checked as it is named, and taken back if it is doubted."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from jaxtyping import Float
from torch import Tensor

from ictlens.data.lexicon import Mention
from ictlens.engine.prefix import PrefixPath
from ictlens.engine.reply import Reply
from ictlens.engine.tree import Branch, Node, TokenTree
from ictlens.methods.plus import objects
from ictlens.methods.plus.readout import Plus

# What must follow a name before it is certain: "car" may yet become "carpet", and "train" "train tracks".
_SETTLED = re.compile(r"\s*[^\w\s-]|\s*\n|\s+[\w-]+[^\w-]")
_RETREATS_PER_TOKEN = 8  # far more than a caption needs; it bounds the time whatever the model does
_SENTENCE_END = re.compile(r"[.!?\n]\s*$")


@dataclass(eq=False, kw_only=True)
class CheckedReply(Reply):
    plus: Plus
    root: Node
    """The clean image, behind which questions are put."""
    given: frozenset[str]
    """The classes that the prompt names, which the reply may speak of whether or not they are there."""
    sure: dict[str, float] = field(default_factory=dict)
    _trail: list[list[Branch]] = field(default_factory=list)
    _barred: defaultdict[int, list[int]] = field(default_factory=lambda: defaultdict(list))
    _sentence: int = 0
    _retreats: int = 0

    def extend(self, nodes: list[Node], scores: Float[Tensor, "d_vocab"]) -> None:
        if barred := self._barred.get(len(self.tokens)):
            # VCD may have cut all other tokens, so the barred ones sink below its cut and no further.
            scores = scores.clamp_min(-1e30).index_fill(0, torch.tensor(barred, device=scores.device), -torch.inf)
        self._trail.append(self.branches)
        super().extend(nodes, scores)

    def move(self, moved: Callable[[Node], Node]) -> None:
        super().move(moved)
        self.root = moved(self.root)
        self._trail = [[branch._replace(parent=moved(branch.parent)) for branch in step] for step in self._trail]

    def named(self) -> list[Mention]:
        """The objects that the sentence in progress has certainly named."""
        text = self._text(len(self.tokens))
        found = (mention for mention in objects.claims(text) if mention.name not in self.given)
        return [mention for mention in found if self.finished or _SETTLED.match(text, mention.end)]

    def _text(self, end: int) -> str:
        return self.vocabulary.text(self.tokens[self._sentence : end])

    def review(self, named: Sequence[Mention]) -> None:
        """Go back to where the first doubted object's name began, and bar the token that began it."""
        doubted = next((mention for mention in named if self.sure[mention.word] < objects.DOUBTED_BELOW), None)
        if doubted and self._retreats < _RETREATS_PER_TOKEN * self.task.max_new_tokens:
            at = next(at for at in range(self._sentence, len(self.tokens)) if len(self._text(at + 1)) > doubted.start)
            self._barred = defaultdict(list, {step: kept for step, kept in self._barred.items() if step <= at})
            self._barred[at].append(self.tokens[at])
            self.branches, self._retreats = self._trail[at], self._retreats + 1
            del self.tokens[at:], self._trail[at:]
        elif _SENTENCE_END.search(self._text(len(self.tokens))):
            self._sentence = len(self.tokens)


def check(path: PrefixPath, tree: TokenTree, replies: Sequence[Reply]) -> None:
    """Ask, in one pass, about every object that is new to its reply; then let each take back what it must."""
    named = {reply: reply.named() for reply in replies if isinstance(reply, CheckedReply)}
    new = list({(reply, each.word): None for reply in named for each in named[reply] if each.word not in reply.sure})
    if new:
        size = tree.size
        growth = tree.grow(
            [Branch(reply.root, path.suffix(objects.question_about(word)), reply.plus) for reply, word in new]
        )
        tree.rewind(size)
        for (reply, word), odds in zip(new, path.margin(growth.hidden), strict=True):
            reply.sure[word] = objects.probability(float(odds))
    for reply, mentions in named.items():
        reply.review(mentions)
