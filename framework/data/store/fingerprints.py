"""The checksum of an entire shard. Checkpoints identify their data by it, so its definition must never change."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import pairwise

import numpy as np
import xxhash

from framework.data.arrays import Array, chunks

SCANNED_TOKENS = 1 << 24
"""The checksum of a larger token file covers only evenly spaced samples of it."""
SAMPLES = 64
_SAMPLE_TOKENS = 4096
# Document hashes are the digits of one number in this base, so the total does not depend on the shard boundaries.
_BASE, _MODULUS = 0x9E3779B97F4A7C15, 2**127 - 1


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
