"""Figures and tables, in a real browser where there is one."""

import shutil
from dataclasses import replace

import pytest
import torch

from ictlens import InputError, Results, evaluate, sweep, train_probes, viz
from ictlens.page import Page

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
    ("low", "high", "words"), [(0.01, 0.1, "above"), (-0.1, -0.01, "below"), (0, 0.1, "not distinguishable from")]
)
def test_a_loss_is_said_as_plainly_as_a_gain(low, high, words):
    gap = {"accuracy_vs_plain": 0.05, "accuracy_vs_plain_low": low, "accuracy_vs_plain_high": high}
    results = Results([{"benchmark": "b", "method": "ict", "n": 2, "accuracy": 0.5, **gap}])
    assert results.verdicts() == [f"b: ict's accuracy is {words} plain."]
    for shown in (str(results), results.markdown(), results._repr_html_()):
        assert f"+5.0 [{100 * low:+.1f}, {100 * high:+.1f}]" in shown
    assert results.to_frame()["accuracy_vs_plain_low"].tolist() == [low]


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
def test_in_a_browser_hover_names_the_head_and_text_stays_text(planted, model, ict, questions, tmp_path):
    from playwright.sync_api import sync_playwright

    page = Page(HOSTILE)
    page.figure(viz.head_heatmap(planted, top_k=1))
    page.figure(viz.head_heatmap(replace(ict, model=replace(ict.model, name=HOSTILE))))
    page.results(evaluate(model, [replace(question, benchmark=HOSTILE) for question in questions], progress=False))
    page.save(tmp_path / "page.html")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        tab, errors = browser.new_context(offline=True).new_page(), []
        tab.on("pageerror", lambda error: errors.append(error))
        tab.on("console", lambda message: message.type == "error" and errors.append(message.text))
        tab.goto((tmp_path / "page.html").as_uri())
        dot = tab.locator(".scatterlayer .point").first.bounding_box()
        tab.mouse.move(dot["x"] + dot["width"] / 2, dot["y"] + dot["height"] / 2)
        assert tab.locator(".hovertext").text_content() == "L5H1accuracy 100.0%rank 1"
        assert tab.locator("body").text_content().count(HOSTILE) >= 3
        assert tab.evaluate("window.hit") is None and not errors
