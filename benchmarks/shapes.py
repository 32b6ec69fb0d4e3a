"""Models of LLaVA-1.5-7B's and Qwen2.5-VL-7B's shapes with random weights, and made-up photos. No file is read."""

import random

import numpy as np
import torch
import transformers as tf
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from ictlens import HookedLVLM, Photo

OBJECTS = [f"thing{number}" for number in range(18)]
_WORDS = (
    "<pad> <s> </s> <unk> Yes No yes no Is is there a an in the this image ? . : , Please answer or What it describe "
    "detail Why not USER ASSISTANT system user assistant You are helpful"
)


def _tokenizer(size, **named):
    """A token for each word, so that prompts are about as long as real ones and a reply's text gives its tokens."""
    words = [*_WORDS.split(), *named.values(), *OBJECTS]
    words += [f"w{number}" for number in range(size - len(words))]
    words = [word if word.startswith("<") else f"▁{word}" for word in words]  # ▁ is the space before a word
    backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Whitespace(), pre_tokenizers.Metaspace()])
    backend.decoder = decoders.Metaspace()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return tf.TokenizersBackend(tokenizer_object=backend, extra_special_tokens=named, **special)


def _template(image, opening=""):
    return (
        "<s>" + opening + "{% for turn in messages %} {{ turn.role | upper }}: {% for part in turn.content %}"
        "{% if part.type == 'image' %}" + image + "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endfor %}"
        "{% if add_generation_prompt %} ASSISTANT:{% endif %}"
    )


def _stack(layers, width, heads, mlp, **more):
    sizes = {"hidden_size": width, "num_attention_heads": heads, "intermediate_size": mlp}
    return {"num_hidden_layers": layers, **sizes, **more}


def llava(small):
    text = _stack(2, 64, 4, 64, vocab_size=256) if small else _stack(32, 4096, 32, 11008, vocab_size=32064)
    vision, side = (_stack(2, 64, 2, 64), 56) if small else (_stack(24, 1024, 16, 4096), 336)
    tokens = _tokenizer(text["vocab_size"], image_token="<image>")
    pixels = tf.CLIPImageProcessor(size={"shortest_edge": side}, crop_size={"height": side, "width": side})
    processor = tf.LlavaProcessor(
        pixels, tokens, 14, "default", chat_template=_template("<image>\n"), num_additional_image_tokens=1
    )
    config = tf.LlavaConfig(
        text_config={**text, "model_type": "llama", "max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
        vision_config={**vision, "model_type": "clip_vision_model", "image_size": side, "patch_size": 14},
        image_token_index=tokens.image_token_id,
        tie_word_embeddings=False,
    )
    return config, processor


def qwen(small):
    if small:
        text = _stack(2, 64, 4, 64, vocab_size=256, num_key_value_heads=2)
        vision = {"depth": 2, "hidden_size": 64, "num_heads": 2, "intermediate_size": 64, "fullatt_block_indexes": [1]}
    else:
        text = _stack(28, 3584, 28, 18944, vocab_size=152064, num_key_value_heads=4)
        vision = {"depth": 32, "hidden_size": 1280, "num_heads": 16, "intermediate_size": 3420}
    marks = {f"{name}_token": f"<|{name}|>" for name in ("image", "video", "vision_start", "vision_end")}
    tokens, size = _tokenizer(text["vocab_size"], **marks), {"shortest_edge": 3136, "longest_edge": 12845056}
    processor = tf.Qwen2_5_VLProcessor(
        tf.Qwen2VLImageProcessor(size=size),
        tokens,
        tf.Qwen2VLVideoProcessor(size=size),
        chat_template=_template("<|vision_start|><|image|><|vision_end|>", "system: You are a helpful assistant."),
    )
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [2, 3, 3] if small else [16, 24, 24]}
    ends = {"bos_token_id": tokens.bos_token_id, "eos_token_id": tokens.eos_token_id}
    config = tf.Qwen2_5_VLConfig(
        text_config={**text, **ends, "rope_parameters": rope, "max_position_embeddings": 128000, "rms_norm_eps": 1e-6},
        vision_config={**vision, "out_hidden_size": text["hidden_size"]},
        tie_word_embeddings=False,
        **{f"{mark}_id": getattr(tokens, f"{mark}_id") for mark in marks},
    )
    return config, processor


SHAPES = {"llava": llava, "qwen": qwen}


@torch.no_grad()
def random_model(config, processor, device, dtype, quantization=None):
    """A model that is made on its device. It never ends a reply, so every caption has the same number of tokens."""
    torch.manual_seed(0)
    with torch.device(device):
        bare = tf.AutoModelForImageTextToText.from_config(config, dtype=dtype)
    for weight in bare.parameters():
        if weight.ndim > 1:
            weight.normal_(0, weight[0].numel() ** -0.5)
    bare.get_input_embeddings().weight.normal_()
    bare.get_output_embeddings().weight[processor.tokenizer.all_special_ids] = 0
    if quantization:
        options = {"quantization_config": quantization, "dtype": dtype, "device_map": device}
        bare = type(bare).from_pretrained(None, config=bare.config, state_dict=bare.state_dict(), **options)
    bare.generation_config.update(eos_token_id=processor.tokenizer.eos_token_id, pad_token_id=0)
    return HookedLVLM(bare, processor)


def made_up_photos(folder, count, size):
    """JPEG files of blotches with some grain, each with three of `OBJECTS` in boxes."""
    (width, height), photos = size, []
    grain = np.random.default_rng(0).integers(0, 32, (height, width, 3), dtype=np.uint8)
    for number in range(count):
        rng = np.random.default_rng(number)
        coarse = (rng.integers(0, 96, (6, 8, 3)) + rng.integers(0, 128, 3)).astype(np.uint8)
        pixels = np.asarray(Image.fromarray(coarse).resize(size, Image.Resampling.BILINEAR)) + grain
        Image.fromarray(pixels).save(file := folder / f"photo{number}.jpg", quality=90)
        boxes = [[(width * at / 5, height / 4, width * (at + 1) / 5, height * 3 / 4)] for at in (1, 2, 3)]
        photos.append(Photo(file, dict(zip(random.Random(number).sample(OBJECTS, 3), boxes, strict=True)), OBJECTS))
    return photos
