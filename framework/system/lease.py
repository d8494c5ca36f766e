"""Heartbeats in files: the lease that allows one live job per run folder, and announcements, which exclude nobody.

The lease is filelock's `SoftFileLease`, since the kernel's locks may be local to a node. That lets a former owner run
on after a takeover, so a `Fence` checks the token before each write.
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
from filelock import SoftFileLease, Timeout

from framework.system.errors import RunError, UserError
from framework.system.files import changed_at, read_bytes, remove, remove_folder, write_folder
from framework.system.logs import printable
from framework.system.retry import retry
from framework.system.threads import in_background

log = logging.getLogger(__name__)

BEAT_SECONDS = 2.0
SILENCE_SECONDS = 20.0
"""An owner whose process cannot be looked up counts as dead once its heartbeat has not changed for this long."""
_TOKEN_LENGTH = 8
"""The start of the lease's token identifies a job, also in the names of its drafts."""


@contextmanager
def hold(path: Path) -> Iterator[str]:
    """Take the lease, and yield the token that identifies this owner."""
    released = threading.Event()

    def keep_beating(_loss: object) -> None:
        # filelock gives up on a disk that fails for the lease's duration, which a job may outlast.
        _beat(path, Fence(path, token), released)

    lease = SoftFileLease(
        path, lease_duration=SILENCE_SECONDS, heartbeat_interval=BEAT_SECONDS, on_compromise=keep_beating
    )
    _take(lease, path)
    token = str(lease.token)[:_TOKEN_LENGTH]
    try:
        yield token
    finally:
        released.set()
        with suppress(OSError):  # If the lease stays, the next job finds that its owner is dead.
            lease.release()


def _take(lease: SoftFileLease, path: Path) -> None:
    """Acquire the lease, or refuse the folder as soon as its owner shows a sign of life.

    filelock takes over from a dead process of this host. Whatever else has no heartbeat is removed here, since filelock
    would wait for ever on what is not a lease, such as the empty file that a power cut can leave.
    """
    while True:
        with suppress(Timeout, IsADirectoryError):
            lease.acquire(blocking=False)
            return
        beat, is_alive = last_beat(path), _is_held_open(path)
        if is_alive is None:
            log.info("Waiting up to %.0f s for the heartbeat of %s", SILENCE_SECONDS, _owner_name(path))
            is_alive = _beats_within(path, SILENCE_SECONDS)
        if is_alive:
            raise UserError(
                f"run.dir: {path.parent} is in use by {_owner_name(path)}. Stop that job, or choose another folder."
            )
        if last_beat(path) == beat:
            remove(path)


def _owner_name(path: Path) -> str:
    return f"process {owner['pid']} on {owner['host']}" if (owner := owner_of(path)) else "another job"


class Fence:
    """Ends this process, without writing to the run's folder, if its job no longer holds the lease.

    Every write calls this first, because a suspended job may wake and write before its heartbeat thread notices.
    """

    def __init__(self, path: Path, token: str) -> None:
        self._path, self._token = path.absolute(), token

    def __call__(self) -> None:
        if not _has_token(self._path, self._token):
            message = f"error: {self._path.parent} was removed or taken over by another job, so this job ends here\n"
            os.write(2, printable(message).encode())
            os._exit(1)


def _has_token(record: Path, token: str) -> bool:
    """`SoftFileLease.owner` would take a failed read for a missing lease."""
    try:
        return token.encode() in read_bytes(record)
    except FileNotFoundError:
        return False


@contextmanager
def announce(folder: Path, **facts: Any) -> Iterator[None]:
    """Show in a new entry of `folder` that this process is alive, with `facts` for `owner_of`."""
    path, released = folder / (token := uuid.uuid4().hex), threading.Event()
    owner = {"token": token, "host": socket.gethostname(), "pid": os.getpid(), **facts}
    write_folder(path, lambda draft: _record_of(draft).write_text(json.dumps(owner)))
    in_background(lambda: _beat(path, lambda: None, released))
    try:
        with _record_of(path).open():  # For `_is_held_open`.
            yield
    finally:
        released.set()
        with suppress(OSError, RunError):  # If it stays, others find that its owner is dead.
            retry(lambda: remove_folder(path), f"remove {path}")


def _record_of(path: Path) -> Path:
    """The file that names an owner, and whose time is the heartbeat. A lease is that file, an announcement has it."""
    return path / "owner.json" if path.is_dir() else path


def owner_of(path: Path) -> dict[str, Any] | None:
    """The `token`, `host` and `pid` in a lease or an announcement, or None if it is missing or damaged."""
    if path.is_dir():
        with suppress(FileNotFoundError, ValueError):
            return json.loads(_record_of(path).read_bytes())
    elif owner := SoftFileLease(path).owner:
        host = owner.hostname.partition("?")[0]  # In a container, filelock appends the namespace of its pids.
        return {"token": str(owner.token)[:_TOKEN_LENGTH], "host": host, "pid": owner.pid}
    return None


def last_beat(path: Path) -> float:
    """The time of the last heartbeat by the owner's clock, or 0 if there is no owner."""
    return changed_at(_record_of(path))


def has_heartbeat(path: Path, since: float = 0) -> bool:
    """Whether the owner is alive, as far as a short wait tells. A beat before `since` does not count."""
    if not (beat := last_beat(path)):
        return False
    if (is_alive := _is_held_open(path)) is not None:
        return is_alive
    age = time.time() - beat
    if (owner_of(path) or {}).get("host") == socket.gethostname():  # By the same clock, the next beat is due.
        return _beats_within(path, 2 * BEAT_SECONDS - age)
    return (beat > since and abs(age) < SILENCE_SECONDS) or _beats_within(path, 1.5 * BEAT_SECONDS)


def _is_held_open(path: Path) -> bool | None:
    """True if the owner runs here and has its record open, False if `path` is only a copy of that, and else None."""
    record = _record_of(path)
    with suppress(psutil.Error, OSError):
        if owner := owner_of(path):
            for file in (Path(each.path) for each in psutil.Process(owner["pid"]).open_files()):
                if file.name == record.name and _has_token(file, owner["token"]):
                    return file.samefile(record)
    return None


def _beats_within(path: Path, seconds: float) -> bool:
    """Wait for the heartbeat to change. Its age cannot be trusted, since hosts' clocks differ."""
    first, deadline = last_beat(path), time.monotonic() + seconds
    while last_beat(path) == first and time.monotonic() < deadline:
        time.sleep(BEAT_SECONDS / 10)
    return last_beat(path) not in (first, 0)


def _beat(path: Path, fence: Callable[[], None], released: threading.Event) -> None:
    is_failing = False
    while not released.wait(BEAT_SECONDS):
        try:
            fence()
            os.utime(_record_of(path))
            is_failing = False
        except OSError as error:
            if not (is_failing or released.is_set()):
                log.warning("Missed a heartbeat: %s", error)
            is_failing = True
