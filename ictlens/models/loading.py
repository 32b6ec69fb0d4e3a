"""Loading a checkpoint and its processor."""

import importlib.util
import os
import warnings
from collections.abc import Iterator
from typing import Any, Literal

import torch
from transformers import (
    PROCESSOR_MAPPING,
    AutoConfig,
    AutoModelForImageTextToText,
    AutoProcessor,
    BitsAndBytesConfig,
    PreTrainedConfig,
)

from ictlens.core.devices import default_device
from ictlens.core.errors import InputError, check_choice, first_line, loading
from ictlens.models.budget import Costs, free_for
from ictlens.models.config import Config
from ictlens.models.inputs import Prompter
from ictlens.models.parts import Parts, require_vision
from ictlens.models.qwen_vl import checkpoint

type Quantize = Literal["4bit", "8bit"]

_FEWEST_TOKENS = 1024  # of an image, however short memory is
_NOT_QUANTISED = ("vision_tower", "vision_model", "visual", "multi_modal_projector", "connector")
_WEIGHT_PROCESSING = (
    "fold_ln",
    "center_unembed",
    "center_writing_weights",
    "fold_value_biases",
    "refactor_factored_attn_matrices",
)


def load(
    name: str | os.PathLike[str],
    *,
    dtype: Any,
    device: Any,
    device_map: Any,
    quantize: Quantize | None = None,
    **options: Any,
) -> tuple[Any, Any]:
    """A Hugging Face model and its processor. No code from the checkpoint is run unless asked for."""
    name = os.fspath(name)
    if device is not None and device_map is not None:
        raise InputError("give device or device_map, not both")
    if asked := [option for option in _WEIGHT_PROCESSING if options.pop(option, False)]:
        raise InputError(f"{asked[0]} is not supported, since ictlens runs the weights as they are; leave it out")
    if isinstance(dtype, str) and dtype != "auto" and not isinstance(getattr(torch, dtype, None), torch.dtype):
        raise InputError(f"unknown dtype {dtype!r}; choose float32, bfloat16 or float16")
    if quantize is not None:
        check_choice("quantize", quantize, Quantize)
        if "quantization_config" in options:
            raise InputError("give quantize or quantization_config, not both")
        if not importlib.util.find_spec("bitsandbytes"):
            raise InputError(f"quantize={quantize!r} needs bitsandbytes; run `pip install bitsandbytes`")
    try:
        target = default_device() if device is None else torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"cannot use device {device!r}: {first_line(error)}") from error
    if dtype is None:
        dtype = torch.float32 if target.type == "cpu" or device_map == "cpu" else "auto"
    if device_map is None and (quantize or target.type != "cpu"):
        device_map = target
    hub: dict[str, Any] = {
        key: options[key] for key in ("revision", "token", "cache_dir", "local_files_only") if key in options
    }
    code = {"trust_remote_code": options.pop("trust_remote_code", False)}
    with loading(name):
        published = PreTrainedConfig.get_config_dict(name, **hub)[0]
        if quantize:
            if published.get("quantization_config"):
                raise InputError(f"{name} is quantised already; leave out quantize (--quantize)")
            if dtype == "auto":  # bitsandbytes would compute in float32
                dtype = published.get("dtype") or published.get("torch_dtype") or torch.float16
            options["quantization_config"] = quantization(quantize, dtype)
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


def quantization(kind: Quantize, dtype: torch.dtype | str) -> BitsAndBytesConfig:
    """For the language model's layers alone. The tower and the vocabulary projection are small, and lose the most."""
    return BitsAndBytesConfig(
        load_in_4bit=kind == "4bit",
        load_in_8bit=kind == "8bit",
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=["lm_head", *(f"model.{part}" for part in _NOT_QUANTISED)],
    )


def fewer_pixels(prompter: Prompter, cfg: Config, parts: Parts) -> int | None:
    """A `max_pixels` that fits in memory, with a warning; None if the checkpoint's own does."""
    if not prompter.family.any_size or cfg.device.type == "meta":
        return None
    own, per_token = prompter.processor.image_processor, prompter.token_pixels
    most = Costs.of(cfg, parts).longest_image(free_for(parts), 3 * own.temporal_patch_size * per_token)
    if own.size["longest_edge"] <= max(most, _FEWEST_TOKENS) * per_token:
        return None
    tokens = max(_FEWEST_TOKENS, 1 << max(most, 1).bit_length() - 1)
    warnings.warn(
        f"{cfg.model_name} takes images of up to {own.size['longest_edge']:,} pixels, for which {cfg.device} has too "
        f"little free memory. Using max_pixels={tokens * per_token} ({tokens:,} tokens), so larger photos are scaled "
        f"down; pass max_pixels (--max-pixels) to choose another",
        stacklevel=3,
    )
    return tokens * per_token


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
