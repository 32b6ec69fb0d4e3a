"""`ictlens data` against a server on this machine, and `ictlens reproduce` on what it fetched."""

import json
from dataclasses import replace

import mirror
import pytest
import qwen_vl_reference
import tiny
import torch
from layouts import write_hub_copy, write_mme

from ictlens import ICT, InputError, Results, load_coco
from ictlens.core.files import digest
from ictlens.core.images import Box
from ictlens.core.records import read_records
from ictlens.data.sources import Sources
from ictlens.tasks.mme import PRESETS
from ictlens.tasks.yesno import FIRST_TOKEN, Question

site = pytest.fixture(mirror.serve, name="site")


def names(folder):
    return {path.name for path in folder.iterdir()}


def test_it_fetches_just_what_is_named_and_other_photos_to_fit_on(site, tmp_path):
    site.fetch()
    data = tmp_path / "data"
    fitted = {photo.image.name for photo in load_coco(data / "fit" / "instances.json", data / "fit" / "images")}
    assert [len(each) for each in (names(data / "pope"), names(data / "val2014"), names(data / "gqa"), fitted)] == [
        12,
        9,
        3,
        8,
    ]
    assert not fitted & names(data / "val2014")
    assert len(site.log) == 12 + 9 + 1 + 8
    site.fetch()
    assert len(site.log) == 30


@pytest.mark.parametrize("faults", [["busy", "busy"], ["cut", "cut"], ["cut", "no ranges"], ["garbled"]], ids=str)
def test_it_retries_resumes_and_checks(site, tmp_path, faults):
    paths = [
        "/annotations/annotations_trainval2014.zip",
        "/val2014/COCO_val2014_000000000001.jpg",
        "/coco/coco_pope_random.json",
    ]
    site.faults = {path: list(faults) for path in paths}
    site.fetch()
    for path in paths:
        assert next((tmp_path / "data").rglob(path.split("/")[-1])).read_bytes() == site.files[path]
        starts = [start for asked, start in site.log if asked == path]
        assert len(starts) == len(faults) + ("no ranges" not in faults)
        assert starts[1] == (len(site.files[path]) // 2 if faults[0] == "cut" else 0)


def test_a_wrong_or_missing_file_is_named_and_never_kept(site, tmp_path):
    with pytest.raises(InputError, match=r"trainval2014\.zip: its SHA-256"):
        site.fetch(sources=replace(site.sources, annotations_sha256="0"))
    assert not names(tmp_path / "data" / "fit")
    del site.files["/annotations/annotations_trainval2014.zip"]
    with pytest.raises(InputError, match="HTTP 404"):
        site.fetch()
    (tmp_path / "gqa" / "images" / "2.jpg").unlink()
    with pytest.raises(InputError, match=r"lacks 1 of the GQA photos, such as 2\.jpg"):
        site.fetch(parts=["gqa"])


def test_a_download_that_broke_off_goes_on_in_the_next_run(site, tmp_path):
    path = "/annotations/annotations_trainval2014.zip"
    site.faults = {path: ["cut", "busy", "busy"]}
    with pytest.raises(InputError, match="HTTP 503"):
        site.fetch()
    site.fetch()
    assert [start for asked, start in site.log if asked == path][-1] == len(site.files[path]) // 2
    assert names(tmp_path / "data" / "fit") == {"annotations_trainval2014.zip", "images", "instances.json"}


def test_only_our_own_annotations_are_replaced(site, tmp_path):
    file = tmp_path / "data" / "fit" / "instances.json"
    site.fetch()
    site.fetch(fit_photos=10)
    assert len(json.loads(file.read_text())["images"]) == 10
    file.write_text(mine := json.dumps(json.loads((tmp_path / "coco" / "instances.json").read_text()), indent=1) + "\n")
    with pytest.raises(InputError, match=r"instances\.json: is not"):
        site.fetch()
    assert file.read_text() == mine


def test_a_browsers_part_file_is_neither_continued_nor_deleted(site, tmp_path):
    (part := tmp_path / "data" / "pope" / ".coco_pope_random.json.part").parent.mkdir(parents=True)
    part.write_text("mine")
    site.fetch()
    assert part.read_text() == "mine"


def test_real_data_is_not_fetched_into_the_samples(site, cli, tmp_path):
    cli("data", "--samples", "--out", tmp_path / "data")
    with pytest.raises(InputError, match="must not mix"):
        site.fetch()
    assert not site.log


def test_gqa_comes_from_a_hub_copy(site, tmp_path):
    rows = [{"id": path.stem, "image": path.read_bytes()} for path in (tmp_path / "gqa" / "images").iterdir()]
    copy = write_hub_copy(
        tmp_path / "hub", [{**rows[0], "id": "unwanted"}, *rows], config="val_balanced_images", split="val"
    )
    site.fetch(parts=["gqa"], gqa=copy)
    assert {path.stem: path.read_bytes() for path in (tmp_path / "data" / "gqa").iterdir()} == {
        row["id"]: row["image"] for row in rows
    }


def test_the_digests_are_those_of_popes_files(shared):
    for subset, expected in Sources().question_digests.items():
        rows = read_records(shared / subset.split("_")[1] / f"{subset}.json")
        assert digest([[row.get(name) for name in ("image", "text", "label")] for row in rows]) == expected


def test_repope_is_scored_beside_pope_as_a_benchmark_of_its_own(shared, cli, model_folder, tmp_path):
    folder, names = shared / "coco_pope", ["coco_pope_random", "coco_repope_random"]
    files = [word for name in names for word in ("--questions", folder / f"{name}.json")]
    cli("eval", "--model", model_folder, "--images", folder / "images", *files, "--limit", 3, "--out", tmp_path / "out")
    pope, repope = rows = Results.load(tmp_path / "out").rows
    assert [row["benchmark"] for row in rows] == names
    assert pope["n"] == 18 > repope["n"] and pope["truth"] != repope["truth"]


def test_a_dry_run_lists_what_is_missing_and_writes_nothing(site, cli, tmp_path):
    command = ["reproduce", "--model", "some/model", "--data", tmp_path / "data", "--out", tmp_path / "out"]
    assert "run `ictlens data`" in cli(*command, status=2)
    site.fetch(parts=["pope"])
    lines = cli(*command, "--dry-run").splitlines()
    assert [line.split()[0] for line in lines] == ["found"] * 6 + ["missing"] * 3 + ["found"] * 3 + ["missing"] * 3 + [
        "needed"
    ] * 2
    assert not (tmp_path / "out").exists()


class Central:
    """Finds everything in the middle."""

    name, key, vocabulary = "central", None, ()

    def detect(self, images, names):
        return [dict.fromkeys(wanted, (Box(12, 12, 30, 30),)) for wanted in names]


@pytest.fixture
def command(site, tmp_path, monkeypatch):
    """`reproduce` on what was fetched, with short replies. It takes the model from tmp_path/model."""
    site.fetch()
    monkeypatch.setattr("ictlens.workflows.reproduction.run.load_detector", lambda name, device: Central())
    monkeypatch.setattr("ictlens.workflows.reproduction.paper.LATENCY_TOKENS", (1, 2, 3))
    monkeypatch.setattr(Question, "task", FIRST_TOKEN)
    return ["reproduce", "--model", tmp_path / "model", "--data", tmp_path / "data", "--out", tmp_path / "out"]


def check_wordings(out, ending, n_templates):
    folders = [out / name for name in ("paper/pope", "paper/opera", "disjoint/pope")]
    asked = [read_records(each / "answers" / "coco_pope_random" / "plain.jsonl")[1].text("prompt") for each in folders]
    assert all(map(str.endswith, asked, [ending, "image?", "yes or no."], strict=True))
    settings = [json.loads((each / "settings.json").read_text()) for each in folders]
    assert len({each["provenance"]["exact"]["chat template"] for each in settings}) == n_templates


def test_reproduce_asks_qwen_vl_as_its_baselines_do(command, cli, tmp_path):
    qwen_vl_reference.write_checkpoint(tmp_path / "model")
    for file in (tmp_path / "data" / "pope").iterdir():
        if file.name != "coco_pope_random.json":
            file.unlink()
    printed = cli(*command, "--limit", 1)
    assert printed.count("Table 1, ") == 1 and "87.3" not in printed.partition("Table 1")[0]
    check_wordings(tmp_path / "out", "image?", 2)


def test_reproduce_runs_to_the_end_and_resumes(command, photos, ict, cli, tmp_path, monkeypatch):
    write_mme(tmp_path / "data" / "mme", PRESETS["paper"])
    tiny.save(tiny.make_answering(tiny.build("llava", seed=1), photos[:2]), tmp_path / "model")
    ict.save(tmp_path / "other.safetensors")
    command += ["--transfer-from", tmp_path / "other.safetensors", "--limit"]

    printed = cli(*command, 1)
    assert printed.count("Table 1, ") == 12 and printed.count("Table 3, ") == 3 and printed.count("MME, ") == 2
    assert "Table 1, coco_repope_random" in printed and "87.3" in printed.partition("Table 1")[0]
    check_wordings(tmp_path / "out", "with one word.", 3)
    assert "90.11 / 90.03" in printed and "85.10 / 83.27" in printed and "5717 (x3.97)" in printed
    assert "Left out" not in printed and "is no result" in printed
    fitted, tested = (
        ICT.load(tmp_path / "out" / "disjoint" / "steering.safetensors"),
        names(tmp_path / "data" / "val2014"),
    )
    assert not {image.name for image in fitted.origin.fit_images} & tested
    assert {
        image.name for image in ICT.load(tmp_path / "out" / "paper" / "steering.safetensors").origin.fit_images
    } <= tested

    monkeypatch.delattr(torch.nn.functional, "scaled_dot_product_attention")  # no pass of the model is left to run
    assert cli(*command, 1) == printed
    assert "an earlier run had limit" in cli(*command, 2, status=2)
    file = tmp_path / "out" / "settings.json"
    file.write_text(json.dumps({key: each for key, each in json.loads(file.read_text()).items() if key != "wordings"}))
    assert "whose prompts were not the baselines' own" in cli(*command, 1, status=2)
