"""SmolVLM-256M and DETR with their real weights: `pytest -m real`."""

import oracle
import pytest
import torch
from oracle import close

from ictlens import (
    ICT,
    HookedLVLM,
    InputError,
    ask,
    build_questions,
    causal_effects,
    evaluate,
    load_detector,
    sample_photos,
)
from ictlens.data.samples import demo_photos
from ictlens.engine.scene import Scene
from ictlens.engine.stepwise import Stepwise
from ictlens.tasks.yesno import Question

pytestmark = pytest.mark.real

FIT, TEST = demo_photos()
CAT = TEST[2].image


@pytest.fixture(scope="module")
def model():
    return HookedLVLM.from_pretrained("HuggingFaceTB/SmolVLM-256M-Instruct", device="cpu", tiling=False)


@pytest.fixture(scope="module")
def ict(model):
    return ICT.fit(model, FIT[2:], holdout=0, progress=False).at(alpha=1, top_k=32)


@torch.no_grad()
def test_logits_equal_the_bare_models(model):
    logits, cache = model.run_with_cache("Is there a cat in the image?", image=CAT)
    assert torch.equal(logits, model.hf_model(**oracle.inputs_for(model, "Is there a cat in the image?", CAT)).logits)
    assert cache["z", 16].shape == (1, logits.shape[1], 9, 64)
    assert "cat" in model.generate("What animal is this?", image=CAT, max_new_tokens=12).lower()


def test_the_shared_prefix_equals_the_plain_loop(model, ict):
    prompts = [f"Is there a {name} in the image? Please answer yes or no." for name in ("cat", "fire hydrant")]
    shifts = [None, ict.shift(), ict.shift(0.3, positions="all")]
    scene = Scene(model.shared_prefix(), CAT, seed=0)
    answers, z = (
        Stepwise()(scene, prompts, shifts, Question.task),
        scene.clean.read(list(map(scene.path.suffix, prompts))),
    )
    for (which, index), answer in answers.items():
        output, expected_z = oracle.run(model, oracle.inputs_for(model, prompts[index], CAT), shift=shifts[which])
        expected = oracle.margin(model, output.logits[0, -1])
        print(f"margin off by {abs(answer.margin - expected):.1e}")
        assert answer.margin == pytest.approx(expected, abs=2e-4)
        assert answer.text.startswith(oracle.text(model, [output.logits[0, -1].argmax()]))
        if which == 0:
            close(z[index], expected_z, 2e-4)
    assert [answers[0, index].text for index in (0, 1)] == ["Yes", "No"]


def test_alpha_zero_reproduces_plain_answer_for_answer(model, ict):
    answers = evaluate(model, build_questions(TEST), methods=[ict.at(alpha=0)], progress=False).answers
    assert answers["random", "ict"] == answers["random", "plain"]


def test_detr_finds_the_cup_where_it_is():
    (found,) = load_detector("facebook/detr-resnet-50").detect([FIT[1].image], [["cup", "zebra"]])
    assert list(found) == ["cup"]
    assert found["cup"][0] == pytest.approx(FIT[1].objects["cup"][0], abs=25)


def test_the_shipped_fit_finds_the_trees_that_the_model_denies_and_leaves_colours_alone(model):
    ict, photo = ICT.load("smolvlm-256m"), sample_photos()["china"].image
    prompt = "Is there a tree in the image? Please answer yes or no."
    answers = ask(model, prompt, image=photo, steering=ict)
    assert answers.plain.p_yes < 0.5 < answers.steered.p_yes
    with torch.no_grad(), model.hooks(ict.plus.hooks()):
        margin = oracle.margin(model, model(prompt, image=photo)[0, -1])
    assert torch.tensor(margin).sigmoid().item() == pytest.approx(answers.steered.p_yes, abs=1e-4)
    colour = ask(model, "Is the roof blue? Please answer yes or no.", image=photo, steering=ict)
    assert colour.plain.text == colour.steered.text and colour.plain.p_yes == pytest.approx(
        colour.steered.p_yes, abs=1e-4
    )


def test_attribution_patching_follows_true_patching(model):
    photo = sample_photos()["coffee"]
    estimate, exact = (
        causal_effects(model, "Is there a spoon?", image=photo.image, boxes=photo.objects["spoon"], exact=exact).effect
        for exact in (False, True)
    )
    assert torch.corrcoef(torch.stack([estimate.flatten(), exact.flatten()]))[0, 1] > 0.9


def test_the_shipped_fit_takes_its_checkpoint_in_half_precision_but_not_tiled(model):
    hooks, name = ICT.load("smolvlm-256m").hooks(), model.cfg.model_name
    half = HookedLVLM.from_pretrained(name, device="cpu", dtype="bfloat16", tiling=False)
    with torch.no_grad(), half.hooks(hooks):
        logits, _ = half.run_with_cache("Is it a cat?", image=CAT, names_filter=lambda name: "pattern" in name)
        assert torch.equal(logits, half("Is it a cat?", image=CAT))
    with pytest.raises(InputError, match="tiling=False"):
        HookedLVLM(model.hf_model, model.processor).run_with_hooks("Is it a cat?", image=CAT, fwd_hooks=hooks)
