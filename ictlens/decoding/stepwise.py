"""Greedy and sampled decoding, with or without VCD: one token per reply and pass."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from jaxtyping import Float
from torch import Tensor

from ictlens.benchmarks.base import Answer, Task
from ictlens.benchmarks.yesno import parse_answer
from ictlens.decoding.base import Replies
from ictlens.decoding.vcd import VCD
from ictlens.images import pixel_digest
from ictlens.interventions import Shift
from ictlens.models.tree import Branch, TokenTree
from ictlens.models.vocabulary import Vocabulary
from ictlens.pairs.scene import Scene
from ictlens.store import seed_from


@dataclass
class _Reply:
    branches: list[Branch]
    """What to run next: on the clean image, and for VCD on the noised one."""
    generator: torch.Generator | None
    tokens: list[int] = field(default_factory=list)
    margin: float | None = None

    def choose(self, scores: Float[Tensor, "d_vocab"]) -> int:
        if self.generator is None:
            return int(scores.argmax())
        return int(torch.multinomial(scores.cpu().softmax(-1), 1, generator=self.generator))


@dataclass(frozen=True)
class Stepwise:
    """Greedy by default. No repetition penalty or other setting of the checkpoint's is applied."""

    sample_seed: int | None = None
    """Sample at temperature 1 from the whole vocabulary, seeded by this, the image and the prompt."""
    vcd: VCD | None = None

    def __call__(self, scene: Scene, prompts: Sequence[str], shifts: Sequence[Shift | None], task: Task) -> Replies:
        vocabulary, noised = scene.path.vocabulary, None
        if self.vcd:
            noised = scene.noised(task.noise_step if self.vcd.noise_step is None else self.vcd.noise_step)
        image = None if self.sample_seed is None else pixel_digest(scene.image)

        def generator(prompt: str) -> torch.Generator | None:
            return torch.Generator().manual_seed(seed_from(image, prompt, self.sample_seed)) if image else None

        answers: Replies = {}
        for tree, group in scene.clean.passes([scene.path.suffix(text) for text in prompts], shifts, beside=noised):
            replies = {
                key: _Reply([branch._replace(parent=root) for root in tree.roots], generator(prompts[key[1]]))
                for key, branch in group.items()
            }
            live = list(replies.values())
            while live:
                self._step(tree, live, vocabulary, task)
                live = [reply for reply in live if not _finished(reply.tokens, vocabulary, task)]
            answers |= {key: Answer(vocabulary.text(reply.tokens), reply.margin) for key, reply in replies.items()}
        return answers

    def _step(self, tree: TokenTree, live: list[_Reply], vocabulary: Vocabulary, task: Task) -> None:
        growth = tree.grow([branch for reply in live for branch in reply.branches])
        # Equal branches ended in one node. Projecting each node once keeps their logits exactly equal.
        rows = {node: row for row, node in enumerate(growth.nodes)}
        order = {node: row for row, node in enumerate(rows)}
        logits = tree.machine.logits(growth.hidden[list(rows.values())])[[order[node] for node in growth.nodes]]
        logits = logits.unflatten(0, (len(live), -1))
        scores = self.vcd.contrast(logits[:, 0], logits[:, 1]) if self.vcd else logits[:, 0]
        if task.yes_no and not live[0].tokens:
            for reply, margin in zip(live, vocabulary.margin(scores).tolist(), strict=True):
                reply.margin = margin
        nodes = iter(growth.nodes)
        for reply, row in zip(live, self.vcd.cut(scores, logits[:, 0]) if self.vcd else scores, strict=True):
            reply.tokens.append(reply.choose(row))
            reply.branches = [Branch(next(nodes), reply.tokens[-1:], branch.shift) for branch in reply.branches]


def _finished(tokens: list[int], vocabulary: Vocabulary, task: Task) -> bool:
    if tokens[-1] in vocabulary.ends or len(tokens) >= task.max_new_tokens:
        return True
    return task.yes_no and parse_answer(vocabulary.text(tokens)) is not None
