"""The explorer: its state from Python, and the whole widget in a real JupyterLab."""

import lab
import pytest
import torch
from conftest import picture
from playwright.sync_api import expect

from ictlens import InputError, explore
from ictlens.engine.prefix import PrefixPath

PROMPT = "Is there a cat in the image? Please answer yes or no."
HOSTILE = "<img src=x onerror=window.hit=1>"


@torch.no_grad()
def p_yes(model, photo, hooks):
    logits = model.run_with_hooks(PROMPT, image=photo, fwd_hooks=hooks)[0, -1]
    return model.shared_prefix().vocabulary.margin(logits).sigmoid().item()


def test_the_controls_steer_as_hooks_do_and_the_image_is_encoded_once(model, ict, photo, monkeypatch):
    widget = explore(ict, model, photos=photo, prompt=PROMPT)
    monkeypatch.delattr(PrefixPath, "encode")
    widget.prompt = "Is it?"
    widget.prompt, widget.alpha, widget.beta, widget.top_k = PROMPT, 0.5, -1, 2
    assert widget.answers["plain"]["p_yes"] == pytest.approx(p_yes(model, photo, []), abs=1e-4)
    assert widget.answers["steered"]["p_yes"] == pytest.approx(p_yes(model, photo, ict.hooks(0.5, -1, 2)), abs=1e-4)
    steered = set(widget.shift().heads)
    off, on = min(steered), min(set(ict.shift(1, 1, 12).heads) - steered)
    widget.toggled = [off, on]
    assert set(widget.shift().heads) == steered - {off} | {on}
    assert widget.answers["steered"]["p_yes"] == pytest.approx(p_yes(model, photo, widget.hooks()), abs=1e-4)
    widget.method = "ict-plus"
    assert widget.answers["steered"]["p_yes"] == pytest.approx(p_yes(model, photo, ict.plus.hooks()), abs=1e-4)


def test_a_bad_prompt_is_shown_and_the_next_good_one_answers(model, ict, photo):
    widget = explore(ict, model, photos=[photo], prompt=PROMPT)
    before, widget.prompt = widget.answers, "word " * 5000
    assert "over the limit" in widget.answers["error"]
    widget.prompt = PROMPT
    assert widget.answers == before


def test_without_a_model_there_are_panels_and_no_answers(ict, photo):
    widget = explore(ict)
    widget.head = "L2H3"
    assert widget.panel["head"] == [2, 3] and not widget.answers
    with pytest.raises(InputError, match="only with a model"):
        explore(ict, photos=photo)


def test_in_jupyterlab(model, model_folder, ict, photo, tab, tmp_path):
    ict.at(0.0).save(tmp_path / "s.safetensors")
    photo.save(tmp_path / "a.png")
    picture(1).save(tmp_path / "b.png")
    code = (
        "from ictlens import HookedLVLM, explore\n"
        f"model = HookedLVLM.from_pretrained({model_folder!r}, device='cpu')\n"
        f"explore('s.safetensors', model, photos={{{HOSTILE!r}: 'a.png'}}, prompt={PROMPT!r})"
    )
    expect.set_options(timeout=30_000)
    with lab.running(tab, tmp_path, code):
        widget = tab.locator(".ictlens-explorer")
        for head in ("L2H1", "L0H3"):
            widget.locator(f"[data-head={head}]").first.click()
            expect(widget.locator(".panel h3")).to_have_text(head)

        plain, steered = (widget.locator(f".{kind} .p-yes") for kind in ("plain", "steered"))
        before, after = (f"P(yes) {p_yes(model, photo, ict.hooks(alpha, 0)):.1%}" for alpha in (0, 1))
        expect(steered).to_have_text(before)
        widget.locator("[name=alpha]").fill("1")
        expect(steered).to_have_text(after)
        assert plain.text_content() == before != after

        widget.locator("[name=level]").select_option("Object level")
        widget.locator("[name=first]").fill("1")
        expect(widget.locator("[data-head]")).to_have_count(8)
        assert widget.locator("[name=photo] option").text_content() == HOSTILE and tab.evaluate("window.hit") is None
        widget.locator("[type=file]").set_input_files(tmp_path / "b.png")
        expect(plain).to_have_text(f"P(yes) {p_yes(model, picture(1), []):.1%}")
