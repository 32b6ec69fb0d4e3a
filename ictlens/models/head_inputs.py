"""`hook_q_input`, `hook_k_input` and `hook_v_input`: each head's own copy of the residual stream."""

import threading
from collections.abc import Callable
from contextlib import ExitStack

from einops import einsum, repeat
from torch import Tensor, nn

from ictlens.models.parts import matrix
from ictlens.models.points import Edit, Tap
from ictlens.models.private import in_backward_pass
from ictlens.models.taps import Find


def on_head_inputs(norm: Find, projection: Find, d_head: int) -> Tap:
    """The stream before `norm`, once for each head of `projection`.

    The model never holds these copies. Only the difference that a hook makes is sent through the norm and the head's
    weights, and added to the projection's real output.
    """

    def tap(edit: Edit) -> Callable[[], None]:
        seen = threading.local()

        def note(_: nn.Module, args: tuple[Tensor, ...]) -> None:
            seen.resid = args[0]

        def after(linear: nn.Module, _: tuple[Tensor, ...], output: Tensor) -> Tensor:
            if (resid := vars(seen).pop("resid", None)) is None or in_backward_pass():
                return output
            weights = matrix(linear, output.dtype).to(output).unflatten(1, (-1, d_head))
            copies = repeat(resid, "batch pos d_model -> batch pos head d_model", head=weights.shape[1]).contiguous()
            change = (norm().forward(edit(copies.clone())) - norm().forward(copies)).to(output)
            return output + einsum(change, weights, "b p head d_model, d_model head d -> b p head d").flatten(2)

        with ExitStack() as stack:
            stack.enter_context(norm().register_forward_pre_hook(note))
            stack.enter_context(projection().register_forward_hook(after, prepend=True))
            return stack.pop_all().close

    return tap
