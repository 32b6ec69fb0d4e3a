"""Ways to route an activation of a Hugging Face module through a hook point."""

from collections.abc import Callable
from typing import Any

import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor, nn

from ictlens.models.parts import Parts, gain
from ictlens.models.points import Edit, Tap
from ictlens.models.private import in_backward_pass
from ictlens.models.run import Run

type Find = Callable[[], Any]
"""Looks a module up when it is needed, since an adapter may have replaced it since wrapping."""


def _per_head(edit: Edit, d_head: int | None) -> Edit:
    return edit if d_head is None else lambda x: edit(x.unflatten(-1, (-1, d_head))).flatten(-2)


def on_input(find: Find, d_head: int | None = None) -> Tap:
    """The module's first argument, split into heads if `d_head` is given."""

    def tap(edit: Edit) -> Callable[[], None]:
        change = _per_head(edit, d_head)
        return find().register_forward_pre_hook(lambda _, args: (change(args[0]), *args[1:])).remove

    return tap


def on_output(find: Find, d_head: int | None = None) -> Tap:
    """The module's (first) output, split into heads if `d_head` is given."""

    def tap(edit: Edit) -> Callable[[], None]:
        change = _per_head(edit, d_head)

        def after(_: nn.Module, args: Any, output: Any) -> Any:
            return (change(output[0]), *output[1:]) if isinstance(output, tuple) else change(output)

        return find().register_forward_hook(after).remove

    return tap


def on_residual(find: Find) -> Tap:
    """A norm's input. The layer holds that same tensor for its skip connection, so edit it in place."""

    def tap(edit: Edit) -> Callable[[], None]:
        def before(_: nn.Module, args: tuple[Tensor, ...]) -> None:
            args[0].copy_(edit(args[0]))

        return find().register_forward_pre_hook(before).remove

    return tap


def on_image_tokens(parts: Parts, run: Run) -> Tap:
    """All that the language model gets of images and video, with a row per token.

    Qwen3-VL adds more features after its first layers. They follow each token's embedding in the same row.
    """

    def tap(edit: Edit) -> Callable[[], None]:
        def before(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
            now = run.current
            if now is None or run.quiet or now.is_step:
                return
            embeds, deep = kwargs["inputs_embeds"], kwargs.get("deepstack_visual_embeds") or []
            if not (is_visual := now.positions(now.length - now.past, embeds.device).image).any():
                return
            features = torch.cat([embeds[is_visual], *(each.to(embeds) for each in deep)], -1)
            first, *later = edit(features).chunk(1 + len(deep), -1)
            kwargs["inputs_embeds"] = embeds.index_put((is_visual,), first)
            kwargs.update({"deepstack_visual_embeds": later} if later else {})

        return parts.decoder.register_forward_pre_hook(before, with_kwargs=True).remove

    return tap


# The model never holds the tensors below. Each is computed on the side, and only the difference that a hook
# makes to it is added to the module's real output, so reading one leaves the logits exactly as they were.
# A checkpointed layer that autograd repeats must do just what it did before, so then nothing is computed.


def on_head_results(find: Find, weights: Callable[[], Float[Tensor, "head d_head d_model"]]) -> Tap:
    """Each head's own term of the output projection."""

    def tap(edit: Edit) -> Callable[[], None]:
        def after(_: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
            if in_backward_pass():
                return output
            w_o = weights().to(output)
            z = args[0].to(output).unflatten(-1, w_o.shape[:2])
            result = einsum(z, w_o, "batch pos head d_head, head d_head d_model -> batch pos head d_model")
            edited = edit(result.clone())
            overflowed = result.isinf() & (edited == result)  # in float16, where the heads' sum may still fit
            return output + (edited - result).masked_fill(overflowed, 0).sum(2)

        return find().register_forward_hook(after).remove

    return tap


class NormTaps:
    """An RMS norm's divisor, and its output before the learned gain."""

    def __init__(self, find: Find) -> None:
        self._find = find
        self._edits: dict[str, Edit] = {}

    def on(self, step: str) -> Tap:
        def tap(edit: Edit) -> Callable[[], None]:
            if not self._edits:
                self._handle = self._find().register_forward_hook(self._after, prepend=True)
            self._edits[step] = edit
            return lambda: self._drop(step)

        return tap

    def _drop(self, step: str) -> None:
        del self._edits[step]
        if not self._edits:
            self._handle.remove()

    def _after(self, norm: Any, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if in_backward_pass():
            return output
        x = args[0].to(output.device, torch.promote_types(output.dtype, torch.float32))
        eps = norm.variance_epsilon if hasattr(norm, "variance_epsilon") else norm.eps
        scale = (x.square().mean(-1, keepdim=True) + eps).sqrt().to(output.dtype)
        normalized = (x / self._edits.get("scale", torch.clone)(scale.clone())).to(output.dtype)
        normalized = self._edits.get("normalized", torch.clone)(normalized)
        return output + (normalized - (x / scale).to(output.dtype)) * gain(norm, output.dtype)
