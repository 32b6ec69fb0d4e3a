"""Replies on the shared prefix: one token for each of many replies, about many photos, in every pass."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial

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
    root: Node
    """The clean image, behind which side questions are put."""
    trail: list[list[Branch]] = field(default_factory=list)
    """For a reply that may be taken back, the branches that led to each of its tokens."""

    def move(self, moved: Callable[[Node], Node]) -> None:
        """Follow its nodes into another tree."""
        *self.trail, self.branches = (
            [branch._replace(parent=moved(branch.parent)) for branch in step] for step in (*self.trail, self.branches)
        )
        self.root = moved(self.root)


def step(path: PrefixPath, tree: TokenTree, tips: Sequence[Tip], rule: Rule | None) -> None:
    """Give each reply its next token, in one pass."""
    growth = tree.grow([branch for tip in tips for branch in tip.branches])
    # Equal branches ended in one node. Projecting each node once keeps their logits exactly equal.
    rows = {node: row for row, node in enumerate(growth.nodes)}
    order = {node: row for row, node in enumerate(rows)}
    logits = tree.machine.logits(growth.hidden[list(rows.values())])[[order[node] for node in growth.nodes]]
    nodes, chosen_by = iter(growth.nodes), scored(rule, logits.unflatten(0, (len(tips), -1)), path.model.parts.dtype)
    for tip, scores, allowed in zip(tips, *chosen_by, strict=True):
        tip.reply.extend(scores, allowed)
        tip.trail += [tip.branches] if tip.reply.check else []
        tip.branches = [Branch(next(nodes), tip.reply.tokens[-1:], each.shift, generated=True) for each in tip.branches]
    _check(path, tree, tips)


def _check(path: PrefixPath, tree: TokenTree, tips: Sequence[Tip]) -> None:
    """Ask the checks' new yes/no questions in one pass, then roll each reply back to its first doubted claim."""
    asked = [(tip, check, text) for tip in tips if (check := tip.reply.check) for text in tip.reply.unchecked]
    if asked:
        size = tree.size
        growth = tree.grow([Branch(tip.root, path.suffix(text), check.shift) for tip, check, text in asked])
        tree.rewind(size)
        for (tip, _, text), margin in zip(asked, path.margin(growth.hidden).tolist(), strict=True):
            tip.reply.checked[text] = margin
    for tip in tips:
        if tip.reply.review():
            tip.branches = tip.trail[len(tip.reply.tokens)]
            del tip.trail[len(tip.reply.tokens) :]


def finish(path: PrefixPath, groups: Iterable[tuple[TokenTree, Iterable[Tip]]], rule: Rule | None) -> None:
    """Write the replies in several trees to their ends. The trees are joined, so that they share each pass."""
    waiting = [(tree, live) for tree, tips in groups if (live := _live(tips))]
    if not waiting:
        return
    tree, live = waiting[0] if len(waiting) == 1 else _pooled(waiting)
    while live:
        step(path, tree, live, rule)
        live = _live(live)


def _live(tips: Iterable[Tip]) -> list[Tip]:
    return [tip for tip in tips if not tip.reply.finished]


def _pooled(groups: Sequence[tuple[TokenTree, list[Tip]]]) -> tuple[TokenTree, list[Tip]]:
    tree, offsets = TokenTree.joined([tree for tree, _ in groups])
    for (_, tips), offset in zip(groups, offsets, strict=True):
        moved = cache(partial(Node.moved, slots=offset))  # replies that share a node must go on sharing it
        for tip in tips:
            tip.move(moved)
    return tree, [tip for _, tips in groups for tip in tips]
