"""OPERA (Huang et al., arXiv 2311.17911): beam search with an over-trust penalty and rollbacks."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from ictlens.core.answers import Answer, Task
from ictlens.core.errors import InputError
from ictlens.core.interventions import Intervention
from ictlens.core.shift import Shift
from ictlens.engine.beams import Beams
from ictlens.engine.decoder import Replies
from ictlens.engine.scene import Scene
from ictlens.engine.tree import Branch, Node, TokenTree
from ictlens.engine.watching import tell
from ictlens.methods.method import Method
from ictlens.methods.registry import register

_OPENING = 10  # so many tokens are rewarded for attending to the image, and are never rolled back to
_NOT_A_CANDIDATE = -999.0


@dataclass(frozen=True)
class OPERA:
    """The defaults are the authors'."""

    beams: int = 5
    candidates: int = 5
    scale: float = 50.0
    penalty: float = 1.0
    threshold: float = 15
    """How often one summary token must recur before a rollback; `math.inf` turns rollbacks off."""
    count_prompt: bool = True
    """Divide a finished beam's score by the length of prompt plus reply, in which the image is one token. False divides
    by the reply's alone, as transformers 5 does, which favours long replies."""

    def __post_init__(self) -> None:
        if self.beams < 2 or self.candidates < 1:
            raise InputError(f"OPERA needs at least 2 beams and 1 candidate, not {self}")

    def accepts(self, shift: Intervention | None) -> bool:
        """Beams share a prefix and are rolled back, so only a constant shift can steer them."""
        return shift is None or (isinstance(shift, Shift) and shift.phases is not None)

    def __call__(
        self, scene: Scene, prompts: Sequence[str], shifts: Sequence[Intervention | None], task: Task
    ) -> Replies:
        path, is_image, answers = scene.path, scene.is_image, {}
        span = slice(int(is_image.nonzero()[0]), len(is_image))
        for tree, group in scene.clean.passes([path.suffix(text) for text in prompts], shifts):
            prompted, size = tree.grow(list(group.values())), tree.size
            for (key, branch), node, hidden in zip(group.items(), prompted.nodes, prompted.hidden, strict=True):
                tree.rewind(size)
                search = _Search(self, tree, branch.shift, span, len(node.seen))
                counted = (len(node.seen) - int(is_image.sum()) + 1) * self.count_prompt
                tokens = search.run(node, hidden, path.vocabulary.ends, task.max_new_tokens, counted)
                answers[key] = Answer(path.vocabulary.reply(tokens))
        return answers


@register("opera")
def opera() -> Method:
    """OPERA with its authors' settings."""
    return Method("opera", decoders=(OPERA(),), version=2)


@dataclass(frozen=True, eq=False)
class _Tips:
    """The last token of several sequences, with all that OPERA needs of their attention."""

    nodes: list[Node]
    hidden: Float[Tensor, "tip d_model"]
    columns: Float[Tensor, "tip response"]
    """For each response token, the product of the scaled attention that it has received."""
    on_image: Float[Tensor, "tip"]

    def take(self, rows: list[int]) -> _Tips:
        return _Tips([self.nodes[row] for row in rows], self.hidden[rows], self.columns[rows], self.on_image[rows])


@dataclass(frozen=True, eq=False)
class _Snapshot:
    beams: Beams
    tips: _Tips
    tree_size: int


class _Search:
    """One reply. A step is one pass over all beams' candidates, of which the chosen ones stay in the cache."""

    def __init__(self, options: OPERA, tree: TokenTree, shift: Intervention | None, span: slice, n_prompt: int) -> None:
        self._options, self._tree, self._shift, self._span, self._n_prompt = (
            options,
            tree,
            shift,
            span,
            n_prompt,
        )
        self._pattern = f"blocks.{len(tree.machine.parts.decoder.layers) - 1}.attn.hook_pattern"
        self._locations: list[Int[Tensor, "beam"]] = []
        self._rollbacks: Counter[int] = Counter()
        self._rejected: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)

    def run(
        self, node: Node, hidden: Float[Tensor, "d_model"], ends: frozenset[int], limit: int, counted: int
    ) -> Sequence[int]:
        """The best reply. `counted` tokens of the prompt count towards the length of each."""
        tree, options = self._tree, self._options
        tips = _Tips([node], hidden[None], torch.ones(1, 0, device="cpu"), torch.zeros(1, device="cpu")).take(
            [0] * options.beams
        )
        history = [_Snapshot(Beams.start(options.beams, counted), tips, tree.size)]
        while True:
            now = history[-1]
            logits = tree.machine.logits(now.tips.hidden).cpu()
            top = logits.topk(min(options.candidates, logits.shape[1]))
            pairs = [(beam, token) for beam, tokens in enumerate(top.indices.tolist()) for token in tokens]
            tried = self._extend(now.tips, pairs)
            adjustment = self._judge(tried).view_as(top.values)

            target = self._rollback_target()
            if target is None:
                logits = torch.full_like(logits, _NOT_A_CANDIDATE).scatter(1, top.indices, top.values + adjustment)
            else:
                logits, pairs = self._roll_back(history, target), []
                now = history[-1]

            beams = now.beams.step(logits, ends, limit)
            tell(beams.finished[0][1] if beams.done else beams.tokens[0])
            if beams.done:
                return beams.finished[0][1]
            if set(beams.picks) <= set(pairs):
                tips = tried.take([pairs.index(pick) for pick in beams.picks])
            else:
                tree.rewind(now.tree_size)
                tips = self._extend(now.tips, list(beams.picks))
            nodes = tree.prune(tips.nodes, since=now.tree_size)
            history.append(_Snapshot(beams, _Tips(nodes, tips.hidden, tips.columns, tips.on_image), tree.size))

    def _extend(self, tips: _Tips, pairs: list[tuple[int, int]]) -> _Tips:
        """Run (beam, token) pairs, and read the last layer's attention from those tokens alone."""
        branches = [Branch(tips.nodes[beam], [token], self._shift, generated=True) for beam, token in pairs]
        growth = self._tree.grow(branches, keep=[self._pattern])
        slots = torch.stack([torch.from_numpy(node.seen) for node in growth.nodes])
        rows = growth.kept[0].amax(1).float().cpu().gather(1, slots)
        rows = rows / rows.sum(1, keepdim=True)
        before = torch.nn.functional.pad(tips.columns[[beam for beam, _ in pairs]], (0, 1), value=1.0)
        columns = before * (self._options.scale * rows[:, self._n_prompt :])
        return _Tips(growth.nodes, growth.hidden, columns, rows[:, self._span].sum(1))

    def _judge(self, tried: _Tips) -> Float[Tensor, "candidate"]:
        """The penalty to add to each candidate's logit. Also records each beam's summary token, for rollbacks."""
        # In float16 as in the original, where scores that round to 0 or to infinity tie.
        over_trust, location = (1e-7 * tried.columns).nan_to_num(0, torch.inf).half().max(1)
        self._locations.append(location.view(self._options.beams, -1).mode().values)
        if not self._options.penalty:
            return torch.zeros_like(tried.on_image)
        early = tried.columns.shape[1] <= _OPENING
        return self._options.penalty * (tried.on_image if early else -over_trust.float())

    def _rollback_target(self) -> int | None:
        summary = int(self._locations[-1].mode().values)
        recurs: Bool[Tensor, "beam"] = (torch.stack(self._locations) == summary).sum(0) > self._options.threshold
        if summary < _OPENING or not recurs.all():
            return None
        for target in (summary + 1, summary):
            if self._rollbacks[target] < self._options.candidates:
                self._rollbacks[target] += 1
                return target if target < len(self._locations) - 1 else None
        return None

    def _roll_back(self, history: list[_Snapshot], target: int) -> Float[Tensor, "beam d_vocab"]:
        """Return to step `target`, and give its logits with every choice made there so far ruled out."""
        self._rejected[target] += history[target + 1].beams.picks
        for later in [step for step in self._rejected if step > target]:
            del self._rejected[later]
        del history[target + 1 :], self._locations[target + 1 :]
        logits = self._tree.machine.logits(history[target].tips.hidden).cpu()
        lowest = logits.amin(1)
        for beam, token in self._rejected[target]:
            logits[beam, token] = lowest[beam]
        return logits
