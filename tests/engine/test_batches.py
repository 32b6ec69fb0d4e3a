"""Many photos at once, as on a GPU, against the bare model and against one photo at a time."""

import threading
from dataclasses import replace

import oracle
import pytest
import tiny
import torch
from conftest import picture
from oracle import close, random_shift

from ictlens import ICT, InputError, Stepwise, collect, evaluate
from ictlens.core.answers import Task
from ictlens.core.workers import Ahead
from ictlens.engine.decoder import Request
from ictlens.engine.direct import direct_layers
from ictlens.engine.reading import read
from ictlens.engine.scene import Scene, prepared
from ictlens.engine.tree import TokenTree
from ictlens.models.budget import Budget
from ictlens.models.kernels import fast_kernels
from ictlens.models.windows import windows_together

PROMPTS = ["Is there a cat in the image?", "What is it?", "Is there a dog in the image? Please answer yes or no."]
PICTURES = [picture(seed, size) for seed, size in enumerate([(60, 44), (40, 56), (48, 48), (30, 70)])]


def scenes(path):
    return prepared(path, lambda image: Scene(path, image, seed=0), PICTURES)


def batching(model, **limits):
    path = model.shared_prefix()
    path.shelf.budget = replace(path.budget, on_cpu=False, **{"tokens": 4096} | limits)
    return path


@pytest.fixture
def batches(monkeypatch):
    """The lengths of the prefixes in each batch that is prefilled."""
    seen, prefill = [], TokenTree.prefill

    def noting(tree, lane, prefixes, shift=None):
        seen.append([each.length for each in prefixes])
        prefill(tree, lane, prefixes, shift)

    monkeypatch.setattr(TokenTree, "prefill", noting)
    return seen


@torch.no_grad()
def test_photos_read_together_give_the_bare_models_numbers(family, batches):
    family.image_memo.clear()
    path, shifts = batching(family), [None, random_shift(family, 1), random_shift(family, 2, "all")]
    names = [f"blocks.{layer}.attn.hook_z" for layer in range(family.cfg.n_layers)] + ["blocks.1.attn.hook_pattern"]
    shown = [(scene, PROMPTS[at % 2 : 1 + at]) for at, scene in enumerate(scenes(path))]
    found = read([(scene.clean, list(map(path.suffix, prompts)), shifts) for scene, prompts in shown], keep=names)
    assert max(map(len, batches)) > 1 or family.cfg.family == "Gemma 3"
    for (scene, prompts), reading in zip(shown, found, strict=True):
        inputs = oracle.inputs_for(family, prompts[-1], scene.image)
        for which, shift in enumerate(shifts):
            row, (output, z) = (1 + which) * len(prompts) - 1, oracle.run(family, inputs, shift=shift)
            close(torch.stack(reading.kept[:-1], 1)[row], z)
            assert reading.margins[row].item() == pytest.approx(oracle.margin(family, output.logits[0, -1]), abs=1e-4)
        pattern = family.run_with_cache(inputs, names_filter=names[-1])[1][names[-1]]
        close(reading.kept[-1][len(prompts) - 1], pattern[0, :, -1, : scene.clean.length])


@pytest.mark.parametrize("limits", [{}, {"tokens": 8, "rows": 1}, {"slots": 250}, {"slots": 1, "pixels": 1}])
def test_replies_do_not_depend_on_the_memory_or_on_what_was_asked_before(model, limits):
    def replies(path):
        shown, shifts, found = scenes(path), [None, random_shift(model, 0, scale=3)], []
        for order in ([2, 0], [0, 1, 2, 3], [3, 1, 1]):
            requests = [Request(shown[at], PROMPTS[: 1 + at % 3], shifts) for at in order]
            found += Stepwise(sample_seed=order[0] or None).together(requests, Task(5))
            held = sum(tree.store.lanes * tree.store.room for tree in path.shelf._trees)
            assert held <= path.budget.slots or len(path.shelf._trees) == 1
        return [{key: answer.text for key, answer in each.items()} for each in found]

    assert replies(batching(model, **limits)) == replies(model.shared_prefix())


def test_a_prefix_runs_once_however_often_and_in_whatever_company_it_is_asked(model, batches):
    path = batching(model)
    asked = [(scene.clean, [path.suffix(PROMPTS[0])]) for scene in scenes(path)]
    first = read(asked)
    close([each.margins for each in read(asked[::-2])], [each.margins for each in first[::-2]])
    assert list(map(len, batches)) == [4]


def test_a_scene_can_be_prepared_in_another_way(model):
    path, padding = model.shared_prefix(), type(model)(model.hf_model, model.processor, pad=True)
    asked = [(Scene(each, PICTURES[3], seed=0).clean, [path.suffix("?")]) for each in (path, path.preparing(pad=True))]
    for reading, bare in zip(read(asked), (model, padding), strict=True):
        expected = oracle.margin(model, bare("?", image=PICTURES[3])[0, -1].detach())
        assert reading.margins.item() == pytest.approx(expected, abs=1e-4)


def test_whole_jobs_give_in_pools_what_they_give_photo_by_photo(model, ict, photos, questions, monkeypatch, batches):
    def jobs():
        fit = ICT.fit(model, photos[:6], progress=False)
        results = evaluate(model, questions, methods=["ict", "ict-plus", "vcd"], steering=ict, progress=False)
        return fit, results, collect(model, questions, ["blocks.1.attn.hook_z", "vision.hook_embed"], progress=False)

    alone = jobs()
    assert set(map(len, batches)) == {1}
    now = Budget.now
    monkeypatch.setattr(Budget, "now", lambda *args, **more: replace(now(*args, **more), on_cpu=False, slots=1500))
    fit, results, collected = jobs()
    assert max(map(len, batches)) > 4
    close(fit.shift(1, top_k=4).vectors, alone[0].shift(1, top_k=4).vectors)
    close(fit.plus.shift.vectors, alone[0].plus.shift.vectors, 1e-3)
    assert fit.tuning.yes_bias == pytest.approx(alone[0].tuning.yes_bias, abs=1e-3)
    assert results.answers == alone[1].answers
    close(dict(collected), dict(alone[2]))


def test_threads_work_ahead_within_bounds_and_raise_in_order():
    started, main = [], threading.current_thread()

    def work(number):
        started.append(number)
        if number == 7:
            raise InputError("seven")
        return number, threading.current_thread() is main

    with Ahead(work, range(100), threads=2, nbytes=lambda _: 2**40) as results:
        assert [next(results) for _ in range(7)] == [(number, False) for number in range(7)]
        with pytest.raises(InputError, match="seven"):
            next(results)
    assert max(started) <= 8


def test_generated_tokens_run_directly_unless_a_layer_is_of_another_kind(cpu_family):
    other = cpu_family.parts.decoder.config.model_type in ("gemma3_text", "qwen3_vl_text")
    assert (direct_layers(cpu_family.parts) is None) == other


@pytest.mark.parametrize("part", ["", "input_layernorm", "self_attn.v_proj", "mlp", "mlp.act_fn"])
def test_a_torch_hook_acts_on_generated_tokens_whenever_it_was_added(model, part):
    scene = Scene(model.shared_prefix(), PICTURES[0], seed=0)

    def reply():
        return Stepwise()(scene, PROMPTS[1:2], [None], Task(8))[0, 0].text

    def negate_steps(module, args, output):
        return -output if output.shape[1] == 1 else output

    before = reply()
    with model.parts.decoder.layers[1].get_submodule(part).register_forward_hook(negate_steps):
        assert reply() == model.generate(PROMPTS[1], image=scene.image, max_new_tokens=8) != before


@torch.no_grad()
@pytest.mark.parametrize("largest", [16, 256], ids=["windows", "whole photos too"])
def test_qwens_windows_attend_in_one_call_as_they_do_one_by_one(monkeypatch, largest):
    qwen, calls, attend = tiny.build("qwen2_5_vl"), [], torch.nn.functional.scaled_dot_product_attention
    inputs, tower = qwen.prepare(PROMPTS, image=PICTURES[:3]), qwen.parts.core.visual
    expected = tower(inputs["pixel_values"], inputs["image_grid_thw"]).pooler_output
    monkeypatch.setattr("ictlens.models.windows._LARGEST", largest)
    monkeypatch.setattr(
        torch.nn.functional, attend.__name__, lambda *args, **more: calls.append(1) or attend(*args, **more)
    )
    with windows_together(tower.modules()):
        close(tower(inputs["pixel_values"], inputs["image_grid_thw"]).pooler_output, expected, 1e-5)
    assert len(calls) == (1 + 3 if largest == 16 else 2)
    assert not any("forward" in vars(module) for module in tower.modules())


def test_on_cuda_a_pass_has_no_cudnn_attention_and_no_tf32_and_both_come_back():
    def switches():
        return torch.backends.cuda.cudnn_sdp_enabled(), torch.backends.cudnn.conv.fp32_precision

    before = switches()
    with fast_kernels(torch.device("cuda"), torch.float32):
        assert switches() == (False, "ieee")
    assert switches() == before


def test_features_from_a_batch_of_photos_serve_the_engine_again_and_no_ordinary_run(model):
    def ask():
        path = batching(model)
        read([(scene.clean, [path.suffix(PROMPTS[0])]) for scene in scenes(path)])
        return len(model.image_memo)

    model.image_memo.clear()
    assert ask() == ask() == len(PICTURES)
    model(PROMPTS[0], image=PICTURES[0])
    assert len(model.image_memo) == len(PICTURES) + 1
