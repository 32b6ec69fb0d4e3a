"""The wrapper's own behaviour, and the mistakes that it must not let pass."""

import copy

import numpy as np
import oracle
import pytest
import tiny
import torch
import transformers
from conftest import picture
from oracle import close, random_shift

from ictlens import HookedLVLM, InputError, mean_shift
from ictlens.analysis.activations import as_rows

SHORT, LONG = "Is there a cat?", "Is there a dog in the image? Please answer yes or no."
Z = "blocks.1.attn.hook_z"


@pytest.fixture
def model():
    with torch.no_grad():
        yield tiny.build("idefics3", tiling=False)


def padded(model, photo, side):
    texts = [model.prompter.chat(prompt, 1) for prompt in (SHORT, LONG)]
    options = {"padding": True, "padding_side": side, "do_image_splitting": False, "return_tensors": "pt"}
    return model.processor(text=texts, images=[[photo]] * 2, **options)


def torch_hooks(model):
    return sum(len(module._forward_hooks) + len(module._forward_pre_hooks) for module in model.hf_model.modules())


@pytest.mark.parametrize("side", ["left", "right"])
def test_the_last_token_is_the_last_real_one(model, photo, side):
    batch = padded(model, photo, side)
    assert torch.equal(model(batch), model.hf_model(**batch).logits)
    with model.hooks(random_shift(model, 0).hooks()):
        _, alone = model.run_with_cache(SHORT, image=photo)
        for pos_slice, kept in ((-1, [-1]), ((-3, None), [-3, -2, -1]), ([-2], [-2])):
            close(model.run_with_cache(batch, pos_slice=pos_slice)[1]["z", -1][0], alone["z", -1][0, kept])
        _, whole = model.run_with_cache(batch)
        close(as_rows(whole)[0], as_rows(alone)[0])
        close(as_rows(whole.apply_slice_to_batch_dim(0)), as_rows(alone))
        assert model.generate(batch, max_new_tokens=4)[0] == model.generate(SHORT, image=photo, max_new_tokens=4)


def test_a_slice_from_both_ends_of_a_right_padded_batch_is_refused(model, photo):
    with pytest.raises(InputError, match="both ends"):
        model.run_with_cache(padded(model, photo, "right"), pos_slice=(1, -1))


def test_a_sliced_cache_holds_no_more_than_its_slice(model, photo):
    z = model.run_with_cache(LONG, image=photo, pos_slice=-1, names_filter=Z, device="cpu")[1][Z]
    assert z.untyped_storage().nbytes() == z.nbytes == model.cfg.d_model * 4


def test_an_edit_in_place_does_not_rewrite_what_was_cached_before_it(model, photo):
    _, plain = model.run_with_cache(SHORT, image=photo)
    with model.hooks([("blocks.1.hook_resid_pre", lambda x, hook: x.zero_())]):
        _, cache = model.run_with_cache(SHORT, image=photo)
    assert torch.equal(cache["resid_post", 0], plain["resid_post", 0])
    assert not cache["resid_pre", 1].any()


def test_tokens_and_pixels_must_come_together(model, photo):
    inputs = model.prepare(SHORT, image=photo)
    with pytest.raises(InputError, match="no pixels"):
        model(inputs["input_ids"])
    with pytest.raises(InputError, match="no image tokens"):
        model({**model.prepare(SHORT), "pixel_values": inputs["pixel_values"]})
    with pytest.raises(InputError, match="room for 16"):
        model(inputs["input_ids"], image=[[photo, photo]])


@pytest.mark.parametrize(
    ("prompts", "image", "cause"),
    [
        ([SHORT, LONG], [picture(0)] * 3, "3 images for 2 prompts"),
        ("<image> What is it?", picture(0), "chat template adds"),
        ([], None, "empty"),
        (7, None, "not a int"),
        ("cat " * 2000, None, "tokens is over"),
        ("cat " * 1_000_000, None, "characters is over"),
        (SHORT, "absent.jpg", "does not exist"),
    ],
    ids=range(7),
)
def test_bad_prompts_name_their_cause(model, prompts, image, cause):
    with pytest.raises(InputError, match=cause):
        model(prompts, image=image)


def test_an_image_may_be_a_path_an_array_or_a_tensor(model, photo, tmp_path):
    photo.save(tmp_path / "a.png")
    tensor = torch.tensor(np.asarray(photo)).permute(2, 0, 1) / 255
    for image in (tmp_path / "a.png", str(tmp_path / "a.png"), np.asarray(photo), tensor):
        assert torch.equal(model(SHORT, image=image), model(SHORT, image=photo))


@pytest.mark.parametrize("wanted", ["blocks.9.attn.hook_z", "z", lambda name: False])
def test_a_name_or_filter_that_matches_nothing_is_refused(model, wanted):
    for attempt in (
        lambda: model.run_with_cache(SHORT, names_filter=wanted),
        lambda: model.run_with_hooks(SHORT, fwd_hooks=[(Z, lambda z, hook: z), (wanted, lambda z, hook: z)]),
        lambda: model.add_caching_hooks(wanted),
    ):
        with pytest.raises(InputError, match="no hook point"):
            attempt()
    assert not model.list_hooks()


def test_transformerlens_4_names_are_accepted(model):
    _, cache = model.run_with_cache(SHORT, names_filter=["blocks.1.attn.o.hook_in", "blocks.0.hook_out"])
    assert cache["blocks.1.attn.o.hook_in"] is cache["z", 1]
    assert cache["blocks.0.hook_out"] is cache["resid_post", 0]
    assert len(model.run_with_cache(SHORT, names_filter=lambda name: name.endswith("mlp.hook_out"))[1]) == 3
    with pytest.raises(KeyError, match="names_filter"):
        cache["pattern", 0]


@pytest.mark.parametrize("bad", [lambda z, hook: z[:, -1], lambda z, hook: z.sum(2, keepdim=True), lambda z, hook: 0])
def test_a_hook_that_returns_another_shape_is_refused(model, bad):
    with pytest.raises(InputError, match=f"a hook on {Z} returned"):
        model.run_with_hooks(SHORT, fwd_hooks=[(Z, bad)])


@pytest.mark.parametrize("failure", [RuntimeError, KeyboardInterrupt])
def test_no_hook_is_left_behind_after_an_exception(model, photo, failure):
    def fail(activation, hook):
        raise failure

    plain, before = model(SHORT, image=photo), torch_hooks(model)
    with pytest.raises(failure), model.hooks([(lambda name: True, lambda x, hook: x * 2), (Z, fail)]):
        model.generate(SHORT, image=photo)
    assert torch_hooks(model) == before
    assert model.parts.decoder.layers[0].self_attn.config is model.parts.decoder.config
    assert torch.equal(model(SHORT, image=photo), plain)


def test_a_scope_removes_only_its_own_hooks(model):
    plain = model(SHORT)
    with model.hooks(random_shift(model, 0).hooks()):
        steered = model(SHORT)
        model.run_with_cache(SHORT)
        assert torch.equal(model(SHORT), steered)
        assert torch.equal(model.hf_model(**model.prepare(SHORT)).logits, steered)
    assert not torch.equal(steered, plain)


def test_wrapping_twice_gives_two_independent_wrappers(model):
    second, plain, shift = HookedLVLM(model.hf_model, model.processor), model(SHORT), random_shift(model, 0)
    once = model.run_with_hooks(SHORT, fwd_hooks=shift.hooks())
    with model.hooks(shift.hooks()):
        assert torch.equal(second(SHORT), plain)
        assert torch.equal(second.run_with_hooks(SHORT, fwd_hooks=shift.hooks()), once)
    with pytest.raises(InputError, match="already a HookedLVLM"):
        HookedLVLM(model, model.processor)


def test_a_deep_copy_has_its_own_weights_and_working_hooks(model):
    twin, hooks = copy.deepcopy(model), random_shift(model, 0).hooks()
    assert torch.equal(twin.run_with_hooks(SHORT, fwd_hooks=hooks), model.run_with_hooks(SHORT, fwd_hooks=hooks))
    twin.W_U.zero_()
    assert model(SHORT).any() and not twin(SHORT).any()


def test_to_and_parameters_reach_the_model(model, photo):
    assert list(map(id, model.parameters())) == list(map(id, model.hf_model.parameters()))
    assert not any(hasattr(module, "name") for module in model.hf_model.modules())
    assert model.to(torch.float64) is model
    assert model.cfg.dtype == model(SHORT, image=photo).dtype == torch.float64


def test_an_edit_of_one_heads_pattern_leaves_every_bit_of_the_other_heads(model):
    plain, halved = model.run_with_cache(SHORT)[1][Z], torch.tensor([0.5, 1, 1, 1]).view(4, 1, 1)
    with model.hooks([("blocks.1.attn.hook_pattern", lambda pattern, hook: pattern * halved)]):
        edited = model.run_with_cache(SHORT)[1][Z]
    close(edited[:, :, 0], plain[:, :, 0] / 2)
    assert torch.equal(edited[:, :, 1:], plain[:, :, 1:])


@pytest.mark.parametrize(("stop", "expected"), [(0, ("resid_pre", 0)), (-1, ("resid_pre", 2)), (3, ("resid_post", 2))])
def test_stop_at_layer_returns_the_residual_stream_and_runs_no_further(model, photo, stop, expected):
    _, whole = model.run_with_cache(SHORT, image=photo)
    residual, cache = model.run_with_cache(SHORT, image=photo, stop_at_layer=stop)
    assert torch.equal(residual, whole[expected])
    assert sum(name.endswith("hook_z") for name in cache) == {0: 0, -1: 2, 3: 3}[stop]


def test_the_loss_is_transformers_own_over_text_tokens(model, photo):
    inputs = model.prepare(LONG, image=photo)
    labels = inputs["input_ids"].masked_fill(model.image_token_mask(inputs), -100)
    close(model(inputs, return_type="loss"), model.hf_model(**inputs, labels=labels).loss)
    assert model(inputs, return_type=None) is None


def test_gradients_reach_hooks_on_frozen_weights(model):
    with torch.enable_grad():
        options = {"names_filter": Z, "return_type": "loss", "incl_bwd": True}
        expected = model.run_with_cache(SHORT, **options)[1][f"{Z}_grad"]
        close(model.requires_grad_(False).run_with_cache(SHORT, **options)[1][f"{Z}_grad"], expected)


def test_tokens_and_weights(model, photo):
    pieces = model.to_str_tokens(SHORT, image=photo)
    assert pieces.count("<image>") == 16
    assert "".join(pieces) == model.to_string(model.to_tokens(SHORT, image=photo)[0])
    assert model.to_string(model.to_single_token(" cat")) == " cat"
    with pytest.raises(InputError, match="not one token"):
        model.to_single_token("cat dog")
    assert model.W_O.shape == (3, 4, 8, 32)
    logits, cache = model.run_with_cache(SHORT, remove_batch_dim=True)
    close(torch.einsum("phd,hdm->pm", cache["z", 1], model.W_O[1]), cache["attn_out", 1])
    close(model.ln_final(cache["resid_post", -1]) @ model.W_U + model.b_U, logits[0])


def test_tiling_follows_the_checkpoint_unless_turned_off(photo):
    counts = [
        int(tiny.build("idefics3", tiling=choice).image_token_mask("", image=photo).sum()) for choice in (None, False)
    ]
    assert counts == [5 * 16, 16]
    assert tiny.build("internvl", tiling=False).image_token_mask("", image=picture(0, (80, 40))).sum() == 16
    with pytest.raises(InputError, match="always tiles"):
        tiny.build("llava_next", tiling=False)


def test_llava_crops_or_pads():
    wide = picture(0, (200, 100))
    cropped, padded_ = (tiny.build("llava", pad=pad).image_token_boxes(wide) for pad in (None, True))
    close(cropped[[0, -1]], torch.tensor([[50.0, 0, 75, 25], [125, 75, 150, 100]]), 1)
    assert padded_[:4, 3].nan_to_num().max() < 1  # the top row is padding
    close(padded_[4], torch.tensor([0.0, 0, 50, 50]), 1)


def test_a_shift_from_caches_is_refused_by_another_model(model, photo):
    caches = [model.run_with_cache(SHORT, image=image)[1] for image in (photo, picture(1))]
    shift = mean_shift(*caches)
    close(shift.vectors[1], (caches[0]["z", 1] - caches[1]["z", 1])[0, -1])
    with pytest.raises(InputError, match="another model"):
        tiny.build("idefics3", seed=1).run_with_hooks(SHORT, fwd_hooks=shift.hooks())
    rounded = HookedLVLM(copy.deepcopy(model.hf_model).bfloat16(), model.processor, tiling=model.prompter.tiling)
    assert rounded.run_with_hooks(SHORT, fwd_hooks=shift.hooks()).dtype == torch.bfloat16


def test_a_text_only_model_is_refused(model, tmp_path):
    text_only = transformers.LlamaForCausalLM(model.parts.decoder.config)
    text_only.save_pretrained(tmp_path)
    for attempt in (lambda: HookedLVLM(text_only, model.processor), lambda: HookedLVLM.from_pretrained(tmp_path)):
        with pytest.raises(InputError, match="not a vision-language model"):
            attempt()


@pytest.mark.parametrize(
    ("text", "changes", "cause"),
    [("granite", {"residual_multiplier": 0.5}, "self-check"), ("phi3", {}, "usual layout")],
)
def test_an_unlisted_model_that_works_otherwise_is_refused_with_a_pointer(text, changes, cause):
    with pytest.raises(InputError, match=f"{cause}.*adding-a-family"):
        HookedLVLM(*tiny.randomise(*tiny.llava("vipllava", text, **changes)))


def test_a_checkpoint_loads_in_float32_on_a_cpu_and_must_be_whole(model, photo, tmp_path):
    folder = tiny.save(model.to(torch.bfloat16), tmp_path)
    loaded = HookedLVLM.from_pretrained(folder, device="cpu", tiling=False)
    assert loaded.cfg.dtype == torch.float32
    inputs = oracle.inputs_for(loaded, SHORT, photo)
    close(loaded(SHORT, image=photo), model.float().hf_model(**inputs).logits, 0.02)
    weights = {name: value for name, value in model.hf_model.state_dict().items() if "layers.1.mlp" not in name}
    model.hf_model.save_pretrained(folder, state_dict=weights)
    with pytest.raises(InputError, match="lacks"):
        HookedLVLM.from_pretrained(folder)
