"""The store's two kinds of checksum.

Each block of an array has one, so that every read is verified without a full scan at start-up. Each shard has one, by
which checkpoints identify their data, so its definition must never change.
"""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache, partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from framework.data.arrays import Array, FileArray, MemoryArray, MissingError, chunks, remembered
from framework.data.frames import Frames
from framework.data.store_files import mark_damaged, size_of
from framework.migration import formats
from framework.system import files
from framework.system.errors import RunError
from framework.system.remote import Location
from framework.system.retry import retry

BLOCK_BYTES = 1 << 14
_BLOCKS_AT_ONCE = 256
_PAGE_BLOCKS, _PAGES = 1024, 1024
"""The cached checksums cover 16 GB of data, which is far more than the shuffle reads from at a time."""
_HASH_ITEMS = 2
"""A file of checksums ends with a 64-bit hash of them all."""
SCANNED_TOKENS = 1 << 24
"""The checksum of a larger token file covers only evenly spaced samples of it."""
SAMPLES = 64
_SAMPLE_TOKENS = 4096
# Document hashes are the digits of one number in this base, so the total does not depend on the shard boundaries.
_BASE, _MODULUS = 0x9E3779B97F4A7C15, 2**127 - 1


class CorruptTokensError(RunError):
    """A part of the store, or a token file that it reads in place, has changed since it was prepared."""


def write_checksums(folder: Path, arrays: Mapping[str, Array]) -> None:
    """Write `NAME.sums` for each array."""
    for name, array in arrays.items():
        files.write_chunks(folder / f"{name}.sums", partial(_checksum_file, array))


class CheckedFolder:
    """The arrays in one folder of the store, verified as they are read.

    If the checksums of its blocks are missing, they are made anew, provided that `is_valid` confirms the content.
    `frames` is a file of tokens that has its checksums within it.
    """

    def __init__(
        self,
        folder: Location,
        arrays: Mapping[str, Array],
        is_valid: Callable[[], bool],
        url: str = "",
        frames: Frames | None = None,
    ) -> None:
        self._folder, self._unchecked, self._is_valid, self._url = folder, arrays, is_valid, url
        self.frames = frames
        self._sums: Mapping[str, Array] | None = None
        self._lock = threading.Lock()
        self.arrays: dict[str, Array] = {name: _CheckedArray(self, name, array) for name, array in arrays.items()}
        if frames:
            frames.damage, self.arrays["tokens"] = self.damage, frames

    def content_hash(self, name: str) -> str:
        sums = self._checksums()[name]
        return sums.read(sums.length - _HASH_ITEMS, sums.length).tobytes().hex()

    def verify(self, *, repair: bool = False) -> None:
        """Verify every block. Only `repair` writes anything: missing checksums, or the mark of damage."""
        if self.frames and (fault := self.frames.first_fault()):
            raise self.damage(fault, mark=repair)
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
            mark_damaged(self._folder)
        advice = "The next start" if mark else "`pretrain prepare`"
        label = self._url or self._folder
        return CorruptTokensError(
            f"{label} is damaged, or has changed since it was prepared: {cause}. {advice} prepares it again."
        )

    def read(self, name: str, start: int, stop: int) -> np.ndarray:
        """Unverified. No start looks for each object of a bucket, so one that is missing shows only here."""
        try:
            return self._unchecked[name].read(start, stop)
        except MissingError:
            if self._url and name == "tokens":
                raise
            raise self.damage(f"{name}.bin is missing or cut short") from None

    def expected(self, name: str, block: int) -> int:
        page, index = divmod(block, _PAGE_BLOCKS)
        return int(_page((self._sums or self._checksums())[name], page)[index])

    def _checksums(self) -> Mapping[str, Array]:
        with self._lock:
            self._sums = self._sums or retry(self._stored, f"read {self._folder}") or self._add_checksums()
        return self._sums

    def _stored(self) -> dict[str, Array] | None:
        found: dict[str, Array] = {}
        for name, array in self._unchecked.items():
            path, length = self._folder / f"{name}.sums", -(-array.length // _block_items(array)) + _HASH_ITEMS
            if size_of(path) != 4 * length:
                return None
            found[name] = FileArray(path, "<u4", length)
        return found

    def _add_checksums(self) -> Mapping[str, Array]:
        if not self._is_valid():
            raise self.damage("its checksum does not match")
        if isinstance(folder := self._folder, Path):
            formats.add_checksums(folder, self._url or str(folder), lambda: write_checksums(folder, self._unchecked))
        return self._stored() or {
            name: MemoryArray(np.frombuffer(b"".join(_checksum_file(array)), "<u4"))
            for name, array in self._unchecked.items()
        }


class _CheckedArray(Array):
    def __init__(self, folder: CheckedFolder, name: str, array: Array) -> None:
        self._folder, self._name, self._array, self._block = folder, name, array, _block_items(array)
        self.length, self.dtype = array.length, array.dtype

    def read(self, start: int, stop: int) -> np.ndarray:
        return remembered(self, start, stop, self._read) if start < stop else self._array.read(start, stop)

    def _read(self, start: int, stop: int) -> np.ndarray:
        size, first = self._block, start // self._block
        values = self._folder.read(self._name, first * size, min(-(-stop // size) * size, self.length))
        for block, at in enumerate(range(0, len(values), size), first):
            if _checksum(values[at : at + size]) != self._folder.expected(self._name, block):
                raise self._folder.damage(f"block {block:,} of its {self._name} differs")
        return values[start - first * size : stop - first * size]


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


def stored_checksum(arrays: Mapping[str, Array]) -> str:
    tokens, ends, targets = arrays["tokens"], arrays["ends"], arrays.get("targets")
    total, document = 0, xxhash.xxh3_64()
    for start, stop in chunks(tokens.length):
        ids, first = tokens.read(start, stop), ends.search(start)
        if targets:
            ids = (2 * ids.astype(np.int64) + targets.read(start, stop)).astype("<u4")
        edges = [0, *(ends.read(first, max(first, ends.search(stop))) - start).tolist()]
        for low, high in pairwise(edges):
            document.update(ids[low:high].data)
            total = (total * _BASE + document.intdigest()) % _MODULUS
            document.reset()
        document.update(ids[edges[-1] :].data)
    return f"{total:x}"


def combine_checksums(checksums: Iterable[tuple[str, int]]) -> int:
    """Combine the checksums of consecutive shards, each given with its number of digits."""
    total = 0
    for checksum, digits in checksums:
        total = (total * pow(_BASE, digits, _MODULUS) + int(checksum, 16)) % _MODULUS
    return total


def is_sampled(tokens: int) -> bool:
    return tokens > SCANNED_TOKENS


def sampled_checksum(
    tokens: Array, ends: Array | None, check: Callable[[np.ndarray, int], None] = lambda ids, start: None
) -> str:
    """Checksum a token file, and `ends` too if no end tokens mark them. `check` is called on all ids that are read."""
    checksum = xxhash.xxh3_64()
    for start, stop in _sample_ranges(tokens.length) if is_sampled(tokens.length) else chunks(tokens.length, 1 << 16):
        check(ids := tokens.read(start, stop), start)
        checksum.update(ids.astype("<u4").data)
    for span in chunks(ends.length) if ends else ():
        checksum.update(ends.read(*span).data)  # type: ignore[union-attr]
    return checksum.hexdigest()


def _sample_ranges(tokens: int) -> Iterator[tuple[int, int]]:
    starts = ((tokens - _SAMPLE_TOKENS) * n // (SAMPLES - 1) for n in range(SAMPLES))
    return ((start, start + _SAMPLE_TOKENS) for start in starts)
