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
_PULSE_SECONDS = 0.5
_LAST_WORDS_SECONDS = 60
_WORKING, _DONE, _FAILED = range(3)


@dataclass
class _Work:
    name: str
    key: str
    seconds_left: float


class Watchdog:
    """`pulse` is a collective that gives the highest of the ranks' values. It shows that the other ranks are alive."""

    def __init__(self, config: RunConfig, pulse: Callable[[int], int] | None) -> None:
        self._config, self._pulse = config, pulse
        self._work: _Work | None = None
        self._waiting: _Work | None = None
        self._closing, self._closed = threading.Event(), threading.Event()
        self._condition = _WORKING
        self._watched = threading.get_ident()

    def __enter__(self) -> Self:
        in_background(self._watch)
        self._listening = in_background(self._listen)
        return self

    def __exit__(self, failure: type | None, *_: object) -> None:
        self._condition = _FAILED if failure else _DONE
        self._closing.set()
        self._listening.result()
        self._closed.set()

    @contextmanager
    def timing(self, name: str, *, slow: bool = True) -> Iterator[None]:
        """Put a limit on some work. The clock of the work around it stands still meanwhile."""
        key = "io_timeout" if slow else "step_timeout"
        outer, self._work = self._work, _Work(name, key, getattr(self._config, key).seconds)
        try:
            yield
        finally:
            self._work = outer

    def _listen(self) -> None:
        """Finds a dead or frozen rank within `step_timeout`, whatever slow work is going on."""
        news = _WORKING
        while self._pulse and news == _WORKING:
            self._waiting = _Work("Waiting for a sign of life", "step_timeout", self._config.step_timeout.seconds)
            self._closing.wait(_PULSE_SECONDS)
            try:
                news = self._pulse(self._condition)
            except RuntimeError:  # The connection broke.
                news = _FAILED
        # NCCL may never notice that a rank is gone, so the main thread gets only a while to leave by itself.
        self._waiting = _Work("", "step_timeout", _LAST_WORDS_SECONDS) if news == _FAILED else None

    def _watch(self) -> None:
        # Counting ticks, not reading a clock, forgives a job that the scheduler suspended as a whole.
        while not self._closed.wait(_TICK_SECONDS):
            for work in filter(None, [self._work, self._waiting]):
                work.seconds_left -= _TICK_SECONDS
                if work.seconds_left < 0:
                    self._end(work)

    def _end(self, work: _Work) -> None:
        stack = "".join(traceback.format_stack(sys._current_frames()[self._watched]))
        log.error("This rank was waiting at:\n%s", stack, extra={"file_only": True})
        late = f"{work.name} took longer than run.{work.key} ({getattr(self._config, work.key)}). A rank may be frozen."
        log.error(late if work.name else "Another rank has died")
        os._exit(1)
