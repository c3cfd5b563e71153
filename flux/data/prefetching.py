"""Making batches in the background."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from typing import Any

_AHEAD = 2
"""Batches in hand for each worker. It bounds the memory that prefetching takes."""


def prefetched(
    read: Callable[[Any], Any], keys: Iterable[Any], workers: int
) -> Generator[Any, None, None]:
    """Yield ``read(key)`` for each key, in order. An error is raised in its batch's turn."""
    from concurrent.futures import Future, ThreadPoolExecutor

    pool = ThreadPoolExecutor(workers, "flux-loader")
    coming: deque[Future[Any]] = deque()
    try:
        for key in keys:
            coming.append(pool.submit(read, key))
            if len(coming) > _AHEAD * workers:
                yield coming.popleft().result()
        while coming:
            yield coming.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # Ctrl-C must not wait for a slow read
