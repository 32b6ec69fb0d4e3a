"""Greedy and sampled decoding, with or without VCD: one token per reply and pass."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import zip_longest

import torch

from ictlens.core.answers import Answer, Task
from ictlens.core.files import seed_from
from ictlens.core.images import pixel_digest
from ictlens.core.interventions import Intervention
from ictlens.engine.decoder import Replies, Request
from ictlens.engine.prefix import PrefixPath
from ictlens.engine.reply import Reply
from ictlens.engine.scene import Scene
from ictlens.engine.tree import Node, TokenTree
from ictlens.methods.plus.checking import CheckedReply, check
from ictlens.methods.plus.objects import classes_in
from ictlens.methods.plus.readout import DESCRIPTION, Plus
from ictlens.methods.vcd import VCD

type _Group = tuple[TokenTree, dict[tuple[int, int], Reply]]


@dataclass(frozen=True)
class Stepwise:
    """Greedy by default. No repetition penalty or other setting of the checkpoint's is applied."""

    sample_seed: int | None = None
    """Sample at temperature 1 from the whole vocabulary, seeded by this, the image and the prompt."""
    vcd: VCD | None = None

    def __call__(
        self, scene: Scene, prompts: Sequence[str], shifts: Sequence[Intervention | None], task: Task
    ) -> Replies:
        return self.together([Request(scene, prompts, shifts)], task)[0]

    def together(self, requests: Sequence[Request], task: Task) -> list[Replies]:
        """The replies about several photos, which share every pass after their prompts'."""
        answers: list[Replies] = [{} for _ in requests]
        for groups in zip_longest(*(self._started(request, task) for request in requests)):
            waiting = [(tree, live) for tree, replies in filter(None, groups) if (live := _live(replies.values()))]
            if waiting:
                tree, live = waiting[0] if len(waiting) == 1 else _pooled(waiting)
                while live:
                    self._step(requests[0].scene.path, tree, live)
                    live = _live(live)
            for kept, group in zip(answers, groups, strict=True):
                kept |= {key: Answer(reply.text, reply.margin) for key, reply in group[1].items()} if group else {}
        return answers

    def _started(self, request: Request, task: Task) -> Iterator[_Group]:
        """Groups of replies to one photo, each with its first token chosen."""
        (scene, prompts, shifts), noised = request, None
        if self.vcd:
            noised = scene.noised(task.noise_step if self.vcd.noise_step is None else self.vcd.noise_step)
        image = None if self.sample_seed is None else pixel_digest(scene.image)

        def generator(prompt: str) -> torch.Generator | None:
            return torch.Generator().manual_seed(seed_from(image, prompt, self.sample_seed)) if image else None

        suffixes = [scene.path.suffix(text) for text in prompts]
        describing = {
            (which, index)
            for which, shift in enumerate(shifts)
            if isinstance(shift, Plus) and not task.yes_no
            for index, scores in enumerate(shift.scores(scene.clean.read(suffixes)))
            if scores[DESCRIPTION] > 0
        }
        for tree, group in scene.clean.passes(suffixes, shifts, beside=noised):
            replies: dict[tuple[int, int], Reply] = {}
            for (which, index), branch in group.items():
                branches = [branch._replace(parent=root) for root in tree.roots]
                start = (branches, scene.path.vocabulary, task, generator(prompts[index]))
                if isinstance(plus := branch.shift, Plus) and (which, index) in describing:
                    given = classes_in(prompts[index])
                    replies[which, index] = CheckedReply(*start, plus=plus, root=tree.roots[0], given=given)
                else:
                    replies[which, index] = Reply(*start)
            self._step(scene.path, tree, list(replies.values()))
            yield tree, replies

    def _step(self, path: PrefixPath, tree: TokenTree, live: list[Reply]) -> None:
        growth = tree.grow([branch for reply in live for branch in reply.branches])
        # Equal branches ended in one node. Projecting each node once keeps their logits exactly equal.
        rows = {node: row for row, node in enumerate(growth.nodes)}
        order = {node: row for row, node in enumerate(rows)}
        logits = tree.machine.logits(growth.hidden[list(rows.values())])[[order[node] for node in growth.nodes]]
        logits = logits.unflatten(0, (len(live), -1))
        scores = self.vcd.contrast(logits[:, 0], logits[:, 1]) if self.vcd else logits[:, 0]
        nodes, allowed = iter(growth.nodes), self.vcd.cut(scores, logits[:, 0]) if self.vcd else scores
        for reply, row, choices in zip(live, scores, allowed, strict=True):
            reply.extend([next(nodes) for _ in reply.branches], choices)
            if len(reply.tokens) == 1:
                reply.note_margin(row)
        check(path, tree, live)


def _live(replies: Iterable[Reply]) -> list[Reply]:
    return [reply for reply in replies if not reply.finished]


def _pooled(groups: Sequence[tuple[TokenTree, list[Reply]]]) -> tuple[TokenTree, list[Reply]]:
    tree, offsets = TokenTree.joined([tree for tree, _ in groups])
    for (_, replies), offset in zip(groups, offsets, strict=True):
        moved = cache(partial(Node.moved, slots=offset))  # replies that share a node must go on sharing it
        for reply in replies:
            reply.move(moved)
    return tree, [reply for _, replies in groups for reply in replies]
