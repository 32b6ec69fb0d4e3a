"""Comparing and transferring, on a model and a copy of it whose heads are rotated."""

import copy

import numpy as np
import pytest
import tiny
import torch

from ictlens import ICT, InputError, compare, evaluate, head_outputs, transfer, viz
from ictlens.analysis.similarity import cka, project, rotation


@pytest.fixture(scope="module")
def turned(model):
    """The same function, with each value head in another basis."""
    other, generator = copy.deepcopy(model), torch.Generator().manual_seed(1)
    for layer in other.parts.decoder.layers:
        turns = [rotation(8, generator) for _ in range(2)]
        attention = layer.self_attn
        attention.v_proj.weight.data = torch.block_diag(*turns) @ attention.v_proj.weight
        attention.o_proj.weight.data = attention.o_proj.weight @ torch.block_diag(*(turns[h // 2] for h in range(4))).T
    return other


@pytest.fixture(scope="module")
def turned_ict(turned, photos):
    return ICT.fit(turned, photos, progress=False)


@pytest.fixture(scope="module")
def deeper():
    """Another depth, head count and d_head."""
    config, processor = tiny.llava(num_hidden_layers=5, num_attention_heads=2, num_key_value_heads=2)
    return tiny.HookedLVLM(*tiny.randomise(config, processor))


def test_a_rotated_copy_has_cka_one_and_cosine_at_the_null(ict, turned_ict):
    (same,), (rotated,) = compare(ict, ict).pairs, compare(ict, turned_ict).pairs
    assert same.measures["cosine"].value == pytest.approx(1) and same.measures["cosine"].null_high < 0.3
    cosine = rotated.measures["cosine"]
    assert cosine.null_low < cosine.value < cosine.null_high
    for name in ("cka", "matched_cka"):
        assert rotated.measures[name].value > 0.999 and rotated.measures[name].null_high < 0.6
    assert all(first == second for first, second, _ in rotated.matches) and len(rotated.matches) == 12


def test_cka_is_the_unbiased_hsic_ratio():
    def hsic(x, y):
        n, (k, m) = len(x), ((each @ each.T).fill_diagonal_(0) for each in (x.double(), y.double()))
        return (k @ m).trace() + k.sum() * m.sum() / (n - 1) / (n - 2) - 2 * (k @ m).sum() / (n - 2)

    x, y = torch.randn(12, 40, generator=torch.Generator().manual_seed(0)).add(3).split([30, 10], 1)
    y = y + x[:, :10]
    assert cka(x[None], y[None]).item() == pytest.approx(float(hsic(x, y) / (hsic(x, x) * hsic(y, y)).sqrt()), abs=1e-4)


def test_models_of_other_shapes_and_photos_compare(ict, deeper, photos, test_photos):
    other, elsewhere = (ICT.fit(deeper, each, progress=False) for each in (photos, test_photos))
    comparison = compare(ict, other, elsewhere, names=["a", "b", "c"])
    assert [pair.cka is not None and pair.cka.shape for pair in comparison.pairs] == [(3, 5), False, False]
    assert "same photos" in repr(comparison)
    figure = viz.shift_map(comparison)
    assert [len(trace.x) for trace in figure.data] == [12, 12, 10, 10, 10, 10] * 2
    last = figure.layout.sliders[0].steps[-1].args[0]["selectedpoints"]
    assert [figure.data[2].hovertext[row] for row in last[2]] == ["L4H0", "L4H1"]
    assert viz.depth_curves(comparison).data[3].y.tolist() == other.object.accuracy.mean(1).tolist()
    with pytest.raises(InputError, match="shared photos"):
        viz.cka_heatmap(comparison, pair=1)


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
    assert carried.object.top_heads(4) == ict.object.top_heads(4)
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
    assert "nearest head" in cli("compare", source, tmp_path / "b", "--out", tmp_path / "page.html")
    assert "randomly rotated" in (tmp_path / "page.html").read_text()
    assert "overwrite an input" in cli("compare", source, source, "--out", source, status=2)
