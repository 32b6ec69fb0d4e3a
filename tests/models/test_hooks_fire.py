"""A hook acts where and when it was asked to, or there is an error."""

import copy
import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import oracle
import peft
import pytest
import tiny
import torch
from conftest import picture
from oracle import close, random_shift

from ictlens import HookedLVLM, InputError

PROMPT, Z = "Is there a cat?", "blocks.1.attn.hook_z"


@pytest.fixture
def model():
    return tiny.build("llava")


def zero(x, hook):
    return x * 0


def adapted(hf_model):
    config = peft.LoraConfig(target_modules=r".*language_model.*\.[qo]_proj", init_lora_weights=False)
    return peft.get_peft_model(hf_model, config)


@torch.no_grad()
@pytest.mark.parametrize("what", ["model", "layer", "wrapper"])
def test_hooks_act_on_a_compiled_model_that_has_run_and_it_is_compiled_again_after(model, what):
    shift, runs = random_shift(model, 0), []
    expected = oracle.run(model, oracle.inputs_for(model, PROMPT, None), shift=shift)[0].logits

    def backend(graph, _):
        return lambda *arguments: runs.append(1) or graph(*arguments)

    torch.compiler.reset()
    if what == "wrapper":
        model = HookedLVLM(torch.compile(model.hf_model, backend=backend), model.processor)
    else:
        (model.hf_model if what == "model" else model.parts.decoder.layers[1]).compile(backend=backend)
    plain = model(PROMPT)
    once = len(runs)
    close(model.run_with_hooks(PROMPT, fwd_hooks=shift.hooks()), expected)
    assert torch.equal(model(PROMPT), plain)
    assert len(runs) == 2 * once > 0


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", [Z, "blocks.1.attn.hook_pattern", "blocks.1.hook_resid_mid"])
def test_gradient_checkpointing_leaves_a_hooked_runs_gradients_as_they_are(model, photo, name, reentrant):
    def gradient():
        model.zero_grad()
        hooks = [(name, lambda x, hook: x * 3)]
        model.run_with_hooks(PROMPT, image=photo, fwd_hooks=hooks, return_type="loss").backward()
        return model.hf_model.get_input_embeddings().weight.grad.clone()

    expected = gradient()
    model.hf_model.train().activation_checkpointing_enable({"use_reentrant": reentrant})
    close(gradient(), expected)
    assert all(layer.gradient_checkpointing for layer in model.parts.decoder.layers)


@pytest.mark.parametrize(
    "name", [Z, "blocks.1.attn.hook_pattern", "blocks.1.ln1.hook_scale", "blocks.1.attn.hook_result"]
)
def test_hooks_added_between_a_checkpointed_pass_and_its_backward_pass_do_not_act_on_it(model, name):
    weight = model.hf_model.get_input_embeddings().weight
    (expected,) = torch.autograd.grad(model(PROMPT, return_type="loss"), weight)
    model.hf_model.train().activation_checkpointing_enable()
    loss = model(PROMPT, return_type="loss")
    with model.hooks([(name, lambda x, hook: x * 3)]):
        close(torch.autograd.grad(loss, weight)[0], expected)


def test_each_thread_gets_its_own_scopes_hooks(model, photo):
    shifts, inputs = [None, random_shift(model, 0), random_shift(model, 1)], oracle.inputs_for(model, PROMPT, photo)
    expected = [oracle.run(model, inputs, shift=shift)[0].logits for shift in shifts]
    together = threading.Barrier(3, timeout=60)

    @torch.no_grad()
    def work(shift):
        with model.hooks(shift.hooks() if shift else []):
            together.wait()
            model.reset_hooks() if shift is None else None
            together.wait()
            found = model(PROMPT, image=photo), model.hf_model(**inputs).logits, len(model.list_hooks())
            together.wait()
        return found

    with ThreadPoolExecutor(3) as pool:
        for (wrapped, bare, count), logits, shift in zip(pool.map(work, shifts), expected, shifts, strict=True):
            close(wrapped, logits)
            close(bare, logits)
            assert count == (3 if shift else 0)
    assert not model.run.points


def test_add_hook_acts_in_every_thread(model):
    expected = model.run_with_hooks(PROMPT, fwd_hooks=[(Z, zero)])
    model.add_hook(Z, zero)
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(model, PROMPT).result(), expected)
    model.reset_hooks()


@torch.no_grad()
@pytest.mark.parametrize("name", [Z, "blocks.1.attn.hook_pattern", "blocks.1.ln1.hook_normalized"])
def test_ctrl_c_anywhere_in_add_hook_leaves_nothing_that_acts(model, name):
    def double(x, hook):
        return 2 * x

    inputs = model.prepare("?")
    plain, doubled = model(inputs), model.run_with_hooks(inputs, fwd_hooks=[(name, double)])
    for stop in itertools.count():
        events = itertools.count()

        def interrupt(frame, event, _, events=events, stop=stop):
            inside = frame.f_code.co_filename.endswith(("points.py", "taps.py", "attention.py"))
            if inside and event in ("call", "return", "c_return") and next(events) == stop:
                raise KeyboardInterrupt

        try:
            sys.setprofile(interrupt)
            model.add_hook(name, double)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
            model.reset_hooks()
        assert torch.equal(model(inputs), plain), stop
        assert torch.equal(model.run_with_hooks(inputs, fwd_hooks=[(name, double)]), doubled), stop
    assert stop > 5


@pytest.mark.parametrize("wrap", [lambda hf_model: hf_model, adapted], ids=["plain", "peft"])
def test_a_hook_that_did_not_fire_is_an_error(model, wrap):
    model = HookedLVLM(wrap(model.hf_model), model.processor)
    model.parts.decoder.layers[1].mlp.forward = lambda x: x  # as a fused kernel would, it calls no submodule
    with model.hooks([("blocks.1.mlp.hook_post", zero)]):
        for work in (
            model,
            model.generate,
            partial(model, return_type=None),
            lambda prompt: model.hf_model(**model.prepare(prompt)),
        ):
            with pytest.raises(InputError, match=r"blocks\.1\.mlp\.hook_post did not fire"):
                work(PROMPT)


def test_a_hook_may_add_hooks_to_points_that_the_pass_has_left_behind(model):
    def add(x, hook):
        model.add_hook("hook_embed", zero)

    plain = model(PROMPT)
    assert torch.equal(model.run_with_hooks(PROMPT, fwd_hooks=[(Z, add)]), plain)
    model.reset_hooks()


@torch.no_grad()
def test_a_hook_follows_a_module_that_an_adapter_has_replaced(model):
    model.add_hook(Z, zero)
    adapted(model.hf_model)
    assert not model.run_with_cache(PROMPT)[1]["attn_out", 1].any()
    model.reset_hooks()


def test_two_wrappers_leave_the_model_as_it_was_in_whatever_order_they_let_go(model):
    second, before = HookedLVLM(model.hf_model, model.processor), set(vars(model.hf_model))
    for each in (model, second):
        each.add_hook(Z, zero)
    for each in (model, second):
        each.reset_hooks()
    assert set(vars(model.hf_model)) == before
    assert (twin := copy.deepcopy(model.hf_model)).generate.__self__ is twin


@torch.no_grad()
def test_zeroing_hook_image_embed_blinds_every_family(family):
    hooks, photos = [("hook_image_embed", zero)], (picture(0), picture(1))
    assert torch.equal(*(family.run_with_hooks(PROMPT, image=each, fwd_hooks=hooks) for each in photos))
    logits, cache = family.run_with_cache(PROMPT, image=photos[0])
    patch = [("hook_image_embed", lambda x, hook: cache["hook_image_embed"])]
    assert torch.equal(family.run_with_hooks(PROMPT, image=photos[1], fwd_hooks=patch), logits)


@torch.no_grad()
def test_hook_image_embed_holds_qwen3s_deepstack_features_beside_the_main_ones(photo):
    model = tiny.build("qwen3_vl")
    inputs = model.prepare(PROMPT, image=photo)
    own = model.hf_model.model.get_image_features(inputs["pixel_values"], inputs["image_grid_thw"], return_dict=True)
    levels = [torch.cat(list(level)).view(-1, 32) for level in (own.pooler_output, *own.deepstack_features)]
    assert torch.equal(model.run_with_cache(inputs)[1]["hook_image_embed"], torch.cat(levels, 1))


@torch.no_grad()
@pytest.mark.parametrize("kind", ["qwen2_vl", "qwen3_vl"])
def test_hook_image_embed_covers_video(kind):
    model = tiny.build(kind)
    text = model.tokenizer(f"<|vision_start|>{'<|video_pad|>' * 4}<|vision_end|>{PROMPT}", return_tensors="pt")
    marks = {"mm_token_type_ids": 2 * (text["input_ids"] == model.tokenizer.video_token_id)}
    frames = torch.randn(2, 16, 96, generator=torch.Generator().manual_seed(0))
    videos = [{**text, **marks, "pixel_values_videos": f, "video_grid_thw": torch.tensor([[1, 4, 4]])} for f in frames]
    assert not torch.equal(*map(model, videos))
    assert torch.equal(*(model.run_with_hooks(each, fwd_hooks=[("hook_image_embed", zero)]) for each in videos))


@torch.no_grad()
@pytest.mark.parametrize("options", [{}, {"use_cache": False}, {"prefill_chunk_size": 1}], ids=str)
def test_zeroing_hook_image_embed_blinds_generation(model, options):
    options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True, **options}
    with model.hooks([("hook_image_embed", zero)]):
        runs = [model.generate(PROMPT, image=picture(seed), **options) for seed in (0, 1)]
    assert torch.equal(*(torch.cat(run.logits) for run in runs))
