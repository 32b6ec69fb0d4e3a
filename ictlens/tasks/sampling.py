"""Building POPE-style questions from annotated photos."""

import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Literal, get_args

from ictlens.core.errors import InputError
from ictlens.data.photos import Photo
from ictlens.tasks.pope import ask_about
from ictlens.tasks.yesno import Question

type Sampling = Literal["random", "popular", "adversarial", "balanced"]
type _Asked = tuple[Photo, str, bool]


def build_questions(
    photos: Sequence[Photo], *, sampling: Sampling = "random", per_photo: int = 3, seed: int = 0
) -> list[Question]:
    """Questions about each photo's first `per_photo` objects, and as many about absent ones.

    `sampling` picks the absent objects. POPE's three draw on the objects seen in `photos`: any (`random`),
    the most frequent (`popular`), or the one that most often occurs with the present one (`adversarial`).
    `balanced` asks about each object as often absent as present, so that its name gives nothing away.
    A present object for which no absent one is left is dropped, so exactly half the labels are yes.
    """
    if sampling not in get_args(Sampling.__value__):
        raise InputError(f"unknown sampling {sampling!r}; choose from {', '.join(get_args(Sampling.__value__))}")
    if per_photo < 1:
        raise InputError(f"per_photo={per_photo}; choose 1 or more")
    shuffler = random.Random(seed)
    if sampling == "balanced":
        asked = _balanced(photos, per_photo, shuffler)
    else:
        asked = _as_pope(photos, per_photo, sampling, shuffler)
    return [
        Question(number, photo.image, ask_about(name), label, benchmark=sampling, source=photo.source)
        for number, (photo, name, label) in enumerate(asked, 1)
    ]


def _as_pope(photos: Sequence[Photo], per_photo: int, sampling: str, shuffler: random.Random) -> list[_Asked]:
    frequency = Counter(name for photo in photos for name in photo.objects)
    together: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for photo in photos:
        for name in photo.objects:
            together[name].update(list(photo.objects))
    asked: list[_Asked] = []
    for photo in photos:
        absent = [name for name in frequency if photo.lacks(name)]
        for present in list(photo.objects)[: min(per_photo, len(absent))]:
            counts = {"popular": frequency, "adversarial": together[present]}.get(sampling, Counter())
            other = max(absent, key=counts.__getitem__)
            if not counts[other]:
                other = shuffler.choice(absent)
            absent.remove(other)
            asked += [(photo, present, True), (photo, other, False)]
    return asked


def _balanced(photos: Sequence[Photo], per_photo: int, shuffler: random.Random) -> list[_Asked]:
    showing: defaultdict[str, list[int]] = defaultdict(list)
    for index, photo in enumerate(photos):
        for name in list(photo.objects)[:per_photo]:
            showing[name].append(index)
    picked: list[tuple[int, str, bool]] = []
    for name, present in showing.items():
        absent = [index for index, photo in enumerate(photos) if photo.lacks(name)]
        count = min(len(present), len(absent))
        for label, pool in ((True, present), (False, absent)):
            picked += [(index, name, label) for index in shuffler.sample(pool, count)]
    return [(photos[index], name, label) for index, name, label in sorted(picked)]
