"""The kernels of the engines' passes: faster float32 matrix products for CPUs with AVX-512, and a GPU's attention."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ictlens.core.devices import without_tf32
from ictlens.models.private import onednn_linear

IN_USE: ContextVar[bool] = ContextVar("fast_kernels", default=False)
"""Whether products now round otherwise than torch's own."""

_WIDE = 128  # a narrower model gains nothing
_LONG = 256  # with fewer queries, a loop over heads costs more than it gains
_MOST_SCORES = 2**22  # per head; beyond this the fused kernel's small working set wins


class _OneDnn(TorchFunctionMode):
    """Sends `linear` and a vision tower's attention to oneDNN. PyTorch's default, MKL, leaves AVX-512 unused on AMD."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if torch.is_grad_enabled():  # these kernels have no gradient
            return func(*args, **kwargs or {})
        if func is nn.functional.linear and not kwargs and all(map(_plain, args)):
            return onednn_linear(*args)
        if func is nn.functional.scaled_dot_product_attention and kwargs and _is_open(args, kwargs):
            return _attention(*args, scale=kwargs["scale"])
        return func(*args, **kwargs or {})


def _plain(x: Any) -> bool:
    return x is None or (type(x) in (Tensor, nn.Parameter) and x.is_cpu and x.dtype == torch.float32)


def _is_open(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether this is attention of many tokens to all others."""
    if len(args) != 3 or kwargs.get("attn_mask") is not None or not kwargs.get("scale"):
        return False
    query, key, _ = args
    simple = not any(value for name, value in kwargs.items() if name != "scale") and all(map(_plain, args))
    return simple and query.shape[-2] >= _LONG and query.shape[-2] * key.shape[-2] <= _MOST_SCORES


def _attention(*inputs: Float[Tensor, "batch head pos d_head"], scale: float) -> Float[Tensor, "batch head pos d_head"]:
    heads = [
        onednn_linear(onednn_linear(query * scale, key.contiguous()).softmax(-1), value.T.contiguous())
        for query, key, value in zip(*(x.flatten(0, 1) for x in inputs), strict=True)
    ]
    return torch.stack(heads).unflatten(0, inputs[0].shape[:2])


@contextmanager
def fast_kernels(device: torch.device, dtype: torch.dtype, width: int = _WIDE) -> Iterator[None]:
    """A context for the passes of a model of this `width`. `torch.backends.mkldnn.enabled = False` turns it off."""
    onednn = _suits_onednn(device, dtype, width) and not IN_USE.get()
    # On an accelerator, photos run in batches, which round otherwise too.
    with ExitStack() as stack, IN_USE.set(IN_USE.get() or onednn or device.type != "cpu"):
        if device.type == "cuda":
            # cuDNN's attention plans afresh for each new shape, and hardly two of the engines' passes have the same.
            stack.callback(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
            torch.backends.cuda.enable_cudnn_sdp(False)
            stack.enter_context(without_tf32())
        if onednn:
            stack.enter_context(_OneDnn())
        yield


def gains_from_onednn(rows: Float[Tensor, "batch token d_model"]) -> bool:
    """Whether products with these rows are faster there. With one or two, reading the weights is all the cost."""
    return rows.shape[:2].numel() > 2 and _suits_onednn(rows.device, rows.dtype, rows.shape[2])


def rms_norm_kernel(weight: Float[Tensor, "width"], eps: float) -> Callable[[Tensor], Tensor]:
    """An RMS norm. torch's is one kernel on a GPU, but on a CPU seven, which take a tenth of a generated token."""
    if not _plain(weight):
        return partial(torch.rms_norm, normalized_shape=weight.shape, weight=weight, eps=eps)
    gain, floor = weight * len(weight) ** 0.5, weight.new_tensor((eps * len(weight)) ** 0.5)
    return lambda x: (x * gain).div_(torch.linalg.vector_norm(x, dim=-1, keepdim=True).hypot_(floor))


def _suits_onednn(device: torch.device, dtype: torch.dtype, width: int) -> bool:
    usable = torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled) and width >= _WIDE
    return usable and (device.type, dtype, torch.backends.cpu.get_cpu_capability()) == ("cpu", torch.float32, "AVX512")
