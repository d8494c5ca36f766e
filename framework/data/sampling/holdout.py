"""Split a source into training and validation data. The split does not depend on the seed."""

from collections.abc import Iterable, Iterator
from itertools import accumulate

from framework.data.arrays import overlaps
from framework.data.store.token_store import TokenStore

_STRIPES = 32
_TOLERANCE = 0.25

Range = tuple[int, int]


class Ranges:
    """Ranges of a store's tokens or documents, indexed as if they were concatenated."""

    def __init__(self, ranges: Iterable[Range]) -> None:
        self.ranges = [(start, stop) for start, stop in ranges if stop > start]
        self._starts = [0, *accumulate(stop - start for start, stop in self.ranges)]

    def __len__(self) -> int:
        return self._starts[-1]

    def resolve(self, start: int, stop: int) -> Iterator[Range]:
        """Map a range of the concatenation to ranges of the store."""
        for index, low, high in overlaps(self._starts, start, stop):
            yield self.ranges[index][0] + low, self.ranges[index][0] + high

    def complement(self, total: int) -> "Ranges":
        edges = [0, *(edge for span in self.ranges for edge in span), total]
        return Ranges(zip(edges[::2], edges[1::2], strict=True))


def held_out_documents(documents: int, fraction: float) -> Ranges:
    """Select at least one document, in evenly spread runs, so that a corpus sorted by topic is sampled throughout."""
    count = max(1, round(documents * fraction))
    stripes = min(_STRIPES, count)
    kept = [(documents - count) * (stripe + 1) // stripes for stripe in range(stripes)]
    return Ranges((gap + count * n // stripes, gap + count * (n + 1) // stripes) for n, gap in enumerate(kept))


def held_out_tokens(store: TokenStore, fraction: float) -> Ranges:
    """Select whole documents if they come close to the fraction, or else the tail of the tokens."""
    wanted = max(1, round(store.tokens * fraction))
    if store.documents > 1:
        runs = held_out_documents(store.documents, fraction).ranges
        selected = Ranges((store.document_start(first), store.document_start(last)) for first, last in runs)
        if abs(len(selected) - wanted) <= _TOLERANCE * wanted:
            return selected
    return Ranges([(store.tokens - wanted, store.tokens)])
