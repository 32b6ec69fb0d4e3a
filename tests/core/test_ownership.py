"""Kinds of file, locks and checkpoints."""

import errno
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

from ictlens import InputError
from ictlens.core.files import digest, remember, resumable
from ictlens.core.lock import LOCK, exclusive
from ictlens.core.ownership import exactly
from ictlens.evaluation import folder_files
from ictlens.methods.ict.storage import STEERING
from ictlens.viz.report import REPORT

KINDS = {
    "steering.safetensors": STEERING,
    "settings.json": folder_files.settings_kind("results"),
    "results.json": folder_files.RESULTS,
    "_questions.jsonl": folder_files.QUESTIONS,
    "random.csv": folder_files.SHEET,
    "plain.jsonl": folder_files.ANSWERS,
    "report.html": REPORT,
    ".lock": LOCK,
}
NOTE = exactly("a note", b"ours")


def test_each_stored_file_is_of_its_own_kind_and_no_other():
    files = [file for file in (Path(__file__).parents[1] / "stored").rglob("*") if file.is_file()]
    assert files
    for file in files:
        alike = "plain.jsonl" if file.parents[1].name == "answers" else "random.csv" if file.suffix == ".csv" else None
        kind = file.name if file.name in KINDS else alike  # none for a user's photos and questions, or a shift
        assert [name for name, each in KINDS.items() if each.owns(file)] == ([kind] if kind else []), file


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    data=st.binary(min_size=1)
    | st.sampled_from([b"[]", b"{}", b"null", b"[1]", b'"ictlens"', b'{"settings": 1}', b"[" * 99_999])
)
def test_arbitrary_bytes_are_of_no_kind(tmp_path_factory, data):
    (file := tmp_path_factory.getbasetemp() / "arbitrary").write_bytes(data)
    for kind in KINDS.values():
        with pytest.raises(InputError, match="left as it is"):
            kind.write(file, b"new")
    assert file.read_bytes() == data


def test_a_link_to_our_own_file_stays_a_link(tmp_path):
    NOTE.write(tmp_path / "real", b"ours")
    (tmp_path / "link").symlink_to("real")
    NOTE.write(tmp_path / "link", b"new")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "real").read_bytes() == b"new"


def test_a_folder_that_may_not_be_written_is_named(tmp_path, monkeypatch):
    def denied(**_):
        raise PermissionError(errno.EACCES, "Permission denied")

    monkeypatch.setattr("tempfile.TemporaryFile", denied)  # permissions would not stop root
    with pytest.raises(InputError, match=r"new: cannot be written \(Permission denied\); write to a folder"):
        NOTE.check(tmp_path / "new" / "note")


def test_a_lock_keeps_others_out_and_leaves_no_trace(tmp_path):
    with exclusive(tmp_path / "a" / "b"):
        for _ in range(2):
            with pytest.raises(InputError, match="another run"), exclusive(tmp_path / "a" / "b"):
                pass
    assert not list(tmp_path.iterdir())


def test_checkpoints_outlast_a_failure_and_go_after_success(tmp_path):
    with pytest.raises(KeyboardInterrupt), resumable(tmp_path / "fit") as folder:
        remember(folder, "key", lambda: [1])
        raise KeyboardInterrupt
    shutil.copy(folder / digest("key"), folder / ".ictlens-0.tmp")  # what a killed run leaves
    (folder / ".lock").touch()
    (folder / digest("from 0.2.0")).write_bytes(safetensors.numpy.save({"image.trusted": np.ones(1)}))
    with resumable(tmp_path / "fit") as folder:
        assert remember(folder, "key", lambda: [2]) == [1]
    assert not list(tmp_path.iterdir())
