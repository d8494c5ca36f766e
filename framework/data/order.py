"""Shuffles that are computed for one index at a time, and never stored."""

import math
import struct

from xxhash import xxh3_64_intdigest

ORDER_VERSION = 1
"""Goes up whenever the same seed and tokens would give other samples."""

BLOCK_ROWS = 128
GROUP_BLOCKS = 512
_ROUNDS = 8
_pack = struct.Struct("<QQ").pack


def derive(*parts: int | str) -> int:
    """A 64-bit key that depends on all of `parts`."""
    return xxh3_64_intdigest(" ".join(map(str, parts)).encode())


def permute(index: int, size: int, key: int) -> int:
    """Where `index` goes in the permutation of `range(size)` that `key` picks.

    A Feistel network permutes the smallest square that holds the range, and is applied until it lands inside.
    """
    side = math.isqrt(size - 1) + 1
    while True:
        left, right = divmod(index, side)
        for turn in range(_ROUNDS):
            left, right = right, (left + xxh3_64_intdigest(_pack(right, turn), key)) % side
        index = left * side + right
        if index < size:
            return index


def shuffled(position: int, size: int, seed: int) -> int:
    """The row at `position` in an endless run of epochs over `size` rows.

    Blocks of neighbouring rows are shuffled, then the rows within each group of blocks, so that for a while reads
    keep to a few places, which the file system can cache. A source that fits one group is shuffled in full.
    """
    epoch, index = divmod(position, size)
    blocks = size // BLOCK_ROWS
    groups = -(-size // (BLOCK_ROWS * GROUP_BLOCKS))
    group_rows = -(-size // (groups * BLOCK_ROWS)) * BLOCK_ROWS
    first = index - index % group_rows
    index = first + permute(index - first, min(group_rows, size - first), derive(seed, epoch, "rows", first))
    if groups == 1:
        return index
    block, row = divmod(index, BLOCK_ROWS)
    if block < blocks:
        block = permute(block, blocks, derive(seed, epoch, "blocks"))
    # The turn moves the blocks' edges, and the short block at the end, to another place in each epoch.
    return (block * BLOCK_ROWS + row + derive(seed, epoch, "turn")) % size
