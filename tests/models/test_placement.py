"""Half precision, offloading, quantisation and adapters."""

import copy

import oracle
import pytest
import tiny
import torch
from oracle import close, random_shift
from transformers import BitsAndBytesConfig

from ictlens import ICT, HookedLVLM, evaluate
from ictlens.core.answers import Task
from ictlens.engine.scene import Scene
from ictlens.engine.stepwise import Stepwise

PROMPT = "Is there a cat in the image?"


def _offloaded(folder, tmp_path):
    places = {"model.vision_tower": "disk", "model.multi_modal_projector": "cpu", "lm_head": "disk"}
    places |= {f"model.language_model.{name}": "disk" for name in ("embed_tokens", "layers.1", "norm")}
    places |= {f"model.language_model.{name}": "cpu" for name in ("layers.0", "layers.2", "rotary_emb")}
    model = HookedLVLM.from_pretrained(folder, device_map=places, offload_folder=tmp_path, dtype="float32")
    assert model.parts.decoder.layers[1].self_attn.o_proj.weight.is_meta
    return model


def _adapted(folder, tmp_path):
    import peft

    base = HookedLVLM.from_pretrained(folder, device="cpu")
    config = peft.LoraConfig(target_modules=r".*language_model.*\.(q|o|down)_proj", r=2, init_lora_weights=False)
    return HookedLVLM(peft.get_peft_model(base.hf_model, config), base.processor)


def _quantised(folder, tmp_path):
    skipped = ["model.vision_tower", "model.multi_modal_projector", "lm_head"]
    config = BitsAndBytesConfig(load_in_4bit=True, llm_int8_skip_modules=skipped)
    model = HookedLVLM.from_pretrained(folder, device_map="cpu", quantization_config=config)
    assert model.parts.decoder.layers[1].self_attn.o_proj.weight.dtype == torch.uint8
    return model


LOADERS = {
    "auto": (lambda folder, _: HookedLVLM.from_pretrained(folder, device_map="auto"), 1e-4),
    "offloaded": (_offloaded, 1e-4),
    "bfloat16": (lambda folder, _: HookedLVLM.from_pretrained(folder, dtype="bfloat16"), 0.15),
    "float16": (lambda folder, _: HookedLVLM.from_pretrained(folder, dtype=torch.float16), 0.02),
    "lora": (_adapted, 1e-4),
    "4-bit": (_quantised, 0.1),
}


@pytest.fixture(scope="module", params=LOADERS)
def placed(request, tmp_path_factory):
    load, tolerance = LOADERS[request.param]
    wide = HookedLVLM(*tiny.randomise(*tiny.llava(hidden_size=64, intermediate_size=64)))  # 4-bit blocks hold 64
    return load(tiny.save(wide, tmp_path_factory.mktemp("wide")), tmp_path_factory.mktemp("offload")), tolerance


@torch.no_grad()
def test_hooks_and_shifts_follow_the_layers(placed, photos):
    (model, tolerance), file = placed, photos[0].image
    inputs, shift = model.prepare(PROMPT, image=file), random_shift(model, 0)
    assert torch.equal(model.run_with_cache(inputs)[0], model.hf_model(**inputs).logits)
    expected = oracle.next_logits(model, dict(inputs), shift=shift)
    assert torch.equal(model.run_with_hooks(inputs, fwd_hooks=shift.hooks())[0, -1], expected)
    shared = Stepwise()(Scene(model.shared_prefix(), file, seed=0), [PROMPT], [shift], Task(2, yes_no=True))
    assert shared[0, 0].margin == pytest.approx(oracle.margin(model, expected.float()), abs=2 * tolerance)
    assert isinstance(model.generate(inputs, max_new_tokens=2), str)


@torch.no_grad()
def test_weights_are_the_ones_in_effect(placed, photo):
    model, tolerance = placed
    logits, cache = model.run_with_cache(PROMPT, image=photo, names_filter=lambda name: True)
    close(cache["result", 1].sum(2), cache["attn_out", 1], tolerance)
    close(cache.logit_attrs(cache.decompose_resid(), 7).sum(0), logits[..., 7], tolerance)


def test_fit_and_evaluate_run(placed, photos, questions):
    ict = ICT.fit(placed[0], photos[:6], progress=False)
    assert ict.image.shift.dtype == torch.float32
    assert evaluate(placed[0], questions[:4], steering=ict, progress=False).row("ict")["n"] == 4


def test_a_float32_result_is_cast_for_a_half_precision_model(photo):
    model = tiny.build("llava")
    half = HookedLVLM(copy.deepcopy(model.hf_model).bfloat16(), model.processor)
    hooks = [(lambda name: name.endswith(("hook_z", "hook_resid_post")), lambda x, hook: x.float())]
    assert torch.equal(half.run_with_hooks(PROMPT, image=photo, fwd_hooks=hooks), half(PROMPT, image=photo))
