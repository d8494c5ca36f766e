"""The one checksum of a whole shard. It names the shard's tokens in checkpoints, and so can never change."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from framework.data.arrays import Array, chunks

SCANNED_TOKENS = 1 << 24
"""The checksum of a larger token file is that of evenly spread places."""
PLACES = 64
_PLACE_TOKENS = 4096
# Documents' hashes are the digits of one number in this base, so shards add up to the same sum however they are cut.
_BASE, _MODULUS = 0x9E3779B97F4A7C15, 2**127 - 1


class DocumentChecksum:
    def __init__(self) -> None:
        self._total, self._document = 0, xxhash.xxh3_64()

    def update(self, ids: NDArray[Any], targets: NDArray[np.bool_] | None, ends: NDArray[Any]) -> None:
        """`ends` are the places in `ids` at which a document is over."""
        hashed = ids if targets is None else (2 * ids.astype(np.int64) + targets).astype("<u4")
        start = 0
        for end in ends.tolist():
            self._document.update(hashed[start:end].data)
            self._total, start = (self._total * _BASE + self._document.intdigest()) % _MODULUS, end
            self._document.reset()
        self._document.update(hashed[start:].data)

    def __str__(self) -> str:
        return f"{self._total:x}"


def stored_checksum(tokens: Array, ends: Array, targets: Array | None) -> str:
    checksum = DocumentChecksum()
    for start, stop in chunks(tokens.length):
        first = ends.search(start)
        inside = ends.read(first, max(first, ends.search(stop))) - start
        checksum.update(tokens.read(start, stop), targets.read(start, stop) if targets else None, inside)
    return str(checksum)


def joined(checksums: Iterable[tuple[str, int]]) -> int:
    """The checksum of shards in a row, from each one's own and the number of digits in it."""
    total = 0
    for checksum, digits in checksums:
        total = (total * pow(_BASE, digits, _MODULUS) + int(checksum, 16)) % _MODULUS
    return total


def is_sampled(tokens: int) -> bool:
    return tokens > SCANNED_TOKENS


def sampled_checksum(
    tokens: Array, ends: Array | None, check: Callable[[NDArray[Any], int], None] = lambda ids, start: None
) -> str:
    """Of a token file. `ends` counts where the tokens do not show them, and `check` sees all that is read."""
    checksum = xxhash.xxh3_64()
    for start, stop in _places(tokens.length) if is_sampled(tokens.length) else chunks(tokens.length, 1 << 16):
        check(ids := tokens.read(start, stop), start)
        checksum.update(ids.astype("<u4").data)
    for span in chunks(ends.length) if ends else ():
        checksum.update(ends.read(*span).data)  # type: ignore[union-attr]
    return checksum.hexdigest()


def _places(tokens: int) -> Iterator[tuple[int, int]]:
    starts = ((tokens - _PLACE_TOKENS) * place // (PLACES - 1) for place in range(PLACES))
    return ((start, start + _PLACE_TOKENS) for start in starts)
