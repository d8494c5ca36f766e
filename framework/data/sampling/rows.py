"""Cut a token store into windows, and collate rows into a batch."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from framework.data.arrays import join
from framework.data.batch import IGNORE, Batch
from framework.data.sampling.holdout import Ranges
from framework.data.store.token_store import TokenStore


@dataclass(frozen=True)
class Segment:
    """Consecutive tokens. All but the last are inputs, and all but the first may be targets."""

    ids: np.ndarray
    end_mask: NDArray[np.bool_] | None = None
    """A mask of the tokens that end a document. None if no token does."""
    targets: NDArray[np.bool_] | None = None
    """A mask of the tokens that count in the loss. None if all do."""


@dataclass(frozen=True)
class Row:
    segments: Sequence[Segment]
    words: float


class Windows:
    """Rows of `seq_len` consecutive targets. An end token is prepended, so that the first token is a target too."""

    def __init__(self, store: TokenStore, tokens: Ranges, seq_len: int) -> None:
        self.store, self.selection, self._seq_len = store, tokens, seq_len
        self.tokens_per_row: float = seq_len

    def __len__(self) -> int:
        return -(-len(self.selection) // self._seq_len)

    @property
    def words(self) -> float:
        return sum(self.store.words(start, stop) for start, stop in self.selection.ranges)

    def row(self, index: int) -> Row:
        start = index * self._seq_len
        stop = min(start + self._seq_len, len(self.selection))
        ids, end_mask = ([], []) if start else ([np.array([self.store.end_token])], [np.array([True])])
        for low, high in self.selection.resolve(max(start - 1, 0), stop):
            ids.append(self.store.read(low, high))
            end_mask.append(self.store.end_mask(low, ids[-1]))
        words = sum(self.store.words(low, high) for low, high in self.selection.resolve(start, stop))
        return Row([Segment(join(ids), join(end_mask))], words)

    def document_starts(self, index: int) -> list[int]:
        """Where in the store each of the row's documents has its first token of the row."""
        start, (segment,) = index * self._seq_len, self.row(index).segments
        firsts = start + np.flatnonzero(segment.end_mask[:-1])  # type: ignore[index]
        return [next(self.selection.resolve(at, at + 1))[0] for at in (max(start - 1, 0), *firsts.tolist())]


def documents_by_column(row: Row) -> NDArray[np.int64]:
    """For each of a row's targets, the place of its document among those of the row."""
    if len(row.segments) == 1 and (ends := row.segments[0].end_mask) is not None:
        return np.cumsum(ends[:-1])
    return np.repeat(np.arange(len(row.segments)), [max(len(segment.ids) - 1, 0) for segment in row.segments])


def collate(rows: Sequence[Row], seq_len: int, pad: int, *, isolated: bool) -> Batch:
    shape = (len(rows), seq_len)
    inputs, labels = np.full(shape, pad, np.int64), np.full(shape, IGNORE, np.int64)
    starts = np.zeros((len(rows), seq_len + 1), bool)
    tokens = 0
    for index, row in enumerate(rows):
        at = 0
        for segment in row.segments:
            ids, end = segment.ids, at + max(len(segment.ids) - 1, 0)
            inputs[index, at:end], labels[index, at:end] = ids[:-1], ids[1:]
            if segment.targets is not None:
                labels[index, at:end][~segment.targets[1:]] = IGNORE
            if segment.end_mask is not None:
                starts[index, at + 1 : end + 1] = segment.end_mask[:-1]
            starts[index, end] = True  # The next segment starts here. The padding counts as one segment.
            at = end
        tokens += at
    columns = np.broadcast_to(np.arange(seq_len, dtype=np.int64), shape)
    positions = columns - np.maximum.accumulate(columns * starts[:, :-1], axis=1) if isolated else columns.copy()
    return Batch(inputs, labels, positions, tokens, sum(row.words for row in rows))
