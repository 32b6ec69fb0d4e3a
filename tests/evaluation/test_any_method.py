"""`sweep`, `ask` and reports take any method."""

import math
from functools import partial

import pytest
from scoring import INSTRUCTION, hooked, margins, noise, push, run

from ictlens import ICT, InputError, Method, Shift, ask, build_questions, sweep, viz, write_report
from ictlens.methods.pai import pai

SHIFT = Shift(noise(3, 32), site="resid_post")


def at_layers(size=1.0, layers=(1,)):
    return [(f"blocks.{layer}.hook_resid_post", push(size)[0][1]) for layer in layers]


@pytest.mark.parametrize(
    ("method", "grid", "name", "alone"),
    [
        (SHIFT, {}, "shift alpha=0.5", 0.5 * SHIFT),
        (Method("mine", SHIFT.hooks()), {"alpha": 2}, "mine alpha=2", 2 * SHIFT),
        (push, {"size": noise(2).abs().ceil()}, "push size=2", push(2)),
        (lambda size: push(size), {"size": [1, 2]}, "lambda size=2", push(2)),
        (lambda **settings: push(**settings), {"size": [2]}, "lambda size=2", push(2)),
        (partial(at_layers, 2), {"layers": [(0,), (0, 1)]}, "method layers=0, 1", at_layers(2, (0, 1))),
        ("pai", {"alpha": [0.5], "gamma": [1, 2]}, "pai alpha=0.5,gamma=2", pai(0.5, 2)),
    ],
    ids=["shift", "method", "function", "lambda", "keywords", "tuples", "name"],
)
def test_a_sweeps_point_is_that_setting_evaluated_alone(model, questions, tmp_path, method, grid, name, alone):
    results = sweep(model, questions[:8:4], method, grid=grid, out=tmp_path / "swept", progress=False)
    alone = alone if isinstance(alone, Method) else Method("alone", alone)
    run(model, questions[:8:4], alone, controls=False, max_new_tokens=1, out=tmp_path / "alone")
    assert margins(tmp_path / "swept", name) == pytest.approx(margins(tmp_path / "alone", alone.name), abs=1e-4)
    assert [row["method"] for row in results.rows[:2]] == ["plain", "yes-bias"]
    curves = {each.name: each for each in viz.sweep_curves(results).data if each.mode == "lines+markers"}
    assert sum(len(each.x) for each in curves.values()) == len(results.rows) - 2


def test_a_setting_that_is_named_like_a_score_is_drawn_as_the_setting(model, questions):
    results = sweep(model, questions[:2], lambda n: push(n), grid={"n": [5, 7]}, progress=False)
    assert viz.sweep_curves(results).data[0].x == (5, 7) and {row["n"] for row in results.rows} == {2}


def test_a_sampled_method_adds_no_column_to_the_table(model, questions):
    assert "unparsed" not in str(run(model, questions[:2], "sampled", max_new_tokens=1))


def test_a_sweep_of_joined_methods_varies_the_first(model, ict, questions, tmp_path):
    ict.save(file := tmp_path / "fit.safetensors")
    sweep(model, questions[:2], "ict+vcd", steering=file, alphas=[3], top_ks=[4], out=tmp_path / "a", progress=False)
    run(model, questions[:2], "ict+vcd", steering=ict, out=tmp_path / "b")
    assert margins(tmp_path / "a", "ict+vcd alpha=3,beta=3,top_k=4") == pytest.approx(
        margins(tmp_path / "b", "ict+vcd"), abs=1e-4
    )


@pytest.mark.parametrize(
    ("method", "grid", "cause"),
    [
        (Method("mine", push()), {}, "no settings to sweep"),
        ("pai", {"beta": [1]}, "no setting 'beta'"),
        (push, {"size": [1.0000001, 1.0000002]}, "both be called"),
        (lambda size: None, {"size": [1]}, "returned None"),
    ],
)
def test_a_sweep_that_cannot_be_made_says_why(model, questions, method, grid, cause):
    with pytest.raises(InputError, match=cause):
        sweep(model, questions, method, grid=grid)


def test_ask_gives_the_plain_and_the_hooked_reply(model, photo):
    prompt = "Is there a cat in the image?" + INSTRUCTION
    answers = ask(model, prompt, image=photo, method=Method("mine", push(0.3)), max_new_tokens=4)
    for said, hooks in ((answers.plain, []), (answers.steered, push(0.3))):
        with model.hooks(hooks):
            assert said.text == model.generate(prompt, image=photo, max_new_tokens=4)
        assert said.p_yes == pytest.approx(1 / (1 + math.exp(-hooked(model, prompt, photo, hooks, 1)[1])), abs=1e-4)


def test_a_report_needs_no_fit(model, questions, tmp_path, cli):
    results = run(model, questions, Method("mine", push()), max_new_tokens=1, out=tmp_path / "out")
    page = tmp_path / "report.html"
    for write in (
        lambda: write_report(page, results),
        lambda: write_report(page, tmp_path / "out"),
        lambda: cli("report", "--results", tmp_path / "out", "--out", page),
    ):
        write()
        text = page.read_text(encoding="utf-8")
        assert f"{100 * results.row('mine')['accuracy']:.1f} [" in text and "best on other photos" in text
    assert "--results" in cli("report", "--out", page, status=2)


def test_a_report_from_a_folder_keeps_the_caveat_and_the_setting(model, ict, photos, tmp_path):
    asked = build_questions(photos)[:4]
    run(model, asked, steering=ict.at(alpha=7.25), protocol="paper", out=tmp_path / "out")
    write_report(tmp_path / "report.html", ict, tmp_path / "out")
    text = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "flatters the result" in text and "alpha=7.25" in text


def test_a_report_refuses_results_of_another_fit_or_model(model, ict, photos, questions, tmp_path):
    another = ICT.fit(model, photos[:4], progress=False)
    steered, unsteered = (
        run(model, questions[:2], ict, out=tmp_path / "a"),
        run(model, questions[:2], out=tmp_path / "b"),
    )
    for fit, results, cause in (
        (another, steered, "another fit"),
        (another, tmp_path / "a", "another fit"),
        ("smolvlm-256m", unsteered, "another model"),
        ("smolvlm-256m", tmp_path / "b" / "results.json", "another model"),
    ):
        with pytest.raises(InputError, match=cause):
            write_report(tmp_path / "report.html", fit, results)
    assert not (tmp_path / "report.html").exists()
