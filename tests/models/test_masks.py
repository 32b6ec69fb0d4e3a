"""The masks of one image, of the tokens under a box, and of a word."""

import copy
import re

import pytest
import tiny
import torch
from chats import FIRST, SECOND, by_the_processor, dialogue, image, turn
from conftest import picture
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import close
from test_positions import SCORES, words

from ictlens import HookedLVLM, InputError, noised_inputs
from ictlens.core.images import painted
from ictlens.models import geometry

pytestmark = pytest.mark.usefixtures("no_grad")

BOX = (20, 12, 30, 22)


@pytest.fixture(scope="module")
def llava():
    return tiny.build("llava")


def test_an_images_tokens_are_those_that_its_pixels_change(family):
    pairs = ([FIRST, SECOND], [FIRST, picture(3, SECOND.size)])
    before, after = (family.prepare(["a", "b cat", "c"], image=[None, FIRST, pair]) for pair in pairs)
    at = family.positions(before)
    changed = (family(before, stop_at_layer=0) - family(after, stop_at_layer=0)).abs().amax(-1).to(
        at.real.device
    ) > 1e-4
    assert torch.equal(at.image_number(1) & ~at.boxes.isnan().any(-1), changed & ~at.boxes.isnan().any(-1))
    assert not (changed & ~at.image_number(1)).any() and at.boxes[~at.image].isnan().all()
    assert torch.equal(at.image_number(0) ^ at.image_number(1), at.image)
    assert torch.equal(at.image_number(-1)[1:], torch.stack([at.image[1], at.image_number(1)[2]]))
    assert torch.equal(family.positions(before["input_ids"]).image_number(1), at.image_number(1))
    close(at.boxes[1, at.image[1]].cpu().nan_to_num(), family.image_token_boxes(FIRST).nan_to_num())
    under = at.under(BOX, image_number=1)
    assert under.any() and not (under & ~at.image_number(1)).any() and under.sum() < at.image_number(1).sum()


@pytest.mark.parametrize("kind", ["gemma3", "idefics3"])
def test_tiles_are_one_image_in_a_processors_own_output_padded_on_the_right(kind):
    model, wide = tiny.build(kind, tiling=True), picture(4, (700, 300))
    batch = [[turn("user", image(wide), image(FIRST), image(wide), "a dog")], dialogue()]
    theirs = by_the_processor(model, batch, padding=True, padding_side="right", **{model.prompter.family.tiling: True})
    left, right = model.positions(batch), model.positions(theirs)
    assert left.image_number(0)[0].sum() > 16 and model.prepare(theirs).pictures == []
    for mask in (*(lambda at, n=n: at.image_number(n) for n in range(3)), lambda at: at.word("dog")):
        assert torch.equal(mask(left)[left.real], mask(right)[right.real]) and not mask(right)[~right.real].any()
    with pytest.raises(InputError, match=r"model\.prepare"):
        right.under(BOX, image_number=0)


def test_images_with_nothing_between_them_are_told_apart():
    hf_model, processor = tiny.randomise(*tiny.onevision())
    processor.chat_template = tiny.template("<image>")
    model = HookedLVLM(hf_model, processor)
    inputs = model.prepare("?", image=[FIRST, SECOND])
    assert [int(model.positions(inputs).image_number(n).sum()) for n in (0, 1)] == [17, 17]
    with pytest.raises(InputError, match="where an image ends"):
        model.positions(inputs["input_ids"]).image_number(0)


@pytest.mark.parametrize(
    ("kind", "count"), [("llava", 1), ("idefics3", 1), ("llava_onevision", 1), ("llava_onevision", 2)]
)
def test_the_tokens_under_a_box_are_those_that_painting_it_changes(kind, count):
    model, photo, box = tiny.build(kind), picture(5, (640, 480)), (250, 30, 285, 50)
    for name, module in model.hf_model.named_modules():
        if "vision" in name and name.endswith("self_attn.out_proj"):  # so that patches do not mix
            module.weight.zero_()
    pair = ([FIRST, each][-count:] for each in (photo, painted(photo, [box], "white")))
    before, after = (model.prepare("?", image=each) for each in pair)
    difference = (model(before, stop_at_layer=0) - model(after, stop_at_layer=0)).abs().amax(-1)
    assert torch.equal(model.positions(before).under(box, image_number=-1), difference > 0.1 * difference.max())


@pytest.mark.parametrize("size", [(20, 12), (60, 44), (640, 427), (1001, 333)])
def test_a_box_on_the_grid_has_exactly_its_cells_and_any_visible_box_has_some(size):
    model, (width, height) = tiny.build("internvl", tiling=False), size
    at = model.positions("?", image=picture(0, size))

    @settings(derandomize=True, max_examples=25, deadline=None, database=None)
    @given(*[st.lists(st.integers(0, 4), min_size=2, max_size=2, unique=True).map(sorted)] * 2)
    def on_the_grid(xs, ys):
        expected = torch.zeros(4, 4, dtype=torch.bool)
        expected[slice(*ys), slice(*xs)] = True
        box = (xs[0] * width / 4, ys[0] * height / 4, xs[1] * width / 4, ys[1] * height / 4)
        assert torch.equal(at.under(box)[at.image].view(4, 4), expected)

    on_the_grid()
    for x, y in ((0, 0), (width - 1, height - 1), (width // 2, height // 4)):
        assert at.under((x, y, x + 1, y + 1)).any()
    corners = [(0, 0, 2, 2), (width - 2, height - 2, width + 50, height + 50)]
    assert at.under(torch.tensor(corners))[at.image].nonzero()[:, 0].tolist() == [0, 15]


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(
    st.lists(
        st.sampled_from(["dog", "Dog", "dogs", "hotdog", "é", "dogé", "猫", " ", " ", "\n", "?", "🐕"]), max_size=9
    )
)
def test_a_word_is_the_tokens_that_the_tokenizers_offsets_give(llava, pieces):
    prompt = "dog " + "".join(pieces) + " é猫"
    text, at = llava.prompter.chat(prompt, 0), llava.positions(prompt)
    offsets = llava.tokenizer(text, return_offsets_mapping=True, add_special_tokens=False)["offset_mapping"]
    for word, pattern in (("dog", "(?<![a-zé])dog(?![a-zé])"), ("É", "(?<![a-zé])é(?![a-zé])"), ("猫", "猫")):
        spans = [found.span() for found in re.finditer(pattern, text, re.IGNORECASE)]
        assert at.word(word)[0].tolist() == [any(a < stop and start < b for start, stop in spans) for a, b in offsets]


def test_phrases_occurrences_and_rows_that_lack_them(llava):
    inputs = llava.prepare(["a Brown\n dog, a USER or brown dog", "a cat"], reply=["No", "brown dog"])
    at, ids = llava.positions(inputs), inputs["input_ids"]
    assert words(llava, ids, at.word(" brown dog", occurrence=0)) == ["Brown\n dog", "brown dog"]
    assert words(llava, ids, at.word("brown dog", occurrence=-2)) == ["Brown\n dog", ""]
    assert words(llava, ids, at.word("user")) == ["USER", ""]


def test_masks_follow_noised_changed_and_copied_inputs(llava):
    inputs = llava.prepare("a dog", image=FIRST)
    at, ids = llava.positions(inputs), inputs["input_ids"]
    for other in (noised_inputs(llava, "a dog", image=FIRST), dict(inputs), copy.deepcopy(inputs)):
        assert torch.equal(llava.positions(other).under(BOX), at.under(BOX))
    twice = inputs.changed({name: torch.cat([value, value]) for name, value in inputs.items()})
    assert torch.equal(llava.positions(twice).under(BOX), at.under(BOX).expand(2, -1))
    cat = inputs.changed({"input_ids": ids.masked_fill(at.word("dog"), llava.to_single_token(" cat"))})
    assert torch.equal(llava.positions(cat).word("cat"), at.word("dog"))
    swapped = inputs.changed({"pixel_values": llava.prepare("?", image=SECOND)["pixel_values"]})
    assert swapped.pictures[0][0].size == SECOND.size


@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 3}, {"use_cache": False}, {"cache_implementation": "static"}], ids=str
)
@pytest.mark.parametrize("bare", [False, True])
def test_hooks_see_the_same_masks_in_every_step(llava, options, bare):
    inputs, passes = llava.prepare([dialogue(), "a cat"], image=[None, FIRST]), []
    options = {"max_new_tokens": 3, "min_new_tokens": 3, **options}

    def masks(at):
        return torch.stack([at.image_number(1), at.under(BOX, image_number=-1), at.word("kite"), at.boxes[..., 0] > 9])

    def note(_, hook):
        passes.append((masks(hook.positions), masks(hook.key_positions)))
        assert not hook.key_positions.word("zebra").any()

    with llava.hooks([(SCORES, note)]):
        llava.hf_model.generate(**inputs, **options) if bare else llava.generate(inputs, **options)
        llava.hf_model(**inputs) if bare else llava(inputs)
    expected = masks(llava.positions(inputs))
    assert torch.equal(passes.pop()[0], expected) and len(passes) == 3
    for step, (own, keys) in enumerate(passes):
        assert torch.equal(keys[..., : inputs.shape[1]], expected.repeat_interleave(options.get("num_beams", 1), 1))
        assert keys.shape[2] == inputs.shape[1] + step and torch.equal(own, keys[..., -own.shape[2] :])


def test_a_generated_word_moves_with_its_beam(llava):
    allowed, seen = [llava.to_single_token(word) for word in (" dog", " cat", " cup")], {True: [], False: []}
    options = {"num_beams": 3, "max_new_tokens": 6, "prefix_allowed_tokens_fn": lambda *_: allowed}
    for use_cache, masks in seen.items():  # without a KV cache, each pass is given every token
        with llava.hooks([(SCORES, lambda _, hook, masks=masks: masks.append(hook.key_positions.word("dog")))]):
            llava.generate("What is it", use_cache=use_cache, **options)
    assert seen[True][-1].any() and all(map(torch.equal, *seen.values(), strict=True))


def test_preparing_a_photo_again_reuses_its_pixels_until_it_or_a_setting_changes(monkeypatch):
    model, photo, calls = tiny.build("llava"), picture(6), []
    call = type(model.processor.image_processor).__call__
    monkeypatch.setattr(
        type(model.processor.image_processor), "__call__", lambda *a, **k: calls.append(1) or call(*a, **k)
    )
    model.prepare("a", image=photo)["pixel_values"].zero_()
    first = model.prepare("b", image=photo)["pixel_values"]
    assert len(calls) == 1 and first.any()
    photo.paste("white", BOX)
    assert not torch.equal(first, second := model.prepare("b", image=photo)["pixel_values"])
    model.processor.image_processor.image_mean = (0.0, 0.0, 0.0)
    assert not torch.equal(second, model.prepare("b", image=photo)["pixel_values"])


def test_token_boxes_are_measured_once_for_a_size_and_again_for_other_settings(monkeypatch):
    model, measured = tiny.build("llava"), []
    measure = geometry.token_boxes
    monkeypatch.setattr(geometry, "token_boxes", lambda *arguments: measured.append(1) or measure(*arguments))
    model.image_token_boxes(FIRST).zero_()
    cropped = model.image_token_boxes(picture(7))
    assert model.positions("?", image=picture(8)).under(BOX).any() and len(measured) == 1
    model.processor.image_processor.size = {"shortest_edge": 64}
    assert 0 < cropped[0, 0] < model.image_token_boxes(FIRST)[0, 0]


@pytest.mark.parametrize(
    ("images", "ask", "cause"),
    [
        (0, lambda at: at.image_number(0), "no image"),
        (0, lambda at: at.under(BOX), "no image"),
        (2, lambda at: at.image_number(2), "choose from -2 to 1"),
        (2, lambda at: at.image_number(0.5), "whole number"),
        (1, lambda at: at.image_number(0, frame=0), "still image"),
        (2, lambda at: at.under(BOX), "say which"),
        (1, lambda at: at.under((0, 0, 6, 44)), "cropped off"),
        (1, lambda at: at.under((60, 0, 90, 44)), "outside the photo"),
        (1, lambda at: at.under((30, 20, 10, 10)), "not a width and height"),
        (1, lambda at: at.under((0.2, 0.2, 0.6, 0.6)), "multiply"),
        (1, lambda at: at.under([]), "a box is"),
        (1, lambda at: at.under("dog"), "a box is"),
        (1, lambda at: at.word("do"), "not among"),
        (1, lambda at: at.word("dog", occurrence=1), "occurrence 1"),
        (1, lambda at: at.word(["dog", "cat"]), "one word or phrase"),
    ],
)
def test_a_mask_that_would_mark_nothing_is_refused(llava, images, ask, cause):
    with pytest.raises(InputError, match=cause):
        ask(llava.positions("a dog", image=[FIRST] * images))
