"""Images as people save them, and noise."""

import numpy as np
import pytest
import torch
from conftest import picture
from PIL import Image

from ictlens import InputError, noised_inputs
from ictlens.core.image_files import image_in, images_in
from ictlens.core.images import open_image
from ictlens.core.photo_ids import ImageId
from ictlens.engine.noise import diffusion_weights

GREY = np.asarray(picture(0).convert("L"))
FORMS = {
    "grey.png": Image.fromarray(GREY),
    "alpha.png": Image.fromarray(GREY).convert("RGBA"),
    "palette.gif": Image.fromarray(GREY).convert("P"),
    "cmyk.tif": Image.fromarray(GREY).convert("CMYK"),
    "16-bit.png": Image.fromarray(GREY.astype(np.uint16) * 257),
    "32-bit.tif": Image.fromarray(GREY.astype(np.int32) * 257),
    "float.tif": Image.fromarray(GREY.astype(np.float32) / 255),
    "float-255.TIF": Image.fromarray(GREY.astype(np.float32)),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_mode_gives_the_same_picture(name, tmp_path):
    FORMS[name].save(tmp_path / name)
    assert np.array_equal(open_image(tmp_path / name), np.dstack([GREY] * 3))


def test_what_is_transparent_is_white():
    assert open_image(Image.new("RGBA", (2, 2), (9, 9, 9, 0))).getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (np.random.default_rng(0).normal(size=(8, 8, 3)), "scale them"),
        (np.zeros((8, 8, 5)), "1, 3 or 4 channels"),
        (np.full((8, 8), np.nan), "scale them"),
        (object(), "PIL image"),
        (np.broadcast_to(np.uint8(0), (30_000, 30_000)), "150,000,000 pixels"),
    ],
    ids=range(5),
)
def test_what_is_no_image_is_refused(source, cause):
    with pytest.raises(InputError, match=cause):
        open_image(source)


def test_a_truncated_or_huge_file_is_refused(tmp_path):
    picture(0, (300, 300)).save(file := tmp_path / "a.jpg")
    data = file.read_bytes()
    file.write_bytes(data[:2000])
    with pytest.raises(InputError, match=r"a\.jpg cannot be read.*truncated"):
        ImageId.of(file)
    for side in (13_000, 30_000):
        file.write_bytes(data.replace((300).to_bytes(2) * 2, side.to_bytes(2) * 2, 1))
        with pytest.raises(InputError, match="150,000,000"):
            open_image(file)


@pytest.mark.parametrize("name", ["../a.jpg", "/a.jpg", "x\\..\\..\\a.jpg", "C:\\a.jpg"])
def test_a_name_cannot_leave_the_image_folder(name, tmp_path):
    with pytest.raises(InputError, match="outside the image folder"):
        image_in(tmp_path, name)


def test_a_folder_yields_its_images_only(tmp_path):
    for name in ("a é.JPG", "._a.jpg", ".DS_Store", "notes.txt"):
        (tmp_path / name).touch()
    assert images_in(tmp_path) == [tmp_path / "a é.JPG"]


@pytest.mark.parametrize(("step", "weights"), {200: (0.994, 0.111), 500: (0.863, 0.505), 700: (0.593, 0.805)}.items())
def test_the_schedule_is_vcds(step, weights):
    assert diffusion_weights(step) == pytest.approx(weights, abs=1e-3)


def test_noise_is_standard_normal_and_follows_image_and_seed(model, photo):
    def noise(image, **options):
        noised, clean = noised_inputs(model, "", image=image, **options), model.prepare("", image=image)
        return (noised["pixel_values"] - 0.285 * clean["pixel_values"]) / 0.959

    assert torch.equal(noise(photo), noise(photo.copy()))
    assert [float(value) for value in torch.std_mean(noise(photo))] == pytest.approx([1, 0], abs=0.05)
    for other in (noise(photo, seed=1), noise(picture(1))):
        assert abs(float((other * noise(photo)).mean())) < 0.1


def test_a_box_that_the_crop_cuts_off_is_refused(model):
    with pytest.raises(InputError, match="cropped off"):
        noised_inputs(model, "", image=picture(0, (200, 50)), boxes=[(0, 0, 30, 50)])
