"""A fit is accepted by the model that it was made on, however that is stored, and by no other."""

import copy
import json
from dataclasses import replace

import peft
import pytest
import tiny
import torch
from oracle import random_shift
from transformers import BitsAndBytesConfig

from ictlens import HookedLVLM, InputError, Shift
from ictlens.core.hashing import tensor_hash, tensor_hashes
from ictlens.core.model_id import ModelId

PROMPT = "Is there a cat?"


pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def model():
    return HookedLVLM(*tiny.randomise(*tiny.llava(hidden_size=64, intermediate_size=64)))  # 4-bit blocks hold 64


def fitted(model):
    return Shift.made_from(model.provenance(), random_shift(model, 0).vectors)


def steers(model, hooks):
    return not torch.equal(model.run_with_hooks(PROMPT, fwd_hooks=hooks), model(PROMPT))


def lora(model, target=r".*language_model.*\.[qv]_proj", **options):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return peft.get_peft_model(
            model.hf_model, peft.LoraConfig(target_modules=target, init_lora_weights=False, **options)
        )


def nudge(weight, share):
    weight.data += (
        share * weight.std() * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0)).to(weight)
    )


def quantised(folder, **options):
    skipped = ["model.vision_tower", "model.multi_modal_projector", "lm_head"]
    config = BitsAndBytesConfig(llm_int8_skip_modules=skipped, **options)
    return HookedLVLM.from_pretrained(folder, device_map="cpu", quantization_config=config)


def test_every_family_is_the_same_model_in_another_dtype(family):
    ids = [
        HookedLVLM(copy.deepcopy(family.hf_model).to(dtype), family.processor).id
        for dtype in (torch.bfloat16, torch.float16)
    ]
    ids.append(ModelId.from_json(json.loads(json.dumps(family.id.to_json()))))
    assert [one.difference(other) for one in ids for other in ids] == [None] * 9


@pytest.mark.parametrize(
    "options",
    [{"load_in_4bit": True}, {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}, {"load_in_8bit": True}],
    ids=str,
)
def test_a_quantised_copy_is_the_same_model_and_a_quantised_stranger_is_not(model, tmp_path, options):
    small = quantised(tiny.save(model, tmp_path / "same"), **options)
    assert steers(small, fitted(model).hooks()) and steers(model, fitted(small).hooks())
    hooks = fitted(model).hooks()
    model.parts.decoder.layers[1].mlp.down_proj.weight.neg_()
    with pytest.raises(InputError, match=r"another model.*1\.mlp\.down_proj"):
        steers(quantised(tiny.save(model, tmp_path / "other"), **options), hooks)


CHANGES = {
    "lora on q and v": (lora, "active adapter"),
    "lora on the tower": (lambda model: lora(model, ["fc1"]), "active adapter"),
    "merged lora": (lambda model: lora(model).merge_and_unload(), "6 of its weight tensors differ"),
    "lora merged in place": (lambda model: lora(model).merge_adapter(), "6 of its weight tensors differ"),
    "tower": (lambda model: nudge(next(p for n, p in model.named_parameters() if "1.mlp.fc1.w" in n), 0.002), "fc1"),
    "projector": (lambda model: nudge(model.parts.core.multi_modal_projector.linear_2.weight, 0.002), "linear_2"),
    "norm": (lambda model: nudge(model.parts.decoder.norm.weight, 0.05), "norm"),
    "unembedding": (lambda model: nudge(model.hf_model.lm_head.weight, 0.002), "lm_head"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_other_weights_are_refused_before_and_after_the_hooks_are_attached(model, change):
    shift, inputs, (apply, cause) = fitted(model), model.prepare(PROMPT), CHANGES[change]
    refused = pytest.raises(InputError, match=f"another model.*{cause}.*transfer=True")
    with model.hooks(shift.hooks()):
        model(inputs)
        apply(model)
        for run in (model, model.run_with_cache, model.run_with_hooks, model.generate, lambda x: model.hf_model(**x)):
            with refused:
                run(inputs)
    for attach in (lambda: steers(model, shift.project_out()), lambda: model.add_hook(*shift.hooks()[0])):
        with refused:
            attach()
    assert not model.list_hooks()
    assert steers(model, shift.hooks(transfer=True))


def test_a_disabled_adapter_is_no_adapter_and_another_adapter_is_another_model(model):
    base = fitted(model).hooks()
    adapted = lora(model, modules_to_save=["linear_1"])
    adapted.add_adapter("other", copy.deepcopy(adapted.peft_config["default"]))
    model = HookedLVLM(adapted, model.processor)
    own = fitted(model).hooks()
    assert steers(model, own)
    with adapted.disable_adapter():
        assert steers(model, base)
        with pytest.raises(InputError, match="lacks the adapter"):
            steers(model, own)
    with peft.helpers.rescale_adapter_scale(adapted, 0.5), pytest.raises(InputError, match="another adapter"):
        steers(model, own)
    adapted.set_adapter("other")
    with pytest.raises(InputError, match="another adapter"):
        steers(model, own)


@pytest.mark.parametrize("target", ["q_proj", "o_proj", r"1\.self_attn\.o_proj"])
def test_a_fit_that_has_only_a_fingerprint_is_refused_by_any_active_adapter(model, target):
    shift = replace(random_shift(model, 0), model=replace(model.id, weights={}))
    assert steers(model, shift.hooks())
    lora(model, rf".*language_model.*\.{target}", lora_alpha=0.02)
    with pytest.raises(InputError, match="active adapter"):
        steers(model, shift.hooks())


def test_such_a_fit_is_accepted_by_the_adapter_whose_fingerprint_it_has(model):
    lora(model, r".*language_model.*\.o_proj")
    assert steers(model, replace(random_shift(model, 0), model=replace(model.id, weights={}, adapters={})).hooks())


@pytest.mark.parametrize(("kind", "option", "value"), [("idefics3", "tiling", False), ("llava", "pad", True)])
def test_hooks_are_refused_on_other_preprocessing_with_the_line_that_loads_it_rightly(tmp_path, kind, option, value):
    made_on = tiny.build(kind, **{option: value})
    shift, folder = fitted(made_on), tiny.save(made_on, tmp_path)
    default = HookedLVLM.from_pretrained(folder)
    with pytest.raises(InputError) as refusal:
        steers(default, shift.hooks())
    assert str(refusal.value).endswith(f"HookedLVLM.from_pretrained({folder!r}, {option}={value})")
    assert steers(HookedLVLM.from_pretrained(folder, **{option: value}), shift.hooks())
    assert steers(default, shift.hooks(transfer=True))


def test_hooks_are_refused_once_the_image_size_is_changed():
    model = tiny.build("qwen2_vl")
    hooks = fitted(model).hooks()
    model.processor.image_processor.size = {"shortest_edge": 64, "longest_edge": 256}
    with pytest.raises(InputError, match="made with max_pixels=2400, but images are now prepared with max_pixels=256"):
        steers(model, hooks)


def test_a_hash_tells_bytes_shape_and_dtype_but_not_layout():
    x = torch.arange(12).view(3, 4)
    assert tensor_hash(x) == tensor_hash(x.T.contiguous().T)
    assert len(set(tensor_hashes([x, x.view(4, 3), x.flip(0), x.view(torch.float64), x[0, 0], x[:0]]))) == 6
