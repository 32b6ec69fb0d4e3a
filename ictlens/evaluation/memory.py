"""What fits in a device's memory: how many photos each job takes at once, and its peak."""

from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Literal, NamedTuple, get_args

import torch
from PIL import Image

from ictlens.core.errors import InputError, check_choice
from ictlens.engine.reading import Suffix, text_slots
from ictlens.models.budget import Budget, Costs, Need, free_for
from ictlens.models.hooked import HookedLVLM
from ictlens.models.loading import Quantize
from ictlens.tasks.chair import DESCRIBE
from ictlens.tasks.pope import ask_about
from ictlens.tasks.yesno import Question

type JobName = Literal["fit", "pope", "captions"]

_DRIVER = 700_000_000  # bytes of a GPU that go to its context and libraries
_BYTES_PER_WEIGHT = {"4bit": 0.5 + 4 / 64, "8bit": 1.0}  # at 4 bits, 64 weights share a float32 scale
_NOISED_VIEWS = 4  # in a fit: the whole photo, and three objects
_NAMES = "dog cat car bus cup bowl chair couch bed book clock kite bird boat fork knife pizza horse"


class JobPlan(NamedTuple):
    """What `MemoryPlan.job` returns."""

    photos: int
    """How many are worked on at once."""
    peak: int
    """The most bytes that tensors take, the weights included."""
    fits: bool


@dataclass(frozen=True)
class MemoryPlan:
    """The limits that `fit` and `evaluate` would set themselves on a device, and what follows from them. In bytes."""

    total: int
    """What the model may use, its weights included."""
    weights: int
    budget: Budget = field(repr=False)
    prefix: int
    """A photo's tokens, with those before it."""
    _pixels: int = field(repr=False)
    _memo: tuple[int, int] = field(repr=False)
    """What the image memo keeps of a photo, and of all photos."""
    _scratch: int = field(repr=False)
    _questions: tuple[Suffix, ...] = field(repr=False)
    _describe: Suffix = field(repr=False)

    @classmethod
    def of(
        cls,
        model: HookedLVLM,
        total: float | None = None,
        *,
        quantize: Quantize | None = None,
        photo: tuple[int, int] = (640, 480),
    ) -> MemoryPlan:
        """The plan for a model, which may be on the meta device. Nothing is run.

        Args:
            model: The model.
            total: The bytes of a GPU, such as `24e9`. By default, what is free now on the model's own device.
            quantize: Plan as if the model were loaded with this.
            photo: The photos' width and height.
        """
        cfg, parts, path = model.cfg, model.parts, model.shared_prefix()
        if not (cfg.device.type != "meta" if total is None else 0 < total < float("inf")):
            raise InputError(f"total={total}; give the bytes of a GPU, such as 24e9")
        weights = loaded = sum(map(_nbytes, chain(parts.full.parameters(), parts.full.buffers())))
        if quantize is not None:
            check_choice("quantize", quantize, Quantize)
            for linear in (each for each in parts.decoder.layers.modules() if isinstance(each, torch.nn.Linear)):
                count = linear.in_features * linear.out_features
                weights += int(count * _BYTES_PER_WEIGHT[quantize]) - _nbytes(linear.weight)
        quantised = quantize or getattr(parts.full, "is_quantized", False)
        memo, on_cpu = model.image_memo, total is None and cfg.device.type == "cpu"
        total = free_for(parts) + loaded + memo.nbytes if total is None else int(total) - _DRIVER
        inputs, size = path.prepare(Image.new("RGB", photo, "grey")), cfg.dtype.itemsize
        asked = [Question(0, Path(), ask_about(name), True).prompt("yes-no") for name in _NAMES.split()]
        return cls(
            total,
            weights,
            Budget.within(total - weights - memo.max_bytes, Costs.of(cfg, parts), on_cpu=on_cpu),
            inputs.shape[1],
            inputs["pixel_values"].numel(),
            (inputs.shape[1] * cfg.d_model * size, memo.max_bytes),
            cfg.d_mlp * cfg.d_model * size if quantised else 0,  # one matrix at a time is made whole again
            tuple(map(path.suffix, asked)),
            path.suffix(DESCRIBE),
        )

    def job(self, name: JobName, *, photos: int = 500, methods: int = 4, max_new_tokens: int = 512) -> JobPlan:
        """The plan for a `fit`, for `pope` with 18 questions a photo, or for `captions` that all reach their limit."""
        check_choice("job", name, JobName)
        if min(photos, methods, max_new_tokens) < 1:
            raise InputError("photos, methods and max_new_tokens must be at least 1")
        budget, costs, long = self.budget, self.budget.costs, name == "captions"
        suffixes = [self._describe] if long else self._questions
        need = Need(self.prefix, text_slots(suffixes, methods, (max_new_tokens - 1) * long))
        most = min(photos, budget.photos_per_pool(long_replies=long))
        at_once = next((count for count in range(most, 1, -1) if budget.holds([need] * count)), 1)
        slots, views = at_once * (need.prefix + need.text), at_once
        if name == "fit":  # noised views take the room that is left, or else that of the clean ones
            views, each = views * _NOISED_VIEWS, self.prefix + text_slots(suffixes[:1])
            noised = each * max(1, min(views, budget.slots // each - 1))
            slots = slots + noised if slots + noised <= budget.slots else max(slots, noised)

        def batch(each: int, limit: int) -> int:
            return each * max(1, min(views, budget.photos_per_pass, limit // each))

        tokens = max(batch(self.prefix, budget.tokens), min(budget.tokens, at_once * text_slots(suffixes, methods)))
        tower = batch(self._pixels, budget.pixels) * costs.pixel
        logits = min(budget.rows, at_once * len(suffixes) * methods) * costs.row
        passing, kept = max(tokens * costs.token + self._scratch, logits), slots * costs.slot
        work = kept + max(passing, tower) if name == "fit" else max(kept + passing, tower)
        peak = int(self.weights + min(photos * views // at_once * self._memo[0], self._memo[1]) + work)
        return JobPlan(at_once, peak, peak <= self.total)

    def __str__(self) -> str:
        lines = [f"Weights: {self.weights / 1e9:.1f} of {self.total / 1e9:.1f} GB. A photo: {self.prefix:,} tokens."]
        for name in get_args(JobName.__value__):
            photos, peak, fits = self.job(name)
            verdict = f"{photos} photo{'s' * (photos > 1)} at a time" if fits else "does not fit"
            lines.append(f"{name + ':':10}{peak / 1e9:5.1f} GB, {verdict}")
        return "\n".join(lines)


def _nbytes(tensor: torch.Tensor) -> int:
    scales = getattr(getattr(tensor, "quant_state", None), "absmax", None)
    return tensor.nbytes + (0 if scales is None else scales.nbytes)
