"""Greedy and sampled decoding. It sends each intervention to the engine that can run it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product, zip_longest

import torch

from ictlens.core.answers import Answer, Task
from ictlens.core.files import seed_from
from ictlens.core.interventions import Intervention, phases_of
from ictlens.engine.decoder import Replies, Request
from ictlens.engine.reply import Reply
from ictlens.engine.rules import Rule, SidePass
lazy from ictlens.engine.example import Example
lazy from ictlens.engine.plain import answer_plainly
lazy from ictlens.engine.scene import Scene
lazy from ictlens.engine.together import Tip, finish, step
lazy from ictlens.engine.tree import TokenTree

type _Shared = dict[tuple[int, int], Reply]


@dataclass(frozen=True, init=False)
class Stepwise:
    """One token at a time, greedy by default. No repetition penalty or other setting of the checkpoint's is applied.

    Args:
        sample_seed: Sample at temperature 1 from the whole vocabulary, seeded by this, the image and the prompt.
        rule: A `LogitRule`, which runs side passes and combines their logits.
        vcd: A `VCD`, which is one such rule.
    """

    sample_seed: int | None
    rule: Rule | None

    def __init__(self, sample_seed: int | None = None, rule: Rule | None = None, *, vcd: Rule | None = None) -> None:
        vars(self).update(sample_seed=sample_seed, rule=rule or vcd)

    @property
    def _sides(self) -> Sequence[SidePass]:
        return self.rule.sides if self.rule else ()

    def __call__(
        self, scene: Scene, prompts: Sequence[str], shifts: Sequence[Intervention | None], task: Task
    ) -> Replies:
        return self.together([Request(scene, prompts, shifts)], task)[0]

    def together(self, requests: Sequence[Request], task: Task) -> list[Replies]:
        """The replies about several photos. On the shared prefix, they share every pass after their prompts'."""
        answers: list[Replies] = [{} for _ in requests]
        shared: list[_Shared] = [{} for _ in requests]
        for (scene, prompts, shifts), alone, packed in zip(requests, answers, shared, strict=True):
            for (which, given), (index, prompt) in product(enumerate(shifts), enumerate(prompts)):
                example, shift = Example(scene, prompt, task), scene.path.canonical(given)
                reply = self._empty_reply(example, shift)
                if phases_of(shift) is not None and all(side.shared for side in self._sides):
                    packed[which, index] = reply
                else:
                    alone[which, index] = answer_plainly(example, shift, self.rule, reply)
        started = (self._started(request, each, task) for request, each in zip(requests, shared, strict=True) if each)
        for groups in zip_longest(*started):
            finish(requests[0].scene.path, filter(None, groups), self.rule)
        return [
            alone | {key: Answer(reply.text, reply.margin) for key, reply in packed.items()}
            for alone, packed in zip(answers, shared, strict=True)
        ]

    def _empty_reply(self, example: Example, shift: Intervention | None) -> Reply:
        generator = None
        if self.sample_seed is not None:
            seed = seed_from(example.scene.digest, example.prompt, self.sample_seed)
            generator = torch.Generator().manual_seed(seed)
        check = shift.check_for(example) if shift is not None and hasattr(shift, "check_for") else None
        return Reply(example.scene.path.vocabulary, example.task, generator, check)

    def _started(self, request: Request, replies: _Shared, task: Task) -> Iterator[tuple[TokenTree, list[Tip]]]:
        """Groups of replies to one photo, each with its first token chosen."""
        scene, prompts, shifts = request
        beside = [scene.beside(side.on(task)) for side in self._sides]
        packed = list(dict.fromkeys(which for which, _ in replies))
        suffixes = [scene.path.suffix(text) for text in prompts]
        for tree, group in scene.clean.passes(suffixes, [shifts[which] for which in packed], beside=beside):
            tips = [
                Tip(replies[packed[at], index], [branch._replace(parent=root) for root in tree.roots], tree.roots[0])
                for (at, index), branch in group.items()
            ]
            step(scene.path, tree, tips, self.rule)
            yield tree, tips
