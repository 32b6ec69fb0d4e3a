"""Qwen-VL as a transformers model: LLaVA's way of merging image tokens, around a Qwen2 decoder."""

from typing import Any, ClassVar

from torch import Tensor, nn
from transformers import (
    AutoModel,
    LlavaForConditionalGeneration,
    LlavaModel,
    PreTrainedConfig,
    PreTrainedModel,
    Qwen2Config,
)
from transformers.configuration_utils import SubConfigSpec
from transformers.conversion_mapping import register_checkpoint_conversion_mapping
from transformers.core_model_loading import Chunk, WeightConverter, WeightRenaming
from transformers.modeling_outputs import BaseModelOutputWithPooling

from ictlens.core.errors import InputError
from ictlens.models.private import keep_on_one_device
from ictlens.models.qwen_vl.vision import Visual


class VisualConfig(PreTrainedConfig):
    model_type = "qwen_vl_visual"

    image_size: int = 448
    patch_size: int = 14
    width: int = 1664
    layers: int = 48
    heads: int = 16
    mlp_ratio: float = 4.9231
    output_dim: int = 4096
    n_queries: int = 256


class QwenVLConfig(PreTrainedConfig):
    model_type = "qwen_vl"
    sub_configs_defaults: ClassVar[Any] = {
        "vision_config": SubConfigSpec(config_class=VisualConfig),
        "text_config": SubConfigSpec(config_class=Qwen2Config),
    }

    vision_config: Any = None
    text_config: Any = None
    image_token_id: int = 151859
    tie_word_embeddings: bool = False

    @classmethod
    def from_published(cls, published: dict[str, Any]) -> QwenVLConfig:
        """From the contents of the checkpoint's config.json."""
        for name, usual in {"rotary_pct": 1.0, "no_bias": True, "quantization_config": None}.items():
            if published.get(name, usual) != usual:
                raise InputError(f"a Qwen-VL with {name}={published[name]} is not supported; use the bf16 checkpoint")
        text = Qwen2Config(
            vocab_size=published["vocab_size"],
            hidden_size=published["hidden_size"],
            intermediate_size=published["intermediate_size"] // 2,  # it counts the gate and the value together
            num_hidden_layers=published["num_hidden_layers"],
            num_attention_heads=published["num_attention_heads"],
            num_key_value_heads=published["num_attention_heads"],
            rms_norm_eps=published["layer_norm_epsilon"],
            rope_parameters={"rope_type": "default", "rope_theta": float(published["rotary_emb_base"])},
            # Past this length the original rescales queries and rotary frequencies, and Qwen2 does not.
            max_position_embeddings=published["seq_length"],
        )
        visual = dict(published["visual"])
        image_start = visual.pop("image_start_id")  # <img>, then </img>, then <imgpad>
        dtype = published.get("dtype") or published.get("torch_dtype")
        return cls(
            vision_config=VisualConfig(**visual),
            text_config=text,
            image_token_id=image_start + 2,
            dtype=dtype,
        )


def _require_trained_length(rotary: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    positions, limit = kwargs.get("position_ids", args[-1]), rotary.config.max_position_embeddings
    if not positions.is_meta and positions.max() >= limit:
        raise InputError(f"Qwen-VL runs here on up to {limit:,} tokens, reply included; lower max_new_tokens")


class QwenVLModel(LlavaModel):
    config: QwenVLConfig  # type: ignore[assignment]

    def __init__(self, config: QwenVLConfig) -> None:
        PreTrainedModel.__init__(self, config)
        self.visual = Visual(config.vision_config)
        self.language_model = AutoModel.from_config(config.text_config)
        self.language_model.rotary_emb.register_forward_pre_hook(_require_trained_length, with_kwargs=True)
        self.post_init()

    def get_image_features(self, pixel_values: Tensor, **_: Any) -> Any:
        tokens: Any = list(self.visual(pixel_values))
        return BaseModelOutputWithPooling(pooler_output=tokens)


# `Visual` holds weights of its own, which would land on another device than its last layer's output.
keep_on_one_device(QwenVLModel, "Visual", "Qwen2DecoderLayer")


class QwenVLForConditionalGeneration(LlavaForConditionalGeneration):
    config: QwenVLConfig  # type: ignore[assignment]

    def __init__(self, config: QwenVLConfig) -> None:
        PreTrainedModel.__init__(self, config)
        self.model = QwenVLModel(config)
        self.lm_head = nn.Linear(config.text_config.hidden_size, config.text_config.vocab_size, bias=False)
        self.post_init()


_LAYER_NAMES = {
    "ln_1": "input_layernorm",
    "ln_2": "post_attention_layernorm",
    "attn.c_proj": "self_attn.o_proj",
    "mlp.w2": "mlp.gate_proj",
    "mlp.w1": "mlp.up_proj",
    "mlp.c_proj": "mlp.down_proj",
}

# transformers applies these while it streams the shards in, a tensor at a time.
register_checkpoint_conversion_mapping(
    QwenVLForConditionalGeneration.__name__,
    [
        WeightRenaming(r"^transformer\.visual\.", "model.visual."),
        WeightRenaming(r"^transformer\.wte\.", "model.language_model.embed_tokens."),
        WeightRenaming(r"^transformer\.ln_f\.", "model.language_model.norm."),
        *(
            WeightRenaming(rf"^transformer\.h\.(\d+)\.{old}\.", rf"model.language_model.layers.\1.{new}.")
            for old, new in _LAYER_NAMES.items()
        ),
        WeightRenaming(r"^transformer\.h\.", "model.language_model.layers."),
        *(
            WeightConverter(
                f".attn.c_attn.{kind}", [f".self_attn.{part}_proj.{kind}" for part in "qkv"], [Chunk(dim=0)]
            )
            for kind in ("weight", "bias")
        ),
    ],
    overwrite=True,
)
