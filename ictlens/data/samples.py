"""Sample photos, which scikit-image and scikit-learn ship. Their objects and boxes are model-labelled."""

from importlib.resources import files
from pathlib import Path

lazy from skimage.data import legacy_data_dir

from ictlens.core.images import Box
from ictlens.data.photos import Photo

_FIT = {
    "skimage:astronaut.png": {
        "person": (20, 15, 365, 512),
        "flag": (0, 0, 95, 330),
        "helmet": (278, 343, 506, 512),
    },
    "skimage:coffee.png": {"cup": (172, 17, 411, 305), "spoon": (323, 65, 426, 328)},
    "skimage:rocket.jpg": {"rocket": (302, 126, 343, 408)},
    "skimage:horse.png": {"horse": (15, 9, 391, 316)},
    "sklearn:china.jpg": {"pagoda": (63, 19, 372, 321), "tree": (533, 126, 640, 427)},
    "sklearn:flower.jpg": {"flower": (168, 85, 448, 360)},
}
_TEST = {
    "skimage:motorcycle_left.png": {"motorcycle": (92, 75, 686, 455), "bench": (36, 105, 285, 295)},
    "skimage:camera.png": {"person": (0, 63, 325, 512), "tripod": (226, 190, 410, 512)},
    "skimage:chelsea.png": {"cat": (0, 0, 400, 300)},
}
_UNSURE = {"skimage:camera.png": {"tree", "flag"}, "skimage:astronaut.png": {"rocket"}}
# Present and absent objects. Some are there because SmolVLM-256M misses them, so these are no fair sample.
_ASKED = {
    "astronaut": (("model rocket", "helmet", "flag", "person"), ("chair", "window", "laptop", "backpack")),
    "motorcycle_left": (("box", "bench", "shelf", "tire"), ("person", "car", "dog", "ladder")),
    "camera": (("tripod", "building", "camera", "lawn"), ("dog", "hat", "umbrella", "bench")),
    "coffee": (("spoon", "saucer", "table", "cup"), ("fork", "knife", "teapot", "napkin")),
}


def demo_photos() -> tuple[list[Photo], list[Photo]]:
    """Photos to fit on, and others to test on."""
    names = frozenset(name for objects in (_FIT | _TEST).values() for name in objects)
    # Unlike `data_dir`, which becomes a download cache once pooch is installed, this is the folder in the wheel.
    folders = {"skimage": Path(legacy_data_dir), "sklearn": Path(str(files("sklearn") / "datasets" / "images"))}

    def photo(where: str, objects: dict[str, tuple[int, int, int, int]]) -> Photo:
        package, _, file = where.partition(":")
        boxes = {name: (Box(*box),) for name, box in objects.items()}
        return Photo(folders[package] / file, boxes, names - _UNSURE.get(where, set()))

    return [photo(*each) for each in _FIT.items()], [photo(*each) for each in _TEST.items()]


def sample_photos() -> dict[str, Photo]:
    """Nine photos with objects and boxes, to try things on, by name: `coffee`, `astronaut`, `chelsea` (a cat), ...

    >>> list(sample_photos()["coffee"].objects)
    ['cup', 'spoon']
    """
    named = {photo.image.stem: photo for part in demo_photos() for photo in part}
    return {"coffee": named["coffee"], **named}


def demo_objects() -> list[tuple[Path, str, bool]]:
    """Objects to ask the demo's photos about, and whether each is there. Half are, and the others would fit in."""
    photos = sample_photos()
    return [
        (photos[photo].image, name, there)
        for photo, sides in _ASKED.items()
        for names, there in zip(sides, (True, False), strict=True)
        for name in names
    ]
