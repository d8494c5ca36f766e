"""The lease that allows one live job per run folder. It is a folder with a heartbeat, since locks may be node-local.

filelock's SoftFileLease cannot serve. It has a file format of its own, so it would not exclude a job of release 1, and
it lets a former owner run on after a takeover.
"""

import json
import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from framework.system.errors import RunError, UserError
from framework.system.files import changed_at, is_copy, remove_folder, write_folder
from framework.system.logs import printable
from framework.system.retry import retry
from framework.system.threads import in_background

log = logging.getLogger(__name__)

BEAT_SECONDS = 2.0
SILENCE_SECONDS = 20.0
"""A job on another host counts as dead once its heartbeat has not changed for this long."""


@contextmanager
def hold(path: Path) -> Iterator[str]:
    """Take the lease, and yield the token that identifies this owner."""
    me = _owner_record(path)
    retry(lambda: _take(path, me), f"write {path}")
    released = threading.Event()
    heartbeat = in_background(lambda: _beat(path, Fence(path, me["token"]), released))
    try:
        yield me["token"]
    finally:
        released.set()
        heartbeat.result()
        with suppress(OSError, RunError):  # If the lease stays, the next job finds that its owner is dead.
            if owner_of(path) == me:
                remove_folder(path)


@contextmanager
def announce(folder: Path, **facts: Any) -> Iterator[None]:
    """Show in a new entry of `folder` that this process is alive. Unlike a lease, it excludes nobody."""
    path, released = folder / uuid.uuid4().hex, threading.Event()
    write_folder(path, lambda draft: (draft / "owner.json").write_text(json.dumps(_owner_record(path) | facts)))
    in_background(lambda: _beat(path, lambda: None, released))
    try:
        yield
    finally:
        released.set()
        with suppress(OSError, RunError):  # If it stays, others find that its owner is dead.
            remove_folder(path)


def _owner_record(path: Path) -> dict[str, Any]:
    me: dict[str, Any] = {"token": uuid.uuid4().hex[:8], "host": socket.gethostname(), "pid": os.getpid()}
    return me | {"started": psutil.Process().create_time(), "processes": _process_table(), "path": str(path.absolute())}


def _take(path: Path, me: dict[str, Any]) -> None:
    while (owner := owner_of(path)) != me:
        if owner and is_alive(path, owner):
            raise UserError(
                f"run.dir: {path.parent} is in use by process {owner['pid']} on {owner['host']}. "
                "Stop that job, or choose another folder."
            )
        if path.exists() and owner_of(path) == owner:
            log.info("Taking over from a job that was killed")
            with suppress(FileNotFoundError):
                remove_folder(path)
        write_folder(path, lambda draft: (draft / "owner.json").write_text(json.dumps(me)))


class Fence:
    """Ends this process, without writing to the run's folder, if its job no longer holds the lease.

    Every write calls this first, because a suspended job may wake and write before its heartbeat thread notices.
    """

    def __init__(self, path: Path, token: str) -> None:
        self._path, self._token = path.absolute(), token

    def __call__(self) -> None:
        if (_read_owner(self._path) or {}).get("token") != self._token:
            message = f"error: {self._path.parent} was removed or taken over by another job, so this job ends here\n"
            os.write(2, printable(message).encode())
            os._exit(1)


def owner_of(path: Path) -> dict[str, Any] | None:
    return retry(lambda: _read_owner(path), f"read {path}")


def _read_owner(path: Path) -> dict[str, Any] | None:
    try:
        return json.loads((path / "owner.json").read_text())
    except (FileNotFoundError, ValueError):
        return None


def last_beat(path: Path) -> float:
    """The time of the last heartbeat by the owner's clock, or 0 if there is no owner."""
    return changed_at(path / "owner.json")


def is_alive(path: Path, owner: dict[str, Any]) -> bool:
    if is_copy(path, owner.get("path")):  # The folder of a live run was copied.
        return False
    if owner["processes"] == _process_table():
        try:
            process = psutil.Process(owner["pid"])
            return abs(process.create_time() - owner["started"]) < 5 and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False
    log.info("Waiting up to %.0f s for the heartbeat of the job on %s", SILENCE_SECONDS, owner["host"])
    return beats_within(path, SILENCE_SECONDS)


def has_heartbeat(path: Path, since: float = 0) -> bool:
    """It waits less than `is_alive`, for callers that take nothing over. A beat before `since` does not count."""
    if not (owner := owner_of(path)):
        return False
    if owner["host"] == socket.gethostname():
        return is_alive(path, owner)
    beat = last_beat(path)
    is_recent = beat > since and abs(time.time() - beat) < SILENCE_SECONDS
    return is_recent or beats_within(path, 1.5 * BEAT_SECONDS)


def beats_within(path: Path, seconds: float) -> bool:
    """Wait for the heartbeat to change. Its age cannot be trusted, since hosts' clocks differ."""
    first, deadline = last_beat(path), time.monotonic() + seconds
    while last_beat(path) == first and time.monotonic() < deadline:
        time.sleep(BEAT_SECONDS / 10)
    return last_beat(path) not in (first, 0)


def _process_table() -> str:
    """A name that two processes share only if each can look the other up by its pid."""
    table = socket.gethostname()
    with suppress(OSError):
        table += Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    return table


def _beat(path: Path, fence: Callable[[], None], released: threading.Event) -> None:
    is_failing = False
    while not released.wait(BEAT_SECONDS):
        try:
            fence()
            os.utime(path / "owner.json")
            is_failing = False
        except OSError as error:
            if not (is_failing or released.is_set()):
                log.warning("Missed a heartbeat: %s", error)
            is_failing = True
