"""The hook points under `vision.`, against plain torch hooks on the bare model."""

import copy

import numpy as np
import pytest
import tiny
import torch
import tower_oracle
from conftest import picture
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import close
from peft import LoraConfig, get_peft_model
from scoring import assert_as_generate, run

from ictlens import HookedLVLM, InputError, Method, Shift, collect, mean_shift, train_probes, viz
from ictlens.core.heads import hook_name
from ictlens.models.names import anywhere

PROMPT, Z = "Is there a cat in the image?", "vision.blocks.0.attn.hook_z"
TOWER = anywhere(lambda name: name.startswith("vision."))
TALL = picture(1, (24, 50))

pytestmark = pytest.mark.usefixtures("no_grad")


def halve(x, hook):
    x *= 0.5


@pytest.fixture(scope="module")
def batch(family, photo):
    """Photos of two shapes, two of them in one row; with its logits and its cache."""
    inputs = family.prepare([PROMPT, "Describe it.", "A cat"], image=[photo, [TALL, photo], TALL])
    with torch.no_grad():
        return inputs, *family.run_with_cache(inputs, names_filter=TOWER)


def test_every_point_holds_the_bare_models_tensor_and_reading_changes_no_logit(family, batch):
    inputs, logits, cache = batch
    assert torch.equal(logits, family.hf_model(**inputs).logits)
    tower_oracle.assert_equal_to_the_bare_models(family, inputs, cache)
    cfg, (views, patches) = family.cfg.vision, cache["vision.hook_embed"].shape[:2]
    assert cfg.n_layers == len(tower_oracle.blocks(family.hf_model))
    for kind in "qkvz":
        assert cache[f"vision.{kind}", -1].shape == (views, patches, cfg.n_heads, cfg.d_head)
    assert len(cache.stack_activation("vision.z")) == cfg.n_layers
    assert cache["vision.post", 0].shape == (views, patches, cfg.d_mlp)
    assert cache["vision.blocks.1.hook_out"].shape == (views, patches, cfg.d_model)
    assert cache["vision.pattern", 0].shape == (views, cfg.n_heads, patches, patches)


def test_reading_changes_no_logit_in_half_precision(cpu_family, photo):
    half = HookedLVLM(copy.deepcopy(cpu_family.hf_model).bfloat16(), cpu_family.processor)
    inputs = half.prepare(PROMPT, image=photo)
    for grad in (True, False):
        with torch.set_grad_enabled(grad):
            assert torch.equal(half.run_with_cache(inputs, names_filter=TOWER)[0], half.hf_model(**inputs).logits)


def test_patterns_equal_eager_attentions(family, photo):
    inputs = family.prepare(PROMPT, image=photo)
    _, cache = family.run_with_cache(inputs, names_filter=TOWER)
    calls = tower_oracle.eager_patterns(family.hf_model, inputs)
    for name in (name for name in cache if name.endswith("hook_pattern")):
        expected, start = torch.zeros_like(cache[name]), 0
        while start < expected.shape[2]:  # Qwen2.5-VL makes a call for each window
            window = calls.pop(0)
            expected[:, :, start : start + window.shape[2], start : start + window.shape[3]] = window
            start += window.shape[2]
        close(cache[name], expected)
        close(cache[name.replace("pattern", "attn_scores")].softmax(-1), expected)
        close(torch.einsum("vhqk,vkhd->vqhd", expected, cache[name[:-7] + "v"]), cache[name[:-7] + "z"])
    assert not calls


def test_an_edit_at_every_point_equals_a_torch_hooks(family, photo):
    inputs = family.prepare([PROMPT, "A cat"], image=[photo, TALL])
    plain = family(inputs)  # which fills the memo
    for name in tower_oracle.places(family.hf_model):
        if ".1." not in name or name.endswith("resid_pre"):
            expected = tower_oracle.run(family.hf_model, inputs, name)[0]
            close(family.run_with_hooks(inputs, fwd_hooks=[(name, halve)]), expected)
    for name in family.hook_dict.keys() & {"vision.blocks.0.attn.hook_pattern", "vision.projector.attn.hook_pattern"}:
        found, expected = (family.run_with_hooks(inputs, fwd_hooks=[(at, halve)]) for at in (name, name[:-7] + "z"))
        close(found, expected)
    assert torch.equal(family(inputs), plain)


def test_all_points_edited_at_once_act_in_the_models_order(family, photo):
    names = [name for name in family.hook_dict if name.startswith(("vision.hook", "vision.blocks.0"))]
    with family.hooks([(name, halve) for name in reversed(names)]):
        _, cache = family.run_with_cache(PROMPT, image=photo, names_filter=names)
    at = {kind: cache[f"vision.{kind}", 0] for kind in ("resid_pre", "resid_mid", "resid_post", "attn_out", "mlp_out")}
    close(cache["vision.hook_embed"] / 2, at["resid_pre"])
    close((at["resid_pre"] + at["attn_out"]) / 2, at["resid_mid"])
    close((at["resid_mid"] + at["mlp_out"]) / 2, at["resid_post"])
    close(cache["vision.attn_scores", 0].softmax(-1) / 2, cache["vision.pattern", 0])


def test_gradients_at_every_point_equal_the_bare_models(family, photo):
    inputs = family.prepare(PROMPT, image=photo)
    with torch.enable_grad():
        _, cache = family.run_with_cache(inputs, names_filter=TOWER, return_type="loss", incl_bwd=True)
        family.zero_grad()
        assert {f"{name}_grad" for name in family.names_to_cache(TOWER)} <= set(cache)
        for name in (Z, "vision.blocks.0.hook_attn_out", "vision.blocks.0.hook_mlp_out", "vision.blocks.0.attn.hook_k"):
            factor = torch.ones((), device=family.cfg.device, requires_grad=True)
            loss = family._loss(tower_oracle.run(family.hf_model, inputs, name, factor)[0], inputs)
            close((cache[name] * cache[f"{name}_grad"]).sum(), torch.autograd.grad(loss, factor)[0])
    pattern = "vision.blocks.0.attn.hook_pattern"
    close((cache[pattern] * cache[f"{pattern}_grad"]).sum(), (cache[Z] * cache[f"{Z}_grad"]).sum())


def test_a_row_of_a_batch_has_the_activations_of_its_own_run(family, batch, photo):
    cache = batch[2]
    for row, image in ((1, [TALL, photo]), (2, TALL)):
        _, alone = family.run_with_cache("?", image=image, names_filter=TOWER, pos_slice=-1, remove_batch_dim=True)
        close(dict(cache.apply_slice_to_batch_dim(row)), dict(alone))
        close(cache.rows("vision.z")[row], alone.rows("vision.z")[0])
    close(alone.rows("vision.z")[0, 1], alone["vision.z", 1].mean((0, 1)))


@settings(max_examples=8, derandomize=True, deadline=None, database=None)
@given(rows=st.lists(st.integers(-3, 2), min_size=1, max_size=4))
def test_slicing_a_batch_keeps_each_rows_patches(batch, rows):
    whole, sliced = batch[2].patches(Z), batch[2].apply_slice_to_batch_dim(rows).patches(Z)
    assert all(torch.equal(each, whole[row]) for row, each in zip(rows, sliced, strict=True))


def test_patch_boxes_say_which_patch_a_spot_in_the_photo_changes(family, photo):
    boxes, spotted = family.patch_boxes(photo), np.array(photo)
    spotted[29:31, 37:39] = 255 - spotted[29:31, 37:39]
    plain, changed = (
        family.run_with_cache("?", image=each, names_filter="vision.hook_embed")[1]["vision.hook_embed"].cpu()
        for each in (photo, spotted)
    )
    moved = (plain - changed).norm(dim=-1)
    assert boxes.shape == (*moved.shape, 4)
    x0, y0, x1, y1 = boxes.flatten(0, 1)[moved.argmax()]
    assert x0 - 1 < 38 < x1 + 1 and y0 - 1 < 30 < y1 + 1 and x1 - x0 < 16
    assert not moved[boxes[..., 0].isnan()].any()


@pytest.mark.parametrize("kind", ["qwen2_5_vl", "qwen3_vl", "llava_onevision", "internvl", "smolvlm"])
def test_a_video_and_an_image_in_one_run_are_both_cached(kind, photo):
    model, frames = tiny.build(kind), [picture(seed, (32, 32)) for seed in range(4)]
    second = {"image": photo} if model.prompter.family.mixes_video else {"video": frames[:2]}
    inputs = model.prepare([PROMPT] * 2, video=[frames, second.get("video")], image=[None, second.get("image")])
    with torch.enable_grad():
        loss, cache = model.run_with_cache(inputs, names_filter=TOWER, return_type="loss", incl_bwd=True)
    tower_oracle.assert_equal_to_the_bare_models(model, inputs, cache)
    for row, shown in enumerate(({"video": frames}, second)):
        close(cache.patches(Z)[row], model.run_with_cache("?", names_filter=Z, **shown)[1].patches(Z)[0])
    assert torch.equal(cache[f"{Z}_grad"] != 0, cache[Z] != 0)
    close(model.generate_with_cache(inputs, names_filter=Z, max_new_tokens=2)[1][Z], cache[Z])
    for start in (1, 2):
        close(model(model(inputs, stop_at_layer=start), start_at_layer=start, return_type="loss"), loss)


def test_a_generation_sees_the_edit_and_caches_the_tower_once(family, photo):
    inputs, options = family.prepare(PROMPT, image=photo), {"max_new_tokens": 2, "return_dict_in_generate": True}
    expected = tower_oracle.run(family.hf_model, inputs, Z)[0][:, -1]
    for use_cache in (True, False):
        with family.hooks([(Z, halve)]):
            close(family.generate(inputs, output_logits=True, use_cache=use_cache, **options).logits[0], expected)
    _, cache = family.generate_with_cache(inputs, names_filter=Z, do_sample=True, num_return_sequences=2, **options)
    close(cache.patches(Z), family.run_with_cache(inputs, names_filter=Z)[1].patches(Z) * 2)


def test_bare_predicates_and_the_default_cache_stay_in_the_decoder(model, photo):
    seen = []
    model.run_with_hooks(PROMPT, image=photo, fwd_hooks=[(lambda _: True, lambda x, hook: seen.append(hook.name))])
    assert not any(name.startswith("vision") for name in [*seen, *model.run_with_cache(PROMPT, image=photo)[1]])
    hook = anywhere(lambda name: name.endswith("hook_z")), lambda x, hook: seen.append(hook.layer())
    model.run_with_hooks(PROMPT, image=photo, fwd_hooks=[hook])
    assert seen[-5:] == [0, 1, 0, 1, 2]


def test_hooked_features_never_enter_the_memo_and_no_torch_hook_stays(model, photo):
    model.image_memo.clear()
    model.run_with_hooks(PROMPT, image=photo, fwd_hooks=[(TOWER, halve)])
    assert not len(model.image_memo)
    assert not any(module._forward_pre_hooks for module in model.hf_model.modules())


def test_a_hook_owes_nothing_to_a_prompt_without_an_image_but_must_see_every_image(model, photo):
    assert torch.equal(model.run_with_hooks(PROMPT, fwd_hooks=[(Z, halve)]), model(PROMPT))
    with pytest.raises(KeyError, match="no image"):
        model.run_with_cache(PROMPT, names_filter=Z)[1][Z]
    features = model.image_memo.encoded(model.prepare(PROMPT, image=photo))
    with model.hooks([(Z, halve)]), pytest.raises(InputError, match="did not fire"):
        model.hf_model(**features)
    with pytest.raises(InputError, match="patch_boxes"):
        model.run_with_hooks(PROMPT, image=photo, fwd_hooks=[(Z, lambda z, hook: z[hook.positions.image])])


def test_llavas_last_block_runs_but_reaches_no_logit(model, photo):
    last = "vision.blocks.1.attn.hook_z"
    assert (model.cfg.vision.n_layers, model.cfg.vision.n_layers_used) == (2, 1)
    with torch.enable_grad():
        _, cache = model.run_with_cache(PROMPT, image=photo, names_filter=last, return_type="loss", incl_bwd=True)
    model.zero_grad()
    assert cache[last].any() and not cache[f"{last}_grad"].any()


def test_hooks_follow_an_adapter_that_comes_later(model, photo):
    model = copy.deepcopy(model)
    with model.hooks([("vision.blocks.0.attn.hook_v", lambda v, hook: 0 * v)]):
        get_peft_model(model.hf_model, LoraConfig(target_modules=["v_proj"], init_lora_weights=False)).eval()
        _, cache = model.generate_with_cache(PROMPT, image=photo, names_filter=Z, max_new_tokens=1)
    assert not cache[Z].any()


@pytest.mark.parametrize("fault", ["names", "wiring"])
def test_a_tower_that_is_not_understood_leaves_the_decoder_hooked(fault, photo):
    hf_model, processor = tiny.randomise(*tiny.BUILDERS["vipllava"]())
    block = hf_model.model.vision_tower.encoder.layers[0]
    if fault == "names":
        block.mlp = torch.nn.Sequential(block.mlp)
    else:
        block.forward = lambda x, *_, **__: block.layer_norm2(x + block.self_attn(x)[0]) + block.mlp(x)
    model = HookedLVLM(hf_model, processor)
    assert model.cfg.vision is None and model.run_with_cache(PROMPT, image=photo)[1]["z", 0].any()
    with pytest.raises(InputError, match="known layout"):
        model.run_with_cache(PROMPT, image=photo, names_filter=Z)


@pytest.mark.parametrize("kind", ["llava_next", "qwen2_5_vl", "idefics3"])
def test_collect_gives_a_row_per_patch_or_their_mean(kind, photo):
    family = tiny.build(kind)
    rows, names = [(PROMPT, photo), ("A cat", photo), (PROMPT, TALL)], [Z, "vision.blocks.1.attn.hook_z"]
    expected = [family.run_with_cache(text, image=image, names_filter=Z)[1][Z].flatten(0, 1) for text, image in rows]
    each = collect(family, rows, names, at="image", progress=False)
    close(each[Z], torch.cat(expected))
    assert each.source.bincount().tolist() == list(map(len, expected))
    means = collect(family, rows, [*names, "blocks.1.attn.hook_z"], progress=False)
    close(means[Z], torch.stack([patches.mean(0) for patches in expected]))
    assert len(means["z", 1]) == 3


@pytest.mark.parametrize(
    ("names", "at", "cause"),
    [
        ([Z, "blocks.0.attn.hook_z"], "image", "two calls"),
        ([Z, "vision.projector.hook_in"], "image", "separate calls"),
        (Z, "question", "holds patches"),
        ("vision.blocks.0.attn.hook_pattern", "image", "run_with_cache"),
    ],
)
def test_collect_refuses_rows_that_do_not_line_up(model, photo, names, at, cause):
    with pytest.raises(InputError, match=cause):
        collect(model, [(PROMPT, photo)], names, at=at, progress=False)


@pytest.mark.parametrize("site", ["vision.z", "vision.resid_mid"])
def test_a_vision_shift_is_found_saved_checked_and_evaluated(model, photos, questions, tmp_path, site):
    names, images = [hook_name(site, layer) for layer in (0, 1)], [each.image for each in photos[:8]]
    first, second = (
        model.run_with_cache([PROMPT] * 4, image=some, names_filter=names)[1] for some in (images[:4], images[4:])
    )
    torch.save(second, tmp_path / "cache.pt")
    mean_shift(first, torch.load(tmp_path / "cache.pt"), site=site).save(tmp_path / "shift.safetensors")
    shift = 5 * Shift.load(tmp_path / "shift.safetensors")
    close(shift.vectors[0], 5 * (first[names[0]] - second[names[0]]).mean((0, 1)))
    assert len(shift.seen) == 8

    by_hand = [(names[0], lambda x, hook: x + shift.vectors[0])]
    results = run(model, questions[:2], Method("mine", shift), out=tmp_path / "out")
    assert_as_generate(model, tmp_path / "out", "mine", questions[:2], by_hand, 10)
    assert "random-shift" in str(results)
    with pytest.raises(InputError, match="another model"):
        tiny.build("llava", seed=1).run_with_hooks(PROMPT, fwd_hooks=shift.hooks())
    with pytest.raises(InputError, match="does not fit"):
        model.run_with_hooks(PROMPT, fwd_hooks=Shift(torch.ones(model.cfg.shape), site=site).hooks())
    if site == "vision.z":
        probes = train_probes(first.rows(site), second.rows(site))
        assert viz.head_heatmap(probes).data[0].z.shape == model.cfg.vision.shape[:2]


def test_a_vision_shift_runs_the_tower_once_for_all_of_a_photos_questions(model, questions, tmp_path, monkeypatch):
    tower, runs = type(model.hf_model.model.vision_tower), []
    asked = [each for each in questions if each.image == questions[0].image]
    shift = Shift(torch.randn(2, 16, generator=torch.Generator().manual_seed(0)), site="vision.resid_pre")
    with monkeypatch.context() as patch:
        patch.setattr(tower, "forward", lambda *a, forward=tower.forward, **k: runs.append(1) or forward(*a, **k))
        run(model, asked, Method("mine", shift), Method("other", -shift), controls=False, out=tmp_path)
    assert len(runs) == 2 < len(asked) * 2
    assert_as_generate(model, tmp_path, "other", asked, (-shift).hooks(), 10)


def test_a_cache_remembers_the_adapters_of_its_own_run(model):
    base = copy.deepcopy(model.hf_model)
    adapted = get_peft_model(base, LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    hooked = HookedLVLM(adapted, model.processor)
    with_it = hooked.run_with_cache(PROMPT)[1]
    with adapted.disable_adapter():
        without, made_with = hooked.run_with_cache(PROMPT)[1], mean_shift(with_it, with_it).model
    assert made_with.difference(hooked.id) is None
    assert mean_shift(without, without).model.difference(model.id) is None
    with pytest.raises(InputError, match="adapter"):
        mean_shift(with_it, without)
