"""Sample photos, which scikit-image and scikit-learn ship. Their objects and boxes are model-labelled."""

from importlib.resources import files
from pathlib import Path

from ictlens.images import Box
from ictlens.samples import Photo

_FIT = {
    "skimage:data/astronaut.png": {
        "person": (20, 15, 365, 512),
        "flag": (0, 0, 95, 330),
        "helmet": (278, 343, 506, 512),
    },
    "skimage:data/coffee.png": {"cup": (172, 17, 411, 305), "spoon": (323, 65, 426, 328)},
    "skimage:data/rocket.jpg": {"rocket": (302, 126, 343, 408)},
    "skimage:data/horse.png": {"horse": (15, 9, 391, 316)},
    "sklearn:datasets/images/china.jpg": {"pagoda": (63, 19, 372, 321), "tree": (533, 126, 640, 427)},
    "sklearn:datasets/images/flower.jpg": {"flower": (168, 85, 448, 360)},
}
_TEST = {
    "skimage:data/motorcycle_left.png": {"motorcycle": (92, 75, 686, 455), "bench": (36, 105, 285, 295)},
    "skimage:data/camera.png": {"person": (0, 63, 325, 512), "tripod": (226, 190, 410, 512)},
    "skimage:data/chelsea.png": {"cat": (0, 0, 400, 300)},
}
_UNSURE = {"skimage:data/camera.png": {"tree", "flag"}, "skimage:data/astronaut.png": {"rocket"}}


def demo_photos() -> tuple[list[Photo], list[Photo]]:
    """Photos to fit on, and others to test on."""
    names = frozenset(name for objects in (_FIT | _TEST).values() for name in objects)

    def photo(where: str, objects: dict[str, tuple[int, int, int, int]]) -> Photo:
        package, _, file = where.partition(":")
        boxes = {name: (Box(*box),) for name, box in objects.items()}
        return Photo(Path(str(files(package) / file)), boxes, names - _UNSURE.get(where, set()))

    return [photo(*each) for each in _FIT.items()], [photo(*each) for each in _TEST.items()]


def sample_photos() -> dict[str, Photo]:
    """Nine photos with objects and boxes, to try things on, by name: `coffee`, `astronaut`, `chelsea` (a cat), ...

    >>> list(sample_photos()["coffee"].objects)
    ['cup', 'spoon']
    """
    named = {photo.image.stem: photo for part in demo_photos() for photo in part}
    return {"coffee": named["coffee"], **named}
