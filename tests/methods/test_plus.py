"""ict-plus: its hooks against a slow loop, what it learns from, and checked descriptions."""

from dataclasses import replace
from operator import mul

import numpy as np
import pytest
import tiny
import torch
from conftest import picture
from sklearn.linear_model import LogisticRegression

from ictlens import ICT, InputError, Method, Shift, Stepwise, ask, evaluate, explore
from ictlens.analysis.sparse import best_heads, sparse_logistic
from ictlens.core.answers import Task
from ictlens.engine.reply import Reply
from ictlens.engine.rules import cropped
from ictlens.engine.scene import Scene
from ictlens.engine.vocabulary import Vocabulary
from ictlens.evaluation.answer_file import AnswerFile
from ictlens.methods.look_again.weighing import Weighing
from ictlens.methods.plus import objects
from ictlens.methods.plus.prompts import lessons
from ictlens.methods.plus.readout import Plus
from ictlens.tasks.base import Item
from ictlens.tasks.pope import with_article
from ictlens.tasks.presence import question_about

PROMPTS = ["Is there a cat in the image? Please answer yes or no.", "Is there a dog?"]
ON, OFF = 1e4, -1e4


def made_up(model, presence=ON, description=OFF):
    """Random probes on the first and last layers, with the gates held open or shut."""
    generator, shape = torch.Generator().manual_seed(0), model.id.shape
    weights, vectors = torch.randn(*shape, 3, generator=generator), torch.zeros(shape)
    weights[1], vectors[-1] = 0, torch.randn(shape[1:], generator=generator)
    names = 0.02 * torch.randn(2 * shape[1] * shape[2] + 1, 5, generator=generator)
    names[-1] += 0.5  # so that names are partly familiar
    return Plus(weights, torch.tensor([0.5, presence, description]), Shift(vectors, model=model.id), {}, 0.7, names)


@torch.no_grad()
def two_passes(model, plus, prompt, image):
    """Read in one pass of the bare model; write in another."""
    layers, inputs, read = model.parts.decoder.layers, model.prepare(prompt, image=image), []
    handles = [
        layer.self_attn.o_proj.register_forward_pre_hook(lambda _, args: read.append(args[0][0, -1]))
        for layer in layers
    ]
    model.hf_model(**inputs)
    for handle in handles:
        handle.remove()
    correction = torch.cat(read) @ plus.weights[..., 0].flatten() + plus.bias[0]
    best = (torch.cat([read[0], read[2], read[0].new_ones(1)]) @ plus.names).max()
    trust = np.interp(float(best), (0.45, 0.65), (0.25 if correction > plus.yes_bias else 0.75, 0.85))
    size = trust * correction + (1 - trust) * plus.yes_bias

    def write(_, args):
        z = args[0].clone()
        z[0, -1] += size * plus.shift.vectors[-1].flatten()
        return (z,)

    with layers[-1].self_attn.o_proj.register_forward_pre_hook(write):
        return model.hf_model(**inputs).logits[0, -1]


@torch.no_grad()
@pytest.mark.few_families
def test_every_path_gives_the_slow_loops_logits(family, photo):
    plus, path = made_up(family), family.shared_prefix()
    expected = torch.stack([two_passes(family, plus, prompt, photo) for prompt in PROMPTS])
    assert not torch.allclose(expected, family(PROMPTS, image=photo)[:, -1], atol=0.1)
    shared = Scene(path, photo, seed=0).clean.margins([path.suffix(prompt) for prompt in PROMPTS], [None, plus])[1]
    torch.testing.assert_close(shared, path.vocabulary.margin(expected), atol=2e-4, rtol=1e-4)
    with family.hooks(plus.hooks()):
        torch.testing.assert_close(family(PROMPTS, image=photo)[:, -1], expected, atol=2e-4, rtol=1e-4)
        cached, uncached = (
            family.generate(PROMPTS, image=photo, max_new_tokens=4, use_cache=on) for on in (True, False)
        )
    replies = Stepwise()(Scene(path, photo, seed=0), PROMPTS, [plus], Task(4))
    assert cached == uncached == [replies[0, index].text for index in range(2)]


@torch.no_grad()
def test_only_the_last_token_of_a_presence_prompt_with_an_image_is_touched(model, photo):
    plain = model(PROMPTS, image=[photo, None])
    steered = model.run_with_hooks(PROMPTS, image=[photo, None], fwd_hooks=made_up(model).hooks())
    assert (steered != plain).any(-1).nonzero().tolist() == [[0, plain.shape[1] - 1]]
    assert torch.equal(model.run_with_hooks(PROMPTS, image=[photo, None], fwd_hooks=made_up(model, OFF).hooks()), plain)


@torch.no_grad()
def test_the_fitted_shift_raises_the_margin_by_about_one(model, ict, test_photos):
    path = model.shared_prefix()
    moved = [
        Scene(path, photo.image, seed=0)
        .clean.margins([path.suffix(PROMPTS[0])], [None, 0.1 * ict.plus.shift])
        .diff(dim=0)
        for photo in test_photos
    ]
    assert 0.5 < 10 * torch.cat(moved).mean() < 2


def test_a_planted_head_is_read_as_scikit_learn_reads_it():
    generator = torch.Generator().manual_seed(0)
    z, label = 5 + 3 * torch.randn(200, 4, 3, 6, generator=generator), torch.arange(200) % 2 == 0
    z[label, 2, 1] += 2
    weight = torch.ones(200).index_fill(0, torch.arange(150, 200), 0)
    z[150:, 0, 0] += 100 * label[150:, None]  # rows of weight 0 must not count
    assert best_heads(z, label, weight, 1) == [(2, 1)]
    weights, bias = sparse_logistic(z, [(2, 1)], label, weight, 1e-6)
    reference = LogisticRegression(alpha=1e-6, tol=1e-8, max_iter=5000).fit(z[:150, 2, 1].double(), label[:150])
    expected = torch.tensor(reference.decision_function(z[:, 2, 1])).float()
    torch.testing.assert_close(z.flatten(1) @ weights.flatten() + bias, expected, atol=0.02, rtol=0)


def test_lessons_are_true_and_half_say_yes(photos):
    plan = lessons(photos, prompt="yes-no", seed=0)
    asked = [(photo, lesson) for photo in photos for lesson in plan[photo.image] if lesson.kind == "presence"]
    assert all(lesson.present == any(name in lesson.text for name in photo.objects) for photo, lesson in asked)
    assert sum(lesson.weight for _, lesson in asked if lesson.present) == pytest.approx(0.5)
    assert all({lesson.kind for lesson in each} == {"presence", "description", "other"} for each in plan.values())


def test_it_is_stored_scored_beside_its_controls_and_kept_to_its_model(model, ict, questions, photo, tmp_path):
    ict.save(tmp_path / "s.safetensors")
    loaded = ICT.load(tmp_path / "s.safetensors")
    assert (loaded.plus.digest, loaded.plus.held_back) == (ict.plus.digest, ict.plus.held_back)
    assert loaded.plus.seen == ict.origin.seen
    results = evaluate(model, questions, methods=["ict-plus"], steering=loaded, progress=False)
    assert [row["method"] for row in results.rows] == ["plain", "ict-plus", "yes-bias"]
    assert results.row("ict-plus")["auroc"] != results.row("plain")["auroc"]
    with pytest.raises(InputError, match="another model"):
        tiny.build("llava", seed=1).run_with_hooks("Hi", image=photo, fwd_hooks=ict.plus.hooks())
    with pytest.raises(InputError, match="no ict-plus"):
        evaluate(model, questions, methods=["ict-plus"], steering=replace(ict, plus=None))


SEEDS = (500, 501, 502)
THINGS = ["cat", "dog", "cup", "kite", "accordion", "lantern"]
DRAFT = " ".join(f"There is {with_article(name)}." for name in THINGS) + " That is all."


@pytest.fixture
def describing(model, ict, monkeypatch):
    """A fit that checks every reply, each of which is `DRAFT`. It corrects no answer. About half are doubted."""
    monkeypatch.setattr(Vocabulary, "reply", lambda _, tokens: DRAFT * bool(tokens))
    add = Reply.add
    monkeypatch.setattr(Reply, "add", lambda self, token, margin: add(self, token * self.task.yes_no, margin))
    middle = sorted(confidence(model, name, picture(seed)) for name in THINGS for seed in SEEDS)[8:10]
    for limit in ("DOUBTED_BELOW", "OTHERS_DOUBTED_BELOW"):
        monkeypatch.setattr(objects, limit, sum(middle) / 2)
    halves = Weighing(1, 0, 0, 0.5, 0.5, 0)
    return replace(ict, plus=made_up(model, OFF, ON), look=replace(ict.look, weighings={"plus": halves}))


@torch.no_grad()
def confidence(model, name, *images):
    margin = model.shared_prefix().vocabulary.margin
    return float(
        torch.stack([margin(model(question_about(name), image=each)[0, -1]) for each in images]).mean().sigmoid()
    )


@pytest.mark.parametrize("given", ["image", "kite", "lanterns"])
def test_a_description_leaves_out_exactly_the_doubted_things(model, describing, given, tmp_path):
    items, expected = [], []
    for seed in SEEDS:
        picture(seed).save(tmp_path / f"{seed}.png")
        items.append(Item(seed, tmp_path / f"{seed}.png", f"Describe the {given}."))
        kept = [
            name for name in THINGS if name in given or confidence(model, name, picture(seed)) >= objects.DOUBTED_BELOW
        ]
        expected.append("".join(f"There is {with_article(name)}. " for name in kept) + "That is all.")
    methods = ["ict-plus", Method("other", made_up(model, OFF, OFF))]
    answers = evaluate(model, items, methods=methods, steering=describing, max_new_tokens=1, progress=False).answers
    assert list(answers["questions", "ict-plus"].values()) == expected != [DRAFT] * 3
    assert set(answers["questions", "other"].values()) == {DRAFT}


def test_a_second_look_checks_each_thing_of_the_draft_and_is_stored(model, describing, photo, tmp_path):
    photo.save(file := tmp_path / "a.png")
    options = {"steering": describing, "max_new_tokens": 1}
    item, method = Item(0, file, "Describe it."), "ict-plus+look-again"
    evaluate(model, [item], methods=[method], out=tmp_path / "r", controls=False, progress=False, **options)
    answer = AnswerFile(tmp_path / f"r/answers/questions/{method}.jsonl").answers[0]
    assert [each.name for each in answer.checks] == THINGS and answer.encodes == 1 + len(answer.windows)
    sure = {each.name: confidence(model, each.name, photo, cropped(photo, each.window)) for each in answer.checks}
    assert [name in answer.text for name in THINGS] == [sure[name] >= objects.DOUBTED_BELOW for name in THINGS]
    said = ask(model, item.text, image=photo, **options)
    assert (said.plain.text, said.steered.text) == (answer.draft, answer.text)
    assert {each.word: each.confidence for each in said.plain.objects} == pytest.approx(sure, abs=1e-3)
    assert [(each.word, each.window) for each in said.steered.draft.objects] == [
        (each.name, pytest.approx([*map(mul, each.window, photo.size * 2, strict=True)])) for each in answer.checks
    ]
    explorer = explore(describing, model, photos=photo, prompt=item.text, methods=[method], max_new_tokens=1)
    assert repr(explorer.answers) == repr(said)
    assert all(
        DRAFT[each.start : each.end] == each.word and f"{each.word} [" in repr(said) for each in said.plain.objects
    )


def test_the_ask_command_prints_both_answers(cli, model, model_folder, ict, test_photos, tmp_path):
    ict.save(file := tmp_path / "s.safetensors")
    image = test_photos[0].image
    printed = cli("ask", image, PROMPTS[0], "--steering", file, "--model", model_folder, "--max-new-tokens", 1)
    chance = model.shared_prefix().vocabulary.margin(model(PROMPTS[0], image=image)[0, -1]).sigmoid()
    assert (
        printed.startswith("plain: ") and f"P(yes) = {chance:.1%}" in printed and "\nict-plus+look-again: " in printed
    )
    assert "does not exist" in cli("ask", tmp_path / "no.jpg", "Why?", "--steering", file, status=2)
