"""Small random-weight models of the real classes, with real processors, built offline."""

import copy
import functools

import torch
import transformers as tf
from accelerate import dispatch_model
from qwen_vl_reference import write_checkpoint
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from ictlens import HookedLVLM

WORDS = (
    "Is there a an in the image? Please answer yes or no. Yes No yes no What is it Describe USER: ASSISTANT: "
    "cat dog cup ball kite boat"
)
SPECIAL = ["<pad>", "<s>", "</s>"]
TEXT = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
SQUARE = {"height": 32, "width": 32}
PINPOINTS = [[32, 64], [64, 32], [64, 64]]


def tokenizer(**named):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([WORDS, "Yes", "No", "yes", "no"], trainer)
    return tf.TokenizersBackend(
        tokenizer_object=backend, pad_token="<pad>", bos_token="<s>", eos_token="</s>", extra_special_tokens=named
    )


def template(image, video="", system_in_turn=False):
    """LLaVA-1.5's form. Gemma's kind writes a system text at the start of the user's first turn."""
    system = (
        "{% set first = messages[0].content %}{% if messages[0].role == 'system' %}"
        "{{ first if first is string else first[0].text }}{{ '\n\n' }}{% endif %}"
    )
    opening = "USER: " + system if system_in_turn else system + "USER: "
    return (
        "<s>" + opening + "{% for m in messages if m.role != 'system' %}"
        "{% if not loop.first %} {{ m.role | upper }}: {% endif %}"
        "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        "{% if part.type == 'image' %}" + image + "{% elif part.type == 'video' %}" + video + "{% else %}"
        "{{ part.text }}{% endif %}{% endfor %}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %} ASSISTANT:{% endif %}"
    )


def text_config(tokens, kind, **changes):
    return {**TEXT, "model_type": kind, "vocab_size": len(tokens), **changes}


def llava(kind="llava", text="llama", **text_changes):
    tokens = tokenizer(image_token="<image>")
    shared = {"size": {"shortest_edge": 32}, "crop_size": SQUARE}
    pixels, processor_class, extra = tf.LlavaImageProcessor(**shared), tf.LlavaProcessor, {}
    if kind == "llava_next":
        extra = {"image_grid_pinpoints": PINPOINTS}
        pixels, processor_class = tf.LlavaNextImageProcessor(**shared, **extra), tf.LlavaNextProcessor
    if kind == "vipllava":
        extra = {"vision_feature_layers": [-2, -1]}
    processor = processor_class(
        pixels, tokens, 8, "default", chat_template=template("<image>\n"), num_additional_image_tokens=1
    )
    config = tf.AutoConfig.for_model(
        kind,
        text_config=text_config(tokens, text, **text_changes),
        vision_config={**VISION, "model_type": "clip_vision_model", "image_size": 32, "patch_size": 8},
        image_token_index=tokens.image_token_id,
        **extra,
    )
    return config, processor


def onevision():
    tokens = tokenizer(image_token="<image>", video_token="<video>")
    processor = tf.LlavaOnevisionProcessor(
        tf.LlavaOnevisionImageProcessor(size=SQUARE, image_grid_pinpoints=PINPOINTS),
        tokens,
        tf.LlavaOnevisionVideoProcessor(size=SQUARE),
        num_image_tokens=16,
        vision_feature_select_strategy="full",
        chat_template=template("<image>\n", "<video>\n"),
    )
    config = tf.LlavaOnevisionConfig(
        text_config=text_config(tokens, "qwen2"),
        vision_config={**VISION, "model_type": "siglip_vision_model", "image_size": 32, "patch_size": 8},
        image_token_index=tokens.image_token_id,
        video_token_index=tokens.video_token_id,
        image_grid_pinpoints=PINPOINTS,
    )
    return config, processor


def qwen(kind):
    marks = {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"}
    tokens = tokenizer(image_token="<|image_pad|>", video_token="<|video_pad|>", **marks)
    name = {"qwen2_vl": "Qwen2VL", "qwen2_5_vl": "Qwen2_5_VL", "qwen3_vl": "Qwen3VL"}[kind]
    sizes = {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 2400}}
    processor = getattr(tf, f"{name}Processor")(
        tf.Qwen2VLImageProcessor(**sizes),
        tokens,
        tf.Qwen3VLVideoProcessor(**sizes) if kind == "qwen3_vl" else tf.Qwen2VLVideoProcessor(**sizes),
        chat_template=template(*(f"<|vision_start|><|{each}_pad|><|vision_end|>" for each in ("image", "video"))),
    )
    later = {"hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 32}
    vision = {
        "qwen2_vl": {"embed_dim": 16, "hidden_size": 32},
        "qwen2_5_vl": {**later, "window_size": 16, "fullatt_block_indexes": [1]},
        "qwen3_vl": {**later, "num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]},
    }[kind]
    wide = {"head_dim": 16} if kind == "qwen3_vl" else {}  # heads x d_head is not d_model here
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2] if wide else [2, 1, 1]}
    config = tf.AutoConfig.for_model(
        kind,
        text_config={**TEXT, "vocab_size": len(tokens), "rope_parameters": rope, **wide},
        vision_config={"depth": 2, "num_heads": 2, "patch_size": 4, **vision},
        **{f"{mark}_id": getattr(tokens, f"{mark}_id") for mark in ("image_token", "video_token", *marks)},
    )
    return config, processor


def idefics(kind):
    tokens = tokenizer(image_token="<image>", fake="<fake_token_around_image>", whole="<global-img>")
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    options = {"image_seq_len": 16, "chat_template": template("<image>", "<video>" * (kind == "smolvlm"))}
    if kind == "idefics3":
        processor = tf.Idefics3Processor(tf.Idefics3ImageProcessor(**sizes), tokens, **options)
    else:
        processor = tf.SmolVLMProcessor(
            tf.SmolVLMImageProcessor(**sizes), tokens, tf.SmolVLMVideoProcessor(**sizes, fps=1, num_frames=4), **options
        )
    config = tf.AutoConfig.for_model(
        kind,
        text_config=text_config(tokens, "llama"),
        vision_config={**VISION, "image_size": 32, "patch_size": 4},
        scale_factor=2,
        image_token_id=tokens.image_token_id,
        pad_token_id=0,
    )
    return config, processor


def gemma():
    tokens = tokenizer(image_token="<image_soft_token>", boi_token="<start_of_image>", eoi_token="<end_of_image>")
    chat = template("<start_of_image>", system_in_turn=True)
    processor = tf.Gemma3Processor(
        tf.Gemma3ImageProcessor(size=SQUARE), tokens, chat_template=chat, image_seq_length=16
    )
    layers = ["sliding_attention", "full_attention", "sliding_attention"]
    config = tf.Gemma3Config(
        text_config=text_config(
            tokens, "gemma3_text", head_dim=16, query_pre_attn_scalar=16, sliding_window=20, layer_types=layers
        ),
        vision_config={**VISION, "image_size": 32, "patch_size": 4},
        mm_tokens_per_image=16,
        image_token_index=tokens.image_token_id,
        boi_token_index=tokens.boi_token_id,
        eoi_token_index=tokens.eoi_token_id,
        tie_word_embeddings=False,
    )
    return config, processor


def internvl():
    tokens = tokenizer(
        start_image_token="<img>", end_image_token="</img>", context_image_token="<IMG_CONTEXT>", video_token="<video>"
    )
    processor = tf.InternVLProcessor(
        tf.GotOcr2ImageProcessor(size=SQUARE, max_patches=2),
        tokens,
        tf.InternVLVideoProcessor(size=SQUARE),
        image_seq_length=16,
        chat_template=template("<IMG_CONTEXT>\n", "<video>\n"),
    )
    config = tf.InternVLConfig(
        text_config=text_config(tokens, "qwen2"),
        vision_config={**VISION, "image_size": [32, 32], "patch_size": [4, 4]},
        image_token_id=tokens.context_image_token_id,
        image_seq_length=16,
    )
    return config, processor


BUILDERS = {
    "llava": llava,
    "llava_next": functools.partial(llava, "llava_next", "mistral", sliding_window=24),
    "llava_onevision": onevision,
    **{kind: functools.partial(qwen, kind) for kind in ("qwen2_vl", "qwen2_5_vl", "qwen3_vl")},
    **{kind: functools.partial(idefics, kind) for kind in ("idefics3", "smolvlm")},
    "gemma3": gemma,
    "internvl": internvl,
    "vipllava": functools.partial(llava, "vipllava"),  # not listed, so it goes through the self-check
}
KINDS = [*BUILDERS, "qwen_vl"]
FEW = ("llava", "llava_next", "qwen2_5_vl", "qwen3_vl", "gemma3")
"""Each kind of decoder: plain, a sliding window, three-axis positions, deepstack, and two-way image attention."""


def randomise(config, processor, seed=0):
    """Weights large enough that every part matters, with gains and biases off their neutral values."""
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        model = tf.AutoModelForImageTextToText.from_config(config).eval()
        for weight in model.parameters():
            if weight.ndim > 1:
                weight.normal_(0, weight[0].numel() ** -0.5)
            else:
                weight.add_(0.2 * torch.randn_like(weight))
        model.get_input_embeddings().weight.mul_(1 if config.model_type == "gemma3" else 6)  # or replies repeat
        # A reply that held an image token could not be fed back in.
        model.get_output_embeddings().weight[processor.tokenizer.all_special_ids] = 0
    model.generation_config.update(eos_token_id=2, pad_token_id=0)
    return model, processor


def build(kind, folder=None, seed=0, **options):
    if kind == "qwen_vl":
        write_checkpoint(folder, seed=seed)
        return HookedLVLM.from_pretrained(folder, device="cpu", **options)
    return HookedLVLM(*randomise(*BUILDERS[kind](), seed), **options)


def place(model, placement):
    """A copy on an accelerator; for "cpu", the model itself. "two-gpus" splits it after the first layer."""
    if placement == "cpu":
        return model
    placed = copy.deepcopy(model.hf_model).to("cuda" if placement == "cuda" else "sim:0")
    if placement == "two-gpus":
        decoder = placed.get_decoder()
        leaves = [*placed.base_model.children(), *decoder.children(), *decoder.layers, placed.lm_head]
        late = [*decoder.layers[1:], decoder.norm, placed.lm_head]
        places = {
            name: "sim:1" if module in late else "sim:0"
            for name, module in placed.named_modules()
            if module in leaves and module not in (decoder, decoder.layers)
        }
        places |= {f"model.{name}": "sim:0" for name, _ in placed.base_model.named_parameters(recurse=False)}
        dispatch_model(placed, places, skip_keys="past_key_values")
    return HookedLVLM(placed, model.processor, tiling=model.prompter.tiling)


def make_answering(model, photos):
    """Let yes or no, about equally often on these photos, be the model's first token."""
    prompts = [f"Is there a {name} in the image? Please answer yes or no." for name in ("cat", "dog", "cup")]
    with torch.no_grad():
        caches = [model.run_with_cache(prompts, image=photo.image, pos_slice=-1)[1] for photo in photos]
        hidden = torch.cat([model.ln_final(cache["ln_final.hook_in"])[:, 0] for cache in caches])
        mean = hidden.mean(0)
        spread = torch.linalg.svd(hidden - mean)[2][0]
        spread = spread - mean * (spread @ mean) / (mean @ mean)
        for word, sign in ((" Yes", 1), (" No", -1)):
            model.W_U[:, model.to_single_token(word)] = 8 * mean / (mean @ mean) + sign * spread
    return model


def save(model, folder):
    model.hf_model.save_pretrained(folder)
    model.processor.save_pretrained(folder)
    return str(folder)
