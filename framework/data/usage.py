"""The use of the caches: what each live job reads, when an entry was last used, and pruning what is old."""

import logging
import os
import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from framework.data.store_files import read_json
from framework.data.token_store import shard_folder
from framework.system import lease
from framework.system.errors import OutageError
from framework.system.files import entries, exists, remove, remove_folder
from framework.system.formatting import count
from framework.system.remote import Location
from framework.system.retry import cause_of

log = logging.getLogger(__name__)


_READERS = "readers"
_KEY = re.compile(r"[0-9a-f]{32}|\.[0-9a-f]{32}\..*\.tmp")
"""The names that we give. Any other file in the cache is the user's."""
_STORE, _UNLISTED = "token store", "unlisted shards"
_BUILDING_SECONDS = 24 * 3600
"""An array of `prepare` jobs writes the manifest last, so a younger shard that none lists may still be awaited."""


class Reader(NamedTuple):
    record: Path
    paths: frozenset[Path] | None
    """None stands for all of the cache, while the process has yet to find out what it needs."""
    last_beat: float
    is_alive: bool

    def reads(self, path: Path) -> bool:
        return self.is_alive if self.paths is None else path in self.paths


@contextmanager
def reading(root: Location, paths: Sequence[Any] | None = None) -> Iterator[None]:
    """Keep these entries of the cache at `root` from being pruned, or by default all of them. A bucket never is."""
    if not isinstance(root, Path):
        yield
        return
    names = None if paths is None else [str(path.relative_to(root)) for path in paths]
    with ExitStack() as stack:
        if not root.is_dir() or os.access(root, os.W_OK):
            try:
                stack.enter_context(lease.announce(root / _READERS, paths=names))
            except (OSError, OutageError) as error:
                log.warning("Cannot mark %s as in use, so do not prune it while this runs: %s", root, cause_of(error))
        elif paths:
            log.info("%s is read-only here, so `pretrain cache` cannot tell that this run reads it", root)
        stack.callback(note_use, paths or ())
        yield


def note_use(paths: Iterable[Location]) -> None:
    for path in (path for path in paths if isinstance(path, Path)):
        with suppress(OSError):  # It is another user's, or is not there.
            os.utime(path)


def readers_of(root: Path) -> list[Reader]:
    """The cache's readers. Killed ones are listed too, since their last heartbeat is the last use of what they read."""
    owners = {path: owner for path in entries(root / _READERS) if (owner := lease.owner_of(path))}
    return [
        Reader(
            path,
            None if owner["paths"] is None else frozenset(root / name for name in owner["paths"]),
            lease.last_beat(path),
            lease.has_heartbeat(path),
        )
        for path, owner in owners.items()
    ]


@dataclass(frozen=True)
class CacheEntry:
    kind: str
    name: str
    root: Path
    paths: tuple[Path, ...]
    """A store's manifest comes first. Several stores may share a shard."""
    bytes: int = 0
    last_use: float = 0
    is_in_use: bool = False

    def is_old(self, seconds: float) -> bool:
        least = max(seconds, _BUILDING_SECONDS) if self.kind == _UNLISTED else seconds
        return not self.is_in_use and time.time() - self.last_use >= least


def list_entries(tokens: Path, compiled: Path | None) -> list[CacheEntry]:
    """The entries of the token cache and of the compilation cache, the least recently used first."""
    found = [*_token_entries(tokens), *(_compiled_entries(compiled) if compiled else ())]
    readers = {root: readers_of(root) for root in {entry.root for entry in found}}
    sized = (replace(_with_use(each, readers[each.root]), bytes=sum(map(size_of, each.paths))) for each in found)
    return sorted(sized, key=lambda entry: entry.last_use)


def _compiled_entries(root: Path) -> Iterator[CacheEntry]:
    nodes = (path for path in entries(root) if re.fullmatch(r"node-\d+", path.name))
    return (CacheEntry("compiled code", path.name, root, (path,)) for path in nodes)


def _token_entries(root: Path) -> Iterator[CacheEntry]:
    listed: set[Path] = set()
    for path in entries(root / "sources"):
        if _KEY.fullmatch(path.stem) and path.suffix == ".json" and (manifest := read_json(path)):
            listed.update(shards := [shard_folder(root, shard["key"]) for shard in manifest["shards"]])
            tokens = sum(
                shard["tokens"] + (shard.get("held_out") or {}).get("tokens", 0) for shard in manifest["shards"]
            )
            yield CacheEntry(
                _STORE,
                f"{manifest['path']} ({count(tokens)} tokens, key {path.name[:6]})",
                root,
                (path, *shards, *filter(exists, [path.with_suffix(".txt")])),
            )
    for kind, folder, name in ((_UNLISTED, "shards", "changed or unfinished sources"), ("packed rows", "rows", "")):
        by_day = defaultdict(list)
        for path in entries(root / folder):
            if path not in listed and _KEY.fullmatch(path.name):
                by_day[_modified(path) // 86400].append(path)
        yield from (CacheEntry(kind, name, root, tuple(paths)) for paths in by_day.values())


def _with_use(entry: CacheEntry, readers: list[Reader]) -> CacheEntry:
    own = entry.paths[:1] if entry.kind == _STORE else entry.paths
    users = [reader for reader in readers if any(map(reader.reads, own))]
    times = [*(_modified(path) for path in own), *(reader.last_beat for reader in users)]
    return replace(entry, last_use=max(times), is_in_use=any(reader.is_alive for reader in users))


def prune(found: list[CacheEntry], seconds: float, say: Callable[[str], None]) -> int:
    """Remove the entries that are older than `seconds`, and return the bytes that this has freed."""
    holders, freed = Counter(path for entry in found for path in entry.paths), 0
    for entry in found:
        if not entry.is_old(seconds):
            continue
        readers = readers_of(entry.root)
        if not _with_use(entry, readers).is_old(seconds):
            say(f"A job has just begun to use the {entry.kind} {entry.name}, so that stays")
            continue
        holders.subtract(entry.paths)
        for path in entry.paths:
            if not (holders[path] or any(each.is_alive and each.reads(path) for each in readers)) and exists(path):
                freed += size_of(path)
                (remove_folder if path.is_dir() else remove)(path)
    for reader in (each for root in {entry.root for entry in found} for each in readers_of(root)):
        if not reader.is_alive and time.time() - reader.last_beat > max(seconds, _BUILDING_SECONDS):
            remove(reader.record)
    return freed


def size_of(path: Path) -> int:
    size = 0
    for each in (path, *path.rglob("*")):
        with suppress(FileNotFoundError):  # A job has removed it meanwhile.
            size += 0 if each.is_dir() else each.lstat().st_size
    return size


def _modified(path: Path) -> float:
    with suppress(FileNotFoundError):
        return path.stat().st_mtime
    return 0
