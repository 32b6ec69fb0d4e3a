"""Loading a checkpoint and its processor."""

import os
from collections.abc import Iterator
from typing import Any

import torch
from transformers import PROCESSOR_MAPPING, AutoConfig, AutoModelForImageTextToText, AutoProcessor, PreTrainedConfig

from ictlens.core.devices import default_device
from ictlens.core.errors import InputError, first_line, loading
from ictlens.models.parts import Parts, require_vision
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


def require_own_processor(parts: Parts, processor: Any) -> None:
    """Refuse a processor whose kind, tokens or sizes are not the model's."""
    config, pixels, tokenizer = parts.full.config, processor.image_processor, processor.tokenizer
    own: Any = PROCESSOR_MAPPING.get(type(config), None)
    named = [getattr(each, "image_token_id", None) for each in (processor, tokenizer)]
    named.append(tokenizer.convert_tokens_to_ids(str(getattr(processor, "image_token", ""))))
    patch_sizes = {getattr(each, "patch_size", None) for each in (processor, pixels)} - {None}
    patch_size = getattr(config.vision_config, "patch_size", None)
    causes = {
        f"the model takes a {getattr(own, '__name__', None)}": own
        and not isinstance(processor, own)
        and not _akin(processor, own),
        f"its image token is not the model's, {parts.image_token}": parts.image_token not in named,
        f"its patches are not the model's, of {patch_size} pixels": isinstance(patch_size, int)
        and patch_sizes - {patch_size},
        **{
            f"its {what} is {its}, and the model's {models}": None not in (its, models) and its != models
            for what, its, models in _sizes(config, processor)
        },
    }
    if cause := next((cause for cause, found in causes.items() if found), None):
        raise InputError(
            f"this {type(processor).__name__} is another model's: {cause}; load the model's own with AutoProcessor"
        )


def _sizes(config: Any, processor: Any) -> Iterator[tuple[str, Any, Any]]:
    """What decides the number of image tokens, in the processor and in the model; None where one has no such size."""
    pixels, vision = processor.image_processor, config.vision_config
    yield "merge size", getattr(pixels, "merge_size", None), getattr(vision, "spatial_merge_size", None)
    if getattr(vision, "model_type", None) == "clip_vision_model" and getattr(pixels, "do_center_crop", False):
        yield "image size", pixels.crop_size["height"], vision.image_size
    per_view = getattr(config, "mm_tokens_per_image", getattr(config, "image_seq_length", None))
    yield "number of tokens per view", getattr(processor, "image_seq_length", None), per_view
    if hasattr(config, "scale_factor") and hasattr(pixels, "max_image_size"):
        side = pixels.max_image_size["longest_edge"] // vision.patch_size // config.scale_factor
        yield "number of tokens per tile", getattr(processor, "image_seq_len", None), side**2


def _akin(processor: Any, own: Any) -> bool:
    """Checkpoints of one line of models often name each other's processor classes."""
    lines = ({"Idefics3Processor", "SmolVLMProcessor"}, {"Qwen2VLProcessor", "Qwen2_5_VLProcessor"})
    return any({type(processor).__name__, own.__name__} <= line for line in lines)
