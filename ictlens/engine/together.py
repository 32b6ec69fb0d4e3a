"""Replies on the shared prefix: one token for each of many replies, about many photos, in every pass."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import batched

from jaxtyping import Float
from torch import Tensor

from ictlens.engine.prefix import PrefixPath
from ictlens.engine.reply import Reply
from ictlens.engine.rules import Rule, scored
from ictlens.engine.tree import Branch, Node, TokenTree


@dataclass(eq=False)
class Tip:
    """A reply and its place in a tree."""

    reply: Reply
    branches: list[Branch]
    """What to run next: in the main pass, then in each side pass."""


def finish(path: PrefixPath, tree: TokenTree, tips: Iterable[Tip], rule: Rule | None) -> None:
    """Write the replies to their ends."""
    while tips := [tip for tip in tips if not tip.reply.finished]:
        step(path, tree, tips, rule)


def step(path: PrefixPath, tree: TokenTree, tips: Sequence[Tip], rule: Rule | None) -> None:
    """Give each reply its next token, in one pass."""
    growth, width = tree.grow([branch for tip in tips for branch in tip.branches]), len(tips[0].branches)
    ends = list(batched(growth.nodes, width, strict=True))
    # Equal branches ended in one node. Projecting each node once keeps their logits exactly equal.
    alike: defaultdict[tuple[Node, ...], list[int]] = defaultdict(list)
    for at, nodes in enumerate(ends):
        alike[nodes].append(at)
    hidden = growth.hidden.unflatten(0, (len(tips), width))
    hidden = hidden if len(alike) == len(tips) else hidden[[same[0] for same in alike.values()]]
    size, replies = max(1, path.budget.rows // width), [[tips[at].reply for at in same] for same in alike.values()]
    for some, states in zip(batched(replies, size, strict=False), hidden.split(size), strict=True):
        _extend(path, some, states, rule)
    for tip, nodes in zip(tips, ends, strict=True):
        tip.branches = [
            Branch(node, tip.reply.tokens[-1:], each.shift, generated=True)
            for node, each in zip(nodes, tip.branches, strict=True)
        ]


def _extend(
    path: PrefixPath, replies: Sequence[list[Reply]], hidden: Float[Tensor, "row pass d_model"], rule: Rule | None
) -> None:
    """Choose the next token of each row's replies. The host waits for all rows together, never for one reply."""
    logits = path.machine.logits(hidden.flatten(0, 1)).unflatten(0, hidden.shape[:2])
    scores, allowed = scored(rule, logits, path.model.parts.dtype)
    choosy = [row for row, same in enumerate(replies) if not all(reply.takes_the_best for reply in same)]
    opening = any(not reply.tokens for same in replies for reply in same)
    margins = path.vocabulary.margin(scores).tolist() if opening else [0.0] * len(scores)
    best = allowed.argmax(-1).tolist()
    whole = dict(zip(choosy, allowed[choosy].cpu(), strict=True)) if choosy else {}
    for row, same in enumerate(replies):
        for reply in same:
            reply.add(best[row] if reply.takes_the_best else reply.choose(whole[row]), margins[row])
