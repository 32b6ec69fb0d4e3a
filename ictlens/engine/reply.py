"""One reply, as it is being written."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from jaxtyping import Float
from torch import Tensor

from ictlens.core.answers import Task, parse_answer
from ictlens.core.interventions import while_replying
from ictlens.engine.tree import Branch, Node
from ictlens.engine.vocabulary import Vocabulary


@dataclass(eq=False)
class Reply:
    branches: list[Branch]
    """What to run next: on the clean image, and for VCD on the noised one."""
    vocabulary: Vocabulary
    task: Task
    generator: torch.Generator | None
    """None for greedy decoding."""
    tokens: list[int] = field(default_factory=list)
    margin: float | None = None

    @property
    def text(self) -> str:
        return self.vocabulary.text(self.tokens)

    @property
    def finished(self) -> bool:
        if not self.tokens:
            return False
        if self.tokens[-1] in self.vocabulary.ends or len(self.tokens) >= self.task.max_new_tokens:
            return True
        return self.task.yes_no and parse_answer(self.text) is not None

    def extend(self, nodes: list[Node], scores: Float[Tensor, "d_vocab"]) -> None:
        """Choose the token that follows `nodes`, where its branches ended."""
        if self.generator is None:
            token = int(scores.argmax())
        else:
            token = int(torch.multinomial(scores.cpu().softmax(-1), 1, generator=self.generator))
        self.tokens.append(token)
        self.branches = [Branch(node, [token], while_replying(self.branches[0].shift)) for node in nodes]

    def note_margin(self, scores: Float[Tensor, "d_vocab"]) -> None:
        """Keep the yes/no margin of the first token's scores, if a yes or no was asked for or given."""
        wanted = self.task.yes_no or self.tokens[0] in self.vocabulary.yes + self.vocabulary.no
        self.margin = float(self.vocabulary.margin(scores)) if wanted else None

    def move(self, moved: Callable[[Node], Node]) -> None:
        """Follow its nodes into another tree."""
        self.branches = [branch._replace(parent=moved(branch.parent)) for branch in self.branches]
