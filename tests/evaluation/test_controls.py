"""The controls that any method gets."""

from dataclasses import replace

import oracle
import pytest
from scoring import assert_as_generate, described, margins, noise, push, run

from ictlens import InputError, Method, Results, Shift, build_questions
from ictlens.core.answers import Answer
from ictlens.evaluation.controls import cross_fitted, with_controls


def names(results):
    return [row["method"] for row in results.rows]


def controls(*methods):
    return {method.name: method.shift for method in with_controls(methods, None, seed=0) if method.control}


def test_hooks_stand_beside_plain_and_a_yes_bias_that_is_labelled_as_cross_fitted(model, questions, tmp_path):
    results = run(model, [questions, described(questions)], Method("mine", push()), max_new_tokens=2, out=tmp_path)
    assert names(results) == ["plain", "mine", "yes-bias", "plain", "mine"]
    assert {"accuracy_vs_plain_low", "accuracy_vs_yes_bias_low"} <= results.row("mine", "random").keys()
    for each in (results, Results.load(tmp_path)):
        assert "yes-bias (cross-fitted)" in str(each) and "best on other photos" in str(each)
    assert results.row("yes-bias")["auroc"] == results.row("plain", "random")["auroc"]


def test_each_photos_yes_bias_is_the_best_on_the_other_photos():
    # On photo a, 3 is the threshold between no and yes; on photo b it is -3. Each is answered by the other's.
    plain = [Answer("", margin) for margin in (2.0, 4.0, -4.0, -2.0)]
    found = cross_fitted(plain, [False, True, False, True], "aabb")
    assert [each.text for each in found] == ["Yes", "Yes", "No", "No"]
    assert cross_fitted(plain, [False, True, False, True], "aaaa") is None


@pytest.mark.parametrize(
    "shift",
    [
        Shift(noise(3, 4, 8, seed=1)).keep(["L1H2"]),
        Shift(noise(3, 32, seed=1), "question", site="mlp_out").keep([1]),
        Shift(noise(32, seed=1), site="image_embed"),
    ],
    ids=repr,
)
def test_any_shift_gets_a_random_one_of_the_same_norm_in_the_same_places(model, questions, tmp_path, shift):
    for given in (shift, shift.hooks()):
        random = controls(Method("mine", given))["random-shift"]
        oracle.close(random.vectors.norm(dim=-1), shift.vectors.norm(dim=-1))
        assert (random.site, random.positions) == (shift.site, shift.positions) and random.digest != shift.digest
    run(model, questions[:2], Method("mine", shift), max_new_tokens=1, out=tmp_path)
    assert_as_generate(model, tmp_path, "random-shift", questions[:2], random.hooks(), 1)


def test_shifts_that_are_joined_projected_out_or_checked_get_a_random_control_too(model, questions, tmp_path):
    heads, stream = Shift(noise(3, 4, 8, seed=5)), Shift(noise(3, 32, seed=6), site="resid_post")
    cases = {
        "both": (heads.hooks() + stream.hooks(), heads.randomised().hooks() + stream.randomised(seed=1).hooks()),
        "without": (stream.project_out(), stream.randomised().project_out()),
    }
    for name, (hooks, control) in cases.items():  # one after the other, into one folder
        run(model, questions[:2], Method(name, hooks), max_new_tokens=1, out=tmp_path)
        assert_as_generate(model, tmp_path, f"{name}-random-shift", questions[:2], control, 1)
    for method in (Method("mine", heads, check=lambda example: None), Method("a", heads) + Method("b", push())):
        assert controls(method)["random-shift"].digest == heads.randomised().digest


def test_each_of_several_shifts_has_its_own_control_however_the_runs_are_split(model, questions, tmp_path):
    first, second = Method("a", Shift(noise(3, 4, 8))), Method("b", Shift(3 * noise(3, 4, 8)))
    assert names(run(model, questions[:2], first, second, out=tmp_path / "once"))[-2:] == [
        "random-shift",
        "b-random-shift",
    ]
    for method in (first, second):
        run(model, questions[:2], method, out=tmp_path / "twice")
    for name in ("random-shift", "b-random-shift"):
        assert margins(tmp_path / "once", name) == pytest.approx(margins(tmp_path / "twice", name), abs=1e-4)


@pytest.mark.parametrize("form", ["photos", "questions", "files", "folder", "one"])
def test_the_photos_that_a_method_was_fitted_on_are_left_out_for_all(model, photos, questions, form):
    seen = [replace(each, id=-each.id) for each in build_questions(photos) if each.image == photos[0].image]
    given = {
        "photos": photos[:3],
        "questions": seen,
        "files": [str(photo.image) for photo in photos[:3]],
        "folder": photos[0].image.parent,
        "one": photos[0],
    }[form]
    method = Method("mine", push(), fitted_on=given)
    results = run(model, [*seen, *questions[:2]], method, max_new_tokens=1)
    assert {row["n"] for row in results.rows} == {2} and "were left out" in str(results)
    with pytest.raises(InputError, match="none is left"):
        run(model, seen, method)
