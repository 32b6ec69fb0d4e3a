"""Figures of `Effects` along every kind of axis, and of probes at any site."""

from dataclasses import replace

import pytest
import torch

from ictlens import InputError, ProbeScores, viz
from ictlens.analysis.results import Effects

LAYERS, HEADS = {"layer": [4, 9, 20]}, {"head": range(5)}
GROUPS, TOKENS = {"group": ["<b>", "last"]}, {"image token": range(2)}


def effects(axes, examples=10, **options):
    each = torch.randn(examples, *map(len, axes.values()), generator=torch.Generator().manual_seed(0))
    about = {"title": "Patching", "about": "exact", "metric": "margin", "photos": range(examples)}
    return Effects(each, axes, torch.ones(examples), **about, **options)


def white(figure):
    """The least and the most that a heatmap leaves white."""
    scale = figure.layout.coloraxis
    values = [scale.cmin + at * (scale.cmax - scale.cmin) for at, colour in scale.colorscale if colour == "#ffffff"]
    return min(values), max(values)


def test_layers_are_lines_with_their_bands_the_floor_and_what_patching_everything_gives():
    result = effects(LAYERS | GROUPS, clean=torch.full((10,), 4.0), noise_floor=0.3)
    figure, (low, high) = viz.effects(result), result.interval
    for group, (band, line) in enumerate((figure.data[:2], figure.data[2:])):
        assert line.x == (4, 9, 20) and line.y.tolist() == result.values[:, group].tolist()
        assert band.y.tolist() == low[:, group].tolist() + high[:, group].tolist()[::-1]
    assert figure.data[1].name == "&lt;b&gt;" and "exact" in figure.layout.title.subtitle.text
    assert [(each.y0, each.y1) for each in figure.layout.shapes] == [(3, 3), (-0.3, 0.3)]


@pytest.mark.parametrize("axis", ["layer", "heads kept", "image token"])
def test_one_axis_is_one_line_in_rising_order_with_no_band_for_one_photo(axis):
    result = effects({axis: [8, 0, 1]}, 1)
    (line,) = viz.effects(result).data
    assert line.x == (0, 1, 8) and line.y.tolist() == result.values[[1, 2, 0]].tolist()


def test_groups_are_bars_with_whiskers():
    result = effects(GROUPS)
    (bars,), (low, high) = viz.effects(result).data, result.interval
    assert bars.y - bars.error_y.arrayminus == pytest.approx(low.numpy())
    assert bars.y + bars.error_y.array == pytest.approx(high.numpy())


def test_heads_are_heatmaps_that_name_their_own_layers():
    result = effects(LAYERS | HEADS, noise_floor=0.1)
    figure = viz.head_heatmap(result, top_k=1)
    (heatmap, dots), (layer, head) = figure.data, result.top_heads(1)[0]
    assert heatmap.z.tolist() == result.values.tolist() and white(figure) == pytest.approx((-0.1, 0.1))
    assert list(heatmap.customdata[dots.y[0]][dots.x[0]]) == [layer, 1] and dots.x == (head,)
    assert figure.layout.yaxis.ticktext == ("4", "9", "20") and viz.effects(result) == viz.head_heatmap(result)
    grouped = effects(LAYERS | HEADS | GROUPS)
    last, (low, high) = viz.effects(grouped).data[1], grouped.interval
    assert last.z.tolist() == grouped.values[..., 1].tolist()
    assert last.text[2][3] == f" [{low[2, 3, 1]:+.3g}, {high[2, 3, 1]:+.3g}]"


@pytest.mark.parametrize("axis", ["group", "image token"])
def test_many_groups_and_the_tokens_of_several_photos_are_a_heatmap(axis):
    result = effects(LAYERS | {axis: range(12)})
    assert viz.effects(result).data[0].z.tolist() == result.values.tolist()


def test_image_tokens_are_drawn_on_their_own_photo_around_zero(photo):
    where = {"image": photo, "boxes": torch.tensor([[0.0, 0, 30, 44], [30, 0, 60, 44]])}
    layered = effects(LAYERS | TOKENS, **where)
    steps = viz.effects(layered).layout.sliders[0].steps
    assert [step.label for step in steps] == ["4", "9", "20"]
    assert [step.args[0]["z"][0][0] for step in steps] == layered.values.tolist()
    by_head = effects(LAYERS | HEADS | TOKENS, **where)
    step = viz.effects(by_head).layout.sliders[0].steps[7]
    assert step.label == "L9H2" and step.args[0]["z"][0][0] == by_head.values[1, 2].tolist()
    figure = viz.on_image(replace(effects(TOKENS, 1, **where), each=torch.tensor([[1.0, 2.0]])))
    assert figure.data[0].z.tolist() == [[1, 2]] and figure.layout.coloraxis.cmin == -2 and not figure.layout.sliders


@pytest.mark.parametrize(
    ("draw", "given", "message"),
    [
        (viz.effects, torch.ones(3), "use on_image"),
        (viz.head_heatmap, effects(LAYERS), "draw them with viz.effects"),
        (viz.on_image, effects(LAYERS), "draw them with viz.effects"),
        (viz.on_image, effects(TOKENS), "give image="),
    ],
)
def test_the_wrong_figure_names_the_right_one(draw, given, message):
    with pytest.raises(InputError, match=message):
        draw(given)


def test_probes_are_white_around_their_own_chance_and_a_curve_without_heads():
    accuracy, about = torch.tensor([[0.2, 0.5], [0.9, 0.3]]), {"chance": 0.25, "floor": 0.3, "layers": (3, 7)}
    figure = viz.head_heatmap(ProbeScores(accuracy, accuracy, site="vision.z", **about))
    assert white(figure) == pytest.approx((0.2, 0.3)) and figure.layout.yaxis.ticktext == ("3", "7")
    assert "vision.z" in figure.layout.title.subtitle.text
    figure = viz.head_heatmap(ProbeScores(accuracy[:, :1], accuracy[:, :1], site="resid_post", **about), top_k=1)
    assert [each.x for each in figure.data] == [(3, 7), (7,)] and figure.data[0].y == pytest.approx([0.2, 0.9])
    assert [(each.y0, each.y1) for each in figure.layout.shapes] == [(0.25, 0.25), (0.25, 0.3)]
