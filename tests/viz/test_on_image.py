"""Numbers and words on the photo."""

from contextlib import ExitStack

import numpy as np
import oracle
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ictlens import HookedLVLM, InputError, pointing_heads, sample_photos, viz
from ictlens.core.page import Page
from ictlens.models.geometry import covered

HOSTILE = "<img src=x onerror=window.hit=1>"


def under(heatmap, x, y):
    """What a heatmap holds at a point of the photo; NaN outside it."""
    row, column = np.searchsorted(heatmap.y, y) - 1, np.searchsorted(heatmap.x, x) - 1
    inside = 0 <= row < len(heatmap.z) and 0 <= column < len(heatmap.z[0])
    return heatmap.z[row][column] if inside else np.nan


def centres(boxes):
    """Of the tokens that show more than a sliver of the photo."""
    wide = (boxes[:, 2:] - boxes[:, :2] > 0.1).all(1)
    return {token: ((box[:2] + box[2:]) / 2).tolist() for token, box in enumerate(boxes) if wide[token]}


def test_every_token_keeps_its_own_value_at_its_own_place(family, photo):
    boxes, inputs = family.image_token_boxes(photo), family.prepare("Why?", image=photo)
    is_image = family.image_token_mask(inputs)
    figure = viz.on_image(is_image.cumsum(1).bfloat16() - 1, family, image=photo, prompt=inputs)
    assert len(figure.data) <= 2 and not figure.layout.sliders
    for token, centre in centres(boxes).items():
        assert [under(each, *centre) for each in figure.data].count(token) == 1


@settings(derandomize=True, max_examples=8, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 6), st.integers(1, 6)), min_size=1, max_size=3))
def test_each_grid_over_the_photo_gets_a_panel(photo, grids):
    cells = [
        torch.tensor([[x / nx, y / ny, (x + 1) / nx, (y + 1) / ny] for y in range(ny) for x in range(nx)])
        for nx, ny in grids
    ]
    boxes = torch.cat([*cells, torch.full((1, 4), torch.nan)]) * torch.tensor(photo.size * 2)
    figure = viz.on_image(range(len(boxes)), image=photo, boxes=boxes)
    assert [each.z.shape[::-1] for each in figure.data] == grids
    assert [value for each in figure.data for value in each.z.flat] == list(range(len(boxes) - 1))


def test_one_scale_serves_all_layers_and_centres_on_zero_if_a_value_is_negative(model, photo):
    def ends(values):
        scale = viz.on_image(values, model, image=photo).layout.coloraxis
        return scale.cmin, scale.cmax

    ramp = torch.arange(16.0, requires_grad=True)
    assert ends([ramp, 2 * ramp]) == (0, 30) and ends(ramp - 12) == (-12, 12) and ends(ramp + 100) == (100, 115)
    assert ends(ramp > 3) == (0, 1) == ends(ramp * 0) and ends((ramp / 15).log().clamp_min(-1) / (ramp > 0)) == (-1, 1)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((4, 4), {}, r"give \[16\] or \[layer, 16\]"),
        ((2, 3, 16), {}, r"shape \[2, 3, 16\]"),
        ((30,), {}, "prompt= too"),
        ((99,), {"prompt": "Why?"}, "for 99 positions"),
        ((2, 16), {"layers": [3]}, "1 labels for 2 rows"),
        ((16,), {"image": None}, "give image="),
        ((16,), {"boxes": torch.ones(16, 2)}, "x0, y0, x1, y1"),
        ((16,), {"boxes": torch.ones(16, 4)}, "has an area"),
    ],
)
def test_values_that_cannot_be_placed_are_refused(model, photo, shape, options, message):
    with pytest.raises(InputError, match=message):
        viz.on_image(torch.ones(shape), model, **{"image": photo, **options})


@torch.no_grad()
def bare_lens(model, prompt, photo, every=1):
    """Probabilities, [layer, image token, d_vocab], by plain torch hooks."""
    bare, states = model.hf_model, []
    inputs, decoder = oracle.inputs_for(model, prompt, photo), bare.get_decoder()
    with ExitStack() as stack:
        for layer in decoder.layers:
            stack.enter_context(layer.register_forward_hook(lambda _, args, output: states.append(output.clone())))
        bare(**inputs)
    hidden = torch.cat(states)[::every, inputs["input_ids"][0] == model.prompter.image_token]
    return bare.get_output_embeddings()(decoder.norm(hidden)).softmax(-1)


def check_lens(model, figure, chances, spellings, every=1):
    words = model.tokenizer.batch_decode([[token] for token in range(chances.shape[-1])])
    of_word, written = chances[..., [word in spellings for word in words]].sum(-1), []
    for layer, step in enumerate(figure.layout.sliders[0].steps[::every]):
        z, texts = step.args[0]["z"], step.args[0]["text"]
        for index in range(0, len(figure.data), 2):  # a panel has its colours, and then its words
            cells = figure.data[index].customdata
            tokens, hovers = cells[cells >= 0], np.array(texts[index])[cells >= 0]
            assert np.array(z[index])[cells >= 0] == pytest.approx(of_word[layer, tokens].numpy(), abs=1e-4)
            listed = [[float(line.rpartition(" ")[2][:-1]) / 100 for line in each.split("<br>")] for each in hovers]
            assert listed == pytest.approx(chances[layer, tokens].topk(2).values.numpy(), abs=6e-4)
            best = [words[each].strip() for each in chances[layer, np.unique(tokens)].argmax(-1)]
            written += zip(best, texts[index + 1], strict=True)
    assert {word == text for word, text in written if word.isalpha() and len(word) < 7} == {True}


def test_the_patch_lens_reads_the_bare_models_hidden_states(family, cpu_family, photo, monkeypatch):
    monkeypatch.setattr("ictlens.viz.lens._LOGITS_AT_ONCE", 7 * family.cfg.d_vocab)
    figure = viz.patch_lens(family, photo, word="A", top_k=2)
    check_lens(cpu_family, figure, bare_lens(cpu_family, "Is there a dog?", photo), ("a", " a", "A", " A"))


@pytest.mark.real
def test_on_real_weights_the_lens_and_pointing_agree_with_the_bare_model():
    name, coffee = "HuggingFaceTB/SmolVLM-256M-Instruct", sample_photos()["coffee"]
    model, prompt = HookedLVLM.from_pretrained(name, tiling=False, device="cpu"), "Is there a spoon in the image?"
    figure = viz.patch_lens(model, coffee.image, word="spoon", top_k=2)
    found = pointing_heads(model, coffee, max_area=0.2, progress=False)

    decoder, patterns = model.hf_model.get_decoder(), []
    decoder.set_attn_implementation("eager")
    for layer in decoder.layers:
        layer.self_attn.register_forward_hook(lambda _, args, output: patterns.append(output[1]))
    chances = bare_lens(model, prompt, coffee.image, every=14)
    check_lens(model, figure, chances, ("spoon", " spoon", "Spoon", " Spoon"), every=14)
    ids = oracle.inputs_for(model, prompt, coffee.image)["input_ids"][0]
    weights = torch.cat(patterns)[:, :, ids.tolist().index(model.to_single_token(" spoon"))]
    weights = weights[..., ids == model.prompter.image_token]
    inside = covered(model.image_token_boxes(coffee.image), coffee.objects["spoon"])
    oracle.close(found.share, weights @ inside / weights.sum(-1), 1e-3)
    assert (15, 6) in found.top_heads(8)


def test_a_word_of_several_tokens_is_stood_for_by_its_first(model, photo):
    assert viz.patch_lens(model, photo, word="catkin").layout.title.subtitle.text.endswith("colour: ' cat'")
    with pytest.raises(InputError, match="word= is empty"):
        viz.patch_lens(model, photo, word=" ")


def test_in_a_browser_the_slider_changes_the_layer_and_labels_stay_text(model, photo, tab, tmp_path):
    labels = {"title": HOSTILE, "about": HOSTILE, "unit": "<b>u</b>", "layers": [7, HOSTILE]}
    page = Page("figures")
    page.figure(viz.on_image(torch.arange(32).view(2, 16), model, image=photo, **labels))
    page.save(tmp_path / "page.html")
    tab.goto((tmp_path / "page.html").as_uri())
    assert tab.locator("body").text_content().count(HOSTILE) >= 3
    tab.locator(".slider-rail-touch-rect").click(position={"x": 12, "y": 5})
    cells = tab.locator(".hm image").bounding_box()
    tab.mouse.move(cells["x"] + 0.4 * cells["width"], cells["y"] + 0.4 * cells["height"])
    assert tab.locator(".hovertext").text_content() == "image token 5<b>u</b>: 5"
    assert tab.evaluate("window.hit") is None and not tab.errors
