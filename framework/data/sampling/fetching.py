"""Read a batch's rows concurrently when storage is slow."""

import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

T = TypeVar("T")

_THREADS = 64
_SLOW_SECONDS = 0.0005


@cache
def _pool(pid: int) -> ThreadPoolExecutor:
    """Each process needs its own pool, since threads do not survive a fork."""
    return ThreadPoolExecutor(_THREADS, "read")


class Fetcher:
    """Runs reads in threads while they are slow, and serially while they hit the page cache, where that is faster."""

    def __init__(self) -> None:
        self._slow = False

    def __call__(self, reads: Sequence[Callable[[], T]]) -> list[T]:
        results: list[T] = []
        waits = 0
        while len(results) < len(reads) and not self._slow:
            result, waited = _timed(reads[len(results)])
            results.append(result)
            waits += waited
            self._slow = waits > 1
        if rest := reads[len(results) :]:
            timed = list(_pool(os.getpid()).map(_timed, rest))
            results += [result for result, _ in timed]
            self._slow = 2 * sum(waited for _, waited in timed) > len(timed)
        return results


def _timed(read: Callable[[], T]) -> tuple[T, bool]:
    start = time.perf_counter()
    return read(), time.perf_counter() - start > _SLOW_SECONDS
