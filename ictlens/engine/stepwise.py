"""Greedy and sampled decoding. It sends each intervention to the engine that can run it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import product

import torch

from ictlens.core.answers import Answer, Task
from ictlens.core.files import seed_from
from ictlens.core.interventions import Intervention, phases_of
from ictlens.engine.decoder import Replies, Request, Together
from ictlens.engine.reply import Reply
from ictlens.engine.rules import Rule, SidePass
lazy from ictlens.engine.example import Example
lazy from ictlens.engine.plain import answer_plainly
lazy from ictlens.engine.prefix import Prefix
lazy from ictlens.engine.reading import Asked, fitting, passes
lazy from ictlens.engine.scene import Scene
lazy from ictlens.engine.together import Tip, finish


@dataclass(frozen=True, init=False)
class Stepwise(Together):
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

    def together(self, requests: Sequence[Request], task: Task) -> list[Replies]:
        """The replies about several photos. On the shared prefix, as many as fit in memory share every pass."""
        answers: list[Replies] = [{} for _ in requests]
        packed = [list[int]() for _ in requests]
        for (scene, prompts, shifts), alone, shared in zip(requests, answers, packed, strict=True):
            for which, shift in enumerate(map(scene.path.canonical, shifts)):
                packable = phases_of(shift) is not None and not hasattr(shift, "check_for")
                if packable and all(side.shared for side in self._sides):
                    shared.append(which)
                    continue
                for index, example in enumerate(Example(scene, prompt, task) for prompt in prompts):
                    alone[which, index] = answer_plainly(example, shift, self.rule, self._empty_reply(example, shift))
        sharing = [at for at, request in enumerate(requests) if packed[at] and request.prompts]
        rest = [requests[at]._replace(shifts=[requests[at].shifts[which] for which in packed[at]]) for at in sharing]
        asked = [self._asked(request, task) for request in rest]
        for group in fitting(asked, task.expected_tokens):
            for (photo, which, index), reply in self._written(rest[group], asked[group], task).items():
                at = sharing[group][photo]
                answers[at][packed[at][which], index] = Answer(reply.text, reply.margin)
        for (scene, prompts, shifts), replies in zip(requests, answers, strict=True):
            for (which, index), answer in replies.items():
                if revised := getattr(shifts[which], "revised", None):
                    replies[which, index] = revised(Example(scene, prompts[index], task), answer)
        return answers

    def encodes(self, scene: Scene, answers: Collection[Answer]) -> int:
        """The photo, each side pass that all prompts share, and a crop that is chosen anew for each."""
        shown = [1 if side.shared else len(answers) for side in self._sides if side.show != "nothing"]
        return len(scene.views) * (1 + sum(shown))

    def prepare(self, scene: Scene, task: Task) -> list[Prefix]:
        """The prefixes of the side passes that all of a photo's prompts share."""
        return [scene.beside(side.on(task)) for side in self._sides if side.shared]

    def _asked(self, request: Request, task: Task) -> Asked:
        scene, prompts, shifts = request
        return Asked(scene.clean, list(map(scene.path.suffix, prompts)), shifts, self.prepare(scene, task))

    def _written(
        self, requests: Sequence[Request], asked: Sequence[Asked], task: Task
    ) -> dict[tuple[int, int, int], Reply]:
        """Every reply, by photo, shift and prompt. The photos fit into one cache."""
        path = requests[0].scene.path
        replies = {
            (photo, which, index): self._empty_reply(Example(scene, prompt, task), scene.path.canonical(shift))
            for photo, (scene, prompts, shifts) in enumerate(requests)
            for (which, shift), (index, prompt) in product(enumerate(shifts), enumerate(prompts))
        }
        for tree, group in passes(asked, task.expected_tokens):
            tips = [Tip(replies[key], branches) for key, branches in group.items()]
            finish(path, tree, tips, self.rule)
        return replies

    def _empty_reply(self, example: Example, shift: Intervention | None) -> Reply:
        generator = None
        if self.sample_seed is not None:
            seed = seed_from(example.scene.digest, example.prompt, self.sample_seed)
            generator = torch.Generator().manual_seed(seed)
        check = shift.check_for(example) if shift is not None and hasattr(shift, "check_for") else None
        return Reply(example.scene.path.vocabulary, example.task, generator, check)
