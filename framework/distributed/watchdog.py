"""Ends a process that hangs, and has NCCL's flight recorder write which rank a hung job was waiting for."""

import faulthandler
import logging
import math
import os
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import IO, Self, cast

import torch.distributed as dist

from framework.config.schema import RunConfig
from framework.distributed import sentinel
from framework.distributed.environment import Launch
from framework.distributed.rendezvous import DUMP_KEY
from framework.distributed.world import World
from framework.system.threads import in_background

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.25
_POLL_SECONDS = 0.5
_GRACE_SECONDS = 60
_HEAD_START_SECONDS = 2
"""The watchdog's thread ends a job before the sentinel does, since it can also write to the log."""
_WORKING, _DONE, _FAILED = range(3)
_DUMP_SECONDS = 10
"""Every rank gets this long to write its records, before the first exit makes the launcher end them all."""


def write_records_in(folder: Path) -> None:
    """Name the folder for the flight recorder's files. Call this before the ranks join."""
    os.environ.setdefault("TORCH_FR_DUMP_TEMP_FILE", str(folder.absolute() / "nccl-trace-"))
    os.environ.setdefault("TORCH_INCLUDE_STACK_TRACE", "0")  # Python's frames cannot be read without the GIL.


@dataclass
class _Timer:
    name: str
    key: str
    seconds_left: float


class Watchdog:
    """Puts time limits on this rank's work, and checks that the other ranks are alive. Making one is collective."""

    def __init__(self, config: RunConfig, world: World) -> None:
        self._config, self._rank = config, world.rank
        self._all_reduce_max = world.for_thread("watchdog").all_reduce_max if world.size > 1 else None
        self._dump = _dump_command(world.launch) if world.size > 1 and world.device.type == "cuda" else []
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
        """Tell the sentinel how long a silence ends this process. If the sentinel is gone, the thread watches alone."""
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


def _dump_command(launch: Launch) -> list[str]:
    """The command that has all ranks write their records. It has a time limit, since the store's host may be frozen.

    A collective's own timeout has them written too, but only after it has waited for the GIL, which a stuck rank holds.
    """
    store = [str(each) for each in (launch.store_address, launch.port, launch.rank)]
    return ["timeout", "--signal=KILL", "40", sys.executable, "-m", __name__, *store] if launch.port else []


def _dump_records(address: str, port: str, rank: str) -> None:
    with suppress(dist.DistError):
        store = dist.TCPStore(address, int(port), timeout=timedelta(seconds=_DUMP_SECONDS))
        store.set(DUMP_KEY, int(rank).to_bytes(4, sys.byteorder))  # type: ignore[arg-type]
        time.sleep(_DUMP_SECONDS)


if __name__ == "__main__":
    _dump_records(*sys.argv[1:])
