"""Sharing photos among the processes that `accelerate launch` or `torchrun` started. Alone, it is a plain loop."""

import atexit
import os
from collections.abc import Callable, Generator, Sequence
from datetime import timedelta
from functools import cache
from typing import Any

lazy import torch.distributed as dist

from ictlens.core.progress import bar

_TURN = 4  # items per process between two exchanges, which evens out photos that take longer than others


def is_main() -> bool:
    """Whether this is the process that holds locks, writes answers and prints."""
    return _count() == 1 or int(os.environ["RANK"]) == 0


def _count() -> int:
    return int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1


@cache
def _group() -> Any:
    """Only small Python objects travel, so the CPU's backend serves on GPUs too."""
    if not dist.is_initialized():
        dist.init_process_group("gloo")
        atexit.register(dist.destroy_process_group)
    return dist.new_group(backend="gloo", timeout=timedelta(days=1))


def from_main[T](compute: Callable[[], T]) -> T:
    """What `compute` gives in the main process, which alone runs it."""
    if _count() == 1:
        return compute()
    group, box = _group(), [compute() if is_main() else None]
    dist.broadcast_object_list(box, 0, group)
    return box[0]  # type: ignore[return-value]


def own_share[T](items: Sequence[T]) -> Sequence[T]:
    """The items that `shared_out` gives this process, in order."""
    return items if _count() == 1 else items[int(os.environ["RANK"]) :: _count()]


def shared_out[T, R](
    work: Callable[[T], R], items: Sequence[T], what: str, *, progress: bool, photos: Callable[[T], int] = lambda _: 1
) -> Generator[R]:
    """`work(item)` for every item, in order and in every process. Each process does its own share."""
    count = _count()
    step = 1 if count == 1 else count * _TURN
    with bar(sum(map(photos, items)), what, show=progress and is_main()) as done:
        for start in range(0, len(items), step):
            some = items[start : start + step]
            yield from map(work, some) if count == 1 else _exchanged(work, some, count)
            done.update(sum(map(photos, some)))


def _exchanged[T, R](work: Callable[[T], R], items: Sequence[T], count: int) -> list[R]:
    group, shares = _group(), list[Any]([None] * count)
    dist.all_gather_object(shares, [work(item) for item in own_share(items)], group)
    return [shares[index % count][index // count] for index in range(len(items))]
