"""`patch`, `path_patch`, `knockout` and `ablate` against a loop of whole passes of the bare model."""

import copy
from itertools import product

import loops
import pytest
import tiny
import torch
from conftest import picture
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import close

from ictlens import (
    HookedLVLM,
    InputError,
    ablate,
    knockout,
    log_prob,
    logit_diff,
    noised_inputs,
    patch,
    path_patch,
    viz,
)

pytestmark = pytest.mark.few_families

PROMPT = "Is there a cat in the image?"
LAYERS, HEADS = range(3), range(4)


def pair(model, photo, prompt=PROMPT, **options):
    clean = model.prepare(prompt, image=photo, **options)
    return clean, noised_inputs(model, clean)


def change(model, inputs, metric):
    """A function from torch hooks to how far they move the metric."""
    plain = metric(loops.logits(model, inputs))
    return lambda *hooks: metric(loops.logits(model, inputs, *hooks)) - plain


def grid(values, *shape):
    return torch.stack(list(values)).view(*shape).cpu()


def middle(at):
    """A few image tokens, with others on both sides."""
    return at.image & (at.image.cumsum(1) > 5) & (at.image.cumsum(1) < 9)


def test_patching_the_stream_by_layer_and_group(family, photo):
    (clean, corrupted), metric = pair(family, photo), logit_diff(family, "Yes", "No")
    at, donor, moved = (
        family.positions(clean),
        loops.read(family, clean, "resid_pre"),
        change(family, corrupted, metric),
    )
    groups = {"some": middle(at), "question": at.question, "last": at.last}
    found = patch(family, clean, corrupted, site="resid_pre", groups=groups, metric=metric)
    cells = product(LAYERS, groups.values())
    close(found.values, grid((moved(loops.replaced(family, "resid_pre", i, m, donor[i])) for i, m in cells), 3, 3))
    assert found.values[0, 0] != 0 and not found.values[0, 1:].any()  # the words are the same in both runs
    close(found.baseline, metric(loops.logits(family, corrupted)))
    close(found.clean, metric(loops.logits(family, clean)))


def test_patching_each_head_at_the_last_token(family, photo):
    (clean, corrupted), metric = pair(family, photo), logit_diff(family, "Yes", "No")
    last, donor, moved = family.positions(clean).last, loops.read(family, clean, "z"), change(family, corrupted, metric)
    expected = (moved(loops.replaced(family, "z", i, last, donor[i], [h])) for i, h in product(LAYERS, HEADS))
    close(patch(family, clean, corrupted, site="z", metric=metric).values, grid(expected, 3, 4))


def test_patching_all_image_features_gives_the_clean_run(family, photo):
    (clean, corrupted), metric = pair(family, photo), logit_diff(family, "Yes", "No")
    found = patch(family, clean, corrupted, site="image_embed", metric=metric)
    close(found.values, change(family, corrupted, metric)() + found.clean.to(family.cfg.device) - found.baseline.item())
    assert found.values.abs() > 1e-3


def test_knockout_in_windows(family, photo):
    x, metric = family.prepare(PROMPT, image=photo), logit_diff(family, "Yes", "No")
    at, moved = family.positions(x), change(family, x, metric)
    source, target = at.image & (at.image.cumsum(1) > 3), at.last | at.question | middle(at)
    windows = [(0, 1), (0, 1, 2), (1, 2)]
    expected = (moved(*(loops.cut(family, layer, source, target) for layer in window)) for window in windows)
    close(knockout(family, x, source=source, target=target, window=3, metric=metric).values, grid(expected, 3))
    expected = (moved(loops.cut(family, layer, source, target, head)) for layer, head in product((1, 2), HEADS))
    options = {"source": source, "target": target, "metric": metric, "layers": [1, 2], "by_head": True}
    close(knockout(family, x, **options).values, grid(expected, 2, 4))


@pytest.mark.parametrize("kind", ["q", "k", "v", "logits"])
def test_path_patching(family, photo, kind):
    (clean, corrupted), metric = pair(family, photo), logit_diff(family, "Yes", "No")
    options = {"receiver": "logits"} if kind == "logits" else {"receiver": "L1H2", "input": kind}
    found = path_patch(family, clean, corrupted, metric=metric, **options).values
    z, plain = loops.read(family, clean, "z"), metric(loops.logits(family, corrupted))
    sender, receiver = ((1, 3), (2, 0)) if kind == "logits" else ((0, 1), (1, 2))
    close(found[sender][None], metric(loops.along_path(family, corrupted, z, sender, receiver, kind)) - plain, 2e-5)
    assert found[sender] != 0 and found.shape == (3, 4) and (kind == "logits" or not found[1:].any())


def test_zero_ablation_and_its_curve(family, photo):
    x, metric = family.prepare(PROMPT, image=photo), logit_diff(family, "Yes", "No")
    last, moved, found = family.positions(x).last, change(family, x, metric), ablate(family, x, metric=metric)
    close(found.values[1], grid((moved(loops.replaced(family, "z", 1, last, 0.0, [head])) for head in HEADS), 4))
    assert found.curve.axes == {"heads kept": (0, 1, 2, 4, 8, 12)} and found.curve.values[-1] == 0
    top = found.top_heads(4)
    hooks = (loops.replaced(family, "z", i, last, 0.0, [h for h in HEADS if (i, h) not in top]) for i in LAYERS)
    close(found.curve.values[3:4], moved(*hooks))


def test_a_word_of_a_caption_is_patched_and_knocked_out(family, photo):
    clean, corrupted = pair(family, photo, "Describe the image", reply="a cat in a boat or a cup")
    at, ids = family.positions(clean), clean["input_ids"][0]
    span = at.reply & (at.reply.cumsum(1) > 3) & (at.reply.cumsum(1) < 6)

    def slowly(logits):
        return sum(logits[:, at - 1].log_softmax(-1)[:, ids[at]] for at in span[0].nonzero()[:, 0].tolist())

    metric, donor = log_prob(family, span), loops.read(family, clean, "resid_pre")
    found = patch(family, clean, corrupted, groups={"image": at.image, "reply": at.reply}, layers=1, metric=metric)
    hooks = (loops.replaced(family, "resid_pre", 1, mask, donor[1]) for mask in (at.image, at.reply))
    close(found.values, grid(map(change(family, corrupted, slowly), hooks), 1, 2))
    found = knockout(family, clean, source="image", window=None, metric=metric)
    close(found.values, change(family, clean, slowly)(*(loops.cut(family, i, at.image, at.response) for i in LAYERS)))
    close(found.baseline, slowly(loops.logits(family, clean)))


def test_estimates_are_the_true_effects_of_small_changes(family, photo):
    clean, metric = family.prepare(PROMPT, image=photo), logit_diff(family, "Yes", "No")
    pixels = clean["pixel_values"]
    noise = torch.randn(pixels.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(pixels)
    corrupted = clean.changed({"pixel_values": pixels + 0.01 * noise})
    for tool, options in [(patch, {}), (patch, {"site": "z"}), (path_patch, {"receiver": "L2H1", "input": "v"})]:
        with torch.inference_mode():  # the caller's grad mode must not matter
            true, estimate = (tool(family, clean, corrupted, metric=metric, exact=e, **options) for e in (True, False))
        assert (estimate.values - true.values).norm() < 0.1 * true.values.norm()
    assert all(weight.grad is None for weight in family.hf_model.parameters()) and not family.list_hooks()


def test_each_heads_own_input(family, photo):
    x = family.prepare(PROMPT, image=photo)
    names = [f"blocks.1.hook_{kind}_input" for kind in "qkv"]
    with torch.no_grad():
        logits, cache = family.run_with_cache(x, names_filter=[*names, "blocks.1.hook_resid_pre"])
    assert torch.equal(logits.cpu(), loops.logits(family, x).cpu())
    for name, kind in zip(names, "qkv", strict=True):
        assert cache[name].shape[2] == (4 if kind == "q" else family.cfg.n_key_value_heads)
        assert torch.equal(cache[name][:, :, 1], cache["resid_pre", 1])

        def flip(copies, hook):
            copies[:, :, 1] *= -1

        flipped = loops.read(family, x, kind, loops.tapped(family, "resid_pre", 1, torch.neg))[1]
        hook = loops.replaced(family, kind, 1, family.positions(x).real.to(flipped.device), flipped, [1])
        expected = loops.logits(family, x, hook)
        with torch.no_grad():
            close(family.run_with_hooks(x, fwd_hooks=[(name.replace("hook", "attn.hook"), flip)]), expected)
    assert not set(names) & set(family.names_to_cache(lambda name: "hook_q" in name or "input" in name))


@settings(derandomize=True, max_examples=25, deadline=None)
@given(
    site=st.sampled_from(["resid_pre", "resid_mid", "resid_post", "attn_out", "mlp_out", "z", "q", "k", "v"]),
    layer=st.sampled_from(LAYERS),
    seed=st.integers(0, 99),
)
def test_any_site_at_any_tokens_of_a_padded_batch(model, site, layer, seed):
    prompts, generator = [PROMPT, "Is it?"], torch.Generator().manual_seed(seed)
    clean, corrupted = (model.prepare(prompts, image=picture(seed + each)) for each in (0, 1))
    real = model.positions(clean).real
    mask, answers = real & (torch.rand(real.shape, generator=generator) < 0.3), torch.tensor([[7], [9]])

    def metric(logits):  # each row has its own answer
        return logits.softmax(-1).gather(1, answers)[:, 0] * 100

    found = patch(model, clean, corrupted, site=site, layers=[layer], groups=mask, metric=metric, progress=False)
    hook = loops.replaced(
        model, site, layer, mask, loops.read(model, clean, site)[layer], [1] if len(site) == 1 else None
    )
    expected = metric(loops.logits(model, corrupted, hook)[:, -1]) - metric(loops.logits(model, corrupted)[:, -1])
    close(found.each[:, 0, 1] if len(site) == 1 else found.each[:, 0], expected)


def test_patching_by_image_token_does_not_depend_on_the_size_of_a_pass(model, photo, monkeypatch):
    (clean, corrupted), metric = pair(model, photo), logit_diff(model, "Yes", "No")
    found = patch(model, clean, corrupted, groups="image_tokens", metric=metric)
    image, donor = model.positions(clean).image, loops.read(model, clean, "resid_pre")
    hooks = (loops.replaced(model, "resid_pre", 1, image & (image.cumsum(1) == n + 1), donor[1]) for n in range(16))
    close(found.values[1], grid(map(change(model, corrupted, metric), hooks), 16))
    monkeypatch.setattr("ictlens.models.budget.Budget.tokens_per_photo", 1)
    close(patch(model, clean, corrupted, groups="image_tokens", metric=metric).values, found.values, 1e-5)


def test_only_the_layers_and_tokens_that_a_change_can_reach_are_run_again(model, photo):
    (clean, corrupted), shapes = pair(model, photo), []
    with loops.layers(model)[1].mlp.register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape[1])):
        patch(model, clean, corrupted, site="z", metric=logit_diff(model, "Yes", "No"))
    assert shapes == [clean.shape[1], clean.shape[1], 8]  # both runs, then a token for each head of layers 0 and 1


def test_the_estimate_of_a_knockout_follows_the_true_effect(model, photo):
    x, metric = model.prepare(PROMPT, image=photo), logit_diff(model, "Yes", "No")
    true, estimate = (knockout(model, x, source="image_tokens", metric=metric, exact=e).values for e in (True, False))
    assert true.shape == (3, 16) and (estimate - true).norm() < 0.15 * true.norm()
    true, estimate = (knockout(model, x, source=middle, metric=metric, by_head=True, exact=e).values for e in (1, 0))
    assert true.shape == (3, 4) and (estimate - true).norm() < 0.15 * true.norm()


def test_mean_and_resampled_ablation(model):
    xs, metric = [model.prepare(PROMPT, image=picture(seed)) for seed in range(3)], logit_diff(model, "Yes", "No")
    last, z = model.positions(xs[0]).last, [loops.read(model, x, "z")[1] for x in xs]

    def slowly(values):
        return change(model, xs[0], metric)(loops.replaced(model, "z", 1, last, values, [2]))[0]

    def found(inputs, **options):
        return ablate(model, inputs, metric=metric, keep=(), progress=False, **options).each[0, 1, 2]

    close(found(xs, mode="mean"), slowly(sum(z) / 3))
    close(found(xs[0], mode="mean", reference=xs[1:]), slowly((z[1] + z[2]) / 2))
    close(found(xs[:2], mode="resample"), slowly(z[1]))
    longer = model.prepare(f"Describe it. {PROMPT}", image=picture(1))
    close(found(xs[0], mode="resample", reference=longer), slowly(loops.read(model, longer, "z")[1][:, -1:]))


def test_a_given_ranking_decides_the_curve(model, photo):
    x, metric = model.prepare(PROMPT, image=photo), logit_diff(model, "Yes", "No")
    curve, last = ablate(model, x, metric=metric, ranking=["L2H1", (0, 3)]).curve, model.positions(x).last
    hooks = (loops.replaced(model, "z", i, last, 0.0, [h for h in HEADS if (i, h) != (2, 1)]) for i in LAYERS)
    assert curve.axes["heads kept"] == (0, 1, 2)
    close(curve.values[1:2], change(model, x, metric)(*hooks))


def test_a_data_set_gives_the_mean_and_intervals(model):
    prompts, metric = [PROMPT, "Is it a dog?"] * 5, logit_diff(model, "Yes", "No")
    clean, corrupted = zip(*(pair(model, picture(seed), text) for seed, text in enumerate(prompts)), strict=True)
    groups = [{"some": middle(model.positions(x)), "last": "last"} for x in clean]
    found = patch(model, clean, corrupted, groups=groups, metric=metric, progress=False)
    each = torch.stack(
        [patch(model, *xs, groups=g, metric=metric).values for *xs, g in zip(clean, corrupted, groups, strict=True)]
    )
    close(found.values, each.mean(0))
    same = patch(model, clean, corrupted, groups={"some": middle, "last": "last"}, metric=metric, progress=False)
    close(same.each, each)
    low, high = found.interval
    torch.testing.assert_close(high - low, 2 * 1.96 * each.std(0, correction=0) / 10**0.5, rtol=0.15, atol=1e-6)
    assert list(found.to_frame().iloc[1]) == [0, "last", 0, 0, 0]


def test_half_precision_has_a_noise_floor_and_unrounded_logits(model, photo):
    half = HookedLVLM(copy.deepcopy(model.hf_model).bfloat16(), model.processor)
    metric = logit_diff(model, "cat", "dog")
    true, rough = (patch(each, *pair(each, photo), site="z", metric=metric) for each in (model, half))
    assert true.noise_floor == 0 < rough.noise_floor and (rough.values - true.values).abs().max() < rough.noise_floor
    assert len(rough.values.unique()) == 12


def test_eager_attention_gives_the_same(model, photo):
    eager = HookedLVLM(copy.deepcopy(model.hf_model), model.processor)
    eager.hf_model.set_attn_implementation("eager")
    options = {"source": "image", "window": 2, "metric": logit_diff(model, "Yes", "No")}
    for exact in (True, False):
        close(*(knockout(m, m.prepare(PROMPT, image=photo), exact=exact, **options).values for m in (eager, model)))


def test_words_are_taken_as_they_would_start_a_reply(model):
    spaced = [model.to_single_token(word) for word in (" Yes", " No")]
    assert [(each := logit_diff(model, "Yes", " No")).first, each.second] == spaced
    config, processor = tiny.llava()
    processor.chat_template = processor.chat_template.replace("ASSISTANT:", "ASSISTANT:{{ '\\n' }}")
    metric = logit_diff(HookedLVLM(*tiny.randomise(config, processor)), " Yes", "No")
    assert [metric.first, metric.second] == [model.to_single_token(word) for word in ("Yes", "No")]
    with pytest.raises(InputError, match="both start with"):
        logit_diff(model, "a cat", "a dog")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"site": "pattern"}, "choose from resid_pre"),
        ({"layers": [3]}, "layers are 0 to 2"),
        ({"groups": {"cat": "cat"}}, r"at.word\('cat'\)"),
        ({"groups": {"x": torch.ones(1, 3, dtype=torch.bool)}}, "has shape"),
        ({"groups": {"x": torch.tensor([1, 2])}}, "boolean mask"),
        ({"groups": {"x": "reply"}}, "holds no token"),
        ({"metric": lambda logits: logits}, "one number for each"),
        ({"metric": lambda logits: logits[:, -1, 3]}, "last position's logits"),
        ({"metric": lambda logits: logits[0, 3].item(), "exact": False}, "no gradient"),
        ({"metric": "Yes"}, "metric= takes"),
    ],
)
def test_bad_arguments_name_their_cause(model, photo, options, message):
    with pytest.raises(InputError, match=message):
        patch(model, *pair(model, photo), **{"metric": logit_diff(model, "Yes", "No"), **options})


def test_what_cannot_be_measured_is_refused(model, photo):
    (clean, corrupted), metric = pair(model, photo), logit_diff(model, "Yes", "No")
    for call, message in [
        (lambda: patch(model, clean, model.prepare("Is it?", image=photo), metric=metric), "do not line up"),
        (lambda: patch(model, [clean, clean], corrupted, metric=metric), "in pairs"),
        (lambda: patch(model, clean, corrupted, metric=log_prob(model)), "reply="),
        (lambda: knockout(model, clean, source="real", metric=metric), "nothing left"),
        (lambda: knockout(model, clean, source="image", window=0, metric=metric), "window=0"),
        (lambda: knockout(model, clean, source="image", window=3, by_head=True, metric=metric), "leave out window=3"),
        (lambda: path_patch(model, clean, corrupted, receiver="L0H1", metric=metric), "first layer"),
        (lambda: ablate(model, clean, mode="mean", metric=metric), "needs other examples"),
        (lambda: ablate(model, clean, keep=[13], metric=metric), "12 heads are ranked"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
    with model.hooks([("hook_embed", lambda x, hook: x)]), pytest.raises(InputError, match="has a hook"):
        patch(model, clean, corrupted, metric=metric)


def test_a_second_image_and_a_box_in_a_conversation(family):
    def prepared(second):
        photos = [{"type": "image", "image": each} for each in (picture(1), second)]
        turns = [
            [photos[0], {"type": "text", "text": "What is it"}],
            "a cat",
            [photos[1], {"type": "text", "text": PROMPT}],
        ]
        return family.prepare([{"role": ("user", "assistant")[n % 2], "content": each} for n, each in enumerate(turns)])

    clean, corrupted, metric = prepared(picture(2)), prepared(picture(3)), logit_diff(family, "Yes", "No")
    at, donor = family.positions(clean), loops.read(family, clean, "resid_pre")
    box = at.under((25, 15, 35, 25), image_number=1)
    found = patch(family, clean, corrupted, groups={"first": at.image_number(0), "box": box}, layers=1, metric=metric)
    close(found.values[:, 1], change(family, corrupted, metric)(loops.replaced(family, "resid_pre", 1, box, donor[1])))
    assert found.values[0, 0].abs() < 1e-5 < found.values[0, 1].abs()


def test_log_prob_takes_a_word_where_the_reply_first_has_it(model, photo):
    x = model.prepare([PROMPT, "What is it"], image=photo, reply=["a dog or a cat or a cat", "a cat"])
    logits, cat = loops.logits(model, x).log_softmax(-1), model.to_single_token(" cat")
    found = knockout(model, x, source="image_tokens", window=None, metric=log_prob(model, "Cat"), progress=False)
    close(found.baseline, torch.stack([logits[0, -5, cat], logits[1, -2, cat]]))
    assert len(set(found.photos)) == 1 and found.image.size == photo.size
    close(found.boxes, model.image_token_boxes(photo))
    with pytest.raises(InputError, match="in the reply= of every row"):
        knockout(model, x, source="image", metric=log_prob(model, "dog"))


def test_the_figure_of_a_word_shows_what_each_token_gives_it(model, photo):
    x = model.prepare("What is it", image=photo, reply="a cat")
    at, cat = model.positions(x), model.to_single_token(" cat")
    moved = change(model, x, lambda logits: logits[:, -2].log_softmax(-1)[:, cat])
    sources = (at.image & (at.image.cumsum(1) == n + 1) for n in range(16))
    lost = -grid((moved(*(loops.cut(model, i, source, ~at.image) for i in LAYERS)) for source in sources), 4, 4)
    drawn = torch.tensor(viz.word_on_image(model, x, "cat").data[0].z, dtype=torch.float32)
    close(drawn, lost)
    with pytest.raises(InputError, match="not in the reply"):
        viz.word_on_image(model, "Is it a kite?", "kite", image=photo)


def test_noise_on_prepared_inputs_keeps_their_words_and_is_the_same_noise(model, photo):
    clean, noised = pair(model, photo, system="What is it", reply="a cat")
    assert torch.equal(noised["input_ids"], clean["input_ids"]) and model.positions(noised).reply.sum() == 2
    assert torch.equal(noised["pixel_values"], noised_inputs(model, "?", image=photo)["pixel_values"])
    with pytest.raises(InputError, match="one still photo"):
        noised_inputs(model, PROMPT, image=[photo, photo])


@pytest.mark.parametrize("kind", ["llava_onevision", "qwen2_5_vl", "qwen3_vl", "smolvlm"])
def test_a_frame_of_a_video_is_patched_and_knocked_out(kind):
    model = tiny.build(kind)
    clean, corrupted = (model.prepare(PROMPT, video=[picture(each) for each in (0, 1, 2, last)]) for last in (3, 4))
    at, metric = model.positions(clean), logit_diff(model, "Yes", "No")
    frame, donor = at.image_number(0, frame=-1), loops.read(model, clean, "resid_pre")[1]
    found = patch(model, clean, corrupted, groups=frame, layers=1, metric=metric).values
    close(found, change(model, corrupted, metric)(loops.replaced(model, "resid_pre", 1, frame, donor)))
    cut = knockout(model, clean, source="image_tokens", layers=1, metric=metric)
    one = at.image & (at.image.cumsum(1) == at.image.sum())
    close(cut.values[:, -1], change(model, clean, metric)(loops.cut(model, 1, one, at.last)))
    assert found != 0 and cut.image is None
