"""The order of samples: the source and the row of each. It is computed from the index, and never stored."""

import logging
import math
import struct
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from fractions import Fraction
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

log = logging.getLogger(__name__)

Weights = Mapping[str, float]

ORDER_VERSION = 2
"""Increment this whenever the same seed and tokens would give different samples. A run keeps the one it began with."""

LANES, LANE_TOKENS, _LEAST_DEPTH = 1024, 1 << 16, 8
"""A large source is read in this many places at a time, in each for about so many tokens, or at least so many rows."""
_LANE_RANKS = np.array([int(f"{lane:010b}"[::-1], 2) for lane in range(LANES)])
"""With their bits reversed, any consecutive lanes lie evenly over a batch."""
GOLDEN = (math.sqrt(5) - 1) / 2
"""However many of its multiples are taken, their fractions lie almost evenly."""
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
    groups = -(-size // (BLOCK_ROWS * GROUP_BLOCKS))
    group_rows = -(-size // (groups * BLOCK_ROWS)) * BLOCK_ROWS
    first = index - index % group_rows
    index = first + permute(index - first, min(group_rows, size - first), derive_key(seed, epoch, "rows", first))
    return index if groups == 1 else _in_shuffled_blocks(index, size, BLOCK_ROWS, seed, epoch)


def in_lanes(position: int, size: int, seed: int, depth: int) -> int:
    """As `shuffled`, but the samples go round `LANES` blocks of up to `depth` rows, and read each from its start.

    Whoever reads a lane thus needs adjacent rows, which a bucket serves in one request.
    """
    epoch, index = divmod(position, size)
    depth = size // (LANES * -(-size // (LANES * depth)))
    first = index - index % (LANES * depth)
    if first + LANES * depth <= size:
        row, lane = divmod(index - first, LANES)
        index = first + lane * depth + row
    else:
        index = first + permute(index - first, size - first, derive_key(seed, epoch, "rows", first))
    return _in_shuffled_blocks(index, size, depth, seed, epoch)


def _in_shuffled_blocks(index: int, size: int, rows: int, seed: int, epoch: int) -> int:
    block, row = divmod(index, rows)
    return (_block_start(block, size, rows, seed, epoch) + row) % size


@lru_cache(8 * LANES)
def _block_start(block: int, size: int, rows: int, seed: int, epoch: int) -> int:
    if block < size // rows:
        block = permute(block, size // rows, derive_key(seed, epoch, "blocks"))
    # The rotation moves the block boundaries, and the short last block, to a different position in each epoch.
    return block * rows + derive_key(seed, epoch, "turn")


def by_lane(first_lanes: Sequence[int], counts: Sequence[int]) -> np.ndarray:
    """Sort the samples that a step takes from each source. Each comes as the source's index and its own there."""
    sources, indices = np.repeat(range(len(counts)), counts), np.concatenate([np.arange(count) for count in counts])
    ranks = _LANE_RANKS[(np.take(first_lanes, sources) + indices) % LANES]
    return np.stack([sources, indices], 1)[ranks.argsort(kind="stable")]


class FirstPass(NamedTuple):
    portion: int
    start: int
    """The number of samples that the source gave before it."""
    rows: int


class Passes:
    """The order of one source. Each portion is read once, in turn, and only then does anything repeat.

    So the order does not depend on when the source has grown, unless it had begun to repeat by then.
    """

    def __init__(
        self, sizes: Mapping[int, int], begun: Sequence[Any], position: int, seed: int, version: int, seq_len: int
    ) -> None:
        """`sizes` has each portion's rows. Those that had not `begun` by `position` follow in that order."""
        self._seed, self._depth = seed, max(_LEAST_DEPTH, LANE_TOKENS // seq_len)
        self._least_in_lanes = LANES * max(_LEAST_DEPTH, self._depth // 16) if version > 1 else math.inf
        self.firsts = [FirstPass(*each) for each in begun]
        for portion in [each for each in sizes if sizes[each] and each not in {each[0] for each in begun}]:
            start = max(position, self.firsts[-1].start + self.firsts[-1].rows) if self.firsts else 0
            self.firsts.append(FirstPass(portion, start, sizes[portion]))
        self._totals = [0, *accumulate(each.rows for each in self.firsts)]

    def locate(self, position: int) -> tuple[int, int, int]:
        """The portion and the row at `position`, and the epoch."""
        latest, index, size = self._in_pass(position)
        seed = derive_key(self._seed, "portion", latest) if latest else self._seed
        row = in_lanes(index, size, seed, self._depth) if self._has_lanes(size) else shuffled(index, size, seed)
        if index < size:
            return self.firsts[latest].portion, row, 0
        among = bisect_right(self._totals, row) - 1
        return self.firsts[among].portion, row - self._totals[among], index // size

    def has_lanes(self, position: int) -> bool:
        return self._has_lanes(self._in_pass(position)[2])

    def lane(self, position: int) -> int:
        _, index, size = self._in_pass(position)
        return index % size % LANES

    def portions_in(self, start: int, stop: int) -> set[int]:
        """The portions that these positions may draw from."""
        found, ends = set[int](), [*(each.start for each in self.firsts[1:]), stop]
        for latest, (first, end) in enumerate(zip(self.firsts, ends, strict=True)):
            if max(start, first.start) < min(stop, end):
                repeats = min(stop, end) > first.start + first.rows
                found |= {each.portion for each in self.firsts[0 if repeats else latest : latest + 1]}
        return found

    def _has_lanes(self, size: int) -> bool:
        return size >= self._least_in_lanes

    def _in_pass(self, position: int) -> tuple[int, int, int]:
        """The latest first pass, a position in a sequence of epochs, and their size. The repeats count from 1."""
        latest = bisect_right(self.firsts, position, key=lambda each: each.start) - 1
        _, start, rows = self.firsts[latest]
        size = rows if position - start < rows else self._totals[latest + 1]
        return latest, position - start + size - rows, size


def share_seen_twice(epochs: Sequence[float]) -> float:
    """The expected share of a source that is read more than once by independent orders, each for some `epochs`."""
    never, once = 1.0, 0.0
    for count in epochs:
        unread, read_once = max(0, 1 - count), max(0, 1 - abs(1 - count))
        never, once = never * unread, once * unread + never * read_once
    return max(0.0, 1 - never - once)


@dataclass(frozen=True)
class Share:
    name: str
    identity: str
    weight: int
    consumed: int
    """The number of samples drawn from the source before the phase began."""


@dataclass(frozen=True)
class Phase:
    """A range of samples with one set of weights.

    The sources are split in half recursively, and the two halves alternate in proportion to their weights. Every
    block of `sum(weights)` samples therefore matches the weights exactly, and any shorter run matches them closely.
    """

    start: int
    shares: list[Share]

    @cached_property
    def _sums(self) -> list[int]:
        return [0, *accumulate(share.weight for share in self.shares)]

    def locate(self, sample: int) -> tuple[Share, int]:
        """The source of `sample`, and the number of samples drawn from that source before it."""
        count, low, high = sample - self.start, 0, len(self.shares)
        while high - low > 1:
            middle = (low + high) // 2
            left = self._left(count, low, middle, high)
            if self._left(count + 1, low, middle, high) > left:
                count, high = left, middle
            else:
                count, low = count - left, middle
        return self.shares[low], self.shares[low].consumed + count

    def consumed(self, position: int) -> list[int]:
        """The number of samples drawn from each source before `position`."""
        counts = self._divide(position - self.start, 0, len(self.shares))
        return [share.consumed + count for share, count in zip(self.shares, counts, strict=True)]

    def _divide(self, count: int, low: int, high: int) -> list[int]:
        if high - low == 1:
            return [count]
        middle = (low + high) // 2
        left = self._left(count, low, middle, high)
        return self._divide(left, low, middle) + self._divide(count - left, middle, high)

    def _left(self, count: int, low: int, middle: int, high: int) -> int:
        """How many of the first `count` samples of sources `low` to `high` come from those before `middle`."""
        part, total = self._sums[middle] - self._sums[low], self._sums[high] - self._sums[low]
        return (2 * count * part + total) // (2 * total)

    @property
    def key(self) -> set[tuple[str, str, int]]:
        return {(share.name, share.identity, share.weight) for share in self.shares}

    def __str__(self) -> str:
        return ", ".join(f"{share.name} {100 * share.weight / self._sums[-1]:.4g}%" for share in self.shares)


class Mixture:
    """A sequence of phases: those of `history` before `position`, and those that `stages` define from there on."""

    def __init__(
        self,
        identity: Mapping[str, str],
        stages: Sequence[tuple[int, Weights]],
        history: Sequence[Mapping[str, Any]] = (),
        position: int = 0,
    ) -> None:
        self._identity = identity
        past = [Phase(phase["start"], [Share(**share) for share in phase["shares"]]) for phase in history]
        position = position if past else 0
        self._phases = [phase for phase in past if phase.start < position]
        current = [weights for start, weights in stages if start <= position][-1]
        for start, weights in {position: current, **{start: w for start, w in stages if start > position}}.items():
            self._begin(start, weights)
        self._past, self._position = past, position

    def log_changes(self) -> None:
        """Say how the mixture differs from that of its history."""
        past, position = self._past, self._position
        if position and (old := _phase_at(past, position)).key != (new := _phase_at(self._phases, position)).key:
            log.info(f"The mixture changes at sample {position:,}, from {old} to {new}.")
            identities = {share.name: share.identity for phase in past for share in phase.shares}
            for share in new.shares:
                if identities.get(share.name, share.identity) != share.identity and not share.consumed:
                    log.info(f"Source {share.name} holds different data than before, and starts from its beginning.")

    @property
    def history(self) -> list[dict[str, Any]]:
        return [asdict(phase) for phase in self._phases]

    def locate(self, sample: int) -> tuple[Share, int]:
        return _phase_at(self._phases, sample).locate(sample)

    def consumed(self, position: int) -> dict[str, int]:
        """The samples drawn from each current source before `position`, including under an earlier name."""
        drawn: dict[tuple[str, str], int] = {}
        for index, phase in enumerate(self._phases):
            end = self._phases[index + 1].start if index + 1 < len(self._phases) else position
            if phase.start <= position:
                for share, count in zip(phase.shares, phase.consumed(min(end, position)), strict=True):
                    drawn.pop((share.name, share.identity), None)
                    drawn[share.name, share.identity] = count
        renamed = {data: count for (name, data), count in drawn.items() if self._identity.get(name) != data}
        return {name: drawn.get((name, data), renamed.get(data, 0)) for name, data in self._identity.items()}

    def _begin(self, start: int, weights: Weights) -> None:
        consumed, ratio = self.consumed(start), _integer_ratio(weights)
        phase = Phase(start, [Share(name, self._identity[name], ratio[name], consumed[name]) for name in ratio])
        if not self._phases or self._phases[-1].key != phase.key:
            self._phases.append(phase)


def _phase_at(phases: Sequence[Phase], sample: int) -> Phase:
    return phases[bisect_right(phases, sample, key=lambda phase: phase.start) - 1]


def _integer_ratio(weights: Weights) -> dict[str, int]:
    """The smallest integers in the ratio of the weights as written: 0.7 and 0.3 become 7 and 3."""
    exact = {name: Fraction(str(weight)) for name, weight in weights.items() if weight}
    unit = Fraction(
        math.gcd(*(weight.numerator for weight in exact.values())),
        math.lcm(*(weight.denominator for weight in exact.values())),
    )
    return {name: int(weight / unit) for name, weight in exact.items()}
