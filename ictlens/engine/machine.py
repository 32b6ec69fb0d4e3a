"""A hooked model, as the engines drive it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from ictlens.core.answers import is_thinking
from ictlens.core.devices import without_autocast
from ictlens.core.errors import InputError
from ictlens.core.interventions import FwdHooks
from ictlens.engine.encoded import Encoded, next_position
from ictlens.engine.vocabulary import Vocabulary
from ictlens.models.eager import uncompiled
from ictlens.models.hooked import HookedLVLM
from ictlens.models.inputs import Inputs
from ictlens.models.kernels import fast_kernels
from ictlens.models.parts import Parts, inputs_of

_COLUMNS = 8192  # of the vocabulary projection, which is made float32 a part at a time


@dataclass(frozen=True)
class Machine:
    """Runs a model's passes and gives float32 logits, on the fast kernels, and without gradients unless `grad`."""

    model: HookedLVLM
    vocabulary: Vocabulary
    answer_rows: tuple[Float[Tensor, "d_model answer"], Float[Tensor, "answer"]] | None
    """For a model in half precision, the vocabulary projection onto yes and no, in float32."""
    grad: bool = False

    @classmethod
    def of(cls, model: HookedLVLM) -> Machine:
        parts, rows = model.parts, None
        vocabulary = Vocabulary(
            model.tokenizer, parts.full.generation_config, thinks=is_thinking(model.prompter.chat("", 0))
        )
        if parts.dtype.itemsize < 4:
            weights, biases = (each.detach()[..., vocabulary.answers].float() for each in (model.W_U, model.b_U))
            rows = weights, biases
        return cls(model, vocabulary, rows)

    @property
    def parts(self) -> Parts:
        return self.model.parts

    @contextmanager
    def running(
        self, hooks: FwdHooks | None = None, inputs: Mapping[str, Any] | None = None, *, onednn: bool = True
    ) -> Iterator[None]:
        """The context of a pass, with hooks that have accepted the model already.

        Finding the products for `onednn` slows every other operation, so a pass that picks its own kernels omits it.
        """
        parts = self.parts
        with (
            self.model.run.driving(inputs, checked=True),
            uncompiled(),
            self.model.scope(hooks or []),
            torch.set_grad_enabled(self.grad),
            fast_kernels(parts.device, parts.dtype, parts.decoder.config.hidden_size if onednn else 0),
        ):
            yield

    def decoder_arguments(self, inputs: Inputs) -> dict[str, Any]:
        """What the model hands its decoder for these inputs. This runs the vision tower, or asks the image memo."""
        with self.running():
            return self._merged(self.model.image_memo.encoded(inputs.placed(self.parts.device, self.parts.dtype)))

    def encoded(self, prefixes: Sequence[Inputs]) -> list[Encoded]:
        """The same for several rows on the CPU, whose images go through the tower as one batch."""
        parts, found = self.parts, []
        # Qwen would work its positions out on the device, with a dozen waits for each row.
        positions = getattr(parts.core, "get_rope_index", None) if self.model.prompter.family.needs else None
        known = [{"position_ids": positions(**row)[0]} if positions else {} for row in prefixes]
        placed = [
            row.changed(more).placed(parts.device, parts.dtype) for row, more in zip(prefixes, known, strict=True)
        ]
        with self.running():
            for arguments, more in zip(self.model.image_memo.each_encoded(placed), known, strict=True):
                merged = self._merged(arguments)
                found.append(Encoded(merged, next_position(merged | more)))
        return found

    def _merged(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return inputs_of(self.parts.decoder, lambda: self.parts.full(**arguments, use_cache=False))[1]

    @cached_property
    def _unembedding(self) -> tuple[Float[Tensor, "d_model d_vocab"], Float[Tensor, "d_vocab"]]:
        return self.model.W_U.detach(), self.model.b_U

    def unrounded_logits(self, hidden: Float[Tensor, "row d_model"]) -> Float[Tensor, "row d_vocab"]:
        """What `logits` gives, but with no token's logit rounded to half precision. That is slower."""
        if self.answer_rows is None:
            return self.logits(hidden)
        weights, biases = self._unembedding
        with without_autocast():
            hidden = hidden.to(weights.device).float()
            return self._finite(torch.cat([hidden @ part.float() for part in weights.split(_COLUMNS, 1)], 1) + biases)

    def _finite(self, logits: Float[Tensor, "row d_vocab"]) -> Float[Tensor, "row d_vocab"]:
        if not logits.amax(-1).sum().isfinite():
            raise InputError(f"the logits overflowed in {self.parts.dtype}; use bfloat16, or steer less hard")
        return logits

    def logits(self, hidden: Float[Tensor, "row d_model"]) -> Float[Tensor, "row d_vocab"]:
        """The logits after these final hidden states, in float32."""
        with self.running():
            return self.refined(self.model.unembed(hidden), hidden)

    def refined(
        self, logits: Float[Tensor, "row d_vocab"], hidden: Float[Tensor, "row d_model"]
    ) -> Float[Tensor, "row d_vocab"]:
        """The logits in float32, where those of yes and no get back what half precision rounded away.

        In bfloat16 a logit near 20 moves in steps of 0.125, which would make ties of most margins.
        """
        dtype, logits = logits.dtype, self._finite(logits.float())
        if self.answer_rows is None:
            return logits
        weights, biases = (each.to(logits.device) for each in self.answer_rows)
        with without_autocast():
            exact = hidden.detach().to(logits.device).float() @ weights + biases
        columns = torch.tensor(self.vocabulary.answers, device=logits.device)
        return logits.index_add(1, columns, exact - exact.to(dtype).float())
