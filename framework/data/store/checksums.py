"""Per-block checksums of the store's arrays, so that every read is verified without a full scan at start-up."""

import logging
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from framework.data.arrays import Array, FileArray, chunks
from framework.system import files
from framework.system.errors import RunError
from framework.system.retry import cause_of, retry

log = logging.getLogger(__name__)

BLOCK_BYTES = 1 << 14
DAMAGED = "damaged"
"""A file with this name in one of the store's folders makes the next start rebuild that folder."""
_BLOCKS_AT_ONCE = 256
_PAGE_BLOCKS, _PAGES = 1024, 1024
"""The cached checksums cover 16 GB of data, which is far more than the shuffle reads from at a time."""
_HASH_ITEMS = 2
"""A file of checksums ends with a 64-bit hash of them all."""


class CorruptTokensError(RunError):
    """A part of the store, or a token file that it reads in place, has changed since it was prepared."""


def write_checksums(folder: Path, arrays: Mapping[str, Array]) -> None:
    """Write `NAME.sums` for each array."""
    for name, array in arrays.items():
        files.write_chunks(folder / f"{name}.sums", partial(_checksum_file, array))


class CheckedFolder:
    """The arrays in one folder of the store, verified as they are read.

    Release 1 wrote no block checksums. They are added when such a folder is first read, if `is_valid` confirms its
    content.
    """

    def __init__(self, folder: Path, arrays: Mapping[str, Array], is_valid: Callable[[], bool], url: str = "") -> None:
        self._folder, self._unchecked, self._is_valid, self._label = folder, arrays, is_valid, url or folder
        self._sums: Mapping[str, Array] | None = None
        self._lock = threading.Lock()
        self.arrays = {name: _CheckedArray(self, name, array) for name, array in arrays.items()}

    def content_hash(self, name: str) -> str:
        sums = self._checksums()[name]
        return sums.read(sums.length - _HASH_ITEMS, sums.length).tobytes().hex()

    def verify(self, *, repair: bool = False) -> None:
        """Verify every block. Only `repair` writes anything: missing checksums, or the `DAMAGED` marker."""
        if (stored := self._stored()) is None:
            if repair:
                self._checksums()
            elif not self._is_valid():
                raise self.damage("its checksum does not match", mark=False)
            return
        for name, array in self._unchecked.items():
            at = 0
            for sums in _checksums_of(array):
                if (wrong := np.flatnonzero(sums != stored[name].read(at, at + len(sums)))).size:
                    raise self.damage(f"block {at + int(wrong[0]):,} of its {name} differs", mark=repair)
                at += len(sums)

    def damage(self, cause: str, *, mark: bool = True) -> CorruptTokensError:
        if mark:
            with suppress(OSError):  # A read-only store cannot be marked, but the error is still reported.
                (self._folder / DAMAGED).touch()
        advice = "The next start" if mark else "`pretrain prepare`"
        return CorruptTokensError(
            f"{self._label} is damaged, or has changed since it was prepared: {cause}. {advice} prepares it again."
        )

    def expected(self, name: str, block: int) -> int:
        page, index = divmod(block, _PAGE_BLOCKS)
        return int(_page((self._sums or self._checksums())[name], page)[index])

    def _checksums(self) -> Mapping[str, Array]:
        with self._lock:
            self._sums = self._sums or self._stored() or self._add_checksums()
        return self._sums

    def _stored(self) -> dict[str, Array] | None:
        found: dict[str, Array] = {}
        for name, array in self._unchecked.items():
            path, length = self._folder / f"{name}.sums", -(-array.length // _block_items(array)) + _HASH_ITEMS
            if not files.exists(path) or retry(path.stat, f"read {path}").st_size != 4 * length:
                return None
            found[name] = FileArray(path, "<u4", length)
        return found

    def _add_checksums(self) -> Mapping[str, Array]:
        if not self._is_valid():
            raise self.damage("its checksum does not match")
        try:
            if os.access(self._folder, os.W_OK):
                write_checksums(self._folder, self._unchecked)
        except OSError as error:
            log.warning("Cannot write in %s: %s", self._folder, cause_of(error))
        if stored := self._stored():
            return stored
        advice = "Prepare it where it can be written."
        log.warning("%s has no checksums, so each start reads all of it. %s", self._label, advice)
        return {name: _InMemory(b"".join(_checksum_file(array))) for name, array in self._unchecked.items()}


class _CheckedArray(Array):
    def __init__(self, folder: CheckedFolder, name: str, array: Array) -> None:
        self._folder, self._name, self._array, self._block = folder, name, array, _block_items(array)
        self.length, self.dtype = array.length, array.dtype

    def read(self, start: int, stop: int) -> np.ndarray:
        if start == stop:
            return self._array.read(start, stop)
        size, first = self._block, start // self._block
        values = self._array.read(first * size, min(-(-stop // size) * size, self.length))
        for block, at in enumerate(range(0, len(values), size), first):
            if _checksum(values[at : at + size]) != self._folder.expected(self._name, block):
                raise self._folder.damage(f"block {block:,} of its {self._name} differs")
        return values[start - first * size : stop - first * size]


class _InMemory(Array):
    def __init__(self, content: bytes) -> None:
        self._values = np.frombuffer(content, "<u4")
        self.length, self.dtype = len(self._values), self._values.dtype

    def read(self, start: int, stop: int) -> np.ndarray:
        return self._values[start:stop]


@lru_cache(_PAGES)
def _page(sums: Array, page: int) -> np.ndarray:
    return sums.read(page * _PAGE_BLOCKS, min((page + 1) * _PAGE_BLOCKS, sums.length))


def _block_items(array: Array) -> int:
    return BLOCK_BYTES // array.dtype.itemsize


def _checksum(values: np.ndarray) -> int:
    return xxhash.xxh3_64_intdigest(values.data) & 0xFFFFFFFF


def _checksums_of(array: Array) -> Iterator[NDArray[np.uint32]]:
    size = _block_items(array)
    of_zeros = _checksum(np.zeros(size, array.dtype))
    for start, stop in chunks(array.length, size * _BLOCKS_AT_ONCE):
        if (stop - start) % size == 0 and array.is_hole(start, stop):
            yield np.full((stop - start) // size, of_zeros, "<u4")
        else:
            values = array.read(start, stop)
            yield np.array([_checksum(values[at : at + size]) for at in range(0, len(values), size)], "<u4")


def _checksum_file(array: Array) -> Iterator[bytes]:
    overall = xxhash.xxh3_64()
    for sums in _checksums_of(array):
        overall.update(sums.data)
        yield sums.tobytes()
    yield overall.digest()
