"""What a causal tool is given: one input, a batch, or a list of these. Each row is an example."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from ictlens.analysis.causal.metrics import LogProb
from ictlens.analysis.causal.trial import Trial
from ictlens.core.errors import InputError
from ictlens.core.images import pixel_digest
from ictlens.engine.prefix import PrefixPath
from ictlens.engine.recording import Recording, record
from ictlens.models.contents import Visual
from ictlens.models.inputs import Inputs

_NAMED = ("image", "question", "last", "reply", "response", "real")


class Example(NamedTuple):
    """One row of one input, without its padding. Its tensors are on the CPU."""

    input: int
    row: int
    real: Bool[Tensor, "padded_pos"]
    ids: Int[Tensor, "pos"]
    is_image: Bool[Tensor, "pos"]


class Examples(Sequence[Example]):
    """The examples of one argument, called `name` in errors. Only the input that was used last is kept recorded."""

    def __init__(self, path: PrefixPath, given: Any, name: str, points: Sequence[str] = ()) -> None:
        model = path.model
        self.path, self.name, self._points = path, name, points
        is_list = isinstance(given, list | tuple) and given and all(_is_prepared(each) for each in given)
        self.inputs: list[Inputs] = [path.prompter(each) for each in (given if is_list else [given])]
        self.positions = list(map(model.positions, self.inputs))
        self._rows = [
            Example(number, row, real, ids[real], is_image[real])
            for number, (inputs, at) in enumerate(zip(self.inputs, self.positions, strict=True))
            for row, (ids, real, is_image) in enumerate(
                zip(inputs["input_ids"].cpu(), at.real.cpu(), at.image.cpu(), strict=True)
            )
        ]
        self._recorded: dict[int, list[Recording]] = {}

    def __getitem__(self, index: Any) -> Any:
        return self._rows[index]

    def __len__(self) -> int:
        return len(self._rows)

    def visuals(self, example: Example) -> Sequence[Visual]:
        """The photos and videos that an example shows, if they are known."""
        contents = self.inputs[example.input].contents
        return contents[example.row].visuals if contents else ()

    @cached_property
    def photos(self) -> list[Hashable]:
        """A name for each example's photos. One with none that are known stands alone."""
        digests = (tuple(pixel_digest(shown.picture) for shown in self.visuals(each)) for each in self)
        return [each or number for number, each in enumerate(digests)]

    def per_input(self, value: Any, what: str) -> Sequence[Any]:
        """An argument that is one for all inputs, or a list with one for each, as such a list."""
        if not isinstance(value, list | tuple):
            return [value] * len(self.inputs)
        if len(value) != len(self.inputs):
            raise InputError(f"{what} is a list of {len(value)}, but {self.name} has {len(self.inputs)} inputs")
        return value

    def masks(self, tokens: Any, what: str) -> list[Bool[Tensor, "pos"]]:
        """Each example's mask for some `Tokens`, or for a list of these with one for each input."""
        masks = [self._mask(each, number, what) for number, each in enumerate(self.per_input(tokens, what))]
        found = [masks[each.input][each.row][each.real] for each in self]
        if not any(mask.any() for mask in found):
            raise InputError(f"{what} holds no token of {self.name}")
        return found

    def _mask(self, tokens: Any, number: int, what: str) -> Bool[Tensor, "batch pos"]:
        at, shape = self.positions[number], self.inputs[number].shape
        if isinstance(tokens, str):
            if tokens not in _NAMED:
                raise InputError(f"{what} is {tokens!r}; choose from {', '.join(_NAMED)}, or give at.word({tokens!r})")
            tokens = getattr(at, tokens)
        mask = tokens(at) if callable(tokens) else tokens
        if not (isinstance(mask, Tensor) and mask.dtype == torch.bool):
            raise InputError(
                f"{what} must be a boolean mask from model.positions, its name, or a function that gives one"
            )
        if mask.shape not in (shape, shape[1:], (1, shape[1])):
            raise InputError(
                f"{what} has shape {list(mask.shape)}, but {self.name} has {list(shape)} tokens; "
                f"for inputs that differ, give a mask's name or a function such as lambda at: at.image"
            )
        return mask.cpu().expand(shape)

    def recording(self, example: Example) -> Recording:
        return self._batch(example)[example.row]

    def _batch(self, example: Example) -> list[Recording]:
        if example.input not in self._recorded:
            self._recorded.clear()
            self._recorded[example.input] = record(self.path.machine, self.inputs[example.input], self._points)
        return self._recorded[example.input]

    def trial(self, example: Example, metric: Any, span: Bool[Tensor, "pos"] | None) -> Trial:
        """An example under its metric: the log-probability of a `span`, or else a function of the last logits."""
        batch = self._batch(example)
        if span is not None:
            tokens = span.nonzero()[:, 0]
            return Trial(self.path, batch[example.row], tokens - 1, partial(_log_prob, example.ids[tokens]))
        # The function gets the whole batch, since it may hold something for each row, such as its right answer.
        last = torch.stack([each.hidden[-1] for each in batch])
        score = partial(_of_row, metric, self.path.machine.unrounded_logits(last), example.row)
        return Trial(self.path, batch[example.row], torch.tensor([len(example.ids) - 1], device="cpu"), score)

    def spans(self, metrics: Sequence[Any]) -> Sequence[Bool[Tensor, "pos"] | None]:
        """The tokens that each example's metric scores, given one metric for each input; None for a function."""
        spans = []
        for example in self:
            metric = metrics[example.input]
            if not (callable(metric) or isinstance(metric, LogProb)):
                raise InputError("metric= takes logit_diff(...), log_prob(...) or a function from logits to a number")
            span = None
            if isinstance(metric, LogProb):
                span = self._mask(metric.span, example.input, metric.label)[example.row][example.real]
                if not span.any() or span[0] or example.is_image[span].any():
                    raise InputError(f"{metric.label} needs such words in the reply= of every row of {self.name}")
            spans.append(span)
        return spans


def _is_prepared(given: Any) -> bool:
    return isinstance(given, Mapping) and "input_ids" in given


def _log_prob(ids: Int[Tensor, "read"], logits: Float[Tensor, "read d_vocab"]) -> Float[Tensor, ""]:
    return logits.log_softmax(-1).gather(1, ids[:, None].to(logits.device)).sum()


def _of_row(metric: Any, batch: Float[Tensor, "batch d_vocab"], row: int, own: Float[Tensor, "1 d_vocab"]) -> Tensor:
    try:
        value = metric(torch.cat([batch[:row], own, batch[row + 1 :]]))
    except IndexError as error:
        raise InputError(
            f"the metric gets the last position's logits, [batch, d_vocab], and failed: {error}"
        ) from error
    value = value if isinstance(value, Tensor) else torch.tensor(value, device="cpu")
    if value.numel() != len(batch):
        raise InputError(f"the metric must give one number for each of {len(batch)} rows, not {list(value.shape)}")
    return value.flatten()[row]


def counterparts(example: Example, donor: Example, mask: Bool[Tensor, "pos"]) -> int:
    """How many places later than in `example` the masked tokens stand in `donor`.

    Inputs of one layout match place by place. Others match only in the text with which they both end.
    """
    if torch.equal(example.is_image, donor.is_image):
        return 0
    count = len(mask) - int(mask.nonzero()[0]) if mask.any() else 0
    own, other = (each.ids[max(0, len(each.ids) - count) :] for each in (example, donor))
    if not torch.equal(own, other) or example.is_image[len(mask) - count :].any():
        raise InputError(
            f"the two inputs do not line up: they have {len(example.ids)} and {len(donor.ids)} tokens, of which "
            f"{int(example.is_image.sum())} and {int(donor.is_image.sum())} are the image's; use photos of one size "
            f"and words of as many tokens, or change only the last token"
        )
    return len(donor.ids) - len(example.ids)


class Pairs:
    """Clean and corrupted examples, side by side."""

    def __init__(self, path: PrefixPath, clean: Any, corrupted: Any, points: Sequence[str]) -> None:
        self.clean, self.corrupted = (
            Examples(path, clean, "clean", points),
            Examples(path, corrupted, "corrupted", points),
        )
        if [each[:2] for each in self.clean] != [each[:2] for each in self.corrupted]:
            raise InputError(
                f"clean has {len(self.clean)} examples and corrupted {len(self.corrupted)}; give them in pairs, "
                f"batched alike"
            )

    def offsets(self, masks: Iterable[Bool[Tensor, "pos"]]) -> list[int]:
        """For each pair, how many places later the masked tokens stand in the clean run."""
        return list(map(counterparts, self.corrupted, self.clean, masks, strict=True))
