"""The token store's files and folders, on a disk or in a bucket.

A bucket cannot rename a folder, so there a folder's JSON file comes last, and the folder counts only with that.
"""

import json
import logging
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from framework.config.data import DataConfig
from framework.system import files
from framework.system.errors import Failure, UserError
from framework.system.remote import Location, RemotePath, locate
from framework.system.retry import retry
from framework.system.threads import mapped_ahead

log = logging.getLogger(__name__)

T = TypeVar("T")

FORMAT_VERSION = 2
HELD_OUT = "held-out"
"""The folder within a shard's that has the documents which were set aside for validation."""
_DAMAGED = "damaged"
_UPLOADS = 8


def cache_root(data: DataConfig) -> Location:
    root = locate(data.cache_dir or files.cache_dir() / "tokens")
    return root.absolute() if isinstance(root, Path) else root.local or root


def write_bytes(path: Location, content: bytes) -> None:
    if isinstance(path, Path):
        path.parent.mkdir(parents=True, exist_ok=True)
        files.write_chunks(path, lambda: [content])
        return
    with tempfile.TemporaryDirectory() as scratch:
        (file := Path(scratch, path.name)).write_bytes(content)
        _upload(file, path)


def write_json(path: Location, /, **fields: Any) -> None:
    write_bytes(path, json.dumps({"format_version": FORMAT_VERSION, **fields}, default=asdict).encode())


def read_json(path: Location) -> dict[str, Any] | None:
    """Read one of the store's JSON files. Return None if it is missing or damaged."""
    try:
        fields = json.loads(files.read_bytes(path))
        version = fields.pop("format_version")
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, AttributeError, TypeError):
        log.warning("%s is damaged, and counts as missing", path)
        return None
    if version not in range(1, FORMAT_VERSION + 1):
        raise UserError(
            f"{path} belongs to a token store of format version {version}, and this release reads up to version "
            f"{FORMAT_VERSION}. Upgrade pretrain-framework, or set data.cache_dir to another folder."
        )
    return fields


def write_folder(folder: Location, fill: Callable[[Path], T], last: str, *, replace: bool = False, task: str = "") -> T:
    """Have `fill` write a local folder, and publish that. `last` is the name of the file that completes it."""
    if isinstance(folder, Path):
        return files.write_folder(folder, fill, replace=replace, task=task)

    def write() -> T:
        with tempfile.TemporaryDirectory(prefix="pretrain-") as scratch:
            result = fill(draft := Path(scratch))
            rest = (file for file in draft.rglob("*") if file.is_file() and file != draft / last)
            list(mapped_ahead(lambda file: _upload(file, folder / str(file.relative_to(draft))), rest, _UPLOADS))
            _upload(draft / last, folder / last)
        return result

    result = retry(write, task or f"write {folder}")
    if is_marked(folder):
        retry(_mark_of(folder).remove, f"remove {_mark_of(folder)}")
    return result


def _upload(file: Path, path: RemotePath) -> None:
    retry(partial(path.upload, file), f"write {path}")


def size_of(path: Location) -> int | None:
    """None if the file is missing."""
    try:
        status: Any = retry(path.stat, f"look for {path}")
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status["size"] if isinstance(status, dict) else status.st_size


def mark_damaged(folder: Location) -> None:
    """Have the next start rebuild a folder. A store that may only be read cannot be marked."""
    with suppress(OSError, Failure):
        (folder / _DAMAGED).touch() if isinstance(folder, Path) else write_bytes(_mark_of(folder), b"")


def is_marked(folder: Location) -> bool:
    return files.exists(folder / _DAMAGED if isinstance(folder, Path) else _mark_of(folder))


def damaged_keys(root: RemotePath) -> set[str]:
    return {mark.name for mark in files.entries(root / _DAMAGED)}


def _mark_of(folder: RemotePath) -> RemotePath:
    """In a bucket the marks lie together, so that one request lists them."""
    folder = folder.parent if folder.name == HELD_OUT else folder
    return folder.parent.parent / _DAMAGED / folder.name
