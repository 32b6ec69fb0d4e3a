"""Qwen-VL's vocabulary, prompt forms and pixels."""

import base64
from pathlib import Path
from typing import Any

from PIL import Image
from transformers import CLIPImageProcessorPil, ProcessorMixin, Qwen2Tokenizer
from transformers.convert_slow_tokenizer import TikTokenConverter

END, TURN_START, TURN_END = "<|endoftext|>", "<|im_start|>", "<|im_end|>"

_SPECIAL = [
    *(END, TURN_START, TURN_END),
    *(f"<|extra_{number}|>" for number in range(205)),
    *("<ref>", "</ref>", "<box>", "</box>", "<quad>", "</quad>", "<img>", "</img>", "<imgpad>"),
]
_PARTS = (
    "{% set parts = message.content if message.content is not string else [dict(type='text', text=message.content)] %}"
)
_CHAT = (
    "{% if messages[0].role != 'system' %}"
    "{{ '<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n' }}{% endif %}"
    "{% set seen = namespace(images=0) %}"
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\n' }}" + _PARTS + "{% for part in parts %}"
    "{% if part.type == 'image' %}{% set seen.images = seen.images + 1 %}"
    "{{ 'Picture %d: <img><imgpad></img>\n' % seen.images }}{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{{ '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
# A prompt that ends in a colon, like "Describe the image in English:", is continued as it stands.
BASE_TEMPLATE = (
    "{% for message in messages %}" + _PARTS + "{% if message.role == 'assistant' %}{{ ' ' }}{% endif %}"
    "{% set answered = message.role == 'user' and (add_generation_prompt or not loop.last) %}{% for part in parts %}"
    "{% if part.type == 'image' %}<img><imgpad></img>{% else %}{{ part.text }}"
    "{% if answered and loop.last and not part.text.endswith(':') %} Answer:{% endif %}{% endif %}"
    "{% endfor %}{% endfor %}"
)


class _Ranks(TikTokenConverter):
    @staticmethod
    def load_tiktoken_bpe(tiktoken_url: str) -> dict[bytes, int]:
        fields = Path(tiktoken_url).read_bytes().split()
        return {base64.b64decode(token): int(rank) for token, rank in zip(fields[::2], fields[1::2], strict=True)}


def read_tokenizer(ranks: str) -> Any:
    """Qwen2's tokenizer, which splits text as the original does, over the vocabulary in `qwen.tiktoken`."""
    vocab, merges = _Ranks().extract_vocab_merges_from_model(ranks)
    vocab |= {token: number for number, token in enumerate(_SPECIAL, len(vocab))}
    tokenizer = Qwen2Tokenizer(vocab=vocab, merges=merges, extra_special_tokens=_SPECIAL[1:])
    tokenizer.backend_tokenizer.model.ignore_merges = True  # tiktoken takes a whole known word as it is
    return tokenizer


class QwenVLProcessor(ProcessorMixin):
    def __init__(self, image_processor: Any, tokenizer: Any, chat_template: str, n_queries: int) -> None:
        self.image_token, self.n_queries = "<imgpad>", n_queries
        self.image_token_id = tokenizer.convert_tokens_to_ids(self.image_token)
        super().__init__(image_processor, tokenizer, chat_template=chat_template)

    @classmethod
    def build(cls, ranks: str, visual: Any, *, chat: bool) -> QwenVLProcessor:
        size = {"height": visual.image_size, "width": visual.image_size}
        # CLIP's mean and spread, after a straight resize with no crop.
        pixels = CLIPImageProcessorPil(size=size, resample=Image.Resampling.BICUBIC, do_center_crop=False)
        return cls(pixels, read_tokenizer(ranks), _CHAT if chat else BASE_TEMPLATE, visual.n_queries)

    def replace_image_token(self, image_inputs: Any, image_idx: int, **_: Any) -> str:
        return self.image_token * self.n_queries
