"""Loading a checkpoint and its processor."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

from ictlens.errors import InputError, first_line
from ictlens.models.parts import require_vision


def default_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Turn the many ways in which a download or a checkpoint can fail into one line."""
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError) as error:
        raise InputError(f"cannot load {name}: {first_line(error)}") from error


def load(
    name: str | os.PathLike[str], *, dtype: Any, device: Any, device_map: Any, **options: Any
) -> tuple[Any, Any]:
    """A Hugging Face model and its processor. No code from the checkpoint is run."""
    name = os.fspath(name)
    if device is not None and device_map is not None:
        raise InputError("give device or device_map, not both")
    if isinstance(dtype, str) and dtype != "auto" and not isinstance(getattr(torch, dtype, None), torch.dtype):
        raise InputError(f"unknown dtype {dtype!r}; choose float32, bfloat16 or float16")
    try:
        target = default_device() if device is None else torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"cannot use device {device!r}: {first_line(error)}") from error
    if dtype is None:
        dtype = torch.float32 if target.type == "cpu" or device_map == "cpu" else "auto"
    if device_map is None and target.type != "cpu":
        device_map = target
    hub = {key: options[key] for key in ("revision", "token", "cache_dir", "local_files_only") if key in options}
    with loading(name):
        require_vision(AutoConfig.from_pretrained(name, trust_remote_code=False, **hub), name)
        processor = AutoProcessor.from_pretrained(name, trust_remote_code=False, **hub)
        model, report = AutoModelForImageTextToText.from_pretrained(
            name, dtype=dtype, device_map=device_map, trust_remote_code=False, output_loading_info=True, **options
        )
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"{name} lacks {len(missing)} of the model's weights, such as {missing[0]}")
    return model, processor
