"""`ictlens check` passes what is sound, and names the cause in models that are broken on purpose."""

import copy

import pytest
import tiny
import torch

from ictlens import HookedLVLM, check_model, sample_photos
from ictlens.engine.machine import Machine
from ictlens.tasks.pope import ask_about
from ictlens.tasks.yesno import PROMPTS
from ictlens.workflows.checking.trials import Failure, Trials

KNOWN = {"cat": "chelsea", "cup": "coffee", "motorcycle": "motorcycle_left", "flower": "flower"}


@pytest.fixture(scope="module")
def knowing():
    """A small model whose vocabulary projection is solved for the known answers."""
    model = tiny.build("llava")
    prompts = [ask_about(name) + PROMPTS["yes-no"] for name in KNOWN]
    with torch.no_grad():
        caches = [model.run_with_cache(prompts, image=sample_photos()[it].image, pos_slice=-1) for it in KNOWN.values()]
        hidden = torch.cat([model.ln_final(cache["ln_final.hook_in"])[:, 0] for _, cache in caches])
        for word, wanted in ((" Yes", torch.eye(4)), (" No", 1 - torch.eye(4))):
            model.W_U[:, model.to_single_token(word)] = hidden.pinverse() @ (20 * wanted.flatten())
    return model


@pytest.fixture
def spare(knowing):
    return copy.deepcopy(knowing)


def causes(model):
    checkup = check_model(model)
    assert not checkup.seconds
    return {each.name: each.detail for each in checkup.failures}


def test_a_sound_model_passes_and_gets_a_forecast(knowing, cli, tmp_path):
    printed = cli("check", "--model", tiny.save(knowing, tmp_path))
    assert printed.count("\nok ") == 6 and "16 of 16" in printed and "in all" in printed
    assert "captions:" in printed and "photos at a time" in printed


@torch.no_grad()
def test_every_family_passes_the_trials_that_need_no_knowledge(cpu_family):
    trials = Trials(cpu_family)
    assert all(trial() for trial in (trials.numbers, trials.hooks, trials.padding, trials.engines))


@torch.no_grad()
def test_a_nan_weight_is_named_and_ends_the_command_with_status_1(spare, cli, tmp_path):
    spare.parts.decoder.layers[1].mlp.up_proj.weight[3, 3] = torch.nan
    assert "layers.1.mlp.up_proj.weight holds NaN" in cli("check", "--model", tiny.save(spare, tmp_path), status=1)


@torch.no_grad()
def test_an_overflow_is_found_in_its_layer(spare):
    for name in ("up_proj", "down_proj"):
        spare.parts.decoder.layers[1].mlp.get_submodule(name).weight.mul_(1e3)
    cause = causes(HookedLVLM(spare.hf_model.half(), spare.processor))["numbers"]
    assert "overflows in float16, first seen at blocks.1." in cause and "bfloat16" in cause


@torch.no_grad()
def test_a_blind_model_and_one_that_cannot_say_yes_fail_the_known_answers(spare):
    spare.parts.core.multi_modal_projector.linear_2.weight.zero_()
    answers = [spare.to_single_token(word) for word in (" Yes", " No")]
    spare.W_U[:, [token not in answers for token in range(spare.cfg.d_vocab)]] = 0
    spare.W_U[:, answers[0]] = -spare.W_U[:, answers[1]]
    assert list(found := causes(spare)) == ["answers"] and "no answer depends on the photo" in found["answers"]
    with pytest.raises(Failure, match=r"neither yes nor no.*suspect the chat template"):
        Trials(mute := tiny.build("llava")).answers()
    prompt = "Is snow white? Please answer yes or no."
    hidden = mute.ln_final(mute.run_with_cache(prompt)[1]["ln_final.hook_in"])[0, -1]
    mute.W_U[:, answers[0]] = 4 * hidden / (hidden @ hidden)
    with pytest.raises(Failure, match="without an image it does answer, so suspect the image processor"):
        Trials(mute).answers()


def test_a_model_that_drops_its_mask_fails_on_padding(spare):
    spare.parts.core.register_forward_pre_hook(
        lambda _, args, given: (args, given | {"attention_mask": None}), with_kwargs=True
    )
    assert "attention mask is not kept" in causes(spare)["padding"]


def test_a_layer_that_does_more_than_add_fails_on_hooks(spare):
    layer = spare.parts.decoder.layers[1]
    forward = layer.forward
    layer.forward = lambda *args, **options: 1.1 * forward(*args, **options)
    assert "layer 1's output is not the sum of its parts" in causes(spare)["hooks"]


def test_a_model_whose_logits_the_shared_prefix_misses_fails_on_engines(spare, monkeypatch):
    logits = Machine.logits
    monkeypatch.setattr(Machine, "logits", lambda self, hidden: 1.1 * logits(self, hidden))
    assert "the shared prefix gives other logits" in causes(spare)["engines"]


@torch.no_grad()
def test_precision_is_judged_against_a_true_float32_run():
    model = tiny.build("llava")
    half = HookedLVLM(model.hf_model.bfloat16(), model.processor)
    assert "bfloat16 moves a yes/no margin by 0.0" in Trials(half).precision()
    half.W_U.mul_(1e5)
    wide = HookedLVLM(copy.deepcopy(half.hf_model).float(), half.processor)
    expected = float(wide.shared_prefix().vocabulary.margin(Trials(wide)._bare))
    with pytest.raises(Failure, match="in float32; load it in another dtype") as failed:
        Trials(half).precision()
    assert float(str(failed.value).partition(" and ")[2].split()[0]) == pytest.approx(expected, rel=0.01)
    assert {weight.dtype for weight in half.hf_model.parameters()} == {torch.bfloat16}
