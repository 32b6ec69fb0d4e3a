"""The demo, the report, the sweep's page and the others, as a reader meets them."""

import base64
import io
import json
import shlex
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import typer
from conftest import picture, write_lines
from PIL import Image
from plotly.offline import get_plotlyjs

from ictlens import ICT, InputError, Results, compare, evaluate, sweep, write_comparison, write_report
from ictlens.cli import app
from ictlens.core.answers import parse_answer
from ictlens.core.images import open_image
from ictlens.core.page import Page
from ictlens.evaluation.disagreements import disagreements
from ictlens.evaluation.rows import comparable
from ictlens.evaluation.side_by_side import write_replies
from ictlens.viz.report import REPORT, write_sweep
from ictlens.workflows import demo as demo_workflow

HOSTILE = "</script><img src=x onerror=window.hit=1>" + "x" * 80
STORED = Path(__file__).parents[1] / "stored"
WINDOW = [0.25, 0.5, 0.75, 0.9]

# Whatever sticks out of the screen, unless it is in a table that scrolls by itself.
STICKING_OUT = """() => [...document.querySelectorAll('main *')].filter((each) => {
    const box = each.getBoundingClientRect();
    const counts = each.closest('.plot') ? each.matches('svg.main-svg, text') : !each.closest('.ictlens-scroll > *');
    return counts && box.width && (box.right > innerWidth + 1 || box.left < -1);
}).map((each) => each.outerHTML.slice(0, 200))"""


def opened(tab, page):
    tab.context.set_offline(True)
    tab.goto(page.as_uri())
    return tab


@pytest.fixture(scope="module")
def run(model, ict, questions, tmp_path_factory):
    """An evaluation of copies of the photos, in which one method is given a window and 13 more are planted."""
    root = tmp_path_factory.mktemp("run")
    shutil.copytree(questions[0].image.parent, root / "images")
    asked = [
        replace(each, image=root / "images" / each.image.name, text=f"{each.text} {each.id}") for each in questions
    ]
    results = evaluate(model, asked, methods=[ict], out=root / "out", max_new_tokens=1, progress=False)
    folder, rows = root / "out" / "answers" / "random", list(results.rows)
    replies = {method: dict(texts) for (_, method), texts in results.answers.items()}
    head, *lines = map(json.loads, (folder / "plain.jsonl").read_text().splitlines())
    for number in range(13):
        replies[name := f"planted{number}"] = own = dict(replies["plain"])
        own[asked[2 * number].id] = "no" if parse_answer(own[asked[2 * number].id]) else f"yes {HOSTILE}"
        own[asked[-1].id] += ", I think"  # the same answer in other words
        extra = {"window": WINDOW} if number == 0 else {}
        written = [head, *(line | extra | {"answer": own[line["question_id"]]} for line in lines)]
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in written) + '{"question_')
        rows.append({**results.row("ict"), "method": name})
    (root / "out" / "results.json").write_text(json.dumps(rows))
    return root, asked, replies


@pytest.fixture(scope="module")
def demo(model, ict, tmp_path_factory):
    """The demo of a model that has a shipped fit, with shipped results of methods that it has never heard of."""
    root = tmp_path_factory.mktemp("demo")
    ict.save(root / "ours" / "steering.safetensors")
    ICT.load(STORED / "format-3" / "steering.safetensors").save(root / "theirs" / "steering.safetensors")
    real = Results.load("smolvlm-256m")
    rows = [{**row, "method": "novel", "encodes": 4.5} if row["method"] == "ict-plus" else row for row in real.rows]
    (root / "ours" / "results.json").write_text(json.dumps(rows))
    (root / "ours" / "settings.json").write_text(json.dumps(dict(real.settings)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(demo_workflow, "FOLDER", root)
        patch.setattr(demo_workflow, "SHIPPED", ("theirs", "ours"))
        return demo_workflow.run_demo(model, root / "out"), root / "out" / "index.html"


def test_the_demo_leads_with_the_models_own_answers_and_shows_whatever_is_shipped(demo, model, ict, tab):
    shown, page = demo
    assert shown.steering == "ours" and [file.name for file in page.parent.iterdir()] == ["index.html"]
    question = shown.example.question
    replies = []
    for hooks in ([], ict.hooks()):
        with model.hooks(hooks):
            replies.append(
                parse_answer(model.generate(question.prompt("yes-no"), image=question.image, max_new_tokens=1))
            )
    assert shown.example.n_fixed + shown.example.n_broken and replies[0] != replies[1]
    assert (replies[1] == question.label) == bool(shown.example.n_fixed)

    tab.set_viewport_size({"width": 1280, "height": 720})
    opened(tab, page)
    cards = tab.locator(".answer .reply").all_text_contents()[:2]
    assert [(parse_answer(card), "✓" in card) for card in cards] == [(each, each == question.label) for each in replies]
    for part in (".hero img", ".question", ".answer >> nth=1"):
        box = tab.locator(part).bounding_box()
        assert box["y"] + box["height"] < 720
    assert tab.locator(".steps .drawing").count() == 3
    assert tab.locator(".steered").count() == int(ict.shift().vectors.any(-1).sum())

    tab.get_by_role("button", name="adversarial", exact=True).click()
    lines = [line.split("\n") for line in tab.locator(".board:visible .line:not(.head)").all_inner_texts()]
    rows = shown.held_out.only(benchmarks="adversarial").rows
    assert len(lines) == len(rows) and "4.5 looks" in tab.locator(".board:visible").inner_text()
    for row in rows:
        (line,) = (line for line in lines if line[0] == row["method"])
        assert f"{100 * row['accuracy']:.1f}" in line
        wins = min(row.get("accuracy_vs_plain_low", 0), row.get("accuracy_vs_yes_bias_low", 0)) > 0
        assert ("beats plain and yes-bias" in line) == (wins and not row.get("control"))
    own = [row for row in shown.held_out.rows if row["method"] == "ict"]
    beats_bias = any(row.get("accuracy_vs_yes_bias_low", 0) > 0 for row in own)
    assert ("no more than a push" in tab.inner_text(".finding")) != beats_bias
    for line in "\n".join(tab.locator("pre").all_inner_texts()).splitlines():
        if command := line.partition("ictlens ")[2]:
            name, *arguments = shlex.split(command)
            typer.main.get_command(app).commands[name].make_context(name, arguments)
    assert "--steering ours" in tab.locator("pre").first.inner_text() and not tab.errors


def test_a_report_reaches_every_disagreement_with_its_photo_and_window(run, cli, tab, tmp_path):
    root, asked, replies = run
    cli("report", "--results", root / "out" / "results.json", "--out", tmp_path / "report.html")
    opened(tab, tmp_path / "report.html")
    said = {each.id: {name: parse_answer(own[each.id]) for name, own in replies.items()} for each in asked}
    differing = [each for each in asked if len(set(said[each.id].values())) > 1]
    assert 13 <= len(differing) < len(asked) and tab.locator(".card:visible").count() < 13
    assert tab.locator("h1 + .finding").inner_text().startswith("On random, ")

    tab.get_by_role("button", name="Show all").click()
    assert tab.locator(".card:visible p.reply").all_inner_texts() == [each.text for each in differing]
    sources = tab.locator(".card img").evaluate_all("images => images.map((image) => image.src)")
    for question, source in zip(differing, sources, strict=True):
        drawn = np.asarray(Image.open(io.BytesIO(base64.b64decode(source.partition(",")[2]))), float)
        assert np.abs(drawn - np.asarray(open_image(question.image))).mean() < 8
    photo, window = (tab.locator(part).first.bounding_box() for part in (".card img", ".window"))
    sizes = [
        (window[start] - photo[start], window[size], photo[size]) for start, size in (("x", "width"), ("y", "height"))
    ]
    found = [(start + end * size) / whole for end in (0, 1) for start, size, whole in sizes]
    assert found == pytest.approx(WINDOW, abs=0.02)

    counts = Counter()
    for change, right in (("fixes", "ict"), ("breaks", "plain")):
        tab.select_option("[name=method]", "ict")
        tab.select_option("[name=change]", change)
        changed = [each for each in differing if said[each.id]["ict"] != said[each.id]["plain"]]
        wanted = [each.text for each in changed if said[each.id][right] == each.label]
        assert tab.locator(".card:visible p.reply").all_inner_texts() == wanted
        counts[change] = len(wanted)
    assert counts.total() and "ict (fixes {fixes}, breaks {breaks})".format_map(counts) in tab.inner_text("select")
    assert HOSTILE in tab.locator(".cards").text_content()
    assert tab.evaluate("window.hit") is None and not tab.errors


def test_photos_are_found_by_their_bytes_or_else_named(run, tmp_path):
    root, out = run[0], tmp_path / "report.html"

    def photos(results, **options):
        write_report(out, results, **options)
        text = out.read_text(encoding="utf-8")
        return json.loads(text.partition('id="photos">')[2].partition("</script>")[0]), "only the name is shown" in text

    everything = photos(root / "out")
    assert len(everything[0]) > 4 and not everything[1]
    assert photos(shutil.copytree(root / "out", tmp_path / "moved")) == everything

    both = shutil.copytree(root, tmp_path / "both")
    listed = both / "out" / "photo-folders.json"
    listed.write_text(listed.read_text().replace(root.as_posix(), "/gone"))
    assert photos(both / "out") == everything

    (elsewhere := tmp_path / "elsewhere" / "deep").mkdir(parents=True)
    for number, file in enumerate((both / "images").iterdir()):
        file.rename(elsewhere / f"renamed{number}.png")
        picture(number).save(file)  # another photo under the old name
    assert photos(both / "out") == ({}, True) and "photo1.png" in out.read_text(encoding="utf-8")
    listed.unlink()  # as in a folder of an earlier version
    assert photos(both / "out", images=[both / "images", elsewhere.parent]) == everything
    with pytest.raises(InputError, match="no such folder"):
        photos(both / "out", images=tmp_path / "absent")


@pytest.mark.parametrize(
    ("asked", "plain", "same", "other", "change"),
    [
        ({"options": ["a cat", "a dog"], "answer": "B"}, "A", "The answer is (A)", "(B) a dog", "fixes"),
        ({"label": "yes"}, "Yes", "<think>No?</think> yes!", "A cat.", "breaks"),
        ({"label": 1}, "Two.", " two", "Three", "changes"),
        ({}, "A cat.", "a cat", "A dog.", "changes"),
    ],
    ids=["choice", "yes or no", "another scorer", "open"],
)
def test_replies_differ_by_what_the_scorer_reads_in_them(tmp_path, asked, plain, same, other, change):
    folder, given = tmp_path / "answers" / "b", {"plain": plain, "sampled#0": same, "sampled#1": other, "stray": other}
    write_lines(
        folder / "_questions.jsonl", [{"question_id": 1, "image": "a.png", "text": "?", "sha256": "0", **asked}]
    )
    for name, text in given.items():
        write_lines(
            folder / f"{name}.jsonl", [{"settings": {"format": 2, "method": name}}, {"question_id": 1, "answer": text}]
        )
    (group,) = comparable({"benchmark": "b", "method": name} for name in ("sampled", "plain"))
    (found,) = disagreements(tmp_path, group)
    assert [methods for _, methods in found.sides()] == [["plain", "sampled, draw 0"], ["sampled, draw 1"]]
    assert found.changes("plain") == {"sampled, draw 1": change}


def test_a_cross_fitted_yes_bias_has_the_answers_that_were_scored(model, questions, tmp_path):
    results = evaluate(model, questions, methods=["yes-bias"], max_new_tokens=1, out=tmp_path, progress=False)
    plain, biased = (results.answers["random", name] for name in ("plain", "yes-bias"))
    expected = [biased[key] for key in plain if parse_answer(plain[key]) != parse_answer(biased[key])]
    found = disagreements(results.folder, *comparable(results.rows))
    assert expected and [each.replies["yes-bias"].text for each in found] == expected


def test_a_caveat_stands_with_the_rows_that_it_is_about(tmp_path):
    flattered = "a: 3 photos that the steering was fitted or tuned on were kept, which flatters the result."
    rows = [
        {"benchmark": name, "method": method, "n": 4, "accuracy": 0.5, "notes": flattered * (name + method == "amine")}
        for name in "ab"
        for method in ("plain", "mine")
    ]
    write_report(tmp_path / "report.html", Results(rows))
    top, first, second = (tmp_path / "report.html").read_text(encoding="utf-8").split("<section")
    assert flattered in top and f"For mine: {flattered}" in first and "flatters" not in second


def test_a_page_of_version_0_3_is_still_ours(tmp_path):
    (tmp_path / "old.html").write_text(
        '<!doctype html><html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        '<link rel="icon" href="data:,"><title>ICT on m</title><style>body{}.ictlens{}</style></head><body>'
    )
    assert REPORT.owns(tmp_path / "old.html")


def test_a_second_sweep_keeps_the_first_ones_curve_and_the_best_of_both_is_named(cli, commands, tab, tmp_path):
    common = [*commands["sweep"], "--top-k", 4, "--limit", 4, "--out", tmp_path / "out"]
    cli(*common, "--alpha", "10,-1,2")
    printed = cli(*common, "--alpha", "1,3", "--beta", 0.5)
    points = [row for row in Results.load(tmp_path / "out").rows if row.get("swept")]
    best = max(points, key=lambda row: row["accuracy"])
    sentence = opened(tab, tmp_path / "out" / "sweep.html").inner_text(".finding")
    assert f"best of 5 settings is {best['method']}" in sentence and "these same 4 photos" in sentence
    assert sentence in printed

    assert tab.locator(".legendtext").all_text_contents() == [
        "K = 4, β = 0.5",
        "K = 4, β = \u03b1",
        "plain",
        "yes-bias",
    ]
    assert "Steering: alpha" not in printed  # the fit's own setting had no part in this
    line = tab.locator(".subplot.xy .scatter").nth(1).locator(".point")
    left, middle, right = (each.bounding_box()["x"] for each in line.all())
    assert (middle - left) / (right - left) == pytest.approx(3 / 11, abs=0.01)
    assert tab.locator(".xtick").all_text_contents() == ["\u22121", "1", "3", "10"]


def test_every_page_fits_a_phone_and_sends_no_chart_away(run, demo, model, ict, tab, tmp_path):
    root, asked, _ = run
    swept = sweep(model, asked[:4], ict, alphas=[-1, 2], top_ks=[2, 4], progress=False)
    write_sweep(tmp_path / "sweep.html", swept)
    write_report(tmp_path / "report.html", ict, root / "out")
    write_comparison(tmp_path / "comparison.html", compare(ict, ict.at(1), names=["one", "other"]))
    write_replies(tmp_path / "replies.html", asked[:2], {name: dict.fromkeys((1, 2), HOSTILE) for name in "abc"})
    (page := Page(HOSTILE)).results(Results.load("smolvlm-256m"))
    page.save(tmp_path / "in-order.html")

    tab.set_viewport_size({"width": 390, "height": 800})
    for file in [demo[1], *sorted(tmp_path.glob("*.html"))]:
        opened(tab, file).evaluate("document.querySelectorAll('details').forEach((each) => each.open = true)")
        assert tab.evaluate("document.documentElement.scrollWidth") == 390, file.name
        assert tab.evaluate(STICKING_OUT) == [], file.name
    panels = [each.bounding_box() for each in tab.locator(".nsewdrag").all()]
    legend, heading = (tab.locator(part).first.bounding_box() for part in ("g.legend", ".annotation"))
    assert legend["y"] + legend["height"] <= heading["y"]
    assert len(panels) == 4 and all(panel["width"] > 270 for panel in panels)

    tab.set_viewport_size({"width": 1280, "height": 800})
    tab.locator(".modebar-btn").first.wait_for(state="attached")
    buttons = tab.locator(".modebar-btn").evaluate_all("all => all.map((each) => each.dataset.title)")
    assert "Zoom" in buttons and not [name for name in buttons if "Share" in name or "Plotly" in name]
    assert tab.evaluate("window.hit") is None and not tab.errors


def test_figures_of_a_freshly_run_notebook_survive_its_export(tab, tmp_path):
    import nbformat
    from nbclient import NotebookClient
    from nbconvert import HTMLExporter

    draw = "finish(go.Figure(go.Scatter(y=[1, 2])), {!r}, '', height=300)".format
    cells = [
        "import plotly.graph_objects as go\nfrom ictlens.viz.look import finish",
        draw("one"),
        draw("two") + ".show()",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    NotebookClient(notebook).execute()
    shown = [cell.outputs[0].data for cell in notebook.cells[1:]]
    assert all("application/vnd.plotly.v1+json" in each for each in shown) and len(shown[1]["text/html"]) < 10_000
    (tmp_path / "export.html").write_text(HTMLExporter().from_notebook_node(notebook)[0], encoding="utf-8")
    opened(tab, tmp_path / "export.html").locator(".point").nth(3).wait_for()
    assert tab.locator(".gtitle").all_text_contents() == ["one", "two"]
    # What JupyterLab draws has no such button either, whatever its own configuration.
    drawn = {key: shown[0]["application/vnd.plotly.v1+json"][key] for key in ("data", "layout")}
    tab.evaluate("drawn => { Plotly.newPlot(document.body.appendChild(document.createElement('p')), drawn) }", drawn)
    buttons = tab.locator(".modebar-btn").evaluate_all("all => all.map((each) => each.dataset.title)")
    assert buttons.count("Zoom") == 3 and not [name for name in buttons if "Share" in name]

    # With the first figure's cell deleted, the second fetches the script, here from a stand-in.
    tab.route(
        "**/plotly-*", lambda route: route.fulfill(body=get_plotlyjs(), headers={"Access-Control-Allow-Origin": "*"})
    )
    (tmp_path / "alone.html").write_text(f"<meta charset=utf-8>{shown[1]['text/html']}", encoding="utf-8")
    assert opened(tab, tmp_path / "alone.html").text_content(".gtitle") == "two"


def test_the_cell_that_carries_plotlys_script_gets_it_again_when_it_is_rerun():
    from types import SimpleNamespace

    from ictlens.viz.notebook import _Script

    script, runs = _Script(), [("a", 1), ("a", 1), ("b", 2), ("a", 3), ("a", 3), ("b", 4)]
    shells = [SimpleNamespace(get_parent=lambda c=c: {"metadata": {"cellId": c}}, execution_count=n) for c, n in runs]
    assert list(map(script.is_needed, shells)) == [True, False, False, True, False, False]
