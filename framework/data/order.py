"""Shuffles that are computed one index at a time, and never stored."""

import math
import struct
from collections.abc import Sequence

from xxhash import xxh3_64_intdigest

ORDER_VERSION = 1
"""Increment this whenever the same seed and tokens would give different samples."""

BLOCK_ROWS = 128
GROUP_BLOCKS = 512
_ROUNDS = 8
_pack = struct.Struct("<QQ").pack


def derive_key(*parts: int | str) -> int:
    """A 64-bit key that depends on all of `parts`."""
    return xxh3_64_intdigest(" ".join(map(str, parts)).encode())


def permute(index: int, size: int, key: int) -> int:
    """The position of `index` in the permutation of `range(size)` that `key` selects.

    A Feistel network permutes the smallest square that covers the range, and is repeated until the result is in range.
    """
    side = math.isqrt(size - 1) + 1
    while True:
        left, right = divmod(index, side)
        for round_index in range(_ROUNDS):
            left, right = right, (left + xxh3_64_intdigest(_pack(right, round_index), key)) % side
        index = left * side + right
        if index < size:
            return index


def shuffled(position: int, size: int, seed: int) -> int:
    """The row at `position` in an endless sequence of shuffled epochs over `size` rows.

    Blocks of adjacent rows are shuffled, and then the rows within each group of blocks. Consecutive reads thus stay in
    a few regions, which the file system can cache. A source that fits in one group is shuffled uniformly.
    """
    epoch, index = divmod(position, size)
    blocks = size // BLOCK_ROWS
    groups = -(-size // (BLOCK_ROWS * GROUP_BLOCKS))
    group_rows = -(-size // (groups * BLOCK_ROWS)) * BLOCK_ROWS
    first = index - index % group_rows
    index = first + permute(index - first, min(group_rows, size - first), derive_key(seed, epoch, "rows", first))
    if groups == 1:
        return index
    block, row = divmod(index, BLOCK_ROWS)
    if block < blocks:
        block = permute(block, blocks, derive_key(seed, epoch, "blocks"))
    # The rotation moves the block boundaries, and the short last block, to a different position in each epoch.
    return (block * BLOCK_ROWS + row + derive_key(seed, epoch, "turn")) % size


def share_seen_twice(epochs: Sequence[float]) -> float:
    """The expected share of a source that is read more than once by independent orders, each for some `epochs`."""
    never, once = 1.0, 0.0
    for count in epochs:
        unread, read_once = max(0, 1 - count), max(0, 1 - abs(1 - count))
        never, once = never * unread, once * unread + never * read_once
    return max(0.0, 1 - never - once)
