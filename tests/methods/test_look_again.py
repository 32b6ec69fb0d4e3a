"""look-again, ViCrop and the tiled control, against loops of whole passes of the bare model."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from conftest import picture
from sklearn.linear_model import LogisticRegression

from ictlens import ICT, InputError, Method, Results, ask, evaluate, pointing_heads
from ictlens.core.answers import Task
from ictlens.engine.scene import Scene
from ictlens.methods.look_again import weighing
from ictlens.methods.look_again.decoder import LookAgain
from ictlens.methods.look_again.pointer import GENERAL, Look
from ictlens.methods.look_again.weighing import Weighing
from ictlens.methods.tiled import Tiled
from ictlens.methods.vicrop import ViCrop
from ictlens.tasks.base import Item
from ictlens.tasks.presence import question_about
from ictlens.tasks.yesno import FIRST_TOKEN

NAMES = ["cat", "dog", "cup"]
ALWAYS = Weighing(slope=2, bias=0.5, unsure=math.inf, first=0.3, second=0.9, constant=-0.2)


def made_up(model, weights=ALWAYS):
    share = torch.rand(model.id.shape[:2], generator=torch.Generator().manual_seed(0))
    return Look(share, share.mean(1), model.shared_prefix().host.provenance, {"plain": weights})


def margin(model, prompt, image):
    logits = model.hf_model(**model.prepare(prompt, image=image)).logits[0, -1]
    return float(model.shared_prefix().vocabulary.margin(logits))


def attention(model, prompt, image, word=None):
    """[layer, head, image token], from a whole pass."""
    inputs = model.prepare(prompt, image=image)
    at, (_, cache) = model.positions(inputs), model.run_with_cache(inputs, names_filter=lambda name: "pattern" in name)
    query = (at.word(word) if word else at.last)[0].nonzero()[-1, 0]
    return torch.stack([cache["pattern", layer][0, :, query] for layer in range(model.cfg.n_layers)])[..., at.image[0]]


def crop(image, window):
    x0, y0, x1, y1 = (share * side for share, side in zip(window, image.size * 2, strict=True))
    return image.crop((math.floor(x0), math.floor(y0), math.ceil(x1), math.ceil(y1)))


def held(boxes, weights, window, size):
    """How much of the weights a window holds, pixel by pixel."""
    x0, y0, x1, y1 = (share * side for share, side in zip(window, size * 2, strict=True))
    total = 0.0
    for (left, top, right, bottom), weight in zip(boxes.tolist(), weights.tolist(), strict=True):
        if not math.isnan(left):
            common = max(0, min(right, x1) - max(left, x0)) * max(0, min(bottom, y1) - max(top, y0))
            total += weight * common / (right - left) / (bottom - top)
    return total


@torch.no_grad()
def test_every_family_looks_where_its_heads_point_and_weighs_both_margins(cpu_family, photo):
    model, look = cpu_family, made_up(cpu_family)
    scene, boxes = Scene(model.shared_prefix(), photo, seed=0), model.image_token_boxes(photo)
    answers = LookAgain(look, None)(scene, [f"Is there a {name}?" for name in NAMES[:2]], [None], FIRST_TOKEN)
    for index, name in enumerate(NAMES[:2]):
        answer, prompt = answers[0, index], question_about(name)
        weights = torch.stack([attention(model, prompt, photo, name)[head] for head in look.heads])
        weights = (weights / (weights * ~boxes.isnan().any(1)).sum(1, keepdim=True)).mean(0)
        x0, y0, x1, y1 = answer.window
        for dx, dy in [(-1, 0), (1, 0), (0, -1), (0, 1)]:
            moved = np.array([x0, y0, x1, y1]) + np.array([dx * (x1 - x0), dy * (y1 - y0)] * 2) / 2
            assert held(boxes, weights, moved, photo.size) <= held(boxes, weights, answer.window, photo.size) + 1e-3
        part = crop(photo, answer.window)
        part = part.resize(photo.size, 1) if model.prompter.family.any_size else part
        expected = 0.3 * margin(model, prompt, photo) + 0.9 * margin(model, prompt, part) - 0.2
        assert answer.margin == pytest.approx(expected, abs=2e-3)
        assert answer.text == ("Yes" if expected > 0 else "No")


@torch.no_grad()
def test_only_an_unsure_answer_looks_again_and_each_window_is_encoded_once(model, photo):
    first = [2 * margin(model, question_about(name), photo) + 0.5 for name in NAMES]
    decoder = LookAgain(made_up(model, ALWAYS._replace(unsure=sorted(map(abs, first))[1] + 1e-3)), None)
    model.image_memo.clear()
    scene, prompts = Scene(model.shared_prefix(), photo, seed=0), [f"Do you see a {name}?" for name in NAMES * 2]
    answers = list(decoder(scene, prompts[:3], [None], FIRST_TOKEN).values())
    (sure,) = [at for at, answer in enumerate(answers) if answer.window is None]
    assert sure == np.argmax(np.abs(first)) and answers[sure].margin == pytest.approx(first[sure], abs=1e-3)
    assert len(model.image_memo) == decoder.encodes(scene, answers) > 1
    for prompt, answer in zip(prompts, answers, strict=False):  # the other questions make no difference
        alone = decoder(scene, [prompt], [None], FIRST_TOKEN)[0, 0]
        assert (alone.window, alone.margin) == (answer.window, pytest.approx(answer.margin, abs=1e-3))


def test_other_prompts_get_the_reply_that_they_would_get_without_it(model, ict, test_photos):
    prompts = ["Is the cat red?", "Is there a red cat?", "How many cats are there?", "Is there a cat on the boat?"]
    items = [Item(at, test_photos[0].image, prompt) for at, prompt in enumerate(prompts)]
    steering, methods = replace(ict, plus=None), ["plain", "look-again", "vcd", "vcd+look-again"]
    options = {"controls": False, "max_new_tokens": 4, "progress": False}
    answers = evaluate(model, items, methods=methods, steering=steering, **options).answers
    assert answers["questions", "look-again"] == answers["questions", "plain"]
    assert answers["questions", "vcd+look-again"] == answers["questions", "vcd"]


def test_the_fit_finds_the_heads_that_pointing_heads_finds(model, ict, photos):
    fitted = {image.name for image in ict.origin.fit_images}
    found = pointing_heads(model, [p for p in photos if p.image.name in fitted], max_area=0.1, progress=False)
    torch.testing.assert_close(ict.look.share, found.share, atol=1e-4, rtol=0)


@pytest.mark.parametrize("seed", range(3))
def test_the_weights_are_scikit_learns_on_many_questions_and_an_average_on_none(seed):
    rng = np.random.default_rng(seed)
    labels = rng.random(20_000) < 0.5
    first, second = (scale * (labels + rng.normal(size=len(labels))) - 2 for scale in (1, 3))
    both = weighing.with_second_look(weighing.first_look(first, labels, 0), first, second, labels)
    unsure = np.array([both.is_unsure(each) for each in first])
    reference = LogisticRegression(alpha=0).fit(np.column_stack([first, second])[unsure], labels[unsure])
    assert both[3:] == pytest.approx([*reference.coef_[0], *reference.intercept_], abs=0.1)
    assert unsure.mean() == pytest.approx(weighing.UNSURE_SHARE, abs=0.01)
    assert weighing.with_second_look(weighing.first_look([], [], 2), [], [], []).log_odds(1, 3) == 4


def test_it_comes_with_its_controls_and_costs_and_is_stored(model, ict, questions, tmp_path):
    ict.save(tmp_path / "s.safetensors")
    loaded = ICT.load(tmp_path / "s.safetensors")
    assert (loaded.look.digest, loaded.look.weighings) == (ict.look.digest, ict.look.weighings)
    options = {"methods": ["ict-plus+look-again"], "steering": loaded, "out": tmp_path / "r", "progress": False}
    results = evaluate(model, questions, **options)
    rows = {row["method"]: row for row in results.rows}
    assert list(rows) == ["plain", "ict-plus+look-again", "yes-bias", "ict-plus+random-window"]
    stored = (tmp_path / "r/answers/random/ict-plus+look-again.jsonl").read_text().splitlines()[1:]
    image = {question.id: question.image for question in questions}
    windows = {(image[row["question_id"]], *row["window"]) for row in map(json.loads, stored) if "window" in row}
    assert windows and rows["ict-plus+look-again"]["encodes"] == 1 + len(windows) / len(set(image.values()))
    assert rows["plain"]["encodes"] == rows["yes-bias"]["encodes"] == 1
    assert results.seconds.keys() == {("random", name) for name in rows} and min(results.seconds.values()) > 0
    assert repr(Results.load(tmp_path / "r")) == repr(results) == repr(evaluate(model, questions, **options))
    assert "encodes" in repr(results) and "seconds" in results.to_frame()


def test_ask_uses_it_by_default_for_any_wording_and_gives_the_window(model, ict, photo):
    steering = replace(ict, look=replace(ict.look, weighings={"plus": ALWAYS}))
    wordings = ("Is there a dog?", "do you see any dogs here", "Does the photo contain a dog? Answer yes or no.")
    found = [ask(model, wording, image=photo, steering=steering, max_new_tokens=2) for wording in wordings]
    assert {each.method for each in found} == {"ict-plus+look-again"} and len({each.steered for each in found}) == 1
    x0, y0, x1, y1 = found[0].window
    assert (x1 - x0, y1 - y0) == pytest.approx((22, 22), abs=1)  # half of the square that LLaVA sees
    assert "second look" in repr(found[0]) and found[0].plain.window is None


@pytest.mark.parametrize(
    ("methods", "changes", "message"),
    [
        (["look-again"], {"look": None}, "fit it again"),
        (["vicrop"], {"look": None}, "fit it again"),
        (["look-again+random-window"], {}, "choose one"),
        (["tiled"], {}, "LLaVA-1.5's cannot"),
    ],
)
def test_what_cannot_run_says_why(model, ict, questions, methods, changes, message):
    with pytest.raises(InputError, match=message):
        evaluate(model, questions, methods=methods, steering=replace(ict, **changes), progress=False)


def test_it_is_kept_to_its_model(ict, photo):
    with pytest.raises(InputError, match="cannot be transferred"):
        ask(
            tiny.build("llava", seed=1),
            "Is there a dog?",
            image=photo,
            steering=ict,
            method="look-again",
            transfer=True,
        )


@torch.no_grad()
def test_vicrop_asks_with_the_photo_and_its_crop_in_every_family(cpu_family):
    model, image, prompt = cpu_family, picture(1, (90, 70)), "Is there a cat?"
    decoder, scene = (
        ViCrop(1, 0.1 if model.prompter.family.any_size else 0.6),
        Scene(model.shared_prefix(), image, seed=0),
    )
    answer = decoder(scene, [prompt], [None], FIRST_TOKEN)[0, 0]
    asked, general = (attention(model, text, image)[1].mean(0) for text in (prompt, GENERAL))
    assert answer.window == decoder.window(scene, asked / general.clamp_min(1e-30)) != (0, 0, 1, 1)
    assert answer.margin == pytest.approx(margin(model, prompt, [image, crop(image, answer.window)]), abs=2e-3)


@pytest.mark.parametrize("token", [0, 6, 15])
def test_vicrops_smallest_window_goes_around_a_lone_peak(model, token):
    scene = Scene(model.shared_prefix(), picture(0, (128, 128)), seed=0)
    weights = torch.zeros(len(scene.token_boxes)).index_fill(0, torch.tensor(token), 1)
    window = torch.tensor(ViCrop(0, size=1.01 * 32 / scene.views.shape[-1]).window(scene, weights)) * 128
    torch.testing.assert_close(window, scene.token_boxes[token], atol=1.5, rtol=0)


@torch.no_grad()
@pytest.mark.parametrize(("kind", "views"), [("idefics3", 5), ("smolvlm", 5), ("internvl", 3)])
def test_tiled_is_the_processors_smallest_grid_of_at_least_that_cost(kind, views):
    model, image = tiny.build(kind), picture(0, (64, 36))
    scene, decoder = Scene(model.shared_prefix({"tiling": False}), image, seed=0), Tiled(3)
    answer = decoder(scene, ["Is there a cat?"], [None], Task(1, yes_no=True))[0, 0]
    limit = model.prompter.family.limited(model.processor.image_processor, 2)
    text = model.prompter.chat("Is there a cat?", 1)
    options = {model.prompter.family.tiling: True, **limit, **model.prompter.text_options(text)}
    inputs = model.processor(text=[text], images=[[image]], return_tensors="pt", **options)
    assert decoder.encodes(scene, [answer]) == inputs["pixel_values"].shape[-4] == views
    assert answer.margin == pytest.approx(
        float(scene.path.vocabulary.margin(model.hf_model(**inputs).logits[0, -1])), abs=2e-3
    )


def test_a_model_with_tiles_gets_them_as_a_control_with_a_bias_of_its_own(photos, questions):
    model = tiny.make_answering(tiny.build("idefics3"), photos)
    untiled = model.shared_prefix({"tiling": False}).host.provenance
    closer = Method("closer", decoders=(LookAgain(replace(made_up(model), provenance=untiled), None),))
    results = evaluate(model, questions, methods=[closer], progress=False)
    assert [row["method"] for row in results.rows] == ["plain", "closer", "yes-bias", "tiled", "closer-random-window"]
    tiled = results.row("tiled")
    assert tiled["control"] and tiled["encodes"] == 5 and tiled["parsed"] == 1
    assert "tiled (cross-fitted)" in repr(results)
