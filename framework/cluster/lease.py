"""One live job for each run folder. File locks may be local to a node, so this is a folder with a heartbeat."""

import json
import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from framework.errors import RunError, UserError
from framework.files import changed_at, is_copy, remove_folder, write_folder
from framework.logs import printable
from framework.retry import retry

log = logging.getLogger(__name__)

BEAT_SECONDS = 2.0
SILENCE_SECONDS = 20.0
"""A job on another host counts as dead once its heartbeat has stood still for this long."""


@contextmanager
def hold(path: Path) -> Iterator[str]:
    """Take the lease, and yield the token that names this holder."""
    me: dict[str, Any] = {"token": uuid.uuid4().hex[:8], "host": socket.gethostname(), "pid": os.getpid()}
    me |= {"started": psutil.Process().create_time(), "processes": _process_table(), "path": str(path.absolute())}
    retry(lambda: _take(path, me), f"write {path}")
    released = threading.Event()
    heart = threading.Thread(
        target=_beat, args=(path, Fence(path, me["token"]), released), name="heartbeat", daemon=True
    )
    heart.start()
    try:
        yield me["token"]
    finally:
        released.set()
        heart.join()
        with suppress(OSError, RunError):  # The next job then finds that this one is dead.
            if owner_of(path) == me:
                remove_folder(path)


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
    """Ends this process, with no word in the run's folder, if the lease is no longer its own.

    A job that was frozen wakes in the middle of its work, before its heartbeat does. So every write calls this first.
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
    """By the holder's clock. 0 if there is no holder."""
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
    # Hosts' clocks differ, so watch the heartbeat move instead of reading its age.
    log.info("Listening up to %.0f s for the heartbeat of the job on %s", SILENCE_SECONDS, owner["host"])
    first, deadline = last_beat(path), time.monotonic() + SILENCE_SECONDS
    while last_beat(path) == first and time.monotonic() < deadline:
        time.sleep(BEAT_SECONDS / 10)
    return last_beat(path) not in (first, 0)


def _process_table() -> str:
    """Equal for two processes only if each can look the other up by its id."""
    table = socket.gethostname()
    with suppress(OSError):
        table += Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    return table


def _beat(path: Path, fence: Fence, released: threading.Event) -> None:
    while not released.wait(BEAT_SECONDS):
        try:
            fence()
            os.utime(path / "owner.json")
        except OSError as error:
            log.warning("Missed a heartbeat: %s", error)
