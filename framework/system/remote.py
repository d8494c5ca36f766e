"""Paths on any file system that fsspec knows, with the few methods of `Path` that reading a checkpoint needs.

universal_pathlib's `exists`, `is_dir` and `iterdir` take a disk's error for a missing file, its `mkdir` creates a
mistyped bucket, and it imports fsspec into every command.
"""

import atexit
import os
import shutil
import tempfile
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, BinaryIO, Self

from framework.system.errors import Failure, UserError, first_line
from framework.system.files import entries, exists, is_url, local_path
from framework.system.redaction import holds_credential, split_query
from framework.system.retry import is_transient, retry

_DRAFT = ".{}.tmp"


@dataclass(frozen=True, order=True)
class RemotePath:
    """A URL. Its methods raise a transient error or a missing file as it is, and any other as the user's mistake."""

    url: str

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> Self:
        return type(self)(f"{self.url}/{name}")

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def parent(self) -> Self:
        return type(self)(self.url.rpartition("/")[0])

    @property
    def local(self) -> Path | None:
        """The path, if it is on a disk of this machine."""
        return Path(self.url.removeprefix("file://")) if self.url.startswith("file://") else None

    def stat(self) -> dict[str, Any]:
        with self._opened("look for") as (system, path):
            return system.info(path)

    def is_dir(self) -> bool:
        with suppress(FileNotFoundError, NotADirectoryError):
            return self.stat()["type"] == "directory"
        return False

    def iterdir(self) -> list[Self]:
        with self._opened("list") as (system, path):
            names = (entry.rstrip("/") for entry in system.ls(path, detail=False))
            return [self / name.rpartition("/")[2] for name in names if name != path]

    def read_bytes(self) -> bytes:
        with self._opened("read") as (system, path):
            return system.cat_file(path)

    def open(self, mode: str) -> BinaryIO:
        """Open the file without read-ahead, so that each read asks for its own bytes and no more."""
        with self._opened("read") as (system, path):
            return system.open(path, mode, cache_type="none")

    def download(self, target: Path) -> None:
        """Copy a file, or a folder with all that it holds. The passing drafts of `replace_with` are left out."""
        if retry(self.is_dir, f"look for {self}"):
            target.mkdir(exist_ok=True)
            for entry in entries(self):
                if not fnmatchcase(entry.name, _DRAFT.format("*")):
                    entry.download(target / entry.name)
            return

        def get() -> None:
            with self._opened("read") as (system, path):
                system.get_file(path, str(target))

        retry(get, f"read {self}")

    def upload(self, source: Path) -> None:
        self._create(lambda system, path: system.put_file(str(source), path))

    def copy_from(self, source: Self) -> None:
        self._create(lambda system, path: system.cp_file(system._strip_protocol(source.url), path))

    def _create(self, write: Callable[[Any, str], object]) -> None:
        with self._opened("write") as (system, path):
            try:
                write(system, path)
            except FileNotFoundError:
                # Only some file systems have folders. On the others, `makedirs` would create a mistyped bucket.
                if not (path.startswith("/") or system.exists(path.partition("/")[0])):
                    raise self._no_bucket() from None
                system.makedirs(system._parent(path), exist_ok=True)
                write(system, path)

    def replace_with(self, source: Path) -> None:
        """Upload a file so that a kill leaves the old version or the new one, also where a write is not atomic."""
        (draft := self.parent / _DRAFT.format(self.name)).upload(source)
        draft.rename(self)

    def write_bytes(self, content: bytes) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            (file := Path(scratch, self.name)).write_bytes(content)
            self.replace_with(file)

    def files(self) -> Iterator[Self]:
        """The files in this folder and below it."""
        for entry in self.iterdir():
            yield from entry.files() if entry.is_dir() else [entry]

    def rename(self, target: Self) -> None:
        with self._opened("rename") as (system, path):
            system.mv(path, system._strip_protocol(target.url))

    def remove(self) -> None:
        """Remove a file or a folder, if it is there."""
        with suppress(FileNotFoundError), self._opened("remove") as (system, path):
            system.rm(path, recursive=True)
        if exists(self):  # S3 answers a bulk delete with a list of the refused keys, which s3fs does not read.
            raise UserError(f"Cannot remove {self}: it is still there. Check that the credentials may delete objects.")

    @contextmanager
    def _opened(self, verb: str) -> Iterator[tuple[Any, str]]:
        import fsspec

        try:
            system, path = fsspec.url_to_fs(self.url)
            system.invalidate_cache()
            yield system, path
        except (FileNotFoundError, NotADirectoryError, Failure) as error:
            if isinstance(error, FileNotFoundError) and "bucket does not exist" in str(error):
                raise self._no_bucket() from None
            raise
        except Exception as error:
            if is_transient(error):
                raise
            raise UserError(f"Cannot {verb} {self}: {first_line(error).rstrip('.')}.{self._advice(error)}") from None

    def _no_bucket(self) -> UserError:
        return UserError(
            f"The bucket {'/'.join(self.url.split('/')[:3])} does not exist. Check its name, or create it."
        )

    def _advice(self, error: Exception) -> str:
        if isinstance(error, ImportError):
            return " Run `pip install s3fs`." if "s3fs" in str(error) else ""
        is_denied = isinstance(error, PermissionError) or "credentials" in str(error).lower()
        return " Check the credentials, which fsspec takes from the environment." if is_denied else ""


Location = Path | RemotePath


def remote_path(text: str, name: str) -> RemotePath:
    """`name` is the key or the argument that has the URL. A plain path stands for a `file://` one."""
    if holds_credential(text) or split_query(text)[1]:
        raise UserError(f"{name} has a password or a query in its URL. Give credentials through the environment.")
    if any(character in text for character in "*?["):
        raise UserError(f"{name} has one of the characters * ? [ in its URL, which fsspec takes for a glob")
    return RemotePath(text.rstrip("/") if is_url(text) else f"file://{os.path.abspath(os.path.expanduser(text))}")


def locate(text: str | Path) -> Location:
    return remote_path(str(text), "RUN_DIR") if is_url(text) else local_path(text, "RUN_DIR")


def local_copy(folder: RemotePath, names: Container[str]) -> Path:
    """A temporary folder with those of the named entries that exist. It lasts as long as the process."""
    copy = Path(tempfile.mkdtemp(prefix="pretrain-"))
    atexit.register(shutil.rmtree, copy, ignore_errors=True)
    for entry in entries(folder):
        if entry.name in names:
            entry.download(copy / entry.name)
    return copy
