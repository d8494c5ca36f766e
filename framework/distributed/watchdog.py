"""Ends a process that hangs. A collective's own timeout cannot, as one limit would have to serve every kind of work."""

import logging
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

from framework.config.schema import RunConfig
from framework.threads import in_background

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.25
_POLL_SECONDS = 0.5
_GRACE_SECONDS = 60
_WORKING, _DONE, _FAILED = range(3)


@dataclass
class _Timer:
    name: str
    key: str
    seconds_left: float


class Watchdog:
    """`all_reduce_max` runs in a background thread, on a group of its own, to check that the other ranks are alive."""

    def __init__(self, config: RunConfig, all_reduce_max: Callable[[int], int] | None) -> None:
        self._config, self._all_reduce_max = config, all_reduce_max
        self._work: _Timer | None = None
        self._waiting: _Timer | None = None
        self._closing, self._closed = threading.Event(), threading.Event()
        self._state = _WORKING
        self._main_thread = threading.get_ident()

    def __enter__(self) -> Self:
        in_background(self._watch)
        self._polling = in_background(self._poll_ranks)
        return self

    def __exit__(self, failure: type | None, *_: object) -> None:
        self._state = _FAILED if failure else _DONE
        self._closing.set()
        self._polling.result()
        self._closed.set()

    @contextmanager
    def timing(self, name: str, *, slow: bool = True) -> Iterator[None]:
        """Put a timeout on some work. The timer of the enclosing work is paused meanwhile."""
        key = "io_timeout" if slow else "step_timeout"
        outer, self._work = self._work, _Timer(name, key, getattr(self._config, key).seconds)
        try:
            yield
        finally:
            self._work = outer

    def _poll_ranks(self) -> None:
        """Find a dead or frozen rank within `step_timeout`, even during work that has the longer `io_timeout`."""
        job_state = _WORKING
        while self._all_reduce_max and job_state == _WORKING:
            self._waiting = _Timer("Waiting for the other ranks", "step_timeout", self._config.step_timeout.seconds)
            self._closing.wait(_POLL_SECONDS)
            try:
                job_state = self._all_reduce_max(self._state)
            except RuntimeError:  # The connection broke.
                job_state = _FAILED
        # NCCL may never notice that a rank is gone, so the main thread gets a limited time to exit by itself.
        self._waiting = _Timer("", "step_timeout", _GRACE_SECONDS) if job_state == _FAILED else None

    def _watch(self) -> None:
        # This counts ticks and reads no clock, so that time in which the whole job was suspended does not count.
        while not self._closed.wait(_TICK_SECONDS):
            for work in filter(None, [self._work, self._waiting]):
                work.seconds_left -= _TICK_SECONDS
                if work.seconds_left < 0:
                    self._end(work)

    def _end(self, work: _Timer) -> None:
        stack = "".join(traceback.format_stack(sys._current_frames()[self._main_thread]))
        log.error("This rank was waiting at:\n%s", stack, extra={"file_only": True})
        late = f"{work.name} took longer than run.{work.key} ({getattr(self._config, work.key)}). A rank may be frozen."
        log.error(late if work.name else "Another rank has died")
        os._exit(1)
