"""Methods from a user's file or an installed package."""

import pytest
from scoring import margins, push, run

from ictlens import InputError, Method, Results, load_pope, register
from ictlens.methods import registry

IDEA = """
from ictlens import Method, register
from neighbour import push

listed = push(2)
whole = Method("whole", push(2))

def built(example):
    return push(2)

@register("tuned", grid={"size": (1, 2)})
def tuned(size=2, site="resid_post", layer=1):
    return [(f"blocks.{layer % 3}.hook_{site}", push(size)[0][1])]
"""


@pytest.fixture
def idea(tmp_path, monkeypatch):
    registry.find("plain")
    monkeypatch.setattr(registry, "_ENTRIES", dict(registry._ENTRIES))
    (folder := tmp_path / "my ideas").mkdir()
    (folder / "neighbour.py").write_text("from scoring import push")
    (folder / "idea.py").write_text(IDEA)
    return folder / "idea.py"


@pytest.fixture
def expected(model, commands, tmp_path):
    """The first photo's margins under `push(2)`."""
    asked = load_pope(tmp_path / "q.jsonl", tmp_path / "b" / "images")
    run(model, asked, Method("mine", push(2)), limit=1, out=tmp_path / "expected")
    return pytest.approx(margins(tmp_path / "expected", "mine", "q"), abs=1e-4)


def test_eval_takes_hooks_a_method_a_builder_or_a_function_from_a_file(cli, commands, idea, expected, tmp_path):
    names = ["listed", "whole", "built", "tuned"]
    words = [*commands["eval"][:-2], "--limit", 1, "--out", tmp_path / "out"]
    cli(*words, *(word for name in names for word in ("--method", f"{idea}:{name}")), "--method", f"{idea}:whole+vcd")
    assert [row["method"] for row in Results.load(tmp_path / "out").rows] == ["plain", *names, "whole+vcd"]
    assert all(margins(tmp_path / "out", name, "q") == expected for name in names)
    idea.write_text(IDEA.replace("push(2)", "push(3)"))
    assert "has changed" in cli(*words, "--method", f"{idea}:listed", status=2)


def test_sweep_takes_its_grid_and_set_adds_numbers_and_words(cli, commands, idea, expected, tmp_path):
    words = [*commands["sweep"][:-2], "--method", f"{idea}:tuned", "--limit", 1, "--out", tmp_path / "out"]
    cli(*words, "--set", "site=resid_post,mlp_out", "--set", "layer=-2")
    assert len(Results.load(tmp_path / "out").rows) == 1 + 4 and (tmp_path / "out" / "sweep.html").exists()
    assert margins(tmp_path / "out", "tuned size=2,site=resid_post,layer=-2", "q") == expected
    assert "NAME=1,2,3" in cli(*words, "--set", "size", status=2)


def test_ask_takes_one_too(cli, model, model_folder, idea, test_photos):
    image = test_photos[0].image
    printed = cli(
        "ask", image, "Describe", "--model", model_folder, "--method", f"{idea}:listed", "--max-new-tokens", 3
    )
    with model.hooks(push(2)):
        assert f"listed: {model.generate('Describe', image=image, max_new_tokens=3)}" in printed


@pytest.mark.parametrize(
    ("text", "cause"),
    [(None, "no such file"), ("", "defines no 'mine'"), ("mine = (", "SyntaxError"), ("mine = 3", "a list of")],
)
def test_a_bad_file_ends_in_one_line_before_the_model_loads(cli, test_photos, tmp_path, text, cause):
    if text is not None:
        (tmp_path / "bad.py").write_text(text)
    words = ["--model", tmp_path / "absent", "--method", f"{tmp_path / 'bad.py'}:mine"]
    assert cause in cli("ask", test_photos[0].image, "Describe", *words, status=2)


def test_a_package_gives_methods_by_an_entry_point(model, questions, idea, tmp_path, monkeypatch):
    (about := idea.with_name("ideas-1.0.dist-info")).mkdir()
    (about / "METADATA").write_text("Metadata-Version: 2.1\nName: ideas\nVersion: 1.0\n")
    (about / "entry_points.txt").write_text("[ictlens.methods]\ntheirs = idea:listed\nbroken = idea:missing\n")
    monkeypatch.syspath_prepend(idea.parent)
    run(model, questions[:2], "theirs", Method("mine", push(2)), out=tmp_path / "out")
    assert margins(tmp_path / "out", "theirs") == margins(tmp_path / "out", "mine")
    for name, cause in (("broken", "idea:missing.*AttributeError"), ("magic", "choose from .*theirs")):
        with pytest.raises(InputError, match=cause):
            run(model, questions[:2], name)


def test_a_built_in_name_cannot_be_taken():
    with pytest.raises(InputError, match="ictlens's own"):
        register("PAI")(push)
