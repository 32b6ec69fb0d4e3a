"""Comparing and transferring, on a model and a copy of it whose heads are permuted and rotated."""

import copy
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch

from ictlens import ICT, Comparison, InputError, compare, evaluate, head_outputs, transfer, viz, write_comparison
from ictlens.analysis.similarity import cka, project, rotation
from ictlens.analysis.twins import Twinning
from ictlens.core.album import Thumbnail
from ictlens.core.heads import Head
from ictlens.core.photo_ids import ImageId
from ictlens.methods.ict.profiles import Profiles

HOSTILE = "</script><img src=x onerror=window.hit=1>"

ORDERS = torch.tensor([[3, 2, 0, 1], [1, 0, 2, 3], [2, 3, 1, 0]])
"""For each layer of the copy, the original head at each place. Two heads that share keys stay together."""


@pytest.fixture(scope="module")
def turned(model):
    """The same function, with the heads in another order and each value head in another basis."""
    other, generator = copy.deepcopy(model), torch.Generator().manual_seed(1)
    for layer, order in zip(other.parts.decoder.layers, ORDERS, strict=True):
        own, shared = ((8 * heads[:, None] + torch.arange(8)).flatten() for heads in (order, order[::2] // 2))
        turns, attention = [rotation(8, generator) for _ in range(2)], layer.self_attn
        attention.q_proj.weight.data = attention.q_proj.weight[own]
        attention.k_proj.weight.data = attention.k_proj.weight[shared]
        attention.v_proj.weight.data = torch.block_diag(*turns) @ attention.v_proj.weight[shared]
        back = torch.block_diag(*(turns[head // 2] for head in range(4))).T
        attention.o_proj.weight.data = attention.o_proj.weight[:, own] @ back
    return other


@pytest.fixture(scope="module")
def turned_ict(turned, photos):
    return ICT.fit(turned, photos, progress=False)


@pytest.fixture(scope="module")
def deeper():
    """Another depth, head count and d_head."""
    config, processor = tiny.llava(num_hidden_layers=5, num_attention_heads=2, num_key_value_heads=2)
    return tiny.HookedLVLM(*tiny.randomise(config, processor))


@pytest.fixture(scope="module")
def three(ict, turned_ict, photos):
    """LLaVA, its copy, and a Qwen with other tokens, depth, head count and d_head."""
    config, processor = tiny.qwen("qwen2_vl")
    config.text_config.update({"num_hidden_layers": 2, "layer_types": ["full_attention"] * 2})
    qwen = ICT.fit(tiny.HookedLVLM(*tiny.randomise(config, processor)), photos, grid=[(1, 2)], progress=False)
    return compare(ict, turned_ict, qwen, names=["llava", "copy", HOSTILE])


def without_profiles(fit):
    return replace(fit, image=replace(fit.image, profiles=None), object=replace(fit.object, profiles=None))


def invented(like, responses, photos=None):
    """A fit that holds these responses, [level, photo, layer, head, d_head], to the photos with these numbers."""
    photos = photos or [range(responses.shape[1])] * 2
    ids, grid, levels = {n: ImageId(f"{n}.jpg", f"{n:064x}") for n in photos[0]}, responses.shape[2:], {}
    for name, rows, numbers in zip(("image", "object"), responses, photos, strict=True):
        layers = (
            Profiles.of_layer(x[: len(numbers)], [ids[n] for n in numbers], [8] * grid[2]) for x in rows.unbind(1)
        )
        values = {"accuracy": torch.ones(grid[:2]), "shift": rows.mean(0), "profiles": Profiles.joined(list(layers))}
        levels[name] = replace(getattr(like, name), **values)
    return replace(like, **levels, origin=replace(like.origin, fit_images=tuple(ids.values())))


def test_a_copy_with_permuted_rotated_heads_is_matched_exactly(three, ict, turned_ict):
    planted = {(layer, place): (layer, head) for layer in range(3) for place, head in enumerate(ORDERS[layer].tolist())}
    old = [without_profiles(ict), without_profiles(turned_ict)]
    for comparison in (three, compare(*old), compare(ict, old[1])):
        pair = comparison.pairs[0]
        assert {head: twin.head for head, twin in comparison.twins(1, among=0).items()} == planted
        assert {twin.head: head for head, twin in comparison.twins(0, among=1).items()} == planted
        assert {second: first for first, second, _ in pair.matches} == planted
        assert all(twin.sure == 1 and twin.chance < 0.999 < twin.cka for twin in comparison.twins(0, 1).values())
        for name in ("same_twin", "sure", "twin_cka", "matched_cka", "cka"):
            assert pair.measures[name].value > 0.999 and pair.measures[name].null_high < 0.7
        assert pair.measures["cosine"].value < 0.2
        assert ("before version 0.4" in repr(comparison)) == (comparison is not three)
    assert compare(ict, ict).pairs[0].measures["cosine"].value == pytest.approx(1)


def test_on_the_map_each_head_lies_nearest_its_copy_and_in_the_null_it_does_not(three):
    traces = [torch.tensor([trace.x, trace.y]).T for trace in viz.head_map(three).data]
    assert list(map(len, traces)) == [12, 12, 8] * 2
    planted = (ORDERS + 4 * torch.arange(3)[:, None]).flatten()
    real, null = ((torch.cdist(traces[at + 1], traces[at]).argmin(1) == planted).sum() for at in (0, 3))
    assert real == 12 and null < 6


@pytest.mark.parametrize("n_photos", [60, 400])
def test_twins_are_found_across_shapes_and_orders_of_photos_and_only_where_they_are_planted(ict, n_photos):
    generator = torch.Generator().manual_seed(n_photos)
    a, b = (torch.randn(2, n_photos, *shape, generator=generator) for shape in ((2, 3, 4), (5, 2, 6)))
    a[:, 7, 1, 2] *= 3
    b[:, :, 4, 1] = 0.3 * b[:, :, 4, 1] + a[:, :, 1, 2] @ rotation(6, generator)[:4]
    a[:, :, 0, 0] = 0
    backwards = range(n_photos - 1, 1, -1)  # the second fit lacks two photos, and has no object in two more
    comparison = compare(invented(ict, a), invented(ict, b.flip(1), [backwards, backwards[:-2]]))
    twin, (pair,) = comparison.twin("L1H2"), comparison.pairs
    assert (twin.head, twin.sure, pair.n_photos) == ((4, 1), 1, n_photos - 2) and twin.chance < 0.2 < 0.7 < twin.cka
    assert comparison.twin((4, 1), model=1).head == (1, 2) and twin.photos[0].photo.name == "7.jpg"
    lengths = a[:, 2:, 1, 2].norm(dim=-1)
    assert twin.photos[0].head == pytest.approx(float((lengths[:, 5] / lengths.mean(1)).mean()), abs=0.02)
    others = [each for head, each in comparison.twins().items() if head != (1, 2)]
    assert len(others) == 4 and sum(each.cka > each.chance for each in others) <= 1
    assert all(each.head != (0, 0) for each in comparison.twins(1).values())
    for arguments, message in [(["L0H0"], "no twin"), (["L2H0"], "no head"), (["L0H1", "x"], "no model 'x'")]:
        with pytest.raises(InputError, match=message):
            comparison.twin(*arguments)


def test_unrelated_models_agree_no_more_than_their_null(ict):
    a, b = torch.randn(2, 2, 40, 6, 5, 4, generator=torch.Generator().manual_seed(0))
    (pair,) = compare(invented(ict, a), invented(ict, b)).pairs
    assert all(each.null_low <= each.value <= each.null_high for each in pair.measures.values())
    assert "no more than shuffled" in pair.finding()


def test_the_twins_on_halves_equal_a_plain_loop():
    a, b = torch.randn(2, 5, 2, 17, 3, generator=torch.Generator().manual_seed(0))
    found, halving = Twinning.of(a, b, seed=4), torch.Generator().manual_seed(5)
    for twins in found.on_halves[:3]:
        for half, own in zip(torch.randperm(17, generator=halving).chunk(2), twins, strict=True):
            alike = cka(a[:, 0, half], b[:, 0, half]) + cka(a[:, 1, half], b[:, 1, half])
            assert own.tolist() == [*alike.argmax(1).tolist(), *alike.argmax(0).tolist()]


def test_the_stored_formats_fall_back_to_their_samples():
    fits = [Path(__file__).parents[1] / "stored" / f"format-{n}" / "steering.safetensors" for n in (1, 2, 3)]
    for fit in fits:
        comparison = compare(fit, fit)
        assert comparison.pairs[0].n_photos == len(ICT.load(fit).image.sample)
        assert [head for head, twin in comparison.twins().items() if twin.head == head and twin.cka > 0.99] == list(
            np.ndindex(3, 4)
        )


def test_a_click_shows_the_twins_and_their_photos(three, photos, tab, tmp_path):
    write_comparison(tmp_path / "page.html", three, images=photos[0].image.parent)
    tab.context.set_offline(True)
    for width, head in ((1280, Head(1, 2)), (390, Head(2, 0))):
        tab.set_viewport_size({"width": width, "height": 900})
        tab.goto((tmp_path / "page.html").as_uri())
        point = tab.locator("#head-map .subplot.xy .scatter").nth(2).locator(".point").nth(width % 7)
        point.scroll_into_view_if_needed()
        box = point.bounding_box()
        tab.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2, delay=100)
        clicked = Head(*divmod(width % 7, 4))
        tab.locator(".twin h3", has_text=f"{clicked} has the twin {three.twin(clicked, 2, 0).head} in llava").wait_for()

        tab.select_option("select[name=model]", "llava")
        tab.select_option("select[name=head]", str(head))
        twins = [three.twin(head, "llava", among) for among in (1, 2)]
        assert tab.locator("#head-map .annotation-text").all_text_contents()[2:] == [
            str(each) for each in (head, twins[0].head, twins[1].head)
        ]
        for card, twin in zip(tab.locator(".twin").all(), twins, strict=True):
            assert f"has the twin {twin.head}" in card.inner_text() and f"{twin.cka:.2f}" in card.inner_text()
            shown = card.locator("img").evaluate_all("images => images.map((image) => [image.alt, image.src])")
            files = [photos[0].image.parent / each.photo.name for each in twin.photos]
            assert shown == [[file.name, Thumbnail.of(file).source] for file in files] != []
        assert "Sure." in tab.inner_text(".twin >> nth=0") and HOSTILE in tab.inner_text(".twin >> nth=1")
        assert tab.evaluate("document.documentElement.scrollWidth") == width
    tab.select_option("select[name=space]", label="shift vectors, t-SNE (the paper's Figure 4)")
    tab.get_by_text("Null: randomly rotated").wait_for()
    assert not tab.is_visible("#head-map") and tab.evaluate("window.hit") is None and not tab.errors


def test_photos_come_from_where_they_were_fitted_or_from_images_and_else_are_named(cli, model, photos, tmp_path):
    folder, fit = shutil.copytree(photos[0].image.parent, tmp_path / "private"), tmp_path / "fit"
    copies = [replace(photo, image=folder / photo.image.name) for photo in photos[:4]]
    ICT.fit(model, copies, holdout=0, progress=False).save(fit)
    assert b"private" not in fit.read_bytes()

    def found(*options):
        cli("compare", fit, fit, *options, "--out", tmp_path / "page.html")
        page = (tmp_path / "page.html").read_text(encoding="utf-8")
        listed = json.loads(page.partition('id="found">')[2].partition("</script>")[0])["photos"]
        return {each["name"]: each["source"] for each in listed}, "only its name is shown" in page

    everything = found()
    assert everything[0] and all(everything[0].values()) and not everything[1]
    moved = folder.rename(tmp_path / "moved")
    assert found() == (dict.fromkeys(everything[0]), True) and found("--images", moved) == everything
    assert "no such folder" in cli("compare", fit, fit, "--images", folder, status=2)


def test_cka_is_the_unbiased_hsic_ratio():
    def hsic(x, y):
        n, (k, m) = len(x), ((each @ each.T).fill_diagonal_(0) for each in (x.double(), y.double()))
        return (k @ m).trace() + k.sum() * m.sum() / (n - 1) / (n - 2) - 2 * (k @ m).sum() / (n - 2)

    x, y = torch.randn(12, 40, generator=torch.Generator().manual_seed(0)).add(3).split([30, 10], 1)
    y = y + x[:, :10]
    assert cka(x[None], y[None]).item() == pytest.approx(float(hsic(x, y) / (hsic(x, x) * hsic(y, y)).sqrt()), abs=1e-4)


def test_a_fit_on_other_photos_has_no_twins_and_is_left_off_the_map(three, ict, tmp_path):
    elsewhere = invented(ict, torch.randn(2, 5, 5, 2, 16, generator=torch.Generator().manual_seed(0)))
    comparison = compare(ict, elsewhere, three.fits[HOSTILE], names=["a", "b", "c"])
    assert [pair.cka is not None and pair.cka.shape for pair in comparison.pairs] == [False, (3, 2), False]
    assert "same photos" in repr(comparison) and "b shares too few" in viz.head_map(comparison).layout.meta["about"]
    figure = viz.shift_map(comparison, method="pca")
    assert [len(trace.x) for trace in figure.data] == [12, 12, 10, 10, 8, 8] * 2
    last = figure.layout.sliders[0].steps[-1].args[0]["selectedpoints"]
    assert [figure.data[2].hovertext[row] for row in last[2]] == ["L4H0", "L4H1"]
    assert viz.depth_curves(comparison).data[1].y.tolist() == ict.object.accuracy.mean(1).tolist()
    apart = compare(ict, elsewhere)
    for refused in (viz.cka_heatmap, viz.head_map, Comparison.twins):
        with pytest.raises(InputError, match="shared photos"):
            refused(apart)
    with pytest.raises(InputError, match="among="):
        comparison.twins("a")
    write_comparison(tmp_path / "page.html", apart)
    assert '<section class="space" id="shifts-t-SNE">' in (tmp_path / "page.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("count", [6, 4096])
def test_tsne_is_seeded_and_keeps_clusters_apart(count):
    vectors = torch.randn(count, 16, generator=torch.Generator().manual_seed(0))
    vectors[::2] += 10
    points = project(vectors, "tsne", seed=1)
    nearest = torch.cdist(*[torch.from_numpy(points)] * 2).fill_diagonal_(torch.inf).argmin(1)
    assert (nearest % 2 == torch.arange(count) % 2).float().mean() > 0.8
    assert count > 100 or np.array_equal(points, project(vectors, "tsne", seed=1))


def test_two_vectors_are_too_few():
    with pytest.raises(InputError, match="at least 4 vectors"):
        project(torch.eye(2), "tsne")


def test_a_learned_map_finds_the_rotation(model, turned, ict, turned_ict, test_photos):
    source, target = (head_outputs(each, test_photos, progress=False) for each in (model, turned))
    carried = transfer(ict, source, target)
    own = turned_ict.object.shift
    assert torch.cosine_similarity(carried.object.shift, own, dim=-1).mean() > 0.9
    assert torch.cosine_similarity(ict.object.shift, own, dim=-1).mean() < 0.3
    assert torch.equal(carried.object.accuracy, ict.object.accuracy.gather(1, ORDERS))
    with pytest.raises(InputError, match="the source is"):
        transfer(ict, target, source)


def test_the_commands_carry_and_compare_across_shapes(cli, ict, model_folder, deeper, photos, questions, tmp_path):
    ict.save(source := tmp_path / "a.safetensors")
    models = ["--source", model_folder, "--model", tiny.save(deeper, tmp_path / "deeper")]
    cli("transfer", "--steering", source, *models, "--images", photos[0].image.parent, "--out", tmp_path / "b")
    carried = ICT.load(tmp_path / "b")
    assert carried.shift().vectors.shape == (5, 2, 16) and "transferred from" in repr(carried)
    results = evaluate(deeper, questions, methods=[carried], progress=False)
    assert results.row("random-shift") and results.row("yes-bias")["cross_fitted"]
    assert "was carried over" in cli("compare", source, tmp_path / "b", "--out", tmp_path / "page.html")
    assert "randomly rotated" in (tmp_path / "page.html").read_text()
    assert "overwrite an input" in cli("compare", source, source, "--out", source, status=2)
