"""Writing files and folders so that a crash leaves the old one or the new one, never a part."""

import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from framework.errors import UserError
from framework.retry import retry

T = TypeVar("T")

_fences: list[Callable[[], None]] = []


@contextmanager
def fenced(check: Callable[[], None]) -> Iterator[None]:
    """Within this, `check` is called before each write, and ends a process that has lost the right to make it."""
    _fences.append(check)
    try:
        yield
    finally:
        _fences.remove(check)


def fence() -> None:
    for check in tuple(_fences):
        check()


def local_path(text: str | os.PathLike[str], name: str) -> Path:
    """`Path` would turn `s3://bucket` into a local folder named `s3:`. A shell leaves the `~` of `key=~/x` alone."""
    if isinstance(text, str) and re.match(r"[A-Za-z][\w+.:-]*://", text):
        raise UserError(f"{name} is the URL {text}, but it takes a path. Name a folder on a mounted file system.")
    return Path(os.path.expanduser(text))


def cache_dir() -> Path:
    """Where work is kept that several runs can share, and that can be made again."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return local_path(os.environ.get("PRETRAIN_CACHE") or home / "pretrain-framework", "PRETRAIN_CACHE")


def read_bytes(path: Path) -> bytes:
    return retry(path.read_bytes, f"read {path}")


def exists(path: Path) -> bool:
    return retry(path.exists, f"look for {path}")


def entries(folder: Path) -> list[Path]:
    """Empty if there is no such folder. `Path.glob` would say the same of one that it may not read."""
    try:
        return sorted(retry(lambda: list(folder.iterdir()), f"list {folder}"))
    except (FileNotFoundError, NotADirectoryError):
        return []


def is_writable(folder: Path) -> bool:
    return os.access(folder, os.W_OK)


def is_copy(path: Path, original: str | None) -> bool:
    """Whether `path` is another file than the one that was written as `original`, which is still there."""
    return original is not None and exists(Path(original)) and not path.samefile(original)


def sync(path: Path) -> None:
    """Wait until a file's bytes, or a folder's entries, are on disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def changed_at(path: Path) -> float:
    """0 if there is no such file."""

    def look() -> float:
        with path.open() as file:  # Opening makes NFS look again.
            return os.fstat(file.fileno()).st_mtime

    try:
        return retry(look, f"read {path}")
    except FileNotFoundError:
        return 0


def aside(path: Path) -> Path:
    """A hidden name beside `path` that no other process uses."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")


def write_text(path: Path, text: str) -> None:
    write_chunks(path, lambda: [text.encode()])


def write_chunks(path: Path, content: Callable[[], Iterable[bytes]]) -> None:
    def write() -> None:
        draft = aside(path)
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

    retry(write, f"write {path}")


def rename(path: Path, target: Path) -> Path:
    """A network file system may report a failure for a rename that it has made."""

    def move() -> None:
        fence()
        if path.is_symlink() or path.exists() or not target.exists():
            path.rename(target)

    retry(move, f"rename {path}")
    return target


def remove(path: Path) -> None:
    """Remove a file, a link or a folder, if it is there."""

    def delete() -> None:
        fence()
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink(missing_ok=True)

    retry(delete, f"remove {path}")


def remove_folder(path: Path) -> None:
    """Take the folder's name away first, so that nobody finds half of it."""
    remove(rename(path, aside(path)))


def write_folder(path: Path, fill: Callable[[Path], T], *, replace: bool = False, task: str = "") -> T:
    """`fill` an empty folder, which becomes `path` on success. Without `replace`, one that got there first stays.

    After a passing fault it all starts again. `task` then says what cannot be done, if that is more than writing.
    """

    def write() -> T:
        draft = aside(path)
        fence()
        try:
            draft.mkdir(parents=True)
            result = fill(draft)
            for entry in [*draft.rglob("*"), draft]:
                sync(entry)
            _publish(draft, path, replace)
            return result
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    return retry(write, task or f"write {path}")


def _publish(draft: Path, path: Path, replace: bool) -> None:
    old = rename(path, aside(path)) if replace and path.exists() else None
    try:
        rename(draft, path)
    except OSError:
        if replace or not path.is_dir():
            raise
    sync(path.parent)
    if old:
        remove(old)
