"""Cutting a store into rows, and laying rows out as a batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framework.data.arrays import join
from framework.data.batch import IGNORE, Batch
from framework.data.holdout import Selection
from framework.data.packing import Packing
from framework.data.store import Store


@dataclass(frozen=True)
class Passage:
    """Tokens that follow each other. All but the last are inputs, and all but the first may be targets."""

    ids: NDArray[Any]
    closes: NDArray[np.bool_] | None = None
    """Which tokens end a document, if any does."""
    targets: NDArray[np.bool_] | None = None
    """Which tokens are learnt, if not all are."""


@dataclass(frozen=True)
class Row:
    passages: Sequence[Passage]
    words: float


class Windows:
    """The tokens, cut every `seq_len` targets. An end token comes before the first, so that it is a target too."""

    def __init__(self, store: Store, tokens: Selection, seq_len: int) -> None:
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
        ids, closes = ([], []) if start else ([np.array([self.store.end_token])], [np.array([True])])
        for low, high in self.selection.resolve(max(start - 1, 0), stop):
            ids.append(self.store.read(low, high))
            closes.append(self.store.closes(low, ids[-1]))
        words = sum(self.store.words(low, high) for low, high in self.selection.resolve(start, stop))
        return Row([Passage(join(ids), join(closes))], words)


class WholeDocuments:
    """Rows that start at a document's start: one document, truncated if need be, or several that fit."""

    def __init__(self, store: Store, documents: Selection, seq_len: int, *, shared: bool) -> None:
        self.store, self.selection, self._seq_len = store, documents, seq_len
        self.packing = Packing(store, documents, seq_len, shared=shared)
        self.tokens_per_row = self.packing.tokens / self.packing.rows

    def __len__(self) -> int:
        return self.packing.rows

    @property
    def words(self) -> float:
        edges = [[int(self.store.bounds(edge, edge)[0]) for edge in run] for run in self.selection.ranges]
        return self.packing.kept * sum(self.store.words(start, stop) for start, stop in edges)

    def row(self, index: int) -> Row:
        passages, words = [], 0.0
        for document in self.packing.members(index):
            start, stop = self.store.bounds(document, document + 1).tolist()
            stop = min(stop, start + self._seq_len + 1)
            targets = self.store.targets(start, stop) if self.store.has_targets else None
            passages.append(Passage(self.store.read(start, stop), targets=targets))
            words += self.store.words(start, stop)
        return Row(passages, words)


RowLayout = Windows | WholeDocuments


def collate(rows: Sequence[Row], seq_len: int, pad: int, *, isolated: bool) -> Batch:
    shape = (len(rows), seq_len)
    inputs, labels = np.full(shape, pad, np.int64), np.full(shape, IGNORE, np.int64)
    opens = np.zeros((len(rows), seq_len + 1), bool)
    tokens = 0
    for index, row in enumerate(rows):
        at = 0
        for passage in row.passages:
            ids, end = passage.ids, at + max(len(passage.ids) - 1, 0)
            inputs[index, at:end], labels[index, at:end] = ids[:-1], ids[1:]
            if passage.targets is not None:
                labels[index, at:end][~passage.targets[1:]] = IGNORE
            if passage.closes is not None:
                opens[index, at + 1 : end + 1] = passage.closes[:-1]
            opens[index, end] = True  # The next passage starts here, or the padding, which is one segment.
            at = end
        tokens += at
    columns = np.broadcast_to(np.arange(seq_len, dtype=np.int64), shape)
    positions = columns - np.maximum.accumulate(columns * opens[:, :-1], axis=1) if isolated else columns.copy()
    return Batch(inputs, labels, positions, tokens, sum(row.words for row in rows))
