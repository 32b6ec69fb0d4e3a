"""The images of hub copies in the cache folder."""

import pytest

from ictlens import InputError
from ictlens.core.records import Record
from ictlens.data.hub import hub_rows


@pytest.fixture
def image(monkeypatch):
    """Reads a data set of one row, and returns its image file."""
    monkeypatch.setattr("ictlens.data.hub.raw_rows", lambda source: [(b"some bytes", Record({}, source))])
    return lambda: next(hub_rows("someone/data", lambda row: "a"))[0]


def test_a_damaged_image_in_the_cache_is_written_again(image):
    image().write_bytes(b"some")
    assert image().read_bytes() == b"some bytes"


def test_a_cache_folder_that_cannot_be_written_is_refused(image, monkeypatch):
    monkeypatch.setenv("ICTLENS_CACHE", str(image()))
    with pytest.raises(InputError, match="set ICTLENS_CACHE"):
        image()
