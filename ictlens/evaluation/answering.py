"""Getting every job's answers, a photo or a pool of photos at a time."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ictlens.core.answers import Answer, Task
from ictlens.core.photo_ids import ImageId
from ictlens.core.processes import from_main, shared_out
from ictlens.data.photos import located
from ictlens.engine.decoder import Decoder, Request, decode
from ictlens.engine.prefix import PrefixPath
from ictlens.engine.scene import Scene
from ictlens.evaluation.folder import AnswerFile
from ictlens.methods.registry import Method
from ictlens.tasks.base import Item

_PHOTOS_PER_POOL = {"cpu": 16}
_KEYS_PER_TOKEN = 16  # a pool's KV cache holds up to this many times the tokens of one pass


@dataclass(frozen=True, eq=False)
class Job:
    """One method, with one of its decoders, on one benchmark."""

    benchmark: str
    method: Method
    decoder: Decoder
    task: Task
    file: AnswerFile


type _Work = dict[tuple[Decoder, Task], dict[Job, list[Item]]]
"""What is asked about one photo. Jobs that decode alike stand together, to share passes."""
type _Found = list[tuple[int, list[tuple[int | str, str, Answer]]]]
"""A job's number, with (id, prompt, answer) rows."""


def answer_all(
    path: PrefixPath,
    benchmarks: Mapping[str, list[Item]],
    ids: Mapping[Path, ImageId],
    jobs: Mapping[str, list[Job]],
    *,
    prompt: str,
    seed: int,
    progress: bool,
) -> None:
    """Fill in what each job's file lacks.

    A pool with any answer missing is computed whole. So a resumed run, with any number of processes, makes the
    very passes that an unbroken one does.
    """
    every = [job for each in jobs.values() for job in each]
    stored = from_main(lambda: [job.file.answers for job in every])
    for job, answers in zip(every, stored, strict=True):
        job.file.answers = answers
    work: defaultdict[ImageId, _Work] = defaultdict(dict)
    for item in (item for items in benchmarks.values() for item in items):
        for job in jobs[item.benchmark]:
            work[ids[item.image]].setdefault((job.decoder, job.task), {}).setdefault(job, []).append(item)
    # A yes or no takes one pass. Longer replies take one per token, which many photos can share.
    long = any(not job.task.yes_no and hasattr(job.decoder, "together") for job in every)
    photos, size = list(work.values()), _PHOTOS_PER_POOL.get(path.machine.parts.device.type, 64) if long else 1
    pools = [photos[start : start + size] for start in range(0, len(photos), size)]
    waiting = [pool for pool in pools if _unfinished(pool)]

    def one(pool: list[_Work]) -> _Found:
        return path.within_memory(partial(_answer, path, pool, _numbered(every), prompt, seed))

    for found in shared_out(one, waiting, "Answering", progress=progress, photos=len):
        for number, rows in found:
            every[number].file.add([row for row in rows if row[0] not in every[number].file.answers])


def _unfinished(pool: Sequence[_Work]) -> set[tuple[Decoder, Task]]:
    return {
        kind
        for photo in pool
        for kind, asked in photo.items()
        if any(item.id not in job.file.answers for job, items in asked.items() for item in items)
    }


def _answer(path: PrefixPath, pool: list[_Work], numbers: Mapping[Job, int], instruction: str, seed: int) -> _Found:
    found: _Found = []
    unfinished = _unfinished(pool)
    for scenes in _fitting_together(path, pool, seed):
        for kind in dict.fromkeys(kind for _, photo in scenes for kind in photo if kind in unfinished):
            asked = [(scene, photo[kind]) for scene, photo in scenes if kind in photo]
            prompts = [_numbered(it.prompt(instruction) for its in each.values() for it in its) for _, each in asked]
            shifts = [_numbered(job.method.shift for job in each) for _, each in asked]
            requests = [Request(scene, [*p], [*s]) for (scene, _), p, s in zip(asked, prompts, shifts, strict=True)]
            with located(_first(scenes[0][1]).source if len(scenes) == 1 else ""):
                replies = decode(kind[0], requests, kind[1])
            for (_, each), prompt, shift, reply in zip(asked, prompts, shifts, replies, strict=True):
                for job, items in each.items():
                    texts, which = [(item.id, item.prompt(instruction)) for item in items], shift[job.method.shift]
                    found.append(
                        (numbers[job], [(key, t, job.method.finish(reply[which, prompt[t]])) for key, t in texts])
                    )
    return found


def _fitting_together(path: PrefixPath, pool: list[_Work], seed: int) -> Iterator[list[tuple[Scene, _Work]]]:
    """The pool's photos, in groups whose prefixes and replies fit into one KV cache."""
    group, keys = list[tuple[Scene, _Work]](), 0
    for photo in pool:
        scene = Scene(path, _first(photo).image, seed=seed)
        longest = max(task.max_new_tokens * sum(map(len, asked.values())) for (_, task), asked in photo.items())
        needed = scene.inputs.shape[1] + longest
        if group and keys + needed > _KEYS_PER_TOKEN * path.tokens_per_pass:
            yield group
            group, keys = [], 0
        group.append((scene, photo))
        keys += needed
    yield group


def _first(photo: _Work) -> Item:
    return next(item for asked in photo.values() for items in asked.values() for item in items)


def _numbered(values: Iterable[Any]) -> dict[Any, int]:
    return {value: number for number, value in enumerate(dict.fromkeys(values))}
