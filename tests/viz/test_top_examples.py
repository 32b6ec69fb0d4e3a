"""Top examples against a loop over caches, and their figure."""

import re

import pytest
import tiny
import torch
from oracle import close

from ictlens import InputError, collect, rank_examples, viz

Z, POST, RESID = NAMES = ["blocks.1.attn.hook_z", "blocks.2.mlp.hook_post", "blocks.2.hook_resid_post"]
DIRECTION = torch.linspace(-1, 2, 32)


@pytest.fixture(scope="module")
def rows(photos):
    return [(text, photo.image) for text in ("A cat", "Is there a dog?") for photo in photos[:5]]


@pytest.fixture(scope="module")
def stored(model, rows):
    return collect(model, rows, NAMES, at="image", progress=False)


@pytest.mark.parametrize(
    ("unit", "site", "name", "score"),
    [
        ("L1H3", None, Z, lambda x: x[3].norm()),
        ("L2N5", None, POST, lambda x: x[5]),
        (5, "resid_post", RESID, lambda x: x[5]),
        (DIRECTION, ("resid_post", -1), RESID, lambda x: x @ DIRECTION / DIRECTION.norm()),
        (lambda x: x.abs_().sum((1, 2)), Z, Z, lambda x: x.abs().sum()),
    ],
    ids=["head", "neuron", "coordinate", "direction", "function"],
)
def test_the_ranking_equals_a_loop_over_each_photos_tokens(model, rows, stored, unit, site, name, score, no_grad):
    best, before = [], stored[name].clone()
    for photo, (text, image) in enumerate(rows[:5]):
        tokens = model.run_with_cache(text, image=image, names_filter=name)[1][name]
        tokens = tokens[model.image_token_mask(text, image=image)]
        best.append(max((float(score(x)), photo, token) for token, x in enumerate(tokens)))
    found = [(score, prompt % 5, token) for prompt, token, score in rank_examples(stored, unit, site=site)]
    assert found == [pytest.approx(each, abs=1e-4) for each in sorted(best, reverse=True)]
    assert torch.equal(stored[name], before)


def test_with_no_limit_a_photo_may_give_every_example(stored):
    found = rank_examples(stored, "L2N5", top_k=6, per_photo=None)
    assert [each.score for each in found] == stored[POST][:, 5].topk(6).values.tolist()


def outlines(figure):
    return [[each.x[0], each.y[0], each.x[2], each.y[2]] for each in figure.select_traces({"hoverinfo": "text"})]


def test_each_photo_has_its_tokens_rectangle(model, rows, stored):
    found = rank_examples(stored, "L1H3", top_k=3)
    expected = [model.image_token_boxes(rows[prompt][1])[token].tolist() for prompt, token, _ in found]
    assert outlines(viz.top_examples(model, stored, rows, "L1H3", top_k=3)) == expected


@pytest.mark.parametrize("at", ["question", "reply"])
def test_each_token_is_marked_in_its_text_and_tags_stay_text(model, photos, at):
    rows = [("Is <b> there a dog ?", photos[0].image, "a cat in <i> a boat"), ("A dog", None, "Yes a cat")]
    stored = collect(model, rows, "hook_embed", at=at, progress=False)
    word = {"question": "dog", "reply": "cat"}[at]
    figure = viz.top_examples(model, stored, rows, model.W_E[model.tokenizer.encode(f"a {word}")[-1]])
    texts = [each.text for each in figure.layout.annotations][1::2]
    assert [re.search("<u>(.*)</u>", each)[1].strip() for each in texts] == [word, word]
    assert "&lt;" in "".join(texts) and not re.search("<[bi]>", "".join(texts)) and len(figure.layout.images) == 1


def test_other_rows_and_another_model_are_refused(model, rows, stored, photos):
    for others in (
        rows[::-1],
        rows[:-1],
        [*rows[:-1], (rows[-1][0], photos[9].image)],
        [("A cup", *rows[0][1:]), *rows[1:]],
    ):
        with pytest.raises(InputError, match="not the 10 that were collected"):
            viz.top_examples(model, stored, others, "L1H3")
    with pytest.raises(InputError, match="another model"):
        viz.top_examples(tiny.build("llava"), stored, rows, "L1H3")


@pytest.mark.parametrize(
    ("unit", "options", "cause"),
    [
        ("L0H0", {}, "not collected in layer 0, but in 1"),
        ("L1H9", {}, "4 heads, and no L1H9"),
        ("head 3", {}, "no head or neuron"),
        ((1, 3), {"site": Z}, "named as L15H6"),
        (DIRECTION, {}, "several sites"),
        (DIRECTION[1:], {"site": RESID}, r"has shape \[32\]"),
        (32, {"site": RESID}, "no coordinate 32"),
        (lambda x: x, {"site": RESID}, "one score for each"),
        (lambda x: x[:, 0].log(), {"site": RESID}, "NaN"),
        ("L1H3", {"top_k": 0}, "1 or more"),
    ],
)
def test_a_mistake_names_its_cause(stored, unit, options, cause):
    with pytest.raises(InputError, match=cause):
        rank_examples(stored, unit, **options)


def test_a_projectors_row_is_outlined_where_its_image_token_is(family, photos):
    if family.vision is None:
        pytest.skip("its tower has no hook points")
    rows, figures = [("A cat", photos[1].image)], []
    projected, tokens = (
        collect(family, rows, name, at="image", progress=False)
        for name in ("vision.projector.hook_out", "hook_image_embed")
    )
    patches = family.patch_boxes(photos[1].image).flatten(0, 1)
    if len(projected.source) == len(patches) != len(tokens.source):  # OneVision drops some only afterwards
        best = patches[projected["vision.projector.hook_out"][:, 0].argmax()]
        assert outlines(viz.top_examples(family, projected, rows, 0)) == [best.tolist()] * (not best.isnan().any())
        return
    if len(projected.source) != len(tokens.source):
        with pytest.raises(InputError, match="neither its patches nor its image tokens"):
            viz.top_examples(family, projected, rows, 0)
        return
    for each in (projected, tokens):
        figures.append(torch.tensor(outlines(viz.top_examples(family, each, rows, 0, top_k=2, per_photo=None))))
    close(*figures)


def test_a_tower_head_outlines_its_patch_or_shows_the_photo_that_it_was_averaged_over(model, rows):
    patches, means = (
        collect(model, rows, "vision.blocks.0.attn.hook_z", at=at, progress=False) for at in ("image", "last")
    )
    boxes = [model.patch_boxes(rows[row][1])[0, patch] for row, patch, _ in rank_examples(patches, "vision.L0H1")]
    expected = [box.tolist() for box in boxes if not box.isnan().any()]
    assert outlines(viz.top_examples(model, patches, rows, "L0H1")) == expected != []
    assert [trace.type for trace in viz.top_examples(model, means, rows, "L0H1").data] == ["image"] * 5
