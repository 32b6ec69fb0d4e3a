"""Boxes from COCO files: on which photo, and which way up."""

import json
from pathlib import Path

import pytest
from conftest import picture
from PIL import Image

from ictlens import CocoBoxes, InputError, Photo, load_chair, load_coco
from ictlens.core.images import Box, open_image, painted
from ictlens.data.coco import read_captions

WIDE, SQUARE = (50, 30), (40, 40)
UNTOLD = [(turn, WIDE) for turn in (2, 3, 4)] + [(turn, SQUARE) for turn in range(2, 9)]


def write(file, entries):
    """An instances file of (name, size, box) entries."""
    images, annotations = [], []
    for number, (name, (width, height), (x0, y0, x1, y1)) in enumerate(entries):
        images.append({"id": number, "file_name": name, "width": width, "height": height})
        annotations.append({"image_id": number, "category_id": 1, "bbox": [x0, y0, x1 - x0, y1 - y0]})
    file.write_text(
        json.dumps({"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "cat"}]})
    )
    return file


def annotate(folder, *photos, suffix="png"):
    """Photos of (orientation, size, what was annotated) with a white cat. Returns the file and the first true box."""
    (folder / "photos").mkdir()
    entries = []
    for number, (orientation, size, drawn_on) in enumerate(photos):
        stored, exif = painted(Image.new("RGB", size), [(5, 4, 20, 12)], "white"), Image.Exif()
        exif[0x0112] = orientation
        stored.save(file := folder / "photos" / f"{number}.{suffix}", exif=exif)
        seen = stored if drawn_on == "stored" else open_image(file)
        entries.append((file.name, seen.size, seen.getbbox()))
    return write(folder / "i.json", entries), open_image(folder / "photos" / entries[0][0]).getbbox()


@pytest.fixture(params=["load_coco", "CocoBoxes"])
def first_box(request):
    def read(file, **options):
        if request.param == "load_coco":
            return load_coco(file, file.parent / "photos", **options)[0].objects["cat"][0]
        return CocoBoxes(file, **options).detect([*file.parent.glob("photos/0.*")], [["cat"]])[0]["cat"][0]

    return read


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("drawn_on", ["stored", "upright"])
@pytest.mark.parametrize("orientation", [1, 5, 6, 7, 8])
def test_a_photos_size_tells_what_its_boxes_were_drawn_on(orientation, drawn_on, suffix, first_box, tmp_path):
    file, truth = annotate(tmp_path, (orientation, WIDE, drawn_on), suffix=suffix)
    assert first_box(file) == first_box(file, boxes_on="stored") == truth


@pytest.mark.parametrize("drawn_on", ["stored", "upright"])
@pytest.mark.parametrize(("orientation", "size"), UNTOLD)
def test_where_the_size_cannot_tell_the_rest_of_the_file_does(orientation, size, drawn_on, first_box, tmp_path):
    file, truth = annotate(tmp_path, (orientation, size, drawn_on), (1, WIDE, drawn_on), (6, WIDE, drawn_on))
    assert first_box(file) == truth


@pytest.mark.parametrize("drawn_on", ["stored", "upright"])
@pytest.mark.parametrize(("orientation", "size"), UNTOLD)
def test_where_nothing_tells_the_user_is_asked(orientation, size, drawn_on, first_box, tmp_path):
    file, truth = annotate(tmp_path, (orientation, size, drawn_on), (1, WIDE, drawn_on))
    with pytest.raises(InputError, match=r"images row 1: .*0\.png.*boxes_on='upright' \(--boxes-on upright\)"):
        first_box(file)
    assert first_box(file, boxes_on=drawn_on) == truth


def test_a_file_that_tells_both_ways_settles_nothing(first_box, tmp_path):
    file, truth = annotate(tmp_path, (3, WIDE, "upright"), (6, WIDE, "stored"), (8, WIDE, "upright"))
    with pytest.raises(InputError, match="both ways"):
        first_box(file)
    assert first_box(file, boxes_on="upright") == truth
    with pytest.raises(InputError, match="choose 'upright' or 'stored'"):
        first_box(file, boxes_on="sideways")


def test_nobody_is_asked_where_the_answer_changes_nothing(first_box, tmp_path):
    file, _ = annotate(tmp_path, (3, WIDE, "upright"), (1, WIDE, "upright"))
    assert [caption.truth for caption in load_chair(file, tmp_path / "photos")] == [{"cat"}] * 2
    assert first_box(write(file, [("0.png", WIDE, (10, 10, 40, 20))])) == (10, 10, 40, 20)


def test_namesakes_in_two_folders_get_their_own_boxes(tmp_path):
    for seed, name in enumerate("abc"):
        (tmp_path / name).mkdir()
        picture(seed).save(tmp_path / name / "1.png")
    file = write(tmp_path / "i.json", [("a/1.png", (60, 44), (0, 0, 5, 5)), ("b\\1.png", (60, 44), (5, 5, 9, 9))])
    found = CocoBoxes(file).detect([tmp_path / "b/1.png", tmp_path / "a/1.png"], [["cat"]] * 2)
    assert found == [{"cat": ((5, 5, 9, 9),)}, {"cat": ((0, 0, 5, 5),)}]
    with pytest.raises(InputError, match="could be any of"):
        CocoBoxes(file).detect([tmp_path / "c/1.png"], [["cat"]])


def test_an_entry_serves_a_copy_of_its_photo_but_not_a_namesake(tmp_path):
    picture(0).save(tmp_path / "000000000007.png")
    boxes = CocoBoxes(write(tmp_path / "i.json", [("000000000007.png", (60, 44), (0, 0, 5, 5))]))
    picture(0).save(other := tmp_path / "COCO_val2014_000000000007.jpg")
    assert boxes.detect([other], [["cat"]]) == [{"cat": ((0, 0, 5, 5),)}]
    picture(1).save(other)
    with pytest.raises(InputError, match="another picture of the same name"):
        boxes.detect([other], [["cat"]])


def test_the_captions_of_namesakes_are_not_mixed(tmp_path):
    file = write(tmp_path / "c.json", [(name, WIDE, (0, 0, 5, 5)) for name in ("a/1.png", "b/1.png")])
    with pytest.raises(InputError, match=r"a/1\.png and b/1\.png share a name"):
        read_captions(file)


def test_a_photo_made_by_hand_may_have_a_text_path_and_lists():
    typed = Photo("cat.png", {"cat": [[1, 2, 3, 4]]}, ["cat", "dog"])
    assert typed == Photo(Path("cat.png"), {"cat": (Box(1, 2, 3, 4),)}, frozenset({"cat", "dog"}))
