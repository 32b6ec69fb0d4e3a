"""Choosing a device, and the precision of what runs on it."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch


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
