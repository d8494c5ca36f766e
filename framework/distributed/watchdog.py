"""Ends a process that hangs. Each kind of work has its own time limit."""

import faulthandler
import logging
import math
import os
import subprocess
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO, Self, cast

from framework.config.schema import RunConfig
from framework.distributed import flight_recorder, sentinel
from framework.distributed.world import World
from framework.system.threads import in_background

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.25
_POLL_SECONDS = 0.5
_GRACE_SECONDS = 60
_HEAD_START_SECONDS = 2
"""The watchdog's thread ends a job before the sentinel does, since it can also write to the log."""
_WORKING, _DONE, _FAILED = range(3)


@dataclass
class _Timer:
    name: str
    key: str
    seconds_left: float


class Watchdog:
    """Making one is a collective call. A thread with a group of its own checks that the other ranks are alive."""

    def __init__(self, config: RunConfig, world: World) -> None:
        self._config, self._rank = config, world.rank
        self._all_reduce_max = world.for_thread("watchdog").all_reduce_max if world.size > 1 else None
        self._dump = (
            flight_recorder.dump_command(world.launch) if world.size > 1 and world.device.type == "cuda" else []
        )
        self._work: _Timer | None = None
        self._waiting: _Timer | None = None
        self._closing, self._closed, self._telling = threading.Event(), threading.Event(), threading.Lock()
        self._state = _WORKING
        self._main_thread = threading.get_ident()

    def __enter__(self) -> Self:
        faulthandler.register(sentinel.STACK_SIGNAL, file=2, chain=True)
        command = [sys.executable, "-I", "-S", sentinel.__file__, str(os.getpid()), str(self._rank), *self._dump]
        self._sentinel = subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
        self._to_sentinel = cast(IO[bytes], self._sentinel.stdin)
        os.set_blocking(self._to_sentinel.fileno(), False)
        in_background(self._watch)
        self._polling = in_background(self._poll_ranks)
        return self

    def __exit__(self, failure: type | None, *_: object) -> None:
        self._state = _FAILED if failure else _DONE
        self._closing.set()
        self._polling.result()
        self._closed.set()
        self._sentinel.kill()
        self._sentinel.communicate()
        faulthandler.unregister(sentinel.STACK_SIGNAL)

    @contextmanager
    def timing(self, name: str, *, slow: bool = True) -> Iterator[None]:
        """Put a timeout on some work. The timer of the enclosing work is paused meanwhile."""
        key = "io_timeout" if slow else "step_timeout"
        outer, self._work = self._work, _Timer(name, key, getattr(self._config, key).seconds)
        self._tell_sentinel()
        try:
            yield
        finally:
            self._work = outer
            self._tell_sentinel()

    def _tell_sentinel(self) -> None:
        """Say after how long a silence it is to end this process. If it is gone, the thread watches alone."""
        with self._telling, suppress(OSError, ValueError):
            seconds = min((timer.seconds_left for timer in (self._work, self._waiting) if timer), default=math.inf)
            self._to_sentinel.write(f"{seconds + _HEAD_START_SECONDS}\n".encode())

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
            self._tell_sentinel()
            for work in filter(None, [self._work, self._waiting]):
                work.seconds_left -= _TICK_SECONDS
                if work.seconds_left < 0:
                    self._end(work)

    def _end(self, work: _Timer) -> None:
        stack = "".join(traceback.format_stack(sys._current_frames()[self._main_thread]))
        log.error("This rank was waiting at:\n%s", stack, extra={"file_only": True})
        late = f"{work.name} took longer than run.{work.key} ({getattr(self._config, work.key)}). A rank may be frozen."
        log.error(late if work.name else "Another rank has died")
        with suppress(OSError):
            if self._dump and work.name:
                self._sentinel.kill()
                subprocess.run(self._dump, check=False)
        os._exit(1)
