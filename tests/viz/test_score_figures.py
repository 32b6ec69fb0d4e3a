"""Which rows of results become points, lines and rings."""

import pytest

from ictlens import InputError, Results, viz


def row(method, f1, **more):
    return {"benchmark": "b", "method": method, "n": 4, "accuracy": 0.5, "f1": f1, "yes_ratio": 0.5, **more}


def swept(method, f1, **setting):
    marks = {"swept": True, "swept_method": method, "swept_over": ",".join(setting)}
    return row(f"{method} {setting}", f1, **marks, **setting)


def first_panel(*rows):
    return {trace.name: (trace.x, trace.y) for trace in viz.sweep_curves(Results(rows)).data if trace.showlegend}


def test_an_evaluation_has_one_setting_whatever_else_carries_an_alpha():
    setting = {"alpha": 2, "beta": 2, "top_k": 4, "swept_method": "ict", "swept_over": "alpha,beta,top_k"}
    others = [row(name, 0.1, **setting) for name in ("random-shift", "ict-image", "ict+vcd")]
    assert first_panel(row("ict", 0.7, **setting), *others) == {"K = 4": ((2,), (0.7,))}
    with pytest.raises(InputError, match="no sweep"):
        first_panel(*others)


def test_a_sweep_of_ict_has_the_papers_labels():
    rows = [swept("ict", 0.5, alpha=alpha, beta=alpha, top_k=8) for alpha in (1, 2)]
    layout = viz.sweep_curves(Results(rows)).layout
    assert [title.text for title in layout.annotations] == ["F1", "Accuracy", "Share of yes"]
    assert layout.xaxis3.title.text == "\N{GREEK SMALL LETTER ALPHA} = β"
    assert "K = 8, β = 0.5" in first_panel(*rows, swept("ict", 0.5, alpha=1, beta=0.5, top_k=8))


def test_a_sweep_of_any_method_has_a_line_per_value_of_its_other_settings():
    rows = [swept("mine", gain / 10, gain=gain, where=where) for gain in (3, 1) for where in ("last", "all")]
    rows += [row("yes-bias", 0.6, cross_fitted=True, control=True), row("ict", 0.9, alpha=1, beta=1, top_k=2)]
    assert first_panel(*rows, {**rows[0], "control": True}) == {
        "where = all": ((1, 3), (0.1, 0.3)),
        "where = last": ((1, 3), (0.1, 0.3)),
        "yes-bias (cross-fitted)": ((1, 3), (0.6, 0.6)),
    }


@pytest.mark.parametrize("change", [{"truth": "other"}, {"scorer_version": 2}, {"swept_method": "theirs"}])
def test_a_curve_never_joins_other_truths_versions_or_methods(change):
    curves = first_panel(swept("mine", 0.1, gain=1), swept("mine", 0.2, gain=2) | change)
    assert list(curves.values()) == [((1,), (0.1,)), ((2,), (0.2,))]


def test_a_ring_joins_categories_but_not_scorer_versions():
    rows = [
        {"benchmark": f"mme-{name}", "method": "plain", "score": score, "accuracy_plus": 0, "truth": name}
        for name, score in (("count", 90), ("color", 150))
    ]
    rings = viz.mme_radar(Results([*rows, {**rows[0], "scorer_version": 2, "score": 80}])).data
    assert [ring.r for ring in rings] == [(90, 150, 90), (80, 80)]


def test_the_axis_is_the_first_setting_that_varies_and_words_are_not_numbers():
    assert first_panel(*(swept("mine", k / 10, gain=1, k=k) for k in (4, 2))) == {"gain = 1": ((2, 4), (0.2, 0.4))}
    figure = viz.sweep_curves(Results([swept("mine", 0.1, where=where) for where in ("last", 7, "all")]))
    assert (figure.layout.xaxis.type, figure.data[0].x) == ("category", ("7", "all", "last"))
