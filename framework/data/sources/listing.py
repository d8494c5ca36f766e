"""The files behind a source's path, and the format of each."""

import logging
import os
import re
import sysconfig
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

import fsspec
from fsspec.implementations.local import LocalFileSystem

from framework.config.data import Source
from framework.data.encoder import digest
from framework.errors import UserError, first_line
from framework.files import exists
from framework.redaction import is_redacted, split_query
from framework.retry import is_passing, retry

log = logging.getLogger(__name__)

STDLIB = "stdlib://"

_SUFFIXES = {
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".ds": "datatrove",
    ".bin": "bin",  # Megatron, llm.c or nanoGPT: its header, or the index beside it, tells which.
}
_COMPRESSED = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_NOT_LIBRARY = re.compile(r"(site|dist)-packages|tests?|idle_test|__pycache__|config-.*")
_COMPANION = re.compile(r".*\.(idx|ds\.index|ds\.metadata|ds\.loss)|meta\.pkl")
_PAPERWORK = re.compile(r"(?i)(readme|licen[cs]e)(\.(md|txt|rst))?|dataset_infos?\.json|_SUCCESS|thumbs\.db")


class Unreachable(UserError):
    """There is no way to ask what a source now holds, although it may have been prepared."""


@dataclass(frozen=True)
class File:
    """A file, or a Lance or hub dataset."""

    url: str
    format: str
    size: int
    stamp: str
    """Changes when the content does."""


def absolute(path: str) -> str:
    """The path as it reads from any working directory."""
    if path.startswith(STDLIB):
        return f"{STDLIB}{sysconfig.get_path('stdlib')}/{path.removeprefix(STDLIB)}"
    return path if "://" in path else os.path.abspath(os.path.expanduser(path))


def is_hub(source: Source) -> bool:
    """Whether `datasets` finds the files. `owner/name` is on the hub unless `owner` is a folder here."""
    if source.format or "://" in source.path or exists(Path(absolute(source.path))):
        return source.format == "hub"
    if source.config or source.split or source.revision:
        return True
    is_file = _format_of(source.path) != "text" or source.path.lower().endswith((".txt", ".train", ".lance", ".idx"))
    return bool(_HUB_NAME.fullmatch(source.path)) and not is_file and not exists(Path(source.path).parent)


def is_remote(source: Source) -> bool:
    if is_hub(source):
        return not exists(Path(absolute(source.path)))
    return "://" in source.path and not source.path.startswith((STDLIB, "file://"))


def list_files(source: Source) -> list[File]:
    """In the order of their names."""
    if is_redacted(source.path):
        raise Unreachable(f"The query of {source.path} was not stored. Give the whole URL again, as an override.")
    find = _standard_library if source.path.startswith(STDLIB) else _find
    try:
        files = retry(lambda: find(source), f"list {source.path}")
    except (OSError, ImportError, ValueError) as error:
        raise UserError(f"Cannot list {source.path}: {first_line(error)}") from None
    if not files:
        where = "" if "://" in source.path or os.path.isabs(source.path) else f" in {os.getcwd()}"
        raise UserError(f"{source.path}: no such file, or no data there{where}. Check the source's path.")
    return files


def info_of(system: Any, path: str) -> dict[str, Any] | None:
    """None if there is no such file. fsspec's `exists` says that after any error, and over HTTP so does `info`."""
    try:
        return system.info(path)
    except OSError as error:
        if is_passing(error):
            raise
        return None


def stamp_of(info: dict[str, Any]) -> str:
    """From what a file system says of a file. Each has its own words for a version."""
    keys = ("size", "mtime", "ETag", "etag", "md5Hash", "LastModified", "last_modified", "blob_id", "url")
    if unquote(info.get("url", "")) not in ("", unquote(info.get("name", ""))):
        info = info | {"url": (info["name"], info.get("Last-Modified"))}  # A redirect may be signed anew each time.
    marks = [str(info[key]) for key in keys if key in info]
    return digest(marks if len(marks) > 1 else [*marks, str(info.get("created"))])


def _format_of(name: str) -> str:
    return _SUFFIXES.get(PurePosixPath(_COMPRESSED.sub("", name.lower())).suffix, "text")


def _standard_library(source: Source) -> list[File]:
    root = Path(sysconfig.get_path("stdlib"))
    files = []
    for folder, inner, names in os.walk(root, onerror=_raise_unless_absent):
        inner[:] = [name for name in inner if not _NOT_LIBRARY.fullmatch(name)]
        for path in (Path(folder, name) for name in names):
            if path.relative_to(root).match(source.path.removeprefix(STDLIB)) and path.is_file():
                status = path.stat()
                files.append(File(str(path), "text", status.st_size, str(status.st_mtime_ns)))
    return sorted(files, key=lambda file: file.url)


def _find(source: Source) -> list[File]:
    system, path = fsspec.url_to_fs(absolute(source.path))
    path = path.removesuffix(".idx") + ".bin" if path.endswith(".idx") else path
    # Megatron names a pair of files by the prefix that they share.
    named = next((name for name in (path, f"{path}.bin") if info_of(system, name)), None)
    if named:
        return _entry(system, named, source, given=True)
    if not (wildcard := re.search(r"/[^/]*[*?[]", path)):
        return []
    files: list[File] = []
    folders: tuple[str, ...] = ()
    for name in sorted(_strict(system).glob(path)):
        hidden = "/." in name[wildcard.start() :] and "/." not in path[wildcard.start() :]
        if not hidden and not _COMPANION.fullmatch(name.rpartition("/")[2]) and not name.startswith(folders):
            files += (found := _entry(system, name, source, given=True))
            if len(found) != 1 or found[0].format == "lance" or not found[0].url.endswith(name):
                folders += (f"{name}/",)  # `**` matches what lies inside as well.
    return files


def _strict(system: Any) -> Any:
    """A copy whose globs do not pass over a folder that they fail to list, which would leave a shorter corpus."""
    system = type(system)(*system.storage_args, **system.storage_options, skip_instance_cache=True)
    for name in ("walk", "_walk"):
        if hasattr(system, name):
            setattr(system, name, partial(getattr(system, name), on_error=_raise_unless_absent))
    return system


def _raise_unless_absent(error: OSError) -> None:
    if is_passing(error) and not str(error.filename).endswith("lost+found"):
        raise error


def _entry(system: Any, path: str, source: Source, *, given: bool = False) -> list[File]:
    """A file, or all that a folder holds. Links are followed."""
    local = isinstance(system, LocalFileSystem)
    url = path if local else system.unstrip_protocol(path)
    info = system.info(os.path.realpath(path) if local else path)
    if info["type"] != "directory":
        return [
            File(
                url,
                source.format or _format_of(path if source.legacy else split_query(path)[0]),
                info["size"] or 0,
                stamp_of(info),
            )
        ]
    names = sorted(name.rstrip("/").rpartition("/")[2] for name in system.ls(path, detail=False))
    if "_versions" in names:
        system = _strict(system)
        versions = sorted(map(stamp_of, system.find(f"{path}/_versions", detail=True).values()))
        return [File(url, "lance", system.du(path), digest(versions))]
    if "dataset_dict.json" in names:
        splits = [name for name in names if system.info(f"{path}/{name}")["type"] == "directory"]
        if (split := source.split or "train") not in splits:
            raise UserError(f"{url} has no split '{split}'. Set the source's split to one of: {', '.join(splits)}.")
        names = [split]
    elif "state.json" in names and "dataset_info.json" in names:  # Its other Arrow files are what `map` has cached.
        names = [name for name in names if re.fullmatch(r"data-\d+-of-\d+\.arrow", name)]
    elif given and source.split and source.format != "hub":
        raise UserError(f"{url} is not a save_to_disk folder with splits. Remove split, or set format: hub.")
    names = [name for name in names if not name.startswith(".") and not _COMPANION.fullmatch(name)]
    if source.format != "hub" and (paperwork := [name for name in names if _PAPERWORK.fullmatch(name)]):
        log.info(f"Left out of {url}, as not part of the data: {', '.join(paperwork)}")
        names = [name for name in names if name not in paperwork]
    return [file for name in names for file in _entry(system, f"{path}/{name}", source)]
