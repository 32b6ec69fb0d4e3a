"""Getting every job's answers, a photo or a pool of photos at a time."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import batched
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import torch

from ictlens.core.answers import Answer, Task
from ictlens.core.errors import InputError
from ictlens.core.photo_ids import ImageId
from ictlens.core.processes import from_main
from ictlens.core.runner import RESUME_REMEDY
from ictlens.data.photos import located
from ictlens.engine.decoder import Decoder, Replies, Request, decode, encodes
from ictlens.engine.pools import Prepared, in_groups, run_pooled
from ictlens.engine.prefix import PrefixPath
from ictlens.engine.reading import text_slots
from ictlens.engine.rules import LogitRule
from ictlens.engine.scene import Scene
from ictlens.evaluation.answer_file import AnswerFile
from ictlens.methods.method import Method
from ictlens.models.budget import Need
from ictlens.tasks.base import Item

_LANES_FOR_MANY = 3  # the clean prefixes stay for the next decoder, beside a cache that holds them and side passes


@dataclass(frozen=True, eq=False)
class Job:
    """One method, with one of its decoders, on one benchmark."""

    benchmark: str
    method: Method
    decoder: Decoder
    task: Task
    file: AnswerFile
    seconds: list[float] = field(default_factory=list)
    """What each photo took that this run answered."""

    @property
    def opaque(self) -> bool:
        """Whether stored answers must be asked again before resuming: for a user's code, or a file of format 1."""
        inner = getattr(self.decoder, "inner", self.decoder)
        parts = (self.method, self.method.shift, self.decoder, inner, getattr(inner, "rule", None))
        foreign = any(not type(part).__module__.startswith("ictlens.") for part in parts if part is not None)
        undigested = self.method.shift is not None and not hasattr(self.method.shift, "digest")
        return foreign or undigested or isinstance(parts[-1], LogitRule) or self.file.settings["format"] == 1


type _Work = dict[tuple[Decoder, Task], dict[Job, list[Item]]]
"""What is asked about one photo. Jobs that decode alike stand together, to share passes."""
type _Found = list[tuple[int, list[tuple[int | str, str, Answer]], float]]
"""A job's number, with (id, prompt, answer) rows, and the seconds that they took."""


class _Photo(NamedTuple):
    """One photo, ready for the model."""

    scene: Scene
    work: _Work


class Answering:
    """The questions of all jobs, by photo. As a `Store`, its units are photos."""

    def __init__(
        self,
        path: PrefixPath,
        benchmarks: Mapping[str, list[Item]],
        ids: Mapping[Path, ImageId],
        jobs: Sequence[Job],
        *,
        prompt: str,
        seed: int,
    ) -> None:
        self._path, self._jobs, self._benchmarks, self._ids = path, jobs, benchmarks, ids
        self._prepare = partial(_prepare, path, prompt, seed)
        self._answer = partial(_answer, _numbered(jobs), prompt)
        stored = from_main(lambda: [job.file.answers for job in jobs])
        for job, answers in zip(jobs, stored, strict=True):
            job.file.answers = answers
        self._photos = self._by_photo((job, item) for job in jobs for item in benchmarks[job.benchmark])

    def _by_photo(self, asked: Iterable[tuple[Job, Item]]) -> list[_Work]:
        work: defaultdict[ImageId, _Work] = defaultdict(dict)
        for job, item in asked:
            work[self._ids[item.image]].setdefault((job.decoder, job.task), {}).setdefault(job, []).append(item)
        return list(work.values())

    def recheck(self, jobs: Iterable[Job]) -> bool:
        """Answer a few of these jobs' stored questions again, and refuse if they differ. False if they have none."""
        asked = []
        for job in jobs:
            stored = [item for item in self._benchmarks[job.benchmark] if item.id in job.file.answers]
            images = list(dict.fromkeys(item.image for item in stored))
            some = {images[at] for at in (0, len(images) // 2, -1)} if images else set()
            asked += [(job, item) for item in stored if item.image in some]
        # Both engines give the same bits again, but other kernels or pools round otherwise.
        tolerance = max(1e-3, 32 * torch.finfo(self._path.model.parts.dtype).eps)
        for photo in self._by_photo(asked):
            (found,) = in_groups(self._path, [self._prepare(photo)], self._answer)
            for number, rows, _ in found:
                file = self._jobs[number].file
                for key, _, answer in rows:
                    if not _agree(file.answers[key], answer, tolerance):
                        raise InputError(
                            f"{file.path}: an earlier run gave question {key!r} {_shown(file.answers[key])}, but it "
                            f"now gets {_shown(answer)}, so the method or the model has changed; rename the method, "
                            f"or {RESUME_REMEDY}"
                        )
        return bool(asked)

    def finish(self, *, progress: bool) -> None:
        """Fill in what each job's file lacks. A decoder that owes any answer about a pool is given the whole pool."""
        # A yes or no takes one pass. Longer replies take one per token, which many more photos can share.
        long = any(not job.task.yes_no and hasattr(job.decoder, "together") for job in self._jobs)
        units = list[_Work]()
        for pool in batched(self._photos, self._path.budget.photos_per_pool(long_replies=long), strict=False):
            unfinished = _unfinished(pool)
            units += [{kind: asked for kind, asked in photo.items() if kind in unfinished} for photo in pool]
        options = {"progress": progress, "long_replies": long}
        run_pooled(self._path, units, self._prepare, self._answer, self, "Answering", **options)

    def has(self, number: int) -> bool:
        return not _unfinished([self._photos[number]])

    def keep(self, number: int, result: _Found) -> None:
        for which, rows, seconds in result:
            file = self._jobs[which].file
            self._jobs[which].seconds.append(seconds)
            file.add([row for row in rows if row[0] not in file.answers])


def _agree(stored: Answer, now: Answer, tolerance: float) -> bool:
    pairs = [(stored.margin, now.margin), (stored.log_prob, now.log_prob)]
    numbers = [(before, after) for before, after in pairs if before is not None and after is not None]
    return stored.text == now.text and all(abs(before - after) <= tolerance for before, after in numbers)


def _shown(answer: Answer) -> str:
    number = answer.log_prob if answer.margin is None else answer.margin
    return repr(answer.text[:60]) + ("" if number is None else f" ({number:.3f})")


def _unfinished(pool: Sequence[_Work]) -> set[tuple[Decoder, Task]]:
    return {
        kind
        for photo in pool
        for kind, asked in photo.items()
        if any(item.id not in job.file.answers for job, items in asked.items() for item in items)
    }


def _prepare(path: PrefixPath, instruction: str, seed: int, work: _Work) -> Prepared[_Photo | None]:
    if not work:
        return Prepared(None, Need(0, 0, 0), 0)
    scene, text = Scene(path, _first(work).image, seed=seed), 0
    for (decoder, task), asked in work.items():
        with located(_first(work).source):
            suffixes = {path.suffix(item.prompt(instruction)) for items in asked.values() for item in items}
            path.prompter.check_length(scene.inputs.shape[1] + max(map(len, suffixes)))
            if hasattr(decoder, "prepare"):
                decoder.prepare(scene, task)
        text = max(text, text_slots(list(suffixes), len({job.method.shift for job in asked}), task.expected_tokens))
    many = len(work) > 1 and all(task.yes_no for _, task in work)  # long replies gain more from a larger group
    return Prepared(
        _Photo(scene, work), Need(scene.inputs.shape[1], text, _LANES_FOR_MANY if many else 1), scene.nbytes
    )


def _answer(numbers: Mapping[Job, int], instruction: str, group: list[_Photo | None]) -> list[_Found]:
    found: list[_Found] = [[] for _ in group]
    photos = [(photo, own) for photo, own in zip(group, found, strict=True) if photo]
    for kind in dict.fromkeys(kind for photo, _ in photos for kind in photo.work):
        asked = [(photo.scene, photo.work[kind], own) for photo, own in photos if kind in photo.work]
        prompts = [_numbered(it.prompt(instruction) for its in each.values() for it in its) for _, each, _ in asked]
        shifts = [_numbered(job.method.shift for job in each) for _, each, _ in asked]
        requests = [Request(scene, [*p], [*s]) for (scene, _, _), p, s in zip(asked, prompts, shifts, strict=True)]
        with located(_first(photos[0][0].work).source if len(photos) == 1 else ""):
            replies, seconds = _timed(kind[0], requests, kind[1])
        per_item = seconds / sum(len(items) for _, each, _ in asked for items in each.values())
        for (scene, each, own), prompt, shift, reply in zip(asked, prompts, shifts, replies, strict=True):
            for job, items in each.items():
                texts, which = [item.prompt(instruction) for item in items], shift[job.method.shift]
                answers = {text: job.method.finish(reply[which, prompt[text]]) for text in texts}
                cost = encodes(job.decoder, scene, answers.values())
                rows = [(it.id, t, replace(answers[t], encodes=cost)) for it, t in zip(items, texts, strict=True)]
                whole = 0 if getattr(job.decoder, "replaces_photo", False) else scene.clean.seconds
                own.append((numbers[job], rows, whole + per_item * len(items)))
    return found


def _timed(decoder: Decoder, requests: Sequence[Request], task: Task) -> tuple[list[Replies], float]:
    """The replies, and the seconds that they took besides encoding the photos, which every method is charged for."""
    started = perf_counter() - sum(request.scene.clean.seconds for request in requests)
    replies = decode(decoder, requests, task)
    return replies, perf_counter() - sum(request.scene.clean.seconds for request in requests) - started


def _first(photo: _Work) -> Item:
    return next(item for asked in photo.values() for items in asked.values() for item in items)


def _numbered(values: Iterable[Any]) -> dict[Any, int]:
    return {value: number for number, value in enumerate(dict.fromkeys(values))}
