"""Runs work in a background thread."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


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
