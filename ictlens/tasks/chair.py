"""CHAIR (Rohrbach et al., arXiv 1809.02156): how many of the objects in a caption are not in the photo."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from ictlens.core.answers import Answer, Task, after_thinking
from ictlens.core.errors import InputError
from ictlens.core.image_files import require_folder
from ictlens.core.photo_ids import image_key
from ictlens.core.records import Record, read_json
from ictlens.data.coco import place, read_captions, read_coco
from ictlens.data.lexicon import Lexicon
from ictlens.tasks.base import Item, Metrics, Scorer, Weights, scored_by
from ictlens.tasks.metric import Metric
from ictlens.tasks.replies import answer_rows, find_replies

DESCRIBE = "Please describe this image in detail."

type _Path = str | os.PathLike[str]


class ChairScorer(Scorer):
    """CHAIRs: captions with a false mention. CHAIRi: false mentions. Recall: true objects that are named."""

    version: ClassVar[int] = 2
    metrics: ClassVar[tuple[Metric, ...]] = (
        Metric("chair_s", "CHAIRs", scale=100, better="lower", headline=True),
        Metric("chair_i", "CHAIRi", scale=100, better="lower", headline=True),
        Metric("object_recall", "recall", scale=100, better="higher", headline=True),
    )

    def __init__(self, items: Sequence[Caption], answers: Sequence[Answer]) -> None:
        super().__init__(items, answers)
        counts = []
        for item, answer in zip(items, answers, strict=True):
            named = item.lexicon.mentions(after_thinking(answer.text))
            false = sum(name not in item.truth for name in named)
            counts.append((false > 0, false, len(named), len(item.truth & set(named)), len(item.truth)))
        self._counts = np.array(counts, dtype=float)

    def weighted(self, weights: Weights) -> Metrics:
        flawed, false, named, recalled, true = (weights @ self._counts).T
        return {
            "chair_s": flawed / weights.sum(1),
            "chair_i": false / np.maximum(named, 1),
            "object_recall": recalled / np.maximum(true, 1),
            **super().weighted(weights),
        }


@dataclass(frozen=True)
class Caption(Item):
    """A request for a caption, and the objects that are really there."""

    task: ClassVar[Task] = Task(max_new_tokens=512)
    scorer: ClassVar[type[Scorer]] = ChairScorer

    truth: frozenset[str]
    lexicon: Lexicon = field(repr=False)

    def answer_key(self) -> dict[str, Any]:
        return {"objects": self.truth, "words": self.lexicon.digest}


def load_chair(
    instances: _Path, images: _Path, *, captions: _Path | None = None, words: _Path | None = None
) -> list[Caption]:
    """A caption request for each photo of a COCO instances file.

    The truth is a photo's annotated objects, plus those named in its reference `captions` (a COCO captions
    file) if given. `words` is a word list such as CHAIR's `synonyms.txt`, in place of ictlens's own.
    """
    folder, lexicon = require_folder(images), Lexicon.load(words)
    named = defaultdict(set)
    for key, text in read_captions(captions) if captions else ():
        named[key].update(lexicon.mentions(text))
    items = []
    for photo, size in read_coco(instances):
        key = image_key(photo.image)
        truth = frozenset(set(map(lexicon.class_of, photo.objects)) | named[key])
        image = place(photo, size, folder).image
        items.append(Caption(key, image, DESCRIBE, truth, lexicon, benchmark="chair", source=photo.source))
    return items


def score_captions(answers: _Path, objects: _Path, *, words: _Path | None = None) -> dict[str, Any]:
    """CHAIR for a file of `image_id` and `caption` rows. `objects` is a JSON map from image id to its objects."""
    truth, lexicon = Record.of(read_json(objects), str(objects)).fields, Lexicon.load(words)
    items: dict[int | str, Caption] = {}
    rows = answer_rows(answers)
    for row in rows:
        key = row.id("image_id", "question_id")
        if key in items:
            raise row.error(f"image {key!r} has a second caption")
        if not isinstance(names := truth.get(str(key).lower()), list):
            raise row.error(f"{objects} has no list of objects for image {key!r}")
        items[key] = Caption(key, Path(), DESCRIBE, frozenset(lexicon.class_of(str(name)) for name in names), lexicon)
    if not items:
        raise InputError(f"{answers}: holds no caption")
    asked = list(items.values())
    scorer = ChairScorer(asked, find_replies(rows, asked))
    return {"benchmark": "chair", "method": Path(answers).stem, **scorer.row(), **scored_by(asked)}
