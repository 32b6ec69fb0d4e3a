"""Work that threads do ahead of its use, such as decoding the next photos while a GPU has the present ones."""

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import Self

_MOST_BYTES, _MOST_ITEMS = 2**31, 64


class Ahead[T, R]:
    """`map(work, items)` as a context. With `threads`, results are made before they are asked for.

    They come in order, and an error is raised in its own result's place. `nbytes` says how large a result is, which
    bounds how many wait at a time.

    >>> with Ahead(str.upper, "abc", threads=2) as letters:
    ...     list(letters)
    ['A', 'B', 'C']
    """

    def __init__(
        self, work: Callable[[T], R], items: Iterable[T], *, threads: int, nbytes: Callable[[R], int] = lambda _: 0
    ) -> None:
        self._work, self._items, self._nbytes = work, iter(items), nbytes
        self._pool = ThreadPoolExecutor(threads, "ictlens") if threads else None
        self._waiting: deque[Future[R]] = deque()
        self._most, self._largest = threads, 1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> R:
        if self._pool is None:
            return self._work(next(self._items))
        more = islice(self._items, max(0, self._most - len(self._waiting)))
        self._waiting.extend([self._pool.submit(self._work, item) for item in more])
        if not self._waiting:
            raise StopIteration
        result = self._waiting.popleft().result()
        self._largest = max(self._largest, self._nbytes(result))
        self._most = max(2, min(_MOST_ITEMS, _MOST_BYTES // self._largest))
        return result
