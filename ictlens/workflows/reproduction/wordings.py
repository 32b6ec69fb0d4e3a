"""How the authors of each published row put POPE's questions to LLaVA-1.5 and Qwen-VL."""

import copy
import json
from dataclasses import dataclass

from ictlens.models.families import FAMILIES
from ictlens.models.hooked import HookedLVLM
from ictlens.models.qwen_vl.processor import BASE_TEMPLATE

_SYSTEM = (
    "A chat between a curious {0} and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the {0}'s questions."
)
_LLAVA_TURNS = (
    "{% for turn in messages %}{{ turn.role | upper }}: {% for part in turn.content %}"
    "{{ image if part.type == 'image' else part.text }}{% endfor %} {% endfor %}"
    "{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)


@dataclass(frozen=True)
class Wording:
    """One group's scripts. Models that they did not run keep their own chat template, and get only the instruction."""

    instruction: str
    """The name of the words that follow a question."""
    opening: str
    """All that stands before LLaVA's `USER:`."""
    after_image: str = "\n"
    pad: bool | None = None
    """True if the scripts pad LLaVA's image. Otherwise it is prepared as the model was loaded."""

    def on(self, model: HookedLVLM) -> tuple[HookedLVLM, str]:
        """The same weights behind the scripts' chat template, and the name of their instruction for this model."""
        if is_llava(model):
            image = model.processor.image_token + self._space(model) + self.after_image
            start = f"{{% set image = {json.dumps(image)} %}}{self.opening}"
            return _rewrapped(model, start + _LLAVA_TURNS, self.pad), self.instruction
        if model.prompter.family is FAMILIES["qwen_vl"]:
            return _rewrapped(model, BASE_TEMPLATE, None), "none"
        return model, self.instruction

    def _space(self, model: HookedLVLM) -> str:
        """LLaVA's code tokenises the text after the image by itself, so SentencePiece puts a space in front of it.

        Some converted tokenizers do that too. The others need the space written out.
        """
        tokenizer, image, rest = model.tokenizer, model.processor.image_token, f"{self.after_image}Is"
        spelled = tokenizer.decode(tokenizer.encode(image + rest, add_special_tokens=False))
        return "" if spelled == f"{image} {rest}" else " "


LLAVA = Wording("llava", _SYSTEM.format("user") + " ", pad=True)
VCD = Wording("vcd", _SYSTEM.format("human") + " ")
OPERA = Wording("none", _SYSTEM.format("user"), after_image=" ")  # its script leaves no space before USER


def is_llava(model: HookedLVLM) -> bool:
    """Whether it is LLaVA-1.5 or a model that is prompted alike. Others with other templates share its class."""
    text = model.prompter.chat("?", 0)
    return model.prompter.family is FAMILIES["llava"] and "USER:" in text and text.endswith("ASSISTANT:")


def _rewrapped(model: HookedLVLM, template: str, pad: bool | None) -> HookedLVLM:
    processor = copy.copy(model.processor)
    processor.chat_template = template
    return HookedLVLM(model.hf_model, processor, pad=pad or model.prompter.pad)
