"""Figures and tables, in a real browser where there is one."""

import copy
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from ictlens import InputError, Results, evaluate, sweep, train_probes, viz
from ictlens.core.page import Page

HOSTILE = "<img src=x onerror=window.hit=1><script>window.hit=1</script>"


@pytest.fixture
def planted():
    trusted, untrusted = torch.randn(2, 40, 7, 3, 8, generator=torch.Generator().manual_seed(0))
    trusted[:, 5, 1] += 4
    return train_probes(trusted, untrusted)


def test_the_heatmap_shows_both_levels_and_marks_the_steered_heads(ict):
    figure = viz.head_heatmap(ict)
    for level, (heatmap, dots) in zip((ict.image, ict.object), (figure.data[:2], figure.data[2:]), strict=True):
        assert heatmap.z.tolist() == level.accuracy.tolist()
        assert list(zip(dots.y, dots.x, strict=True)) == level.top_heads(4)


def test_sweep_curves_hold_the_rows(model, ict, questions):
    results = sweep(model, questions, ict, alphas=[3, -1], top_ks=[2, 4], progress=False)
    curve = viz.sweep_curves(results).data[1]
    assert (curve.name, curve.x) == ("K = 4", (-1, 3))
    assert list(curve.y) == [results.row(f"alpha={alpha},beta={alpha},top_k=4")["f1"] for alpha in (-1, 3)]
    with pytest.raises(InputError, match="no MME scores"):
        viz.mme_radar(results)


def test_the_radar_closes_each_methods_ring():
    rows = [
        {"benchmark": f"mme-{name}", "method": "plain", "score": score, "accuracy_plus": 0}
        for name, score in (("count", 90), ("color", 150))
    ]
    (ring,) = viz.mme_radar(Results(rows)).data
    assert (ring.theta, ring.r) == (("count", "color", "count"), (90, 150, 90))


@pytest.mark.parametrize(
    ("low", "high", "words"),
    [(0.01, 0.1, "better than"), (-0.1, -0.01, "worse than"), (0, 0.1, "not distinguishable from")],
)
def test_a_loss_is_said_as_plainly_as_a_gain(low, high, words):
    gap = {"accuracy_vs_plain": 0.05, "accuracy_vs_plain_low": low, "accuracy_vs_plain_high": high}
    results = Results([{"benchmark": "b", "method": "ict", "n": 2, "accuracy": 0.5, **gap}])
    assert results.verdicts() == [f"b: ict's accuracy is {words} plain."]
    for shown in (str(results), results.markdown(), results._repr_html_()):
        assert f"+5.0 [{100 * low:+.1f}, {100 * high:+.1f}]" in shown
    assert results.to_frame()["accuracy_vs_plain_low"].tolist() == [low]


def test_in_a_browser_hover_names_the_head_and_text_stays_text(planted, model, ict, questions, tab, tmp_path):
    page = Page(HOSTILE)
    page.figure(viz.head_heatmap(planted, top_k=1))
    page.figure(viz.head_heatmap(replace(ict, model=replace(ict.model, name=HOSTILE))))
    page.results(evaluate(model, [replace(question, benchmark=HOSTILE) for question in questions], progress=False))
    page.save(tmp_path / "page.html")
    tab.context.set_offline(True)
    tab.goto((tmp_path / "page.html").as_uri())
    dot = tab.locator(".scatterlayer .point").first.bounding_box()
    tab.mouse.move(dot["x"] + dot["width"] / 2, dot["y"] + dot["height"] / 2)
    assert tab.locator(".hovertext").text_content() == "L5H1accuracy 100.0%rank 1"
    assert tab.locator("body").text_content().count(HOSTILE) >= 3
    assert tab.evaluate("window.hit") is None and not tab.errors


def test_figures_of_a_model_keep_prompts_and_captions_as_text(model, photo, tab, tmp_path):
    page = Page("figures")
    page.figure(viz.marked_caption(f"A dog by a cat. {HOSTILE}", truth=["cat"], image=photo))
    page.figure(viz.attention_on_image(model, HOSTILE, image=photo, head=(1, 2)))
    page.figure(viz.logit_lens(model, HOSTILE, image=photo))
    page.save(tmp_path / "page.html")
    tab.goto((tmp_path / "page.html").as_uri())
    marked = tab.locator(".annotation-text tspan[style*='bold']").all_text_contents()
    assert marked == ["dog\u00a0✗", "cat"] and "<script>" in tab.locator(".annotation-text").text_content()
    assert sum(HOSTILE in each for each in tab.locator("figcaption").all_text_contents()) == 2
    assert tab.evaluate("window.hit") is None and not tab.errors


def test_the_floor_is_what_noise_reaches_and_a_planted_head_clears_it():
    trusted, untrusted = torch.randn(2, 60, 7, 3, 8, generator=torch.Generator().manual_seed(0))
    noise = train_probes(trusted, untrusted).accuracy.max()
    trusted[:, 5, 1] += 4
    scores = train_probes(trusted, untrusted, floor=True)
    assert scores.floor == pytest.approx(float(noise), abs=0.08) and scores.accuracy[5, 1] == 1
    assert f"shuffled labels reach {scores.floor:.0%}" in viz.head_heatmap(scores).layout.title.subtitle.text


def test_the_other_heatmaps_and_the_head_panel_hold_the_fit(ict):
    image, object_ = ict.image.shift[2, 1], ict.object.shift[2, 1]
    cosine = float(image @ object_ / image.norm() / object_.norm())
    assert viz.head_heatmap(ict, show="agreement").data[0].z[2, 1] == pytest.approx(cosine, abs=1e-5)
    assert viz.head_heatmap(ict, show="shift").data[0].z[2, 1] == pytest.approx(
        float(image.norm() / ict.image.norm[2, 1])
    )
    _, trusted, untrusted = viz.head_activations(ict, "L2H1").data[:3]
    gaps = (ict.image.trusted.float() - ict.image.untrusted)[:, 2, 1] @ image / image.norm()
    assert trusted.x - untrusted.x == pytest.approx(gaps.numpy(), abs=1e-4)
    with pytest.raises(InputError, match="there is no head"):
        viz.head_activations(ict, (3, 0))


def test_attention_lands_on_the_part_of_the_photo_that_its_token_shows(family, photo):
    boxes = family.image_token_boxes(photo)
    token = int((~boxes.isnan().any(1)).nonzero()[5])
    position = family.image_token_mask("Why?", image=photo)[0].nonzero()[token, 0]

    def stare(pattern, hook):
        pattern[0, 2, -1] = torch.eye(pattern.shape[-1])[position]

    with family.hooks([("blocks.1.attn.hook_pattern", stare)]):
        overlays = viz.attention_on_image(family, "Why?", image=photo, head=(1, 2)).data
    lit = [(each, *np.nonzero(each.z > 0)) for each in overlays if (each.z > 0).any()]
    ((overlay, rows, columns),) = lit
    found = [overlay.x[columns.min()], overlay.y[rows.min()], overlay.x[columns.max() + 1], overlay.y[rows.max() + 1]]
    assert found == pytest.approx(boxes[token].tolist(), abs=1)
    assert np.nanmax(overlay.z) == pytest.approx(int((~boxes.isnan().any(1)).sum()))
    assert len(viz.noised_views(family, photo, boxes=[(20, 10, 40, 30)]).data) == 3


def test_token_figures_agree_with_the_bare_model(ict, photo, model):
    eager = copy.deepcopy(model)
    eager.hf_model.set_attn_implementation("eager")
    inputs = model.prepare("Is there a cat?", image=photo)
    output, is_image = eager.hf_model(**inputs, output_attentions=True), model.image_token_mask(inputs)[0]
    plain, steered = viz.image_attention(model, "Is there a cat?", image=photo, steering=ict).data
    shares = torch.cat(output.attentions)[..., is_image].sum(-1).mean((0, 1))[-len(plain.y) :]
    assert plain.y == pytest.approx(shares.tolist(), abs=1e-5) and plain.y != pytest.approx(steered.y, abs=1e-3)
    (lens,) = viz.logit_lens(model, "Is there a cat?", image=photo, last=3).data
    assert lens.z[-1] == pytest.approx(output.logits[0, -3:].softmax(-1).amax(-1).tolist(), abs=1e-5)


def test_attention_is_drawn_from_a_word_of_the_prompt(model, photo):
    drawn = partial(viz.attention_on_image, model, "Is there a cat?", image=photo, head=(1, 2))
    position = model.get_token_position(" cat", "Is there a cat?", image=photo)
    assert drawn(at="cat") == drawn(at=position) != drawn()
    with pytest.raises(InputError, match="not in the prompt"):
        drawn(at="dog")
