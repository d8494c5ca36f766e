"""Token stores of release 1, whose shards have neither checksums of their blocks nor the lines of their documents."""

import filecmp
import logging
import os
import tempfile
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, TypeVar

from framework.system.errors import Failure
from framework.system.retry import cause_of

log = logging.getLogger(__name__)
Lines = TypeVar("Lines")

_REREAD_BYTES = 2**31
"""Lines are sought in at most this much of each source."""


def add_checksums(folder: Path, label: str, write: Callable[[], None]) -> None:
    """Store the checksums of a folder whose content has been confirmed, if the folder can be written."""
    cause = "it is read-only"
    try:
        if os.access(folder, os.W_OK):
            write()
            return
    except OSError as error:
        cause = cause_of(error)
    advice = "Prepare it where it can be written."
    log.warning("%s has no checksums, and cannot get them: %s. Each start reads all of it. %s", label, cause, advice)


def counts_up_to(chunks: Iterable[Any], total: float | None) -> bool:
    """Confirm a shard's running count of words, which its overall checksum leaves out. The chunks overlap by one."""
    last = None
    for counts in chunks:
        if not (counts[1:] - counts[:-1] > -1e-3).all():
            return False
        last = counts[-1]
    return bool(last == total)


def is_reproduced(folder: Path, names: Sequence[str], write: Callable[[Path], object]) -> bool:
    """Confirm packed rows, which have no overall checksum: packing the documents again must give the same files."""
    with tempfile.TemporaryDirectory() as temp:
        write(Path(temp))
        return all(filecmp.cmp(folder / name, Path(temp, name), shallow=False) for name in names)


class LineFinder(Generic[Lines]):
    """Finds the lines of a source's documents by reading its files again.

    `list_parts` gives the part of the files that each shard was made from, or nothing if the files have changed.
    """

    def __init__(self, name: str, list_parts: Callable[[], Sequence[Any]], read: Callable[[Any], Lines]) -> None:
        self._name, self._list_parts, self._read, self._bytes_read = name, list_parts, read, 0

    def lines_of(self, shard: int) -> Lines | None:
        if not self._parts or (self._bytes_read and self._bytes_read + self._parts[shard].size > _REREAD_BYTES):
            return None
        self._bytes_read += self._parts[shard].size or _REREAD_BYTES // 8  # A hub dataset does not tell its sizes.
        return self._read(self._parts[shard])

    def only_file_of(self, shard: int) -> str | None:
        return self._parts[shard].files[0].url if self._parts and len(self._parts[shard].files) == 1 else None

    @cached_property
    def _parts(self) -> Sequence[Any]:
        try:
            if parts := self._list_parts():
                log.info("The store of %s has no line numbers, so its files are read again", self._name)
                return parts
            cause = "its files have changed"
        except Failure as error:
            cause = str(error)
        log.warning("The store of %s has no line numbers, and they cannot be found again: %s", self._name, cause)
        return []
