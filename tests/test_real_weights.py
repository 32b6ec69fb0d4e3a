"""SmolVLM-256M and DETR with their real weights: `pytest -m real`."""

import loops
import oracle
import pytest
import torch
from oracle import close

from ictlens import (
    ICT,
    HookedLVLM,
    InputError,
    ablate,
    ask,
    build_questions,
    causal_effects,
    evaluate,
    knockout,
    load_detector,
    log_prob,
    logit_diff,
    noised_inputs,
    patch,
    path_patch,
    sample_photos,
)
from ictlens.data.samples import demo_photos
from ictlens.engine.scene import Scene
from ictlens.engine.stepwise import Stepwise
from ictlens.methods.registry import find
from ictlens.models.geometry import covered
from ictlens.tasks.yesno import Question

pytestmark = pytest.mark.real

FIT, TEST = demo_photos()
CAT = TEST[2].image


@pytest.fixture(scope="module")
def model(device):
    return HookedLVLM.from_pretrained(
        "HuggingFaceTB/SmolVLM-256M-Instruct", device=device, dtype="float32", tiling=False
    )


@pytest.fixture(scope="module")
def ict():
    return ICT.load("smolvlm-256m").at(alpha=1, top_k=32)


@torch.no_grad()
def tower(model, inputs):
    """The bare tower's output as an argument of the bare model. It is most of a pass, so it runs once for a photo."""
    pixels = inputs["pixel_values"], inputs["pixel_attention_mask"]
    return {"mm_encoder_outputs": {"image": model.hf_model.model.get_image_features(*pixels, return_dict=True)}}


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
    inputs = [oracle.inputs_for(model, prompt, CAT) for prompt in prompts]
    seen = tower(model, inputs[0])
    for (which, index), answer in answers.items():
        output, expected_z = oracle.run(model, {"input_ids": inputs[index]["input_ids"], **seen}, shift=shifts[which])
        expected = oracle.margin(model, output.logits[0, -1])
        print(f"margin off by {abs(answer.margin - expected):.1e}")
        assert answer.margin == pytest.approx(expected, abs=2e-4)
        assert answer.text.startswith(oracle.text(model, [output.logits[0, -1].argmax()]))
        if which == 0:
            close(z[index], expected_z, 2e-4)
    assert [answers[0, index].text for index in (0, 1)] == ["Yes", "No"]


def test_alpha_zero_reproduces_plain_answer_for_answer(model, ict):
    questions = [each for each in build_questions(TEST) if each.image == CAT]
    answers = evaluate(model, questions, methods=[ict.at(alpha=0)], progress=False).answers
    assert answers["random", "ict"] == answers["random", "plain"]


def test_detr_finds_the_cup_where_it_is():
    (found,) = load_detector("facebook/detr-resnet-50").detect([FIT[1].image], [["cup", "zebra"]])
    assert list(found) == ["cup"]
    assert found["cup"][0] == pytest.approx(FIT[1].objects["cup"][0], abs=25)


def test_the_shipped_fit_finds_the_trees_that_the_model_denies_and_leaves_colours_alone(model):
    ict, photo = ICT.load("smolvlm-256m"), sample_photos()["china"].image
    prompt = "Is there a tree in the image? Please answer yes or no."
    answers = ask(model, prompt, image=photo, steering=ict, method="ict-plus")
    assert answers.plain.p_yes < 0.5 < answers.steered.p_yes
    with torch.no_grad(), model.hooks(ict.plus.hooks()):
        margin = oracle.margin(model, model(prompt, image=photo)[0, -1])
    assert torch.tensor(margin).sigmoid().item() == pytest.approx(answers.steered.p_yes, abs=1e-4)
    colour = ask(model, "Is the roof blue? Please answer yes or no.", image=photo, steering=ict)
    assert colour.plain.text == colour.steered.text and colour.plain.p_yes == pytest.approx(
        colour.steered.p_yes, abs=1e-4
    )


def test_the_shipped_fit_looks_again_where_the_spoon_is(model):
    ict, photo = ICT.load("smolvlm-256m"), sample_photos()["coffee"]
    always = find("ict-plus")(steering=ict) + find("look-again")({"unsure": 100}, steering=ict)
    answers = ask(model, "Do you see a spoon?", image=photo.image, steering=ict, method=always, max_new_tokens=2)
    bowl = torch.tensor([[325.0, 235, 410, 328]])  # the whole spoon is taller than any window
    assert answers.steered.text == "Yes" and covered(bowl, [answers.window]) == 1


def test_attribution_patching_follows_true_patching(model):
    photo = sample_photos()["coffee"]
    estimate, exact = (
        causal_effects(model, "Is there a spoon?", image=photo.image, boxes=photo.objects["spoon"], exact=exact).effect
        for exact in (False, True)
    )
    assert torch.corrcoef(torch.stack([estimate.flatten(), exact.flatten()]))[0, 1] > 0.9


def test_the_shipped_fit_takes_its_checkpoint_in_half_precision_but_not_tiled(model):
    hooks, name = ICT.load("smolvlm-256m").hooks(), model.cfg.model_name
    half = HookedLVLM.from_pretrained(name, device=model.cfg.device, dtype="bfloat16", tiling=False)
    shown = None if half.cfg.device.type == "cpu" else CAT  # a CPU without bfloat16 takes minutes over a photo
    with torch.no_grad(), half.hooks(hooks):
        logits, _ = half.run_with_cache("Is it a cat?", image=shown, names_filter=lambda name: "pattern" in name)
        assert torch.equal(logits, half("Is it a cat?", image=shown))
    with pytest.raises(InputError, match="tiling=False"):
        HookedLVLM(model.hf_model, model.processor).run_with_hooks("Is it a cat?", image=CAT, fwd_hooks=hooks)


@torch.no_grad()
def test_the_causal_tools_equal_a_loop_over_the_bare_model(model):
    photo, prompt = sample_photos()["coffee"], "Is there a spoon in the image? Please answer yes or no."
    clean, metric = model.prepare(prompt, image=photo.image), logit_diff(model, "Yes", "No")
    noised = noised_inputs(model, prompt, image=photo.image, boxes=photo.objects["spoon"])
    at = model.positions(clean)
    spoon, options = at.under(photo.objects["spoon"]), {"metric": metric}
    assert model.to_string([metric.first, metric.second]) == " Yes No"

    good, bad = ({"input_ids": each["input_ids"], **tower(model, each)} for each in (clean, noised))
    resid, z = (loops.read(model, good, site) for site in ("resid_pre", "z"))

    def check(found, inputs, *hooks, logits=None):
        after = loops.logits(model, inputs, *hooks) if logits is None else logits
        expected = metric(after) - metric(loops.logits(model, inputs))
        assert expected.abs() > 2e-3
        close(found[None], expected, 2e-4)

    found = patch(model, clean, noised, groups={"spoon": spoon, "last": at.last}, layers=[5, 20], **options).values
    check(found[0, 0], bad, loops.replaced(model, "resid_pre", 5, spoon, resid[5]))
    check(found[1, 1], bad, loops.replaced(model, "resid_pre", 20, at.last, resid[20]))
    found = patch(model, clean, noised, site="z", **options)
    (top,) = found.top_heads(1)
    check(found.values[top], bad, loops.replaced(model, "z", top.layer, at.last, z[top.layer], [top.head]))
    check(
        ablate(model, clean, **options).values[top],
        good,
        loops.replaced(model, "z", top.layer, at.last, 0.0, [top.head]),
    )
    found = knockout(model, clean, source=spoon, target=at.question, window=5, **options).values
    check(found[14], good, *(loops.cut(model, layer, spoon, at.question) for layer in range(12, 17)))
    found = path_patch(
        model, clean, noised, receiver=top, input="v", at="question", layers=range(top.layer - 3, top.layer), **options
    )
    (sender,) = found.top_heads(1)
    along = loops.along_path(model, bad, z, sender, top, "v", at.question)
    check(found.values[sender.layer - top.layer, sender.head], bad, logits=along)

    said = model.prepare("Describe the image.", image=photo.image, reply="A cup with a spoon")
    ids, image = {**good, "input_ids": said["input_ids"]}, model.positions(said).image
    cuts = (loops.cut(model, layer, image, model.positions(said).response) for layer in range(30))
    before, after = (loops.logits(model, ids, *hooks)[0, -2].log_softmax(-1)[said[0, -1]] for hooks in ((), cuts))
    found = knockout(model, said, source="image", window=None, metric=log_prob(model, "spoon"))
    close(torch.cat([found.baseline, found.values]), torch.stack([before, after - before]), 2e-4)
