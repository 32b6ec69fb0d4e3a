"""Choosing a device."""

import os

import torch


def default_device() -> torch.device:
    """An accelerator if there is one; under `accelerate launch`, this process's own."""
    device = torch.accelerator.current_accelerator(check_available=True)
    if device and "LOCAL_RANK" in os.environ:
        return torch.device(device.type, int(os.environ["LOCAL_RANK"]) % torch.accelerator.device_count())
    return device or torch.device("cpu")
