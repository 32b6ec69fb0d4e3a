"""Choosing a device, and the precision of what runs on it."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


def default_device() -> torch.device:
    """An accelerator if there is one; under `accelerate launch`, this process's own."""
    device = torch.accelerator.current_accelerator(check_available=True)
    if device and "LOCAL_RANK" in os.environ:
        return torch.device(device.type, int(os.environ["LOCAL_RANK"]) % torch.accelerator.device_count())
    return device or torch.device("cpu")


def autocasting() -> list[str]:
    """The kinds of device on which `torch.autocast` is now on."""
    return [kind for kind in ("cpu", "cuda", "mps", "xpu") if torch.is_autocast_enabled(kind)]


@contextmanager
def without_autocast() -> Iterator[None]:
    """Let float32 products be float32, whatever the caller has switched on."""
    with ExitStack() as stack:
        for kind in autocasting():
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield


def moved(value: Any, device: torch.device | str) -> Any:
    """`value` with its tensors on `device`, those in plain lists, tuples and dicts too."""
    if type(value) in (list, tuple):
        return type(value)(moved(each, device) for each in value)
    if type(value) is dict:
        return {key: moved(each, device) for key, each in value.items()}
    return value.to(device) if isinstance(value, Tensor) else value


class MixingDevices(TorchFunctionMode):
    """A context for code that expects one device: each operation runs where its first tensor is."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        given = (each for arg in args for each in (arg if isinstance(arg, list | tuple) else [arg]))
        first = next((each for each in given if isinstance(each, Tensor) and each.ndim), None)
        if first is not None and func not in (Tensor.to, Tensor.type_as) and not first.is_meta:
            args, kwargs = moved((args, kwargs), first.device)
        return func(*args, **kwargs or {})
