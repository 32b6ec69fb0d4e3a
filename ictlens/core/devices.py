"""Choosing a device, its free memory, copies from it, and the precision of what runs on it."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


def default_device() -> torch.device:
    """An accelerator if there is one; under `accelerate launch`, this process's own."""
    device = torch.accelerator.current_accelerator(check_available=True)
    if device and "LOCAL_RANK" in os.environ:
        return torch.device(device.type, int(os.environ["LOCAL_RANK"]) % torch.accelerator.device_count())
    return device or torch.device("cpu")


def free_bytes(device: torch.device) -> int:
    """How much more this process can put on a device. Processes of one launch that share it get equal parts."""
    backend, processes = getattr(torch, device.type, None), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    if backend is None or not hasattr(backend, "mem_get_info"):
        return _free_on_host() // processes
    free, total = backend.mem_get_info(device)
    ours = free // math.ceil(processes / backend.device_count()) + backend.memory_reserved(device)
    if hasattr(backend, "get_per_process_memory_fraction"):
        ours = min(ours, int(total * backend.get_per_process_memory_fraction(device)))
    return ours - backend.memory_allocated(device)


def _free_on_host() -> int:
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # a container's limit, which is "max" if there is none
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()) - psutil.Process().memory_info().rss)
    return free


def on_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The tensors on the CPU, after one wait for each device and dtype where `.cpu()` would make one for each."""
    found = list(tensors)
    for kind in {(each.device, each.dtype) for each in tensors if not (each.is_cpu or each.is_meta)}:
        alike = [at for at, each in enumerate(tensors) if (each.device, each.dtype) == kind]
        flat = torch.cat([tensors[at].flatten() for at in alike]).cpu()
        for at, values in zip(alike, flat.split([tensors[at].numel() for at in alike]), strict=True):
            found[at] = values.view(tensors[at].shape)
    return found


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


@contextmanager
def without_tf32() -> Iterator[None]:
    """Let float32 convolutions be float32. By default cuDNN keeps 10 bits of their operands, at some batch sizes."""
    convolutions: Any = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    before, convolutions.fp32_precision = convolutions.fp32_precision, "ieee"
    try:
        yield
    finally:
        convolutions.fp32_precision = before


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
