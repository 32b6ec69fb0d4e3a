"""Probes of any site and several classes, against scikit-learn on the same folds."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import close
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from sklearn.naive_bayes import GaussianNB
from sklearn.svm import LinearSVC
from sklearn.utils.class_weight import compute_sample_weight

from ictlens import Collected, InputError, anywhere, collect, train_probes
from ictlens.analysis import svm
from ictlens.analysis.folds import assign_folds, shuffled

quick = settings(derandomize=True, deadline=None, max_examples=15, database=None)
POINTS = ("hook_resid_post", "mlp.hook_post", "attn.hook_q", "attn.hook_k", "attn.hook_result", "ln1.hook_scale")
NAMES = [*(f"blocks.{layer}.{point}" for layer in (2, 0) for point in POINTS), "hook_image_embed"]
PHOTO = [*range(8), *range(8)]
ASKED = ["cat"] * 5 + ["dog"] * 5 + ["cup"] * 6


def randn(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def reference(x, y, folds, probe=None):
    """The balanced accuracy of one probe on [row, width]."""
    x, y, probe, scores = x.double().numpy(), np.asarray(y), probe or LinearSVC(tol=1e-8, dual=False), []
    for part in (folds.numpy(), ~folds.numpy()):
        probe.fit(x[part], y[part], sample_weight=compute_sample_weight("balanced", y[part]))
        scores.append(balanced_accuracy_score(y[~part], probe.predict(x[~part])))
    return np.mean(scores)


def together(folds, groups):
    return len(set(zip(groups, folds.tolist(), strict=True))) == len(set(groups))


@pytest.fixture(scope="module")
def rows(photos):
    """Two prompts about each of eight photos, far apart in the list."""
    return [(f"Is there a {thing}?", photos[photo].image) for thing, photo in zip(ASKED, PHOTO, strict=True)]


@pytest.fixture(scope="module")
def folder(model, rows, tmp_path_factory):
    collect(model, rows, NAMES, at="image", out=(folder := tmp_path_factory.mktemp("acts")), progress=False)
    return folder


@pytest.fixture(scope="module")
def stored(folder):
    return Collected.load(folder)


@pytest.mark.parametrize("estimator", [None, LogisticRegression(), GaussianNB()], ids=str)
def test_several_uneven_classes_score_as_in_scikit_learn(estimator):
    y, x = torch.tensor([0] * 50 + [1] * 25 + [2] * 15), randn(90, 2, 3, 6)
    x[:, 1, 2] += 1.5 * torch.eye(6)[y]
    labels = [("emu", "cat", "dog")[each] for each in y]
    scores = train_probes(x, labels=labels, estimator=estimator)
    expected = [reference(x[:, layer, head], labels, scores.folds, estimator) for layer, head in np.ndindex(2, 3)]
    assert scores.accuracy.flatten().tolist() == pytest.approx(expected)
    assert (scores.classes, scores.chance, scores.top_heads(1)) == (("cat", "dog", "emu"), 1 / 3, [(1, 2)])
    assert 0.3 < scores.floor < 0.55 < scores.accuracy[1, 2]


@pytest.mark.parametrize("swaps", [40, 0])
@quick
@given(st.integers(0, 999), st.integers(4, 60), st.sampled_from([0.02, 1, 30]), st.sampled_from([2, 300]))
def test_the_wide_svm_ends_where_its_loss_has_no_slope(swaps, seed, rows, scale, rank):
    y, cost = torch.arange(rows) % 2 * 2.0 - 1, randn(rows, seed=seed).exp()
    x = scale * (randn(rows, rank, seed=seed) @ randn(rank, 300) / rank**0.5 + 2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(svm, "_MAX_SWAPS", swaps)
        weights = svm.fit_wide(x, y[None], cost[None])[0]
    x = torch.nn.functional.pad(x, (0, 1), value=1.0).double()
    gradient = weights - 2 * (cost * y * (1 - y * (x @ weights)).relu()) @ x
    assert gradient.norm() < 1e-6 * (cost.double() * y @ x).norm()  # the slope at zero


def test_a_wide_site_equals_scikit_learn_and_survives_a_huge_coordinate():
    y = torch.arange(45) % 3
    x = randn(45, 1, 11008) + 0.12 * randn(3, 1, 11008, seed=1)[y]
    scores = train_probes(x, labels=y, site="mlp.hook_post")
    assert float(scores.accuracy) == pytest.approx(reference(x[:, 0], y, scores.folds, LinearSVC(tol=1e-8)))
    x[..., 0] = 3e4
    assert train_probes(x.half(), labels=y).accuracy >= scores.accuracy - 0.1 > scores.floor


@pytest.mark.parametrize(
    ("site", "point", "own"),
    [
        ("resid_post", "hook_resid_post", "resid_post"),
        ("post", "mlp.hook_post", "mlp.hook_post"),
        ("attn.hook_k", "attn.hook_k", "k"),
        ("result", "attn.hook_result", "result"),
        ("ln1.hook_scale", "ln1.hook_scale", "ln1.hook_scale"),
    ],
)
def test_a_label_per_prompt_probes_the_mean_of_its_tokens_in_the_collected_layers(stored, site, point, own):
    scores = train_probes(stored, labels=ASKED, site=site, floor=False)
    assert (scores.site, scores.layers) == (own, (0, 2)) and together(scores.folds, PHOTO)
    assert {head.layer for head in scores.top_heads(scores.accuracy.numel())} == set(scores.top_layers(2)) == {0, 2}
    means = torch.stack([stored[f"blocks.2.{point}"][stored.source == prompt].mean(0) for prompt in range(16)])
    expected = [reference(x, ASKED, scores.folds) for x in means.view(16, -1, means.shape[-1]).unbind(1)]
    assert scores.accuracy[1].tolist() == pytest.approx(expected)


def test_a_label_per_token_probes_tokens_and_keeps_photos_whole(stored):
    x = stored["hook_image_embed"]
    labels = x[:, 0] > x[:, 0].median()
    scores = train_probes(stored, labels=labels.numpy(), site="hook_image_embed")
    assert float(scores.accuracy) == pytest.approx(reference(x, labels, scores.folds)) and scores.accuracy > 0.7
    assert together(scores.folds, [PHOTO[prompt] for prompt in stored.source]) and scores.classes == (False, True)
    for nested in (labels.view(16, -1), list(labels.view(16, -1).numpy())):
        assert train_probes(stored, labels=nested, site="image_embed").margin == scores.margin
    fours = (stored.source // 4).tolist()
    for groups in (torch.arange(16) // 4, fours):
        assert together(train_probes(stored, labels=labels, site="q", groups=groups).folds, fours)


def test_a_photo_is_in_one_fold_across_sides_parts_and_copies(model, photos, tmp_path):
    with Image.open(photos[0].image) as image:
        image.save(tmp_path / "copy.bmp")
    files, order = [*(photo.image for photo in photos[:6]), tmp_path / "copy.bmp"], [6, 3, 3, 5, 1, 2, 4]
    a, b = (
        collect(model, [(text, files[number]) for number in numbers], "blocks.1.hook_mlp_out", progress=False)
        for text, numbers in (("A cat", range(6)), ("A dog", order))
    )
    for seed in range(5):
        sides, joined = train_probes(a, b, seed=seed), train_probes([a, b], labels=[1] * 6 + [0] * 7, seed=seed)
        assert together(sides.folds, [*range(6), 0, *order[1:]]) and torch.equal(sides.margin, joined.margin)
    assert (sides.site, sides.layers, sides.floor) == ("mlp_out", (1,), None)


@pytest.mark.parametrize("pictured", [(), (0,), (0, 1, 2, 3, 4, 5, 6, 7)], ids=["no photo", "one photo", "twins"])
def test_collected_pairs_and_caches_score_as_their_tensors(model, photos, pictured):
    images = [photos[pictured[row % len(pictured)]].image if pictured else None for row in range(8)]
    texts = [f"{start} {thing}" for start in ("A", "Is there a") for thing in ("cat", "dog", "cup", "boat")]
    names, halves = (lambda name: name.endswith("resid_mid")), (slice(4), slice(4, 8))
    kept = [collect(model, zip(texts[at], images[at], strict=True), names, progress=False) for at in halves]
    caches = [model.run_with_cache(texts[at], image=images[at], names_filter=names)[1] for at in halves]
    expected = train_probes(*(each.rows("resid_mid") for each in kept), site="resid_mid")
    assert torch.equal(train_probes(*kept).margin, expected.margin) and expected.accuracy.shape == (3, 1)
    close(train_probes(*caches).margin, expected.margin, 1e-2)


def test_the_towers_sites_have_its_layers_and_heads(model, rows):
    tower, names = model.cfg.vision, anywhere(lambda name: name.startswith("vision.") and name.endswith("hook_z"))
    patches = collect(model, rows[:8], names, at="image", progress=False)
    cache = model.run_with_cache(["A cat"] * 8, image=[image for _, image in rows[:8]], names_filter=names)[1]
    close(patches.rows("vision.z"), cache.rows("vision.z"))
    assert patches["vision.z", -1] is patches[f"vision.blocks.{tower.n_layers - 1}.attn.hook_z"]
    close(*(train_probes(each, labels=[0, 1] * 4).margin for each in (patches, cache)), 1e-2)
    is_left = [model.patch_boxes(image)[0, :, 0] < 16 for _, image in rows[:8]]
    scores = train_probes(patches, labels=is_left, floor=False)
    assert (scores.site, scores.accuracy.shape) == ("vision.z", (tower.n_layers, tower.n_heads))
    expected = reference(patches["vision.z", 0][:, 1], torch.cat(is_left), scores.folds)
    assert float(scores.accuracy[0, 1]) == pytest.approx(expected)


def test_a_folder_that_names_no_photos_keeps_neighbours_together(model, rows, tmp_path):
    rows = sorted(rows, key=lambda row: row[1])
    photos = collect(model, rows, NAMES[0], out=tmp_path, progress=False).photos
    first, *rest = (tmp_path / "activations.jsonl").read_text().splitlines(keepends=True)
    about = {name: value for name, value in json.loads(first).items() if name not in ("photos", "tower_layers")}
    (tmp_path / "activations.jsonl").write_text("".join([json.dumps(about), "\n", *rest]))
    assert together(train_probes(Collected.load(tmp_path), labels=[0, 1] * 8).folds, photos)
    assert collect(model, rows, NAMES[0], out=tmp_path, progress=False).photos == photos


@quick
@given(st.lists(st.sets(st.integers(0, 7), min_size=1, max_size=3), min_size=1, max_size=9), st.integers(0, 9))
def test_both_folds_get_every_class_whenever_that_can_be(held, seed):
    held = [*held, *({label} for label in set().union(*held))]  # these alone would make a second fold
    groups, labels = zip(*((group, label) for group, own in enumerate(held) for label in own), strict=True)
    folds = assign_folds(labels, groups, seed)
    assert together(folds, groups) and len(set(zip(labels, folds.tolist(), strict=True))) == 2 * len(set(labels))


def test_the_floor_shuffles_whole_groups_that_have_one_label():
    groups = torch.arange(120) // 4
    mixed = shuffled(groups % 3, groups.tolist(), groups < 15, seed=0)
    assert together(mixed, groups.tolist()) and mixed[:60].bincount().tolist() == [20] * 3
    assert not torch.equal(mixed, groups % 3)


def test_batches_hold_each_row_once_a_round(stored):
    rows = stored["resid_post", -1]
    batches = stored.batches(("resid_post", 2), 7)
    drawn = torch.cat([next(batches) for _ in range(len(rows))]).split(len(rows))
    assert all(torch.equal(each.sort(0).values, rows.sort(0).values) for each in drawn)
    assert len(drawn) == 7 and not torch.equal(drawn[0], drawn[1])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"site": None}, "several sites .*resid_post"),
        ({"site": "z"}, "site='z' was not collected"),
        ({"labels": None}, "two sides"),
        ({"labels": ASKED[1:]}, "15 labels; .* 16 prompts, or .* stored rows"),
        ({"labels": "label"}, "not a str"),
        ({"labels": [1] * 16}, "two classes"),
        ({"labels": [float("nan"), *range(15)]}, r"labels\[0\] is nan"),
        ({"labels": ["emu", *ASKED[1:]]}, "'emu' is in 1"),
        ({"labels": np.eye(2)[[0, 1] * 8]}, "each stored row"),
        ({"groups": "tokens"}, "tokens of one prompt"),
    ],
)
def test_a_mistake_names_its_cause(stored, options, cause):
    if "groups" in options:
        options = {"groups": range(len(stored.source))}
    with pytest.raises(InputError, match=cause):
        train_probes(stored, **{"labels": ASKED, "site": "resid_post", **options})
