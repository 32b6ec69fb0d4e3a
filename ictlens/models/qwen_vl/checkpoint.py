"""Reading Qwen-VL's published checkpoint layout."""

from pathlib import Path
from typing import Any

from transformers import GenerationConfig
from transformers.utils import cached_file

from ictlens.core.errors import InputError
from ictlens.core.records import read_json
from ictlens.models.private import optional_hub_file
from ictlens.models.qwen_vl.model import QwenVLConfig, QwenVLForConditionalGeneration
from ictlens.models.qwen_vl.processor import END, TURN_END, TURN_START, QwenVLProcessor


def is_qwen_vl(published: dict[str, Any]) -> bool:
    return published.get("model_type") == "qwen" and "visual" in published


def prepare(name: str, published: dict[str, Any], hub: dict[str, Any]) -> tuple[Any, QwenVLProcessor, dict[str, Any]]:
    """The model class, the processor, and what that class's `from_pretrained` must be given."""
    config = QwenVLConfig.from_published(published)
    generation = optional_hub_file(name, "generation_config.json", **hub)
    chat_format = read_json(generation).get("chat_format") if generation else None
    chat = chat_format == "chatml" if chat_format else "chat" in Path(name).name.lower()
    processor = QwenVLProcessor.build(str(cached_file(name, "qwen.tiktoken", **hub)), config.vision_config, chat=chat)
    if processor.image_token_id != config.image_token_id:
        raise InputError(f"{name}: qwen.tiktoken does not go with the image_start_id in config.json")
    ends = processor.tokenizer.convert_tokens_to_ids([TURN_END, TURN_START, END] if chat else [END])
    stops = GenerationConfig(eos_token_id=ends, pad_token_id=ends[-1])
    return QwenVLForConditionalGeneration, processor, {"config": config, "generation_config": stops}
