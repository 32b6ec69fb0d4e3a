"""Writing a POPE-style question file from COCO annotations.

The file carries no mark, and POPE's own files have the very same layout. So an existing file counts as ours only if
the cache holds the digest of its bytes, or if these annotations give those bytes again.
"""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import get_args

from ictlens.core.errors import InputError
from ictlens.core.files import cache_folder, json_lines
from ictlens.core.ownership import Kind, first_row
from ictlens.core.writing import write_bytes
from ictlens.data.coco import read_coco
from ictlens.data.photos import Photo, pick
from ictlens.tasks.sampling import Sampling, build_questions
from ictlens.tasks.yesno import Question


def write_questions(
    instances: Path, out: Path, *, sampling: Sampling, min_objects: int, limit: int | None, seed: int
) -> tuple[list[Question], int]:
    """Write `out`. Returns its questions, and the number of photos that had fewer than `min_objects` objects."""
    annotated = [photo for photo, _ in read_coco(instances)]
    photos = _with_objects(annotated, min_objects)
    questions = build_questions(pick(photos, limit, seed), sampling=sampling, seed=seed)
    if not questions:
        raise InputError(f"{instances}: no photo has both a present object and an absent one to ask about")
    data = _serialised(questions)

    def is_ours(path: Path) -> bool:
        if list(first_row(path)) != list(questions[0].row("")):
            return False
        old = path.read_bytes()
        return old == data or _receipt(old).exists() or old in _rebuilt(old, annotated, min_objects, limit, seed)

    Kind("an unchanged question file", is_ours).write(out, data, inputs=[instances])
    with suppress(InputError):  # without a cache, only rebuilding can recognise the file
        write_bytes(_receipt(data), b"")
    return questions, len(annotated) - len(photos)


def _with_objects(photos: Sequence[Photo], fewest: int) -> list[Photo]:
    return [photo for photo in photos if len(photo.objects) >= fewest]


def _serialised(questions: Sequence[Question]) -> bytes:
    return json_lines(question.row(question.image.as_posix()) for question in questions)


def _receipt(data: bytes) -> Path:
    return cache_folder("questions") / hashlib.sha256(data).hexdigest()


def _rebuilt(old: bytes, annotated: list[Photo], min_objects: int, limit: int | None, seed: int) -> Iterator[bytes]:
    """The files that every sampling gives, with this run's options, the defaults, and those that `old` suggests."""
    names = dict.fromkeys(json.loads(line)["image"] for line in old.splitlines())
    named = [photo for photo in annotated if photo.image.as_posix() in names]
    if [photo.image.as_posix() for photo in named] != list(names):  # ours keep the annotations' order; POPE's do not
        return
    fewest, images = min(len(photo.objects) for photo in named), {photo.image for photo in named}
    for each_fewest, each_limit, each_seed in product({min_objects, 1, fewest}, {limit, None, len(named)}, {seed, 0}):
        photos = pick(_with_objects(annotated, each_fewest), each_limit, each_seed)
        if images <= {photo.image for photo in photos}:
            for sampling in get_args(Sampling.__value__):
                yield _serialised(build_questions(photos, sampling=sampling, seed=each_seed))
