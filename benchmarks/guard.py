"""Which models the shipped 256M fit accepts, on real weights; and what the check costs at LLaVA-7B's size.

python benchmarks/guard.py [LLAVA_CONFIG_FOLDER]     # with a folder, only the timing; it needs 15 GB
"""

import sys

import torch
from common import SMOLVLM, clock, hardware
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor, BitsAndBytesConfig

from ictlens import ICT, HookedLVLM, InputError


def load(name=SMOLVLM, **options):
    return HookedLVLM.from_pretrained(name, tiling=False, **options)


def with_lora(merged):
    model = load()
    tuned = get_peft_model(model.hf_model, LoraConfig(target_modules=["q_proj", "v_proj"]))
    for name, weight in tuned.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.01)
    return HookedLVLM(tuned.merge_and_unload() if merged else tuned, model.processor, tiling=False)


def verdicts():
    hooks = ICT.load("smolvlm-256m").hooks()
    models = {
        "float32": load,
        "bfloat16": lambda: load(dtype="bfloat16"),
        "float16": lambda: load(dtype="float16"),
        "4-bit": lambda: load(quantization_config=BitsAndBytesConfig(load_in_4bit=True), device_map="auto"),
        "SmolVLM2-256M-Video": lambda: load("HuggingFaceTB/SmolVLM2-256M-Video-Instruct"),
        "a LoRA on q and v": lambda: with_lora(merged=False),
        "the same, merged": lambda: with_lora(merged=True),
    }
    for name, make in models.items():
        try:
            with make().hooks(hooks):
                print(f"{name}: accepted", flush=True)
        except InputError as error:
            print(f"{name}: refused ({error})", flush=True)


def timing(folder):
    with torch.device("meta"):
        empty = AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(folder), dtype=torch.bfloat16)
    bare = empty.to_empty(device="cpu")
    for number, weight in enumerate(bare.parameters()):
        weight.data.fill_(1e-3).view(-1)[:16].copy_(torch.randn(16, generator=torch.Generator().manual_seed(number)))
    model = HookedLVLM(bare, AutoProcessor.from_pretrained(folder))
    print(f"{hardware()}\n{sum(each.numel() for each in bare.parameters()) / 1e9:.2f} billion weights in bfloat16")
    for turn in ("the first check", "the next", "the next"):
        start = clock()
        shape = model.id.shape
        print(f"{turn}, of {shape}: {clock() - start:.2f} s")


timing(sys.argv[1]) if sys.argv[1:] else verdicts()
