"""Loading a checkpoint and its processor."""

import os
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor, PreTrainedConfig

from ictlens.core.devices import default_device
from ictlens.core.errors import InputError, first_line, loading
from ictlens.models.parts import require_vision
from ictlens.models.qwen_vl import checkpoint

_WEIGHT_PROCESSING = (
    "fold_ln",
    "center_unembed",
    "center_writing_weights",
    "fold_value_biases",
    "refactor_factored_attn_matrices",
)


def load(name: str | os.PathLike[str], *, dtype: Any, device: Any, device_map: Any, **options: Any) -> tuple[Any, Any]:
    """A Hugging Face model and its processor. No code from the checkpoint is run unless asked for."""
    name = os.fspath(name)
    if device is not None and device_map is not None:
        raise InputError("give device or device_map, not both")
    if asked := [option for option in _WEIGHT_PROCESSING if options.pop(option, False)]:
        raise InputError(f"{asked[0]} is not supported, since ictlens runs the weights as they are; leave it out")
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
    hub: dict[str, Any] = {
        key: options[key] for key in ("revision", "token", "cache_dir", "local_files_only") if key in options
    }
    code = {"trust_remote_code": options.pop("trust_remote_code", False)}
    with loading(name):
        published = PreTrainedConfig.get_config_dict(name, **hub)[0]
        if checkpoint.is_qwen_vl(published):
            model_class, processor, fixed = checkpoint.prepare(name, published, hub)
        else:
            require_vision(AutoConfig.from_pretrained(name, **code, **hub), name)
            processor = AutoProcessor.from_pretrained(name, **code, **hub)
            model_class, fixed = AutoModelForImageTextToText, code
        model, report = model_class.from_pretrained(
            name, dtype=dtype, device_map=device_map, output_loading_info=True, **{**options, **fixed}
        )
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"{name} lacks {len(missing)} of the model's weights, such as {missing[0]}")
    return model, processor
