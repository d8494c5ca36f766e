"""Writing files and folders so that a crash leaves the old one or the new one, never a part."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def cache_dir() -> Path:
    """Where work is kept that several runs can share, and that can be made again."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("PRETRAIN_CACHE") or home / "pretrain-framework")


def sync(path: Path) -> None:
    """Wait until a file's bytes, or a folder's entries, are on disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def changed_at(path: Path) -> float:
    """0 if there is no such file."""
    try:
        with path.open() as file:  # Opening makes NFS look again.
            return os.fstat(file.fileno()).st_mtime
    except FileNotFoundError:
        return 0


def aside(path: Path) -> Path:
    """A hidden name beside `path` that no other process uses."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")


def write_text(path: Path, text: str) -> None:
    draft = aside(path)
    try:
        draft.write_text(text, encoding="utf-8")
        sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    sync(path.parent)


def remove_folder(path: Path) -> None:
    """Take the folder's name away first, so that nobody finds half of it."""
    shutil.rmtree(path.rename(aside(path)))


@contextmanager
def new_folder(path: Path, *, replace: bool = False) -> Iterator[Path]:
    """Yield an empty folder that becomes `path` on success. Without `replace`, one that got there first stays."""
    draft = aside(path)
    draft.mkdir(parents=True)
    try:
        yield draft
        for entry in [*draft.rglob("*"), draft]:
            sync(entry)
        if replace and path.exists():
            remove_folder(path)
        try:
            draft.rename(path)
        except OSError:
            if replace or not path.is_dir():
                raise
        sync(path.parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
