"""No command harms a file that ictlens did not write, one of its own of another kind, or an input."""

import csv
import json
import os
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

import mirror
import pytest
from conftest import write_lines

from ictlens import ICT, InputError, compare, evaluate, load_pope, write_comparison, write_report
from ictlens.cli import app
from ictlens.core import shipped
from ictlens.core.images import Box

STORED = Path(__file__).parents[1] / "stored"
FOREIGN = b'{"theme": "dark"}\nmy notes, with no final newline'

site = pytest.fixture(mirror.serve, name="site")
_watchers = []


def _audit(event, arguments):
    if not _watchers:
        return
    if event == "os.rename":
        _watchers[0].extend(arguments[:2])
    elif event in ("os.mkdir", "os.remove") or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
        _watchers[0].append(arguments[0])


sys.addaudithook(_audit)


def touched(run, root):
    """Every path below `root` that `run` opens for writing, makes, renames or removes."""
    _watchers.append(seen := [])
    try:
        run()
    finally:
        _watchers.clear()
    paths = {Path(os.fsdecode(each)) for each in seen if not isinstance(each, int)}
    return sorted(path for path in paths if root in path.parents)


def snapshot(root):
    return {path: path.is_file() and path.read_bytes() for path in root.rglob("*")}


@contextmanager
def planted(path, root):
    """A foreign file at `path`, in place of what is there. Afterwards `root` is as it was."""
    aside, made = root.with_name("aside"), [folder for folder in path.parents if not folder.exists()]
    if was_there := path.exists():
        path.rename(aside)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(FOREIGN)
    yield
    path.unlink()
    for folder in made:
        folder.rmdir()
    if was_there:
        aside.rename(path)


@contextmanager
def no_model():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ictlens.HookedLVLM.from_pretrained", lambda *_, **__: pytest.fail("the model was loaded"))
        yield


class Central:
    """Finds everything in one place."""

    name, key, vocabulary = "central", None, ()

    def detect(self, images, names):
        return [dict.fromkeys(wanted, (Box(12, 12, 30, 30),)) for wanted in names]


@pytest.fixture
def writers(commands, model_folder, site, tmp_path, monkeypatch):
    """The arguments of every command that writes, all but --out."""
    monkeypatch.setattr("ictlens.data.fetch.Sources", lambda: site.sources)
    monkeypatch.setattr("ictlens.workflows.reproduction.run.load_detector", lambda name, device: Central())
    monkeypatch.setattr("ictlens.workflows.reproduction.paper.LATENCY_TOKENS", (1, 2, 3))
    given, model = tmp_path / "given.safetensors", ["--model", model_folder]
    images = ["--images", tmp_path / "a" / "images", "--limit", 6]
    opened = write_lines(tmp_path / "wild.jsonl", [{"image": "photo1.png", "text": "Why?"}])
    (tmp_path / "data" / "pope").mkdir(parents=True)
    shutil.copy(tmp_path / "q.jsonl", tmp_path / "data" / "pope" / "coco_pope_random.json")
    shutil.copytree(tmp_path / "b" / "images", tmp_path / "data" / "val2014")
    return {
        "questions": ["questions", tmp_path / "a" / "instances.json"],
        "fit": [*commands["fit"], "--limit", 6],
        "eval": [*commands["eval"], "--open", opened, "--limit", 1, "--max-new-tokens", 2],
        "sweep": [*commands["sweep"], "--alpha", 1, "--top-k", 2, "--limit", 1],
        "compare": ["compare", given, STORED / "format-2" / "steering.safetensors"],
        "transfer": ["transfer", "--steering", given, "--source", model_folder, *model, *images],
        "report": ["report", "--steering", given],
        "demo": ["demo", *model],
        "data": ["data", "--gqa", tmp_path / "gqa" / "images", "--fit-photos", 4],
        "data --samples": ["data", "--samples"],
        "reproduce": ["reproduce", *model, "--data", tmp_path / "data", "--limit", 1],
    }


WRITERS = [
    "questions",
    "fit",
    "eval",
    "sweep",
    "compare",
    "transfer",
    "report",
    "demo",
    "data",
    "data --samples",
    "reproduce",
]


def test_the_list_of_commands_that_write_is_complete():
    names = {command.name or command.callback.__name__ for command in app.registered_commands}
    assert names - {"ask", "check", "explore", "score"} == {name.split()[0] for name in WRITERS}


@pytest.mark.parametrize("name", WRITERS)
def test_a_foreign_file_survives_at_every_path_that_a_command_touches(cli, writers, tmp_path, name):
    (root := tmp_path / "root").mkdir()
    command = [*writers[name], "--out", root / "out"]
    paths = touched(lambda: cli(*command), root)
    assert set(root.rglob("*")) <= set(paths) and root / "out" in paths
    # A temporary name never comes twice, and `data` takes a photo that is there for one that it need not fetch.
    passed_by = [path for path in paths if path.suffix == ".tmp" or (name == "data" and path.suffix == ".jpg")]

    def refused_at_each_path():
        for path in (each for each in paths if each not in passed_by):
            with planted(path, root), no_model():
                before = snapshot(root)
                assert str(root) in cli(*command, status=2), path
                assert snapshot(root) == before, path

    refused_at_each_path()  # amid our own output
    root.rename(finished := tmp_path / "finished")
    root.mkdir()
    refused_at_each_path()  # and alone

    root.rmdir()
    finished.rename(root)
    for path in passed_by:
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(FOREIGN)
    cli(*command)
    assert passed_by and all(path.read_bytes() == FOREIGN for path in passed_by)


def test_one_kind_of_our_files_never_replaces_another(cli, writers, ict, tmp_path):
    ours = tmp_path / "ours"
    for name in ("questions", "report", "compare"):
        cli(*writers[name], "--out", ours / name)
    ict.save(ours / "fit")
    for folder, file in (("sweep", "sweep.html"), ("demo", "index.html"), ("reproduce", "index.html")):
        (ours / folder).mkdir()
        shutil.copy(ours / "report", ours / folder / file)
    ict.save(ours / "real fit" / "steering.safetensors")
    shutil.copytree(STORED / "format-2" / "results", ours / "results")
    before, files = snapshot(ours), ("questions", "report", "compare", "fit")
    tries = [(name, other) for name in files for other in files if other != name]
    tries += [(name, name) for name in ("sweep", "demo", "reproduce")]
    with no_model():
        for name, out in [*tries, ("demo", "real fit"), ("reproduce", "results")]:
            assert "left as it is" in cli(*writers[name], "--out", ours / out, status=2)
    assert snapshot(ours) == before


def test_an_input_is_safe_under_any_name(cli, writers, tmp_path):
    given = tmp_path / "given.safetensors"
    (tmp_path / "soft").symlink_to(given)
    (tmp_path / "hard").hardlink_to(given)
    (tmp_path / "folder").symlink_to(tmp_path)
    before = given.read_bytes()
    with no_model():
        for out in (given.name, "soft", "hard", f"folder/{given.name}", f"a/../{given.name}", f"no/../{given.name}"):
            assert "overwrite an input" in cli(*writers["transfer"], "--out", tmp_path / out, status=2)
    assert given.read_bytes() == before and not (tmp_path / "no").exists()


def test_the_shipped_fits_are_never_written_to(ict, tmp_path, monkeypatch):
    monkeypatch.setattr(shipped, "FOLDER", tmp_path / "shipped")
    file = tmp_path / "shipped" / "smolvlm-256m" / "steering.safetensors"
    file.parent.mkdir(parents=True)
    shutil.copy(STORED / "format-2" / "steering.safetensors", file)
    with pytest.raises(InputError, match="ship with ictlens"):
        ict.save(file)
    assert file.read_bytes() == (STORED / "format-2" / "steering.safetensors").read_bytes()


def test_the_models_weights_are_no_place_for_a_fit(cli, commands, model_folder, tmp_path):
    weights = shutil.copytree(model_folder, tmp_path / "m") / "model.safetensors"
    assert "not a steering file" in cli(*commands["fit"], "--model", weights.parent, "--out", weights, status=2)
    assert weights.read_bytes() == Path(model_folder, "model.safetensors").read_bytes()


def test_a_fit_clears_only_its_own_checkpoints(cli, commands, tmp_path):
    notes = write_lines(tmp_path / "s.partial" / "deep" / "notes.jsonl", [{"a": 1}])
    cli(*commands["fit"], "--limit", 6, "--out", tmp_path / "s")
    assert sorted((tmp_path / "s.partial").rglob("*")) == [notes.parent, notes]


def test_evaluate_knows_its_inputs_even_if_it_wrote_them(model, questions, tmp_path):
    images, out = questions[0].image.parent, tmp_path / "out"
    evaluate(model, questions[:2], out=out, progress=False)
    evaluate(model, load_pope(out / "answers/random/_questions.jsonl", images), out=out, progress=False)
    before = snapshot(out)
    for file in ("random.csv", "answers/_questions/_questions.jsonl"):
        with pytest.raises(InputError, match="overwrite an input"):
            evaluate(model, load_pope(out / file, images), out=out, progress=False)
    assert snapshot(out) == before


def test_a_users_sheet_is_safe_even_if_it_looks_like_ours(model, questions, tmp_path):
    evaluate(model, questions[:2], out=tmp_path, progress=False)
    with (tmp_path / "mine.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, quoting=csv.QUOTE_ALL).writerow(["question_id", "image", "text", "label"])
    asked = write_lines(tmp_path / "mine.jsonl", [questions[0].row(questions[0].image.name)])
    before = snapshot(tmp_path)
    with pytest.raises(InputError, match=r"mine\.csv: is not"):
        evaluate(model, load_pope(asked, questions[0].image.parent), out=tmp_path, progress=False)
    assert snapshot(tmp_path) == before


def test_a_half_written_line_is_cut_only_once_the_run_is_accepted(model, questions, tmp_path):
    options = {"out": tmp_path, "progress": False}
    evaluate(model, questions[:4], **options)
    whole = (file := tmp_path / "answers" / "random" / "plain.jsonl").read_bytes()
    for data, changes in ((whole[:-9], {"max_new_tokens": 1}), (whole + b"my note", {})):
        file.write_bytes(data)
        with pytest.raises(InputError, match=r"plain\.jsonl"):
            evaluate(model, questions[:4], **options, **changes)
        assert file.read_bytes() == data
    file.write_bytes(whole[:-9])
    evaluate(model, questions[:4], **options)
    assert [json.loads(line).get("question_id") for line in file.read_text().splitlines()] == [None, 1, 2, 3, 4]


def test_python_names_a_path_that_cannot_be_written(model, ict, photos, questions, tmp_path):
    (file := tmp_path / "file").write_text("mine")
    comparison = compare(ict, ict.at(alpha=1), names=["a", "b"])
    for write in (ict.save, lambda out: write_report(out, ict), lambda out: write_comparison(out, comparison)):
        for out, cause in (
            (tmp_path, "is a folder"),
            (file / "below", "is a file"),
            (file, "left as it is"),
            (tmp_path / ("long" * 99), "shorter name"),
        ):
            with pytest.raises(InputError, match=cause):
                write(out)
    with pytest.raises(InputError, match="is a file"):
        evaluate(model, questions, out=file, progress=False)
    with pytest.raises(InputError, match="is a file"):
        ICT.fit(model, photos[:4], checkpoint=file, progress=False)
    assert snapshot(tmp_path) == {file: b"mine"}


def test_questions_replace_their_own_output_and_nothing_that_was_edited(cli, commands, tmp_path, monkeypatch):
    file, command = tmp_path / "q.jsonl", ["questions", tmp_path / "a" / "instances.json", "--out"]
    cli(*command, file, "--seed", 5)  # over questions from other annotations
    cli(*command, file, "--sampling", "balanced", "--limit", 9)
    monkeypatch.setenv("ICTLENS_CACHE", str(file / "unusable"))  # as for a file from 0.2.0, or from another machine
    cli(*command, file, "--limit", 5, "--min-objects", 2, "--sampling", "popular")
    cli(*command, file)
    rows = [json.loads(line) for line in file.read_text().splitlines()]
    for edited in (rows[:-2], [{**rows[0], "label": "no"}, *rows[1:]], [{**row, "note": ""} for row in rows]):
        before = write_lines(file, edited).read_bytes()
        assert "left as it is" in cli(*command, file, status=2)
        assert file.read_bytes() == before


def test_popes_own_files_are_not_taken_for_ours(cli, shared, tmp_path):
    for published in [*(shared / "pope").glob("coco*.json"), *(shared / "coco_pope").glob("coco_pope*.json")]:
        file = Path(shutil.copy(published, tmp_path))
        assert "left as it is" in cli("questions", shared / "coco" / "instances.json", "--out", file, status=2)
        assert file.read_bytes() == published.read_bytes()
