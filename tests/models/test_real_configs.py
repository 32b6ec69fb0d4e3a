"""Published configs and tokenizers, with no weights. Skipped without the real test data."""

import base64
import json
import shutil

import pytest
import sentencepiece
import tiktoken
import torch
import transformers
from conftest import picture
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

from ictlens import HookedLVLM
from ictlens.models.names import anywhere
from ictlens.models.qwen_vl import checkpoint
from ictlens.models.qwen_vl.processor import read_tokenizer
from ictlens.tasks.yesno import PROMPTS
from ictlens.workflows.reproduction import wordings

QUESTION = "Is there a cat?"
SYSTEM = "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
QWEN = "<|im_start|>user\n<|vision_start|>{}<|vision_end|>Is there a cat?<|im_end|>\n<|im_start|>assistant\n"
ORIGINAL = "<|im_start|>user\nPicture 1: <img>{}</img>\nIs there a cat?<|im_end|>\n<|im_start|>assistant\n"
# For a 640 x 480 photo.
EXPECTED = {
    "llava-1.5-7b-hf": ((32, 32, 128), 576, "<s> USER: {} \nIs there a cat? ASSISTANT:"),
    "Qwen-VL-Chat": ((32, 32, 128), 256, SYSTEM + ORIGINAL),
    "Qwen2-VL-2B-Instruct-AWQ": ((28, 12, 128), 23 * 17, SYSTEM + QWEN),
    "Qwen2.5-VL-3B-Instruct": ((36, 16, 128), 23 * 17, SYSTEM + QWEN),
    "Qwen3-VL-4B-Instruct": ((36, 32, 128), 20 * 15, QWEN),
}
# The tower's layers, heads and d_head; its layers in use; and its patches.
TOWERS = {
    "llava-1.5-7b-hf": ((24, 16, 64), 23, 1 + 24 * 24),
    "Qwen-VL-Chat": ((48, 16, 104), 48, 32 * 32),
    "Qwen2-VL-2B-Instruct-AWQ": ((32, 16, 80), 32, 46 * 34),
    "Qwen2.5-VL-3B-Instruct": ((32, 16, 80), 32, 46 * 34),
    "Qwen3-VL-4B-Instruct": ((24, 16, 64), 24, 40 * 30),
}


def on_meta(folder):
    published = json.loads((folder / "config.json").read_text())
    if checkpoint.is_qwen_vl(published):
        model_class, processor, options = checkpoint.prepare(str(folder), published, {})
        with torch.device("meta"):
            return HookedLVLM(model_class(options["config"]), processor)
    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(transformers.AutoConfig.from_pretrained(folder))
    return HookedLVLM(model, transformers.AutoProcessor.from_pretrained(folder))


@pytest.mark.parametrize("name", EXPECTED)
def test_the_full_size_model_wraps_and_its_processor_gives_the_known_prompt(shared, tmp_path, name):
    folder = shutil.copytree(shared / "configs" / name, tmp_path / name, copy_function=shutil.copyfile)
    folder.chmod(0o755)
    if name.startswith("Qwen2.5"):  # this copy lacks the merges, which are Qwen2-VL's
        shutil.copyfile(shared / "configs" / "Qwen2-VL-2B-Instruct-AWQ" / "merges.txt", folder / "merges.txt")
    model, (shape, n_tokens, prompt) = on_meta(folder), EXPECTED[name]
    assert (model.cfg.n_layers, model.cfg.n_heads, model.cfg.d_head) == shape
    assert model.W_O.shape == (*shape, model.cfg.d_model)

    photo = picture(0, (640, 480))
    ids = model.prompter(QUESTION, photo)["input_ids"][0].tolist()
    assert ids.count(model.parts.image_token) == len(model.image_token_boxes(photo)) == n_tokens
    assert model.to_string(ids) == prompt.format(model.processor.image_token * n_tokens)
    tower = model.cfg.vision
    assert (tower.shape, tower.n_layers_used, model.patch_boxes(photo).shape[1]) == TOWERS[name]
    with model.hooks([(anywhere(lambda _: True), lambda x, hook: x)]):
        assert f"vision.blocks.{tower.n_layers - 1}.attn.hook_pattern" in model.list_hooks()
    path = model.shared_prefix()
    assert [*path.prepare(photo)["input_ids"][0].tolist(), *path.suffix(QUESTION)] == ids
    assert {model.tokenizer.decode([token]).strip() for token in path.vocabulary.yes} == {"yes", "Yes", "YES"}


CURIOUS = (
    "A chat between a curious {0} and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the {0}'s questions."
)


@pytest.mark.parametrize(
    ("wording", "before", "after"),
    [
        (wordings.LLAVA, CURIOUS.format("user") + " ", "\n{}\nAnswer the question using a single word or phrase."),
        (wordings.VCD, CURIOUS.format("human") + " ", "\n{} Please answer this question with one word."),
        (wordings.OPERA, CURIOUS.format("user"), " {}"),
    ],
    ids=["llava", "vcd", "opera"],
)
def test_each_baselines_prompt_has_the_tokens_that_its_scripts_give_llava(shared, wording, before, after):
    """The scripts tokenise the two sides of the image apart, with SentencePiece itself."""
    folder, photo = shared / "configs" / "llava-1.5-7b-hf", picture(0, (640, 427))
    original = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    sides = original.encode([before + "USER: ", after.format(QUESTION) + " ASSISTANT:"])
    loaded = on_meta(folder)
    own = loaded.prompter.chat(QUESTION, 1)
    model, instruction = wording.on(loaded)
    path = model.shared_prefix()
    found = [*path.prepare(photo)["input_ids"][0].tolist(), *path.suffix(QUESTION + PROMPTS[instruction])]
    assert found == [original.bos_id(), *sides[0], *[32000] * 576, *sides[1]]
    assert model.prompter.preprocessing["pad"] == (wording is wordings.LLAVA)
    assert loaded.prompter.chat(QUESTION, 1) == own


def test_the_baselines_give_qwen_vl_the_bare_prompt(shared):
    loaded = on_meta(shared / "configs" / "Qwen-VL-Chat")
    for wording in (wordings.VCD, wordings.OPERA):
        model, instruction = wording.on(loaded)
        ids = model.prompter(QUESTION + PROMPTS[instruction], picture(0))["input_ids"][0].tolist()
        assert ids == [151857, *[151859] * 256, 151858, *model.tokenizer.encode("Is there a cat? Answer:")]


def test_llavas_published_processor_pads_as_the_original_does(shared):
    folder, photo = shared / "configs" / "llava-1.5-7b-hf", picture(0, (640, 427))
    cropping = on_meta(folder)
    padding = HookedLVLM(cropping.hf_model, cropping.processor, pad=True)
    expected = transformers.LlavaImageProcessor.from_pretrained(folder)(photo, do_pad=True, return_tensors="pt")
    assert torch.equal(padding.prompter("", photo)["pixel_values"], expected["pixel_values"])
    assert not torch.equal(cropping.prompter("", photo)["pixel_values"], expected["pixel_values"])


def test_qwen_vls_tokenizer_equals_tiktoken(shared):
    file = shared / "configs" / "Qwen-VL-Chat" / "qwen.tiktoken"
    ranks = {base64.b64decode(token): int(rank) for token, rank in map(str.split, file.read_text().splitlines())}
    original = tiktoken.Encoding("qwen", pat_str=PRETOKENIZE_REGEX, mergeable_ranks=ranks, special_tokens={})
    tokenizer = read_tokenizer(str(file))
    captions = json.loads((shared / "coco" / "captions.json").read_text())["annotations"]
    for text in ["图片里有猫吗? 12345  café\n\n\tDon't 🐈", *(row["caption"] for row in captions)]:
        assert tokenizer.encode(text) == original.encode(text)
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<ref>", "<img>", "</img>", "<imgpad>"]
    assert tokenizer.encode("".join(special)) == [151643, 151644, 151645, 151851, 151857, 151858, 151859]
