"""Dividing a source between training and validation. The seed plays no part."""

from collections.abc import Iterable, Iterator
from itertools import accumulate

from framework.data.arrays import overlaps
from framework.data.store import Store

_STRIPES = 32
_TOLERANCE = 0.25

Range = tuple[int, int]


class Selection:
    """Ranges of a store's tokens or documents, counted as if they lay end to end."""

    def __init__(self, ranges: Iterable[Range]) -> None:
        self.ranges = [(start, stop) for start, stop in ranges if stop > start]
        self._starts = [0, *accumulate(stop - start for start, stop in self.ranges)]

    def __len__(self) -> int:
        return self._starts[-1]

    def resolve(self, start: int, stop: int) -> Iterator[Range]:
        """The store's ranges behind a range of the selection."""
        for index, low, high in overlaps(self._starts, start, stop):
            yield self.ranges[index][0] + low, self.ranges[index][0] + high

    def rest(self, total: int) -> "Selection":
        edges = [0, *(edge for span in self.ranges for edge in span), total]
        return Selection(zip(edges[::2], edges[1::2], strict=True))


def held_out_documents(documents: int, fraction: float) -> Selection:
    """At least one document, in runs that are spread evenly, so that a corpus sorted by topic is sampled in all."""
    held = max(1, round(documents * fraction))
    stripes = min(_STRIPES, held)
    kept = [(documents - held) * (stripe + 1) // stripes for stripe in range(stripes)]
    return Selection(
        (before + held * at // stripes, before + held * (at + 1) // stripes) for at, before in enumerate(kept)
    )


def held_out_tokens(store: Store, fraction: float) -> Selection:
    """Whole documents if they come near the fraction, and else the tail."""
    wanted = max(1, round(store.tokens * fraction))
    if store.documents > 1:
        runs = held_out_documents(store.documents, fraction).ranges
        whole = Selection(
            (int(store.bounds(first, first)[0]), int(store.bounds(last, last)[0])) for first, last in runs
        )
        if abs(len(whole) - wanted) <= _TOLERANCE * wanted:
            return whole
    return Selection([(store.tokens - wanted, store.tokens)])
