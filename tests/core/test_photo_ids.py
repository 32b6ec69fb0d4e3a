"""Which files are one photo."""

import json
import random
import string
from dataclasses import asdict, replace
from itertools import count

import numpy as np
import pytest
from conftest import picture
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageOps

from ictlens import InputError, sample_photos
from ictlens.core.images import open_image
from ictlens.core.photo_ids import ImageId, PhotoSet

COPIES = {
    "a.png": (1, {}),
    "a.jpg": (1, {"quality": 50}),
    "a.webp": (1, {"quality": 50}),
    "half.jpg": (0.5, {"quality": 75}),
    "large.bmp": (1.7, {}),
}


@pytest.fixture
def saved(tmp_path):
    """Saves an image in a folder of its own, and returns its id."""
    numbers = count()

    def save(image, name="a.png", scale=1, **options):
        (folder := tmp_path / str(next(numbers))).mkdir()
        image.resize([round(side * scale) for side in image.size]).save(folder / name, **options)
        return ImageId.of(folder / name)

    return save


def copies(saved, image):
    return [saved(image, name, scale, **options) for name, (scale, options) in COPIES.items()]


def page(seed):
    """Random words under a title bar."""
    image, rng = Image.new("RGB", (500, 400), "white"), random.Random(seed)
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 0, 500, 30), "navy")
    for line in range(16):
        words = ("".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 9))) for _ in range(10))
        draw.text((20, 50 + 20 * line), " ".join(words), "black", font_size=14)
    return image


def speck(place):
    image = Image.new("RGB", (320, 240), "white")
    image.paste("black", (20 + 40 * place, 100, 28 + 40 * place, 108))
    return image


@settings(max_examples=25, derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(seed=st.integers(0, 10_000), size=st.tuples(st.integers(44, 200), st.integers(44, 200)))
def test_a_copy_is_its_own_photo_and_no_other(saved, seed, size):
    own, other = saved(picture(seed, size)), saved(picture(seed + 1, size))
    for copy in copies(saved, picture(seed, size)):
        assert PhotoSet([other, own]).matches(copy) == [own]
        assert own in PhotoSet([copy]) and other not in PhotoSet([copy])


@pytest.mark.parametrize("draw", [page, speck, lambda seed: picture(seed, (200, 150)).point(lambda value: value / 5)])
def test_pages_and_nearly_blank_or_dark_pictures_are_told_apart(draw, saved):
    originals = [saved(draw(seed)) for seed in range(3)]
    for seed, original in enumerate(originals):
        assert [PhotoSet(originals).matches(copy) for copy in copies(saved, draw(seed))] == [[original]] * len(COPIES)


def test_blank_pictures_are_alike_only_in_one_colour(saved):
    blanks = [saved(Image.new("RGB", (64, 48), colour), "a.jpg") for colour in ("black", "#030303", "red", "white")]
    assert [PhotoSet(blanks).matches(each) for each in blanks] == [[each] for each in blanks]
    assert saved(Image.new("L", (64, 48))) in PhotoSet(blanks)


def test_screenshots_that_differ_in_one_digit_are_two_pictures(saved):
    shots = [page(0), page(0)]
    for digit, shot in zip("38", shots, strict=True):
        ImageDraw.Draw(shot).text((480, 380), digit, "black")
    assert [saved(shot, "a.bmp") in PhotoSet([saved(shots[0])]) for shot in shots] == [True, False]


def test_a_phones_heic_is_the_same_photo(saved):
    coffee = sample_photos()["coffee"].image
    assert saved(open_image(coffee), "a.heic", 0.4, quality=50) in PhotoSet([ImageId.of(coffee)])


@pytest.mark.parametrize("name", ["a.jpg", "a.tif"])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_a_photo_is_found_with_its_exif_turn_applied_or_dropped(orientation, name, saved):
    image = picture(0)
    dropped = saved(image)
    image.getexif()[0x0112] = orientation
    tagged, applied = saved(image, name, exif=image.getexif()), saved(ImageOps.exif_transpose(image))
    assert PhotoSet([applied, dropped]).matches(tagged) == [applied, dropped]
    assert applied in PhotoSet([tagged]) and dropped in PhotoSet([tagged])
    assert applied not in PhotoSet([dropped])  # with no tag to join them, a mirror image is another picture


def test_a_coco_id_decides_only_where_a_picture_is_unknown(saved):
    first, namesake = saved(picture(0), "000000000042.png"), saved(picture(1), "COCO_val2014_000000000042.png")
    assert namesake not in PhotoSet([first])
    assert namesake in PhotoSet([replace(first, picture=None)]) and replace(namesake, picture=None) in PhotoSet([first])
    assert namesake not in PhotoSet([replace(first, picture=None), first])
    assert replace(namesake, name="a.png") not in PhotoSet([ImageId("a.png", first.digest)])


def test_an_id_matches_itself_without_its_picture_and_after_json(saved):
    photo = saved(picture(0))
    bare, stored = ImageId(photo.name, photo.digest), ImageId(**json.loads(json.dumps(asdict(photo))))
    assert bare == photo and bare in PhotoSet([photo]) and photo in PhotoSet([bare]) and photo not in PhotoSet()
    assert saved(picture(0), "b.jpg") in PhotoSet([stored])


def test_a_stored_signature_keeps_its_meaning(saved):
    stored = (
        "yAAAAJYAAAAAAAAAAFpOF0MnSQ/B/jhswBbH9kVaxxFNAMaDuQPAyUhCR89KqMo7xhnFKsgdqhXBejxoRHjFY0QYxITJdkTGSH48"
        "C7zWxr9Ia0fdvUBAy79uowJB2jzOvwg8SqlmNinAqULuNMu8gcO+wLU69LtLNOI8TDz8O8GtEkIvuA/AFLxfwIK+LLuKscHC"
    )
    image = Image.fromarray((np.indices((150, 200, 3)).prod(0) // 40 % 256).astype(np.uint8))
    assert saved(image) in PhotoSet([ImageId("b.png", "", stored)])


def test_a_damaged_signature_is_refused():
    with pytest.raises(InputError, match="signature is damaged"):
        PhotoSet([ImageId("a.png", "", "abcd")])


def test_real_photos_are_found_again_and_only_the_four_duplicates_are_joined(shared, saved):
    files = sorted(shared.glob("coco*/images/*.jpg"))
    photos = PhotoSet(map(ImageId.of, files))
    joined = {int(photo.name[-16:-4]) for photo in photos if len(photos.matches(photo)) > 1}
    assert joined == {3845, 7795, 172648, 516916}
    for file in files[::80]:
        for copy in copies(saved, open_image(file)):
            assert {photo.name[-16:] for photo in photos.matches(copy)} == {file.name[-16:]}
