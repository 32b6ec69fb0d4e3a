"""ict-plus: its hooks against a slow loop, what it learns from, and checked descriptions."""

import math
from dataclasses import replace

import pytest
import tiny
import torch
from conftest import picture
from sklearn.linear_model import LogisticRegression

from ictlens import ICT, InputError, Method, Shift, Stepwise, ask, evaluate
from ictlens.analysis.sparse import best_heads, sparse_logistic
from ictlens.core.answers import Task
from ictlens.data.lexicon import Lexicon
from ictlens.engine.scene import Scene
from ictlens.methods.plus import objects
from ictlens.methods.plus.prompts import lessons
from ictlens.methods.plus.readout import Plus
from ictlens.tasks.base import Item

PROMPTS = ["Is there a cat in the image? Please answer yes or no.", "Is there a dog?"]
ON, OFF = 1e4, -1e4


def made_up(model, presence=ON, description=OFF):
    """Random probes on the first and last layers, with the gates held open or shut."""
    generator, shape = torch.Generator().manual_seed(0), model.id.shape
    weights, vectors = torch.randn(*shape, 3, generator=generator), torch.zeros(shape)
    weights[1], vectors[-1] = 0, torch.randn(shape[1:], generator=generator)
    return Plus(weights, torch.tensor([0.5, presence, description]), Shift(vectors, model=model.id))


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
    size = torch.cat(read) @ plus.weights[..., 0].flatten() + plus.bias[0]

    def write(_, args):
        z = args[0].clone()
        z[0, -1] += size * plus.shift.vectors[-1].flatten()
        return (z,)

    with layers[-1].self_attn.o_proj.register_forward_pre_hook(write):
        return model.hf_model(**inputs).logits[0, -1]


@torch.no_grad()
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


@pytest.fixture
def talker():
    """A model whose every token is a whole word or a full stop."""
    model = tiny.build("llava", seed=3)
    words = [model.to_single_token(word) for word in (" cat", " dog", " cup", " kite", " boat", " the", " in", ".")]
    head = model.hf_model.get_output_embeddings()
    head.bias = torch.nn.Parameter(torch.full([head.out_features], -1e3).index_fill(0, torch.tensor(words), 0))
    return model


@torch.no_grad()
def slowly_checked(model, prompt, image, length):
    """Greedy, from scratch at each step, over the words that are not doubted."""
    margin, tokens = model.shared_prefix().vocabulary.margin, model.to_tokens(prompt, image=image)
    doubted = [
        model.to_single_token(f" {word}")
        for word in ("cat", "dog", "cup", "kite", "boat")
        if word not in prompt
        and margin(model(objects.question_about(word), image=image)[0, -1]).sigmoid() < objects.DOUBTED_BELOW
    ]
    for _ in range(length):
        logits = model(tokens, image=image)[0, -1].index_fill(0, torch.tensor(doubted, dtype=torch.long), -math.inf)
        tokens = torch.cat([tokens, logits.argmax().view(1, 1)], 1)
    return model.to_string(tokens[0, -length:]).strip()


def describing(model):
    """It checks every reply. It corrects no answer, so an object's confidence is the model's own."""
    vocabulary = model.shared_prefix().vocabulary
    margins = vocabulary.margin(model([objects.question_about("cat")] * 6, image=list(map(picture, range(6))))[:, -1])
    borderline = torch.tensor(objects.DOUBTED_BELOW).logit() - margins.mean().detach()
    model.hf_model.get_output_embeddings().bias.data[vocabulary.yes] += borderline  # some cats are doubted
    return made_up(model, OFF, ON)


@pytest.mark.parametrize("prompt", ["Describe the image.", "Describe the kite in the image."])
def test_a_description_leaves_out_exactly_the_doubted_objects(talker, prompt, tmp_path):
    plus, items = describing(talker), []
    for seed in range(6):
        picture(seed).save(tmp_path / f"{seed}.png")
        items.append(Item(seed, tmp_path / f"{seed}.png", prompt))
    methods = [Method("plain"), Method("checked", plus), Method("other", made_up(talker, OFF, OFF))]
    answers = evaluate(talker, items, methods=methods, max_new_tokens=10, progress=False).answers
    plain, checked, other = (list(answers["questions", method.name].values()) for method in methods)
    assert checked == [slowly_checked(talker, prompt, item.image, 10) for item in items]
    assert other == plain != checked and any(map(Lexicon.load().mentions, checked))


def test_ask_gives_each_named_object_the_confidence_of_its_question(talker, ict, photo):
    plus = describing(talker)
    answers = ask(
        talker, "Describe the image.", image=photo, steering=replace(ict, model=talker.id, plus=plus), max_new_tokens=8
    )
    assert answers.plain.text == talker.generate("Describe the image.", image=photo, max_new_tokens=8)
    assert answers.plain.objects and all(each.confidence >= objects.DOUBTED_BELOW for each in answers.steered.objects)
    for each in answers.plain.objects:
        logits = talker(objects.question_about(each.word), image=photo)[0, -1]
        assert each.confidence == pytest.approx(
            talker.shared_prefix().vocabulary.margin(logits).sigmoid().item(), abs=1e-3
        )
        assert answers.plain.text[each.start : each.end] == each.word and f"{each.word} [" in repr(answers)


def test_the_ask_command_prints_both_answers(cli, model, model_folder, ict, test_photos, tmp_path):
    ict.save(file := tmp_path / "s.safetensors")
    image = test_photos[0].image
    printed = cli("ask", image, PROMPTS[0], "--steering", file, "--model", model_folder, "--max-new-tokens", 1)
    chance = model.shared_prefix().vocabulary.margin(model(PROMPTS[0], image=image)[0, -1]).sigmoid()
    assert printed.startswith("plain: ") and f"P(yes) = {chance:.1%}" in printed and "\nict-plus: " in printed
    assert "does not exist" in cli("ask", tmp_path / "no.jpg", "Why?", "--steering", file, status=2)
