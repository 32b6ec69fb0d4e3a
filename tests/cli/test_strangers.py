"""Files as people keep them, and the ways in which a run can be cut short."""

import csv
import errno
import json
import threading
import unicodedata
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from conftest import picture, write_lines
from PIL import Image

from ictlens import HookedLVLM, InputError, Method, evaluate, load_open, load_pope
from ictlens.core.answers import Answer
from ictlens.core.image_files import images_in
from ictlens.core.images import open_image
from ictlens.engine.scene import Scene


def test_a_spreadsheet_about_phone_photos_gives_the_clean_files_answers(model, tmp_path):
    (clean := tmp_path / "clean").mkdir()
    (phone := tmp_path / "Mes photos été" / "Trip 1").mkdir(parents=True)
    names = ["IMG_0001.JPG", unicodedata.normalize("NFD", "café.png"), "IMG_0003.HEIC"]
    for number, name in enumerate(names):
        picture(number).save(phone / name)
        open_image(phone / name).save(clean / f"{number}.png")
    for stray in (".DS_Store", "._IMG_0001.JPG", "Thumbs.db", "IMG_0003.AAE"):
        (phone / stray).write_bytes(b"\0")
    assert len(images_in(phone.parent)) == 3
    rows = [
        {"image": f"{n}.png", "text": "Is there a cat?", "label": label} for n, label in enumerate(["yes", "no", "no"])
    ]
    typed = "Holiday questions;;\r\n;;\r\nPhoto;Question;Answer\r\ntrip 1\\img_0001.jpg;Is there a cat?;YES\r\n;;\r\n"
    typed += "Trip 1/café.png;Is\xa0there a cat? ;No\r\nTrip 1/IMG_0003;Is there a cat?;n\r\n"
    (tmp_path / "q.csv").write_bytes(typed.encode("utf-8-sig"))
    loaded = [load_pope(write_lines(tmp_path / "q.jsonl", rows), clean), load_pope(tmp_path / "q.csv", phone.parent)]
    first, second = (evaluate(model, each, progress=False) for each in loaded)
    assert (first.rows, first.answers) == (second.rows, second.answers)


def test_a_turned_heic_photo_is_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    picture(0).save(tmp_path / "a.heic", exif=exif.tobytes(), quality=95)
    upright = np.asarray(picture(0).transpose(Image.Transpose.ROTATE_270), dtype=int)
    assert np.abs(np.asarray(open_image(tmp_path / "a.heic")) - upright).mean() < 5


def test_what_is_ambiguous_or_too_large_is_named(photo, tmp_path):
    for name in ("a.png", "a.jpg"):
        photo.save(tmp_path / name)
    with pytest.raises(InputError, match=r"row 1: .* any of a\.jpg, a\.png"):
        load_pope(write_lines(tmp_path / "q.jsonl", [{"image": "a", "text": "?", "label": "no"}]), tmp_path)
    with pytest.raises(InputError, match="save it as CSV"):
        load_pope(tmp_path / "q.xlsx", tmp_path)
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(2_000_000_001)
    with pytest.raises(InputError, match="over the limit of 2,000,000,000"):
        load_pope(tmp_path / "huge.json", tmp_path)


def test_replies_stay_text_in_a_spreadsheet(model, photo, tmp_path):
    photo.save(tmp_path / "a.png")
    asked = load_open(write_lines(tmp_path / "q.jsonl", [{"image": "a.png", "text": "@SUM(1)"}]), tmp_path)
    formula = Method("mine", decoders=(lambda *_: {(0, 0): Answer('=HYPERLINK("x"),\né')},))
    evaluate(model, asked, methods=[formula], out=tmp_path / "out", progress=False)
    with (tmp_path / "out" / "q.csv").open(encoding="utf-8-sig", newline="") as file:
        (row,) = csv.DictReader(file)
    assert (row["text"], row["mine"]) == ("'@SUM(1)", '\'=HYPERLINK("x"),\né')


@pytest.mark.parametrize("trouble", ["interrupt", "full disk"])
def test_a_run_that_is_cut_short_says_so_and_loses_nothing(cli, commands, trouble, tmp_path, monkeypatch):
    cli(*commands["eval"], "--out", tmp_path / "whole")
    out, start, photos = tmp_path / "cut", Scene.__init__, []

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:

        def third_fails(*args, **options):
            photos.append(start(*args, **options))
            if len(photos) == 3 and trouble == "interrupt":
                raise KeyboardInterrupt
            if len(photos) == 3:
                patch.setattr("pathlib.Path.open", full)

        patch.setattr(Scene, "__init__", third_fails)
        line = cli(*commands["eval"], "--out", out, status=130 if trouble == "interrupt" else 2)
    assert "interrupted" in line or ("No space left" in line and "plain.jsonl" in line)
    assert len((out / "answers/q/plain.jsonl").read_text().splitlines()) > 2
    cli(*commands["eval"], "--out", out)
    assert json.loads((out / "results.json").read_text()) == json.loads((tmp_path / "whole/results.json").read_text())


@pytest.mark.parametrize(
    ("status", "code", "cause"),
    [
        (401, "GatedRepo", "gated"),
        (404, "RepoNotFound", "spelling"),
        (403, "", "HTTP 403"),
        (None, "", "cannot be reached"),
    ],
)
def test_trouble_with_the_hub_is_named(status, code, cause, tmp_path, monkeypatch):
    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", address)
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", status is None)
        try:
            with pytest.raises(InputError, match=cause):
                HookedLVLM.from_pretrained("owner/model", cache_dir=tmp_path, token=False)
        finally:
            server.shutdown()


def test_sample_data_is_enough_for_a_reproduction_and_never_mixes_with_real_data(cli, tmp_path):
    cli("data", "--samples", "--out", tmp_path / "data")
    checklist = cli("reproduce", "--model", "any", "--data", tmp_path / "data", "--dry-run")
    assert "found   coco_pope_random" in checklist and "(our protocol): 6 photos" in checklist
    assert "must not mix" in cli("data", "--samples", "--out", tmp_path, status=2)
