"""The sentence on top of a page."""

import pytest

from ictlens.evaluation.findings import best_settings, finding
from ictlens.evaluation.rows import comparable

WIN, TIE, LOSS = (0.01, 0.1), (-0.1, 0.1), (-0.1, -0.01)


def row(method, value, plain=None, bias=None, *, on="b", metric="accuracy", **more):
    gaps = {
        f"{metric}_vs_{name}_{end}": bound
        for name, interval in (("plain", plain), ("yes_bias", bias))
        for end, bound in zip(("low", "high"), interval or (), strict=False)
    }
    return {"benchmark": on, "method": method, "n": 60, metric: value, "images": 20, **gaps, **more}


BASE = [row("plain", 0.7), row("yes-bias", 0.8, WIN)]


@pytest.mark.parametrize(
    ("rows", "sentence"),
    [
        (
            [*BASE, row("a", 0.75, WIN, LOSS), row("z", 0.6, LOSS, LOSS), row("luck", 0.9, WIN, WIN, control=True)],
            "On b, a is the best of 2 methods, with accuracy 75.0, which is better than plain (70.0) and worse than "
            "yes-bias (80.0); z is worse than plain.",
        ),
        (
            [row("a", 0.2, LOSS, metric="chair_s"), row("z", 0.4, WIN, metric="chair_s")],
            "On b, a is the best of 2 methods, with CHAIRs 20.0, which is better than plain; z is worse than plain.",
        ),
        (
            [row("a", 0.9, WIN, WIN), row("z", 0.9, WIN, TIE), row("a", 0.5, LOSS, on="c"), row("z", 0.6, WIN, on="c")],
            "Of 2 methods, z wins most often: it beats plain on 2 of 2 benchmarks and yes-bias on "
            "0 of 1; a is worse than plain on some.",
        ),
        (
            [row("a", 0.9, WIN), row("a", 0.5, LOSS, on="c")],
            "Here a beats plain on 1 of 2 benchmarks, but loses to plain on 1.",
        ),
        ([row("a", 0.9, TIE), row("a", 0.5, TIE, on="c")], "No method beats a baseline on any of the 2 benchmarks."),
        (
            [row("plain", 0.5, images=3), row("a", 1.0, images=3)],
            "These scores cannot show whether a method helps, because that takes at least 8 photos.",
        ),
        (
            [BASE[0], row("a", 0.72, TIE)],
            "On b, no method beats a baseline: a ends with accuracy 72.0, which is not distinguishable from plain "
            "(70.0).",
        ),
        (BASE[:1], "No method was run beside the baselines; plain has accuracy 70.0 on b."),
        ([row("a", 12.0, metric="length")], "No scorer judges these replies, so read them side by side."),
    ],
)
def test_the_finding(rows, sentence):
    assert finding(comparable(rows)) == sentence


def test_a_sweeps_best_setting_comes_with_its_ties_and_its_caveat():
    points = [row(f"gain={gain}", value, TIE, LOSS, swept=True) for gain, value in enumerate((0.6, 0.72, 0.72))]
    assert best_settings([*BASE, *points]) == [
        "On b, the best of 3 settings is gain=1 (tied with 1 more), with accuracy 72.0, which is not distinguishable "
        "from plain (70.0) and worse than yes-bias (80.0); it was picked on these same 20 photos, which flatters it, "
        "so confirm it on others."
    ]
