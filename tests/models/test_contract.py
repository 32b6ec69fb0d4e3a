"""What every family must do, on any device: `pytest --device all` runs it on simulated ones."""

import copy
from dataclasses import replace

import oracle
import pytest
import torch
from conftest import picture
from oracle import close, random_shift
from PIL import Image
from transformer_lens import patching

from ictlens import HookedLVLM, InputError, noised_inputs
from ictlens.core.answers import Task
from ictlens.core.images import painted
from ictlens.engine.scene import Scene
from ictlens.engine.stepwise import Stepwise
from ictlens.models.geometry import as_seen

PROMPT = "Is there a cat in the image?"
PROMPTS = [PROMPT, "Is there a dog in the image? Please answer yes or no.", "Describe it.", PROMPT]


pytestmark = pytest.mark.usefixtures("no_grad")


def everything(name):
    return True


def leaves_sdpa(name):
    return name.endswith(("hook_pattern", "hook_attn_scores"))


def test_logits_and_activations_equal_the_cpus(family, cpu_family, photo):
    (logits, cache), (expected, wanted) = (
        each.run_with_cache(PROMPT, image=photo, names_filter=everything) for each in (family, cpu_family)
    )
    close(logits, expected)
    close(dict(cache), dict(wanted))


def test_logits_equal_the_bare_models(family, photo):
    family.image_memo.clear()  # another test may have shown it the photo in a batch
    for image in (photo, None):
        bare = family.hf_model(**oracle.inputs_for(family, PROMPT, image)).logits
        assert torch.equal(family(PROMPT, image=image), bare)
        assert torch.equal(
            family.run_with_cache(PROMPT, image=image, names_filter=lambda n: not leaves_sdpa(n))[0], bare
        )
        close(family.run_with_cache(PROMPT, image=image, names_filter=everything)[0], bare)


def test_every_hook_fires_once_and_an_edit_there_changes_the_output(family, photo):
    inputs = family.prepare(PROMPT, image=photo)
    plain = family(inputs)
    for name in family.names_to_cache(everything):  # test_vision.py has those of the tower
        calls = []

        def edit(activation, hook, calls=calls):
            calls.append(hook.name)
            factors = 0.5 + torch.rand(activation.shape, generator=torch.Generator().manual_seed(0))
            return activation * factors.to(activation.device)

        changed = family.run_with_hooks(inputs, fwd_hooks=[(name, edit)])
        assert calls == [name]
        assert (changed - plain).abs().max() > 1e-3, name
    assert torch.equal(family(inputs), plain)


def test_hooks_hold_what_their_names_say(family, photo):
    cfg = family.cfg
    logits, cache = family.run_with_cache(PROMPT, image=photo, names_filter=everything)
    n, group = logits.shape[1], cfg.n_heads // cfg.n_key_value_heads
    for layer, block in enumerate(family.parts.decoder.layers):
        at = {name: cache[name, layer] for name in ("q", "v", "z", "rot_q", "rot_k", "pattern", "result", "resid_pre")}
        assert at["z"].shape == at["q"].shape == (1, n, cfg.n_heads, cfg.d_head)
        assert at["v"].shape == cache["k", layer].shape == (1, n, cfg.n_key_value_heads, cfg.d_head)
        scores = torch.einsum("bqhd,bkhd->bhqk", at["rot_q"], at["rot_k"].repeat_interleave(group, 2))
        visible = cache["attn_scores", layer].isfinite()
        close(cache["attn_scores", layer][visible], scores[visible] * block.self_attn.scaling)
        close(torch.einsum("bhqk,bkhd->bqhd", at["pattern"], at["v"].repeat_interleave(group, 2)), at["z"])
        close(at["result"].sum(2) + family.blocks[layer].attn.b_O, block.self_attn.o_proj(at["z"].flatten(2)))
        close(cache["normalized", layer, "ln1"] * cache["scale", layer, "ln1"], at["resid_pre"])
        close(block.mlp.act_fn(cache["pre", layer]) * cache["pre_linear", layer], cache["post", layer])
        close(at["resid_pre"].cpu() + cache["attn_out", layer].cpu(), cache["resid_mid", layer])
        close(cache["resid_mid", layer] + cache["mlp_out", layer], cache["resid_post", layer])
    close(
        cache["hook_image_embed"][:, : family.cfg.d_model],
        cache["resid_pre", 0][family.image_token_mask(PROMPT, image=photo)],
    )
    close(cache["hook_unembed"], logits)


def test_patterns_equal_eager_attention(family, photo):
    eager = copy.deepcopy(family.hf_model)
    eager.set_attn_implementation("eager")
    inputs = oracle.inputs_for(family, PROMPT, photo)
    expected = eager(**inputs, output_attentions=True).attentions
    for model in (family, HookedLVLM(eager, family.processor)):
        _, cache = model.run_with_cache(inputs, names_filter=leaves_sdpa)
        close(cache.stack_activation("pattern"), torch.stack([each.cpu() for each in expected]))


@pytest.mark.parametrize("point", ["hook_z", "hook_result"])
def test_zeroing_a_head_equals_zeroing_its_columns(family, photo, point):
    def ablate(activation, hook):
        activation[:, :, 2] = 0

    cut, d_head = copy.deepcopy(family.hf_model), family.cfg.d_head
    cut.get_decoder().layers[1].self_attn.o_proj.weight[:, 2 * d_head : 3 * d_head] = 0
    found = family.run_with_hooks(PROMPT, image=photo, fwd_hooks=[(f"blocks.1.attn.{point}", ablate)])
    close(found, cut(**oracle.inputs_for(family, PROMPT, photo)).logits)


def test_an_edit_at_resid_mid_reaches_the_residual_stream(family, photo):
    def nudge(activation, hook):
        return activation + torch.linspace(-1, 1, activation.shape[-1], device=activation.device)

    mid, out = (
        family.run_with_hooks(PROMPT, image=photo, fwd_hooks=[(f"blocks.1.{name}", nudge)])
        for name in ("hook_resid_mid", "hook_attn_out")
    )
    close(mid, out)


def test_the_residual_decomposition_sums(family, photo):
    logits, cache = family.run_with_cache(PROMPT, image=photo)
    parts, labels = cache.decompose_resid(return_labels=True)
    close(parts.sum(0), cache["ln_final.hook_in"])
    assert "image_embed" in labels
    assert ("1_image_embed" in labels) == (family.cfg.family == "Qwen3-VL")  # deepstack
    attributions = cache.logit_attrs(parts, 7, incorrect_tokens=9)
    close(attributions.sum(0), logits[..., 7] - logits[..., 9])
    close(cache.accumulated_resid(apply_ln=True)[-1].cpu() @ family.W_U.cpu(), logits)
    close(cache.logit_lens().readout.values[-1], logits[:, -1])
    close(cache.stack_head_results().sum(0), cache.stack_activation("attn_out").sum(0))


def test_a_filtered_cache_refuses_to_leave_image_features_out(family, photo):
    _, cache = family.run_with_cache(PROMPT, image=photo, names_filter=lambda name: name.endswith(("_out", "_embed")))
    with pytest.raises(InputError, match="hook_resid_pre"):
        cache.decompose_resid()


def test_head_patching_between_a_clean_and_a_noised_image(family, photo):
    clean, noised = family.prepare(PROMPT, image=photo), noised_inputs(family, PROMPT, image=photo)
    _, cache = family.run_with_cache(clean)
    found = patching.get_act_patch_attn_head_out_all_pos(family, noised, cache, lambda logits: logits[0, -1, 7])
    columns = slice(family.cfg.d_head, 2 * family.cfg.d_head)

    def patch(_, args):
        args[0][..., columns] = cache["z", 2][:, :, 1]

    with family.parts.decoder.layers[2].self_attn.o_proj.register_forward_pre_hook(patch):
        close(found[2, 1], family.hf_model(**noised).logits[0, -1, 7])
    assert len(found.unique()) == found.numel()


def test_gradients_pass_through_hooks(family, photo):
    inputs = family.prepare(PROMPT, image=photo)
    with torch.enable_grad():
        _, cache = family.run_with_cache(inputs, names_filter=everything, return_type="loss", incl_bwd=True)
    family.zero_grad()
    for name in ("blocks.1.attn.hook_z", "blocks.1.hook_resid_mid", "blocks.0.ln2.hook_normalized"):
        direction = torch.nn.functional.normalize(cache[f"{name}_grad"].flatten(), dim=0).view_as(cache[name])
        up, down = (
            family.run_with_hooks(inputs, return_type="loss", fwd_hooks=[(name, lambda x, hook, d=step: x + d)])
            for step in (0.01 * direction, -0.01 * direction)
        )
        assert float(up - down) / 0.02 == pytest.approx(float(cache[f"{name}_grad"].norm()), rel=0.03)


@pytest.mark.parametrize(
    "images",
    [[picture(1), picture(2, (30, 70)), picture(3, (48, 48))], [picture(1), None, picture(2, (30, 70))]],
    ids=["mixed sizes", "one without"],
)
def test_a_batch_equals_single_runs(family, images):
    prompts = PROMPTS[:3]
    with family.hooks(random_shift(family, 0).hooks()):
        logits, cache = family.run_with_cache(prompts, image=images, pos_slice=-1)
        replies = family.generate(prompts, image=images, max_new_tokens=4)
        for row, (prompt, image) in enumerate(zip(prompts, images, strict=True)):
            single, alone = family.run_with_cache(prompt, image=image, pos_slice=-1)
            close(logits[row, -single.shape[1] :], single[0])
            close(cache["z", -1][row], alone["z", -1][0])
            assert replies[row] == family.generate(prompt, image=image, max_new_tokens=4)


def test_several_images_in_one_prompt(family):
    first, second = picture(1), picture(2)
    both, swapped = (family(PROMPT, image=pair)[0, -1] for pair in ([first, second], [second, first]))
    content = [{"type": "image"}, {"type": "image"}, {"type": "text", "text": PROMPT}]
    text = family.processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    inputs = family.processor(text=[text], images=[[first, second]], return_tensors="pt").to(family.cfg.device)
    close(both, family.hf_model(**inputs).logits[0, -1])
    assert not torch.allclose(both, swapped, atol=1e-4)


def test_tokens_with_an_image_equal_the_prompt(family, photo):
    close(family(family.to_tokens(PROMPT, image=photo), image=photo), family(PROMPT, image=photo))


def test_the_shared_prefix_equals_the_plain_loop(family, cpu_family, tmp_path):
    shifts = [None, random_shift(family, 1), random_shift(family, 2), random_shift(family, 3, "all")]
    path = family.shared_prefix()
    path.shelf.budget = replace(path.budget, tokens=150)  # several passes over one prefix
    for seed, size in ((1, (60, 44)), (2, (30, 70))):  # the second must inherit nothing from the first
        picture(seed, size).save(file := tmp_path / f"{seed}.png")
        scene = Scene(path, file, seed=0)
        answers = Stepwise()(scene, PROMPTS, shifts, Task(3, yes_no=True))
        z = scene.clean.read([path.suffix(prompt) for prompt in PROMPTS])
        for index, prompt in enumerate(PROMPTS):
            inputs = oracle.inputs_for(cpu_family, prompt, file)
            close(z[index], oracle.run(cpu_family, inputs)[1])
            for which, shift in enumerate(shifts):
                expected = oracle.margin(family, oracle.next_logits(cpu_family, inputs, shift=shift))
                assert answers[which, index].margin == pytest.approx(expected, abs=1e-4)
                assert oracle.greedy(cpu_family, inputs, 3, shift).startswith(answers[which, index].text)


@pytest.mark.parametrize("positions", ["last", "all"])
def test_steered_generation_is_the_same_with_and_without_the_kv_cache(family, cpu_family, photo, positions):
    shift = random_shift(family, 4, positions, scale=1)
    expected = oracle.greedy(cpu_family, oracle.inputs_for(cpu_family, PROMPT, photo), 8, shift)
    with family.hooks(shift.hooks()):
        for use_cache in (True, False):
            assert family.generate(PROMPT, image=photo, max_new_tokens=8, use_cache=use_cache) == expected
    assert family.generate(PROMPT, image=photo, max_new_tokens=8) != expected


def test_activations_of_generated_tokens_equal_a_pass_over_the_whole_text(family, photo):
    inputs = oracle.inputs_for(family, PROMPT, photo)
    _, cache = family.generate_with_cache(inputs, max_new_tokens=5, min_new_tokens=5, names_filter=everything)
    generated = cache.input_ids[0, inputs["input_ids"].shape[1] :].tolist()
    _, whole = family.run_with_cache(oracle.extended(inputs, generated), names_filter=everything)
    assert len(generated) == 4
    assert set(cache) == set(whole)
    for name in whole:
        close(cache[name], whole[name])


def test_box_noise_lands_on_the_box_in_the_models_own_pixels(family):
    box = (70, 20, 120, 55)
    image = painted(Image.new("RGB", (160, 100), (0, 0, 255)), [box], "red")
    clean, noised = family.prepare(PROMPT, image=image), noised_inputs(family, PROMPT, image=image, boxes=[box])
    views = [torch.tensor(list(view.tobytes())).view(-1, 3) for view in as_seen(family.prompter, clean)]
    red, _, blue = torch.cat(views).T
    to_views = family.prompter.family.to_views
    before, after = (to_views(inputs, family.processor.image_processor).cpu() for inputs in (clean, noised))
    changed = (before != after).any(1).flatten()
    assert (red > 200).sum() > 20
    assert changed[(red > 160) & (blue < 95)].all()
    assert not changed[(red < 95) | (blue > 160)].any()
    untouched = (clean["pixel_values"].cpu() == noised["pixel_values"].cpu()).float().mean()
    assert float(untouched) == pytest.approx(1 - float(changed.float().mean()))


def test_each_image_token_maps_to_the_pixels_that_change_it(family):
    if family.cfg.family == "Qwen-VL":  # every query reads every patch, so its grid is only nominal
        close(family.image_token_boxes(picture(0, (400, 200)))[5], torch.tensor([100.0, 50, 200, 100]), 0.02)
        return
    local = copy.deepcopy(family.hf_model)  # with the tower's attention cut, a token sees its own pixels only
    for name, weight in local.named_parameters():
        if "vis" in name and name.endswith(("out_proj.weight", "attn.proj.weight", "projection_layer.weight")):
            weight.zero_()
    model, image, box = HookedLVLM(local, family.processor), picture(5, (240, 150)), (135, 40, 165, 65)
    before, after = (
        model.run_with_cache(PROMPT, image=each, names_filter="hook_image_embed")[1]["hook_image_embed"]
        for each in (image, painted(image, [box], "white"))
    )
    changed, boxes = (before - after).abs().amax(1).cpu() > 1e-4, model.image_token_boxes(image)
    overlap = (boxes[:, 2:].minimum(torch.tensor(box[2:])) - boxes[:, :2].maximum(torch.tensor(box[:2]))).amin(1)
    assert 0 < (overlap > 3).sum() < len(boxes) / 2
    assert changed[overlap > 3].all()
    assert not changed[~(overlap > -24)].any()  # resampling reaches a few of the model's pixels further


def test_missing_token_types_are_refused(family, photo):
    inputs = oracle.inputs_for(family, PROMPT, photo)
    marks = [name for name in inputs if name.endswith("token_type_ids")]
    assert list(family.prompter.family.needs) == marks
    for name in marks:
        with pytest.raises(InputError, match=name):
            family({key: value for key, value in inputs.items() if key != name})
