"""The explorer's model: one photo and prompt at a time, with the image encoded once."""

import torch
from jaxtyping import Float
from torch import Tensor

from ictlens.analysis.causal.heads import margin_gradient
from ictlens.analysis.looking import attention_from
from ictlens.core.answers import Task
from ictlens.core.heads import Head
from ictlens.core.images import ImageLike
from ictlens.core.interventions import Intervention
from ictlens.core.provenance import Provenance
from ictlens.engine.scene import Scene
from ictlens.evaluation.ask import replies
from ictlens.evaluation.preparing import steered_path
from ictlens.methods.choosing import Fit, judge
from ictlens.methods.method import Method
from ictlens.methods.plus.objects import Said
from ictlens.models.geometry import token_boxes
lazy from ictlens.models.hooked import HookedLVLM

_OPEN, _YES_NO = Task(max_new_tokens=32), Task(max_new_tokens=4, yes_no=True)
_CELLS = 64


class Live:
    """Call `show`, then `ask`; the rest is about that photo and prompt."""

    def __init__(self, model: HookedLVLM, steering: Fit, *, transfer: bool) -> None:
        self._model, self._judge = model, judge(steering, transfer=transfer)
        # Transferred hooks act on the model as it is, so then the explorer must show that.
        self._path = model.shared_prefix() if transfer else steered_path(model, [], steering, transfer=False)[0]
        self._weights = self._path.host.provenance

    def show(self, image: ImageLike) -> None:
        self.scene = Scene(self._path, image, seed=0)
        self._boxes = token_boxes(self._path.prompter, self._model.parts.core, self.scene.image)

    def ask(self, prompt: str) -> None:
        self._prompt, self._task = prompt, _OPEN
        self.plain = self.answer(None)
        if self.plain.p_yes is not None:
            self._task = _YES_NO
            self.plain = self.answer(None)
        (self._attention,) = attention_from(self.scene, [prompt])
        self.gradient = margin_gradient(self._path, self._path.prompter(prompt, self.scene.image))

    def answer(self, shift: Intervention | None) -> Said:
        self._path.require_no_hooks()
        now = Provenance(self._model.id)
        self._weights.require(now, "this explorer", remedy="call explore again")
        return replies(self.scene, self._prompt, [Method("steered", shift)], self._judge, self._task)[0]

    def attention(self, head: Head) -> tuple[float, Float[Tensor, "row column"]]:
        """The share of a head's attention that is on the image, from the last prompt token, and where it lies."""
        weights = self._attention[head]
        return float(weights.sum()), _density(weights, self._boxes, self.scene.image.size)


def _density(
    weights: Float[Tensor, "image_token"], boxes: Float[Tensor, "image_token 4"], size: tuple[int, int]
) -> Float[Tensor, "row column"]:
    """Each token's weight spread over its box, on a grid over the photo. An even spread is 1 everywhere."""
    shows = ~boxes.isnan().any(1)
    weights, boxes, shares = weights[shows], boxes[shows], []
    for axis, length in enumerate(size):
        edges = torch.linspace(0, length, _CELLS + 1, device=boxes.device)
        start, end = boxes[:, axis, None], boxes[:, axis + 2, None]
        shares.append((edges[1:].minimum(end) - edges[:-1].maximum(start)).clamp_min(0) / (end - start))
    return (shares[1].T * weights) @ shares[0] * _CELLS**2 / weights.sum().clamp_min(1e-12)
