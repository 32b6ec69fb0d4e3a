"""Running a long list of photos a pool at a time: prepared by threads, and grouped by what fits in memory."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import batched, islice
from typing import Any, NamedTuple

from ictlens.core.processes import from_main, own_share
from ictlens.core.runner import Store, run
from ictlens.core.workers import Ahead
from ictlens.engine.prefix import PrefixPath
from ictlens.models.budget import Need

_MOST_HOST_BYTES = 2**32  # of decoded photos in one group


class Prepared[P](NamedTuple):
    """One photo's work, as far as the CPU can take it."""

    value: P
    need: Need
    nbytes: int
    """What it takes of the host's memory."""


def run_pooled[U, P, R](
    path: PrefixPath,
    units: Sequence[U],
    prepare: Callable[[U], Prepared[P]],
    work: Callable[[list[P]], Iterable[R]],
    store: Store[R],
    what: str,
    *,
    progress: bool,
    long_replies: bool = False,
) -> None:
    """`run`, for units that `work` takes several at a time. `prepare` may run in another thread, and uses no model.

    Pools are fixed by the list, and one with any unit missing is computed whole. So with the same free memory, a
    resumed run makes the very passes that an unbroken one does, with any number of processes.
    """
    size = path.budget.photos_per_pool(long_replies=long_replies)
    done = from_main(lambda: list(map(store.has, range(len(units)))))
    pools = [pool for pool in batched(range(len(units)), size, strict=False) if not all(done[at] for at in pool)]
    mine = (units[at] for pool in own_share(pools) for at in pool)
    with Ahead(prepare, mine, threads=path.budget.threads, nbytes=lambda each: each.nbytes) as ready:

        def one(pool: Sequence[int]) -> list[R]:
            return list(in_groups(path, islice(ready, len(pool)), work))

        run(pools, one, _Unpooled(store, pools, done), what, progress=progress, photos=len)


def in_groups[P, R](
    path: PrefixPath, prepared: Iterable[Prepared[P]], work: Callable[[list[P]], Iterable[R]]
) -> Iterator[R]:
    """Each photo's result, from groups that fit into one cache. If memory runs out, a smaller group is tried."""
    waiting = list[Prepared[P]]()

    def fits(count: int) -> bool:
        group = waiting[:count]
        small = sum(each.nbytes for each in group) <= _MOST_HOST_BYTES
        return count == 1 or (small and path.budget.holds([each.need for each in group]))

    def first_group() -> list[R]:
        count = next(filter(fits, range(len(waiting), 0, -1)))
        results = list(work([each.value for each in waiting[:count]]))
        del waiting[:count]
        return results

    for each in prepared:
        waiting.append(each)
        del each  # its keys and values must go when its group is done
        while waiting and not fits(len(waiting)):
            yield from path.within_memory(first_group)
    while waiting:
        yield from path.within_memory(first_group)


class _Unpooled(NamedTuple):
    """A store of photos, seen as one of unfinished pools."""

    store: Store[Any]
    pools: Sequence[Sequence[int]]
    done: Sequence[bool]

    def has(self, number: int) -> bool:
        return False

    def keep(self, number: int, result: Sequence[Any]) -> None:
        for at, each in zip(self.pools[number], result, strict=True):
            if not self.done[at]:
                self.store.keep(at, each)
