"""A faster float32 matrix product for CPUs with AVX-512."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


class _OneDnnLinear(TorchFunctionMode):
    """Sends `linear` to oneDNN. PyTorch's default, MKL, leaves AVX-512 unused on AMD processors."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func is nn.functional.linear and not kwargs and all(map(_plain, args)):
            x, weight, bias = (*args, None)[:3]
            return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
        return func(*args, **kwargs or {})


def _plain(x: Any) -> bool:
    return x is None or (type(x) in (Tensor, nn.Parameter) and x.is_cpu and x.dtype == torch.float32)


def fast_linear(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    """A context for passes that need no gradient. `torch.backends.mkldnn.enabled = False` turns it off."""
    usable = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    suited = (device.type, dtype, torch.backends.cpu.get_cpu_capability()) == ("cpu", torch.float32, "AVX512")
    return _OneDnnLinear() if usable and suited else nullcontext()
