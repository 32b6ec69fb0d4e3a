"""Which photos a fit takes: exclusions, limits and repeats."""

from dataclasses import replace
from pathlib import Path

import pytest
from conftest import picture, write_lines
from hypothesis import given, settings
from hypothesis import strategies as st

from ictlens import ICT, InputError, Photo, Recipe, load_coco
from ictlens.core.image_files import images_in
from ictlens.core.images import open_image
from ictlens.core.photo_ids import ImageId, PhotoSet
from ictlens.data.photos import pick
from ictlens.methods.ict.split import split
from ictlens.tasks.question_files import without_images_of


def folder_of(folder, seeds):
    folder.mkdir(parents=True, exist_ok=True)
    for name, seed in seeds.items():
        picture(seed).save(folder / name)
    return [Photo(image) for image in images_in(folder)]


def asking(file, *names):
    return [write_lines(file, [{"image": name} for name in names])]


def names(photos):
    return [photo.image.name for photo in photos]


def divide(photos, holdout=0, detector=None, **options):
    options |= {"recipe": Recipe(), "prompt": "yes-no", "seed": 0, "progress": False}
    return split(photos, detector=detector, holdout=holdout, **options)


@pytest.mark.parametrize("where", ["test", "test/images"])
def test_an_excluded_photo_goes_under_any_name_and_its_namesake_stays(where, tmp_path):
    photos = folder_of(tmp_path / "fit", {"000000000001.png": 1, "copy.jpg": 2, "other.png": 3})
    folder_of(tmp_path / where, {"000000000001.png": 2})
    files = asking(tmp_path / "test" / "q.jsonl", "000000000001.png")
    assert names(without_images_of(files, photos, tmp_path / "fit")) == ["000000000001.png", "other.png"]


def test_an_excluded_photo_is_looked_for_in_the_fits_folder(tmp_path):
    photos = folder_of(tmp_path / "fit", {"a.png": 1, "b.png": 2, "copy.jpg": 1, "other.png": 3})
    folder_of(tmp_path, {"a.png": 3})  # a stray namesake beside the questions
    files = asking(tmp_path / "q.jsonl", "a.png", "B")
    assert names(without_images_of(files, photos, tmp_path / "fit")) == ["other.png"]


def test_an_excluded_photo_that_cannot_be_found_goes_by_name_or_coco_id(tmp_path):
    photos = [Photo(Path(name)) for name in ("000000000001.png", "a.png", "b.png", "c.png")]
    files = asking(tmp_path / "q.jsonl", "COCO_val2014_000000000001.jpg", "/elsewhere/a.png", "x\\b.png")
    assert names(without_images_of(files, photos, tmp_path)) == ["c.png"]


def test_no_more_photos_are_opened_than_the_limit_needs(tmp_path):
    photos = folder_of(tmp_path, {f"{number}.png": number for number in range(8)})
    files = asking(tmp_path / "q.jsonl", *names(pick(photos, 2, 0)))
    expected = pick(without_images_of(files, photos), 3, 0)
    for photo in photos:
        if photo not in pick(photos, 5, 0):
            photo.image.unlink()
    assert without_images_of(files, photos, limit=3) == expected and len(expected) == 3


@settings(max_examples=40, derandomize=True, deadline=None)
@given(order=st.permutations(range(12)), limit=st.integers(1, 14), seed=st.integers(0, 9))
def test_picking_depends_on_no_order_even_among_namesakes(order, limit, seed):
    photos = [Photo(Path(folder, name)) for folder in "abcd" for name in "xyz"]
    picked = {photo.image for photo in pick([photos[place] for place in order], limit, seed)}
    assert picked == {photo.image for photo in pick(photos, limit, seed)} and len(picked) == min(limit, 12)


def test_a_fit_drops_copies_and_keeps_namesakes(photos, tmp_path):
    open_image(photos[0].image).save(tmp_path / "again.jpg")
    more = folder_of(tmp_path, {"000000000001.png": 91, "COCO_val2014_000000000001.png": 92})
    data = divide([*photos, photos[1], *(replace(photos[0], image=each.image) for each in more)])
    assert data.skipped["photos that repeat another"] == 2 and len(data.subjects) == len(photos) + 2


def test_a_fits_detector_is_loaded_on_its_device(photos, monkeypatch):
    def refuse(name, device):
        raise InputError(f"{name} on {device}")

    monkeypatch.setattr("ictlens.methods.ict.split.load_detector", refuse)
    with pytest.raises(InputError, match="detr on cuda:1"):
        divide(photos, detector="detr", device="cuda:1")


def test_the_shipped_split_is_made_again_and_all_other_photos_are_unseen(shared):
    folder, origin = shared / "coco" / "images", ICT.load("smolvlm-256m").origin
    photos = load_coco(shared / "coco" / "instances.json", folder)
    data = divide(without_images_of([shared / "pope" / "coco_pope_random.json"], photos, folder, limit=250), 0.25)
    assert tuple(subject.id for subject in data.subjects) == origin.fit_images
    assert tuple(data.ids[photo.image] for photo in data.held_back) == origin.tuning_images

    others = [ImageId.of(image) for image in shared.glob("coco*/images/*.jpg") if image not in data.ids]
    assert len(others) == 156 + 56
    for seen in (PhotoSet(origin.seen), PhotoSet(data.ids.values())):
        assert not any(photo in seen for photo in others)
