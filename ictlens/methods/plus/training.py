"""From prompts about labelled photos to a `Plus`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from ictlens.analysis.sparse import ByLayer, Probe, best_heads, sparse_logistic, sparse_map, sparse_ridge
from ictlens.core.heads import hook_name
from ictlens.core.provenance import Provenance
from ictlens.core.row_store import RowStore
from ictlens.core.shift import Shift
from ictlens.engine.prefix import Prefix, PrefixPath
from ictlens.engine.reading import read
from ictlens.methods.plus.prompts import Lesson
from ictlens.methods.plus.readout import CORRECTION, Plus
from ictlens.models.parts import gain, matrix

_HEADS = 16
_GATE_HEADS = 16
_PENALTY = 30.0
_GATE_PENALTY = 1.0
_DAMPING = 1e-2
_MOST_NAMES = 256


@dataclass(frozen=True, eq=False)
class Readings:
    """The model's activations on the prompts that `ict-plus` learns from."""

    lessons: Sequence[Lesson]
    z: ByLayer
    """[lesson, layer, head, d_head]."""
    margin: Float[Tensor, "lesson"]
    slope: Float[Tensor, "photo"]
    """How far `yes_direction` moved the margin of each photo's first lesson."""


def yes_direction(path: PrefixPath) -> Shift:
    """The shift of the last layer's heads that adds (yes less no) to the residual stream, and little else."""
    parts, vocabulary = path.machine.parts, path.vocabulary
    unembed = matrix(parts.full.get_output_embeddings(), parts.dtype).detach()
    wanted = unembed[:, vocabulary.yes].float().mean(1) - unembed[:, vocabulary.no].float().mean(1)
    wanted = wanted.cpu() * gain(parts.decoder.norm, parts.dtype).float().cpu()
    w_o = matrix(parts.decoder.layers[-1].self_attn.o_proj, parts.dtype).detach().float().cpu()
    gram = w_o @ w_o.T
    solved = torch.linalg.solve(
        gram + _DAMPING * gram.diagonal().mean() * torch.eye(len(gram), device="cpu"), w_o @ wanted
    )
    vectors = torch.zeros(path.host.shape, device="cpu")
    vectors[-1] = (solved / solved.norm()).view_as(vectors[-1])
    return Shift(vectors)


def read_lessons(asked: Sequence[tuple[Prefix, Sequence[Lesson]]], direction: Shift) -> list[dict[str, Tensor]]:
    """Each photo's part of the `Readings`, which is empty if it has no lessons."""
    taught = [(prefix, [prefix.path.suffix(each.text) for each in lessons]) for prefix, lessons in asked if lessons]
    found = read(taught, keep=[hook_name("z", layer) for layer in range(len(direction.vectors))])
    # A step of the heads' own size, which rounding cannot hide.
    lengths = [float(each.kept[-1][0].float().norm()) or 1.0 for each in found]
    steps = [[length * direction, -length * direction] for length in lengths]
    moved = read([(prefix, suffixes[:1], step) for (prefix, suffixes), step in zip(taught, steps, strict=True)])
    parts = (
        {"z": torch.stack(each.kept, 1), "margin": each.margins, "slope": -step.margins.diff() / (2 * length)}
        for each, step, length in zip(found, moved, lengths, strict=True)
    )
    return [next(parts) if lessons else {} for _, lessons in asked]


def fit_plus(store: RowStore, lessons: Sequence[Lesson], direction: Shift, made_from: Provenance) -> Plus | None:
    """From the `read_lessons` in `store`. None if there are none, or the last layer's heads cannot move the answer."""
    if not lessons:
        return None
    readings = Readings(lessons, store.layered("z"), store.mapped("margin").clone(), store.mapped("slope").clone())
    slope = float(readings.slope.mean())
    if not slope > 0:
        return None
    kinds = [lesson.kind for lesson in readings.lessons]
    labels = torch.tensor([[each == kind for each in kinds] for kind in ("presence", "description")], device="cpu")
    gates = [_gate(readings.z, label) for label in labels]
    weights, biases = zip((torch.zeros_like(gates[0][0]), 0.0), *gates, strict=True)
    shift = Shift.made_from(made_from, direction.vectors / slope)
    return with_presence_probe(Plus(torch.stack(weights, -1), torch.tensor(biases, device="cpu"), shift), readings)


def with_presence_probe(plus: Plus, readings: Readings) -> Plus:
    """The same gates and shift, with the probe and the familiar names that the lessons of weight above 0 give."""
    weights, bias = plus.weights.clone(), plus.bias.clone()
    weights[..., CORRECTION], bias[CORRECTION] = _correction(readings)
    plus = replace(plus, weights=weights, bias=bias)
    counts = Counter(lesson.name for lesson in readings.lessons if lesson.weight)
    known = [name for name, _ in counts.most_common(_MOST_NAMES)]
    is_named = torch.tensor([[each.name == name for name in known] for each in readings.lessons], device="cpu")
    weight = torch.tensor([lesson.weight for lesson in readings.lessons], device="cpu")
    return replace(plus, names=sparse_map(readings.z, plus.reads, is_named, weight) if plus.reads else None)


def _correction(readings: Readings) -> Probe:
    """The log-odds that the object is there, less the model's own margin; both as the best heads tell them."""
    z, present = readings.z, torch.tensor([lesson.present for lesson in readings.lessons], device="cpu")
    weight = torch.tensor([lesson.weight for lesson in readings.lessons], device="cpu")
    heads = best_heads(z, present, weight, _HEADS)
    odds, odds_bias = sparse_logistic(z, heads, present, weight, _PENALTY)
    said, said_bias = sparse_ridge(z, heads, readings.margin, weight)
    return odds - said, odds_bias - said_bias


def _gate(z: ByLayer, label: Bool[Tensor, "row"]) -> Probe:
    weight = torch.where(label, 1 / label.sum(), 1 / (~label).sum())
    return sparse_logistic(z, best_heads(z, label, weight, _GATE_HEADS), label, weight, _GATE_PENALTY)
