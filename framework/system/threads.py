"""Runs work in background threads."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def in_background(work: Callable[[], T]) -> Future[T]:
    """Run `work` in a daemon thread. Unlike an executor's thread, it cannot keep a failed process from exiting."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:  # noqa: BLE001 - The future raises it again.
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def mapped_ahead(work: Callable[[T], R], items: Iterable[T], ahead: int) -> Iterator[R]:
    """`map`, with that many items at work while one is used. Before Python 3.14 `Executor.map` takes all at once."""
    pending: deque[Future[R]] = deque()
    for item in items:
        pending.append(in_background(partial(work, item)))
        if len(pending) > ahead:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()
