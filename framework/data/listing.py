"""List the files that a source's path names, and decide the format and the compression of each.

Unless the source sets `format`, a file's suffix decides, and any other suffix means plain text. The content only tells
apart the formats that share a suffix: JSON and JSON Lines, the kinds of `.bin`, and Lance's text and tokens.
"""

import logging
import os
import re
import sysconfig
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple, Self
from urllib.parse import unquote

import fsspec
from fsspec.implementations.local import LocalFileSystem

from framework.config.data import Source
from framework.data.encoder import digest
from framework.data.stock import File
from framework.system import hub
from framework.system.errors import OutageError, UserError, first_line
from framework.system.files import exists
from framework.system.redaction import is_redacted, split_query
from framework.system.retry import is_transient, retry
from framework.system.threads import in_background, mapped_ahead

log = logging.getLogger(__name__)


STDLIB = "stdlib://"
_MEMBER_BYTES = 64 << 20
"""The size that a hub dataset's files are taken to have, if they cannot be listed."""

_BUCKETS = {"s3", "gs", "abfs", "hf"}
_FEW_FOLDERS, _LISTINGS = 256, 16
_listed_ahead: dict[Source, Future[list[File]]] = {}
_OTHER_SUFFIXES = (".txt", ".train", ".lance", ".idx")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_NOT_LIBRARY = re.compile(r"(site|dist)-packages|tests?|idle_test|__pycache__|config-.*")
_SIDECAR = re.compile(r".*\.(idx|ds\.index|ds\.metadata|ds\.loss)|meta\.pkl")
_NOT_DATA = re.compile(r"(?i)(readme|licen[cs]e)(\.(md|txt|rst))?|dataset_infos?\.json|_SUCCESS|thumbs\.db")


class Format(NamedTuple):
    suffixes: tuple[str, ...]
    keys: set[str]

    @property
    def holds_tokens(self) -> bool:
        return "end_token" in self.keys

    @property
    def has_text_columns(self) -> bool:
        return self.keys >= _TABLE


_COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd-long", ".zstd": "zstd-long", ".bz2": "bz2", ".xz": "xz"}
"""By suffix, as fsspec names them."""
_TEXT = {"special_tokens", "on_error"}
_TABLE = {*_TEXT, "column", "filters"}

FORMATS = {
    "text": Format((), {*_TEXT, "encoding", "document"}),
    "jsonl": Format((".jsonl", ".ndjson"), {*_TABLE, "encoding"}),
    "json": Format((".json",), {*_TABLE, "encoding"}),
    "csv": Format((".csv",), {*_TABLE, "encoding", "delimiter", "quoted"}),
    "tsv": Format((".tsv",), {*_TABLE, "encoding", "delimiter", "quoted"}),
    "parquet": Format((".parquet", ".pq"), _TABLE),
    "arrow": Format((".arrow", ".feather"), {*_TABLE, "split"}),
    "lance": Format((), _TABLE),
    "hub": Format((), {*_TABLE, "config", "revision", "split"}),
    "bin": Format((".bin",), {"end_token", "dtype"}),
    "nanogpt": Format((".npy",), {"end_token", "dtype"}),
    "megatron": Format((), {"end_token"}),
    "llmc": Format((), {"end_token"}),
    "datatrove": Format((".ds",), {"end_token"}),
    "lance tokens": Format((), {"end_token", "column"}),
}


def compression_of(url: str) -> str | None:
    return _COMPRESSIONS.get(os.path.splitext(split_query(url)[0].lower())[1])


def format_by_suffix(url: str) -> str:
    stem, suffix = os.path.splitext(split_query(url)[0].lower())
    suffix = os.path.splitext(stem)[1] if suffix in _COMPRESSIONS else suffix
    return next((name for name, known in FORMATS.items() if suffix in known.suffixes), "text")


class UnreachableError(UserError):
    """The source cannot be listed now, although its tokens may be in the cache."""


def absolute(path: str) -> str:
    """The path in a form that does not depend on the working directory."""
    if path.startswith(STDLIB):
        return f"{STDLIB}{sysconfig.get_path('stdlib')}/{path.removeprefix(STDLIB)}"
    return path if "://" in path else os.path.abspath(os.path.expanduser(path))


def is_hub(source: Source) -> bool:
    """Whether the `datasets` library reads the source. `owner/name` means the hub unless `owner` is a local folder."""
    if source.format or "://" in source.path or exists(Path(absolute(source.path))):
        return source.format == "hub"
    if source.config or source.split or source.revision:
        return True
    is_file = format_by_suffix(source.path) != "text" or source.path.lower().endswith(_OTHER_SUFFIXES)
    return bool(_HUB_NAME.fullmatch(source.path)) and not is_file and not exists(Path(source.path).parent)


def is_remote(source: Source) -> bool:
    if is_hub(source):
        return not exists(Path(absolute(source.path)))
    return "://" in source.path and not source.path.startswith((STDLIB, "file://"))


@contextmanager
def listing_ahead(sources: Iterable[Source]) -> Iterator[None]:
    """List the sources that lie in buckets while the libraries are imported. In this context those listings stand."""
    for source in sources:
        if (protocol := source.path.partition("://")[0]) in _BUCKETS and not is_redacted(source.path):
            with suppress(ImportError):  # Two threads that import the same library can each get half of it.
                fsspec.get_filesystem_class(protocol)
                _listed_ahead[source] = in_background(partial(_find, source))
    try:
        yield
    finally:
        _listed_ahead.clear()


def list_files(source: Source) -> list[File]:
    """The source's files, sorted by name."""
    if is_redacted(source.path):
        raise UnreachableError(f"The query of {source.path} was not stored. Give the whole URL again, as an override.")
    if (ahead := _listed_ahead.get(source)) and not ahead.exception() and ahead.result():
        return ahead.result()
    find = _standard_library if source.path.startswith(STDLIB) else _find
    try:
        files = find(source)
    except (OSError, ImportError, ValueError) as error:
        if is_transient(error):
            raise
        raise UserError(f"Cannot list {source.path}: {first_line(error)}") from None
    if not files:
        where = "" if "://" in source.path or os.path.isabs(source.path) else f" in {os.getcwd()}"
        raise UserError(f"{source.path}: no such file, or no data there{where}. Check the source's path.")
    return files


def file_at(url: str) -> dict[str, Any] | None:
    return _info(*fsspec.url_to_fs(url))


def _info(system: Any, path: str) -> dict[str, Any] | None:
    """Return None only if the file is missing. fsspec's `exists`, and `info` over HTTP, say so after any error."""
    try:
        return system.info(path)
    except OSError as error:
        if is_transient(error):
            raise
        return None


def file_stamp(info: dict[str, Any]) -> str:
    """Hash a file's fsspec `info`. Each file system reports the version under different keys."""
    keys = ("size", "mtime", "ETag", "etag", "md5Hash", "LastModified", "last_modified", "blob_id", "url")
    if unquote(info.get("url", "")) not in ("", unquote(info.get("name", ""))):
        info = info | {"url": (info["name"], info.get("Last-Modified"))}  # A redirect's signature may change.
    values = [str(info[key]) for key in keys if key in info]
    return digest(values if len(values) > 1 else [*values, str(info.get("created"))])


def _standard_library(source: Source) -> list[File]:
    root = Path(sysconfig.get_path("stdlib"))
    files = []
    for folder, subfolders, names in os.walk(root, onerror=_raise_if_transient):
        subfolders[:] = [name for name in subfolders if not _NOT_LIBRARY.fullmatch(name)]
        for path in (Path(folder, name) for name in names):
            if path.relative_to(root).match(source.path.removeprefix(STDLIB)) and path.is_file():
                status = path.stat()
                files.append(File(str(path), "text", status.st_size, str(status.st_mtime_ns)))
    return sorted(files, key=lambda file: file.url)


def _find(source: Source) -> list[File]:
    system, path = fsspec.url_to_fs(absolute(source.path))
    path = path.removesuffix(".idx") + ".bin" if path.endswith(".idx") else path
    # Megatron names a pair of files by the prefix that they share.
    named = next((name for name in (path, f"{path}.bin") if _info(system, name)), None)
    if named:
        return _files_at(_Listed.of(system, named), named, source, top_level=True)
    if not (wildcard := re.search(r"/[^/]*[*?[]", path)):
        return []
    files: list[File] = []
    folders: tuple[str, ...] = ()
    matches = _with_strict_globs(system).glob(path, detail=True)
    for name in sorted(matches):
        hidden = "/." in name[wildcard.start() :] and "/." not in path[wildcard.start() :]
        if not hidden and not _SIDECAR.fullmatch(name.rpartition("/")[2]) and not name.startswith(folders):
            files += (found := _files_at(_Listed.of(system, name, matches[name]), name, source, top_level=True))
            if len(found) != 1 or found[0].format == "lance" or not found[0].url.endswith(name):
                folders += (f"{name}/",)  # `**` also matches the folder's contents, which are already listed.
    return files


def _with_strict_globs(system: Any) -> Any:
    """Copy a file system so that its globs raise when listing a folder fails. By default they omit its files.

    Passing `on_error` to a glob is not enough, since fsspec drops it below the first folder.
    """
    system = type(system)(*system.storage_args, **system.storage_options, skip_instance_cache=True)
    for name in ("walk", "_walk"):
        if hasattr(system, name):
            setattr(system, name, partial(getattr(system, name), on_error=_raise_if_transient))
    return system


def _raise_if_transient(error: OSError) -> None:
    if is_transient(error) and not str(error.filename).endswith("lost+found"):
        raise error


@dataclass(frozen=True)
class _Listed:
    """The entries at and below a path. A bucket gives them all in one listing, where each `info` is a request."""

    system: Any
    infos: dict[str, dict[str, Any]]
    names: dict[str, list[str]]

    @classmethod
    def of(cls, system: Any, path: str, info: dict[str, Any] | None = None) -> Self:
        if not is_bucket(system):
            return cls(system, {}, {})
        infos, names = {path: info or system.info(path)}, defaultdict(list)
        if infos[path]["type"] == "directory":
            infos |= _below(_with_strict_globs(system), path)
        for folder, _, name in (each.rpartition("/") for each in infos if each != path and not each.endswith("/")):
            names[folder].append(name)
        return cls(system, infos, names)

    def info(self, path: str) -> dict[str, Any]:
        is_local = isinstance(self.system, LocalFileSystem)
        return self.infos.get(path) or self.system.info(os.path.realpath(path) if is_local else path)

    def names_in(self, path: str) -> list[str]:
        if path in self.names:
            return sorted(self.names[path])
        return sorted(name.rstrip("/").rpartition("/")[2] for name in self.system.ls(path, detail=False))


def _below(system: Any, path: str) -> dict[str, dict[str, Any]]:
    """All entries below a bucket's folder. A listing comes one page after another, so a few folders each get one."""
    find = partial(system.find, withdirs=True, detail=True)
    infos = {info["name"]: info for info in system.ls(path, detail=True)}
    folders = [name for name, info in infos.items() if info["type"] == "directory" and name.rstrip("/") != path]
    for found in mapped_ahead(find, folders, _LISTINGS) if len(folders) <= _FEW_FOLDERS else [find(path)]:
        infos |= found
    return infos


def is_bucket(system: Any) -> bool:
    """Whether the file system's listings say as much of each file as `info` does."""
    protocols = [system.protocol] if isinstance(system.protocol, str) else system.protocol
    return not _BUCKETS.isdisjoint(protocols)


def _files_at(listed: _Listed, path: str, source: Source, *, top_level: bool = False) -> list[File]:
    """The file at `path`, or all data files under that folder. Symbolic links are followed."""
    system, info = listed.system, listed.info(path)
    url = path if isinstance(system, LocalFileSystem) else system.unstrip_protocol(path)
    if info["type"] != "directory":
        return [File(url, source.format or format_by_suffix(path), info["size"] or 0, file_stamp(info))]
    names = listed.names_in(path)
    if "_versions" in names:
        system = _with_strict_globs(system)
        versions = sorted(map(file_stamp, system.find(f"{path}/_versions", detail=True).values()))
        return [File(url, "lance", system.du(path), digest(versions))]
    if "dataset_dict.json" in names:
        splits = [name for name in names if listed.info(f"{path}/{name}")["type"] == "directory"]
        if (split := source.split or "train") not in splits:
            raise UserError(f"{url} has no split '{split}'. Set the source's split to one of: {', '.join(splits)}.")
        names = [split]
    elif "state.json" in names and "dataset_info.json" in names:  # Any other Arrow files are caches of `map`.
        names = [name for name in names if re.fullmatch(r"data-\d+-of-\d+\.arrow", name)]
    elif top_level and source.split and source.format != "hub":
        raise UserError(f"{url} is not a save_to_disk folder with splits. Remove split, or set format: hub.")
    names = [name for name in names if not name.startswith(".") and not _SIDECAR.fullmatch(name)]
    if source.format != "hub" and (ignored := [name for name in names if _NOT_DATA.fullmatch(name)]):
        log.info(f"Left out of {url}, as not part of the data: {', '.join(ignored)}")
        names = [name for name in names if name not in ignored]
    return [file for name in names for file in _files_at(listed, f"{path}/{name}", source)]


def locate_dataset(source: Source) -> File:
    """The dataset as one `File`, whose stamp is its commit."""
    if not is_remote(source):
        stamps = [(file.url, file.stamp) for file in list_files(source)]
        return File(absolute(source.path), "hub", 0, digest(stamps))
    key = hub.dataset_key(source.path, source.revision)
    commit = hub.pins().get(key) or _latest_commit(source)
    hub.pin({key: commit})
    return File(source.path, "hub", 0, commit)


def pin_dataset(source: Source, *, as_prepared: bool) -> None:
    """Pin the commit of a hub dataset that has no pin yet. Hub errors are left for `prepare` to report."""
    key = hub.dataset_key(source.path, source.revision)
    if is_hub(source) and is_remote(source) and key not in hub.pins():
        hub.pin({key: hub.AS_PREPARED})
        if not as_prepared:
            with suppress(UnreachableError, OutageError):
                locate_dataset(source)


def _latest_commit(source: Source) -> str:
    from huggingface_hub import HfApi
    from huggingface_hub.utils import httpx

    query = partial(HfApi().dataset_info, source.path, revision=source.revision, timeout=30)
    try:
        return str(retry(query, f"reach the hub for {source.path}, which is no file or folder here").sha)
    except (OSError, ValueError, httpx.HTTPError) as error:
        raise UnreachableError(
            f"{source.path}: no such file or folder, and no such dataset could be reached on the hub. Check the path; "
            f"for a gated dataset, accept its terms and run `hf auth login`. ({first_line(error)})"
        ) from None


def members_of(files: list[File], source: Source, *, sized: bool) -> list[File]:
    """The files, with a hub dataset's own in its place. If those are `sized`, Parquet is read directly, by ranges."""
    if not files or (dataset := files[0]).format != "hub":
        return files
    if sized:
        builder = _load(dataset, source, "load_dataset_builder")
        urls = [str(url) for url in (builder.config.data_files or {}).get(source.split or "train", ())]
        folder = "/".join(os.path.commonprefix([url.split("/")[:-1] for url in urls]))  # noqa: RUF071 - It compares lists.
        listed = list_files(Source(path=folder, format="hub")) if folder else []
        found = {unquote(file.url).removeprefix(unquote(folder)): file for file in listed}
        files = [file for url in urls if (file := found.get(unquote(url).removeprefix(unquote(folder))))]
        if builder.name == "parquet" and not builder.config.filters and len(files) == len(urls) > 0:
            return [replace(file, format="parquet") for file in files]
    count = open_stream(dataset, source).num_shards
    sizes = (
        [0] * count if not sized else [file.size for file in files] if len(files) == count else [_MEMBER_BYTES] * count
    )
    return [replace(dataset, size=size, member=(index, count)) for index, size in enumerate(sizes)]


def open_stream(file: File, source: Source) -> Any:
    dataset = File(file.url, file.format, 0, file.stamp)
    return _load(dataset, source, "load_dataset", split=source.split or "train", streaming=True)


@lru_cache(8)  # Listing a large dataset's files takes minutes, and this is called once for each file.
def _load(dataset: File, source: Source, function: str, **options: Any) -> Any:
    import datasets

    # Read at the stamped commit, so that a push cannot change the data in the middle of a preparation.
    revision = None if os.path.isabs(dataset.url) else dataset.stamp
    load = partial(getattr(datasets, function), dataset.url, source.config, revision=revision, **options)
    try:
        return retry(load, f"load {source.path}")
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        raise UserError(f"Cannot load the dataset {source.path}: {' '.join(str(error).split())}") from None
