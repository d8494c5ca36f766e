"""Atomic writes of files and folders, so that a crash leaves the old version or the new one.

The reads that take a `Location` serve checkpoints and mirrors, so they are retried. None takes a failure for absence.
"""

import json
import logging
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from framework.system.errors import UserError
from framework.system.retry import retry

if TYPE_CHECKING:
    from framework.system.remote import Location

log = logging.getLogger(__name__)
T = TypeVar("T")
L = TypeVar("L", bound="Location")

_REPLACED = ".being-replaced"
_fences: list[Callable[[], None]] = []


@contextmanager
def fenced(check: Callable[[], None]) -> Iterator[None]:
    """In this context `check` is called before each write. It ends a process whose job has lost the lease."""
    _fences.append(check)
    try:
        yield
    finally:
        _fences.remove(check)


def fence() -> None:
    for check in tuple(_fences):
        check()


def is_url(text: object) -> bool:
    return isinstance(text, str) and bool(re.match(r"[A-Za-z][\w+.:-]*://", text))


def local_path(text: str | os.PathLike[str], name: str) -> Path:
    """Refuse a URL, which `Path` would turn into a folder named `s3:`, and expand the `~` of `key=~/x`."""
    if is_url(text):
        raise UserError(f"{name} is the URL {text}, but it takes a path. Name a folder on a mounted file system.")
    return Path(os.path.expanduser(text))


def cache_dir() -> Path:
    """The folder for files that several runs can share, and that can be rebuilt."""
    base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return local_path(os.environ.get("PRETRAIN_CACHE") or base / "pretrain-framework", "PRETRAIN_CACHE")


def compilation_caches() -> Path:
    return cache_dir() / "compiled"


def read_bytes(path: "Location") -> bytes:
    return retry(path.read_bytes, f"read {path}")


def is_valid_json(path: "Location") -> bool:
    """Whether the file parses. The caller writes it again if a crash has cut it short."""
    try:
        json.loads(read_bytes(path))
    except ValueError:
        log.warning("%s is damaged, and is made again", path)
        return False
    return True


def exists(path: "Location") -> bool:
    try:
        retry(path.stat, f"look for {path}")
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def entries(folder: L) -> list[L]:
    """The sorted entries, or none if the folder is missing. Unlike `Path.glob`, this raises if it is unreadable."""
    try:
        found: list[Any] = retry(lambda: list(folder.iterdir()), f"list {folder}")
        return sorted(found)
    except (FileNotFoundError, NotADirectoryError):
        return []


def is_copy(path: Path, original: str | None) -> bool:
    """Whether `original` still exists, and `path` is a different file from it."""
    return original is not None and exists(Path(original)) and not path.samefile(original)


def sync(path: Path) -> None:
    """Wait until a file's bytes, or a folder's entries, are on disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def changed_at(path: Path) -> float:
    """The modification time, or 0 if there is no such file."""
    try:
        with path.open() as file:  # Opening the file makes NFS refresh its cached attributes.
            return os.fstat(file.fileno()).st_mtime
    except FileNotFoundError:
        return 0


def is_draft(path: Path) -> bool:
    """Whether the path is named as our unfinished files are. A user's own `.notes.tmp` is not."""
    return bool(
        re.fullmatch(r"\..+\.[0-9a-f]{8}\.tmp|\.(history|export|push)\.\w{8}\.tmp|\.meeting-\d+\.tmp", path.name)
    )


def temp_path(path: Path) -> Path:
    """A hidden name beside `path` that no other process uses."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")


def write_text(path: Path, text: str) -> None:
    write_chunks(path, lambda: [text.encode()])


def write_chunks(path: Path, content: Callable[[], Iterable[bytes]]) -> None:
    draft = temp_path(path)
    try:
        fence()
        with draft.open("wb") as file:
            file.writelines(content())
        sync(draft)
        fence()
        draft.replace(path)
    except BaseException:
        with suppress(OSError):
            draft.unlink()
        raise
    sync(path.parent)


def rename(path: Path, target: Path) -> Path:
    fence()
    return path.rename(target)


def remove(path: Path) -> None:
    """Remove a file, a link or a folder, if it is there."""
    fence()
    shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink(missing_ok=True)


def remove_folder(path: Path) -> None:
    """Rename the folder before deleting it, so that no reader finds it half deleted."""
    remove_draft(rename(path, temp_path(path)))


def remove_draft(path: Path) -> None:
    """A draft that cannot be removed, as while NFS holds a file of it open, costs only room and ends no job."""
    try:
        remove(path)
    except OSError as error:
        log.warning("%s is left for a later start to remove: %s", path, error)


def write_folder(path: Path, fill: Callable[[Path], T], *, replace: bool = False, task: str = "") -> T:
    """Call `fill` on an empty folder, then rename that to `path`. Without `replace`, an existing folder is kept.

    After a transient error `fill` is called again. `task` names the work in messages, if it is more than writing.
    """

    def write() -> T:
        draft = temp_path(path)
        fence()
        try:
            draft.mkdir(parents=True)
            result = fill(draft)
            for entry in [*draft.rglob("*"), draft]:
                sync(entry)
            publish(draft, path, replace=replace)
            return result
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    return retry(write, task or f"write {path}")


def publish(draft: Path, path: Path, *, replace: bool) -> None:
    """Rename a complete folder to `path`. What it replaces meanwhile has a name that `recover` knows."""
    old = path.with_name(f".{path.name}{_REPLACED}")
    if is_replacing := replace and exists(path):
        remove(old)
        rename(path, old)
    try:
        rename(draft, path)
    except OSError:
        if is_replacing:
            rename(old, path)
        if replace or not path.is_dir():
            raise
    sync(path.parent)
    if is_replacing:
        remove_folder(old)


def recover(folder: Path) -> None:
    """Finish what a kill in the middle of `publish` has left in the folder."""
    for old in (path for path in entries(folder) if path.match(f".*{_REPLACED}")):
        path = old.with_name(old.name[1:].removesuffix(_REPLACED))
        remove_folder(old) if exists(path) else rename(old, path)


def unused_name(path: Path) -> Path:
    """`path`, or else the first of `path-2`, `path-3` and so on that is free."""
    names = (path.with_name(path.name + (f"-{number}" if number > 1 else "")) for number in count(1))
    return next(name for name in names if not (exists(name) or name.is_symlink()))


def spare_others(folder: Path, is_ours: Callable[[str], bool]) -> None:
    """Move what we did not write out of a folder that is about to be deleted or replaced."""
    if others := [path for path in entries(folder) if not is_ours(path.name)]:
        (place := unused_name(folder.with_name(f"files-from-{folder.name}"))).mkdir()
        for path in others:
            rename(path, place / path.name)
        log.warning("%s held files that may be yours, such as %s. They are now in %s", folder, others[0].name, place)
