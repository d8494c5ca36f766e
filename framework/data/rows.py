"""From a token store to rows: the validation split, windows of packed text, whole documents, and collation."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from framework.data.arrays import Array, FileArray, chunks, join, overlaps
from framework.data.batch import IGNORE, Batch
from framework.data.checksums import CheckedFolder, write_checksums
from framework.data.encoder import digest
from framework.data.store_files import is_marked, read_json, write_folder, write_json
from framework.data.token_store import TokenStore
from framework.migration import formats
from framework.system import files
from framework.system.remote import Location

_STRIPES, _TOLERANCE = 32, 0.25
"""Held-out documents lie in this many runs, and may miss the wanted number of tokens by this share."""
_FILES = ("rows.json", "edges.bin", "members.bin")
_PACKING_VERSION = 1
_POOL = 8192
"""The number of adjacent examples that are packed together. This bounds the memory."""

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

    def between(self, low: float, high: float) -> "Ranges":
        """The part from one share of the whole to another."""
        return Ranges(self.resolve(round(low * len(self)), max(1, round(high * len(self)))) if len(self) else ())

    def complement(self, total: int) -> "Ranges":
        edges = [0, *(edge for span in self.ranges for edge in span), total]
        return Ranges(zip(edges[::2], edges[1::2], strict=True))


def held_out_documents(documents: int, fraction: float) -> Ranges:
    """Select at least one document, whatever the seed. Evenly spread runs sample all of a corpus sorted by topic."""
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
        self.store, self.selection, self.seq_len = store, tokens, seq_len
        self.tokens_per_row: float = seq_len

    def __len__(self) -> int:
        return -(-len(self.selection) // self.seq_len)

    @property
    def words(self) -> float:
        return sum(self.store.words(start, stop) for start, stop in self.selection.ranges)

    def row(self, index: int, shift: int = 0) -> Row:
        """With a `shift`, the rows are cut that many tokens later, and the last takes those that the first leaves."""
        start, stop = self._targets(index, 1, shift)
        ids, end_mask = ([], []) if start else ([np.array([self.store.end_token])], [np.array([True])])
        for low, high in self._resolve(max(start - 1, 0), stop):
            ids.append(self.store.read(low, high))
            end_mask.append(self.store.end_mask(low, ids[-1]))
        words = sum(self.store.words(low, high) for low, high in self._resolve(start, stop))
        return Row([Segment(join(ids), join(end_mask))], words)

    def rows(self, indices: Sequence[int], shift: int) -> list[Row]:
        """Rows that ascend, and lie close together."""
        start, stop = self._targets(indices[0], indices[-1] + 1 - indices[0], shift)
        for low, high in self._resolve(max(start - 1, 0), stop):
            self.store.read(low, high)  # This read is remembered, and serves each row's.
        return [self.row(index, shift) for index in indices]

    def document_starts(self, index: int, shift: int = 0) -> list[int]:
        """Where in the store each of the row's documents has its first token of the row."""
        (start, _), (segment,) = self._targets(index, 1, shift), self.row(index, shift).segments
        firsts = start + np.flatnonzero(segment.end_mask[:-1])  # type: ignore[index]
        return [next(self._resolve(at, at + 1))[0] for at in (max(start - 1, 0), *firsts.tolist())]

    def _targets(self, first: int, count: int, shift: int) -> Range:
        shift %= len(self.selection)
        return shift + first * self.seq_len, shift + min((first + count) * self.seq_len, len(self.selection))

    def _resolve(self, start: int, stop: int) -> Iterator[Range]:
        """A range that passes the end of the tokens goes on at their start."""
        total = len(self.selection)
        yield from self.selection.resolve(start, min(stop, total))
        if stop > total:
            yield from self.selection.resolve(max(start - total, 0), stop - total)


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


def best_fit(sizes: Sequence[int], capacity: int) -> list[list[int]]:
    """Pack the indices of `sizes` into rows by best-fit decreasing: largest first, into the fullest row with room."""
    rows: list[list[int]] = []
    free: list[tuple[int, int]] = []
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        at = bisect_left(free, (sizes[index], 0))
        room, row = free.pop(at) if at < len(free) else (capacity, len(rows))
        if row == len(rows):
            rows.append([])
        rows[row].append(index)
        insort(free, (room - sizes[index], row))
    return rows


class WholeDocuments:
    """Rows that begin with a document: one document, truncated if necessary, or with `shared` as many as fit.

    The assignment of documents to rows is computed once, and cached beside the token store.
    """

    def __init__(self, store: TokenStore, documents: Ranges, seq_len: int, *, shared: bool) -> None:
        self.store, self.selection, self.seq_len, self._shared = store, documents, seq_len, shared
        key = digest(_PACKING_VERSION, store.checksum, documents.ranges, seq_len, shared)
        self.folder = folder = store.root / "rows" / key
        # A scratch disk's cleanup job may delete the files and leave the folder.
        is_intact = all(files.exists(folder / name) for name in _FILES) and not is_marked(folder)
        if not (totals := read_json(folder / "rows.json") if is_intact else None):
            totals = write_folder(folder, self._write, "rows.json", replace=files.exists(folder))
        self._rows: int = totals["rows"]
        self.tokens_per_row: float = totals["tokens"] / self._rows
        self.truncated: int = totals["truncated"]
        self.kept: float = totals["kept"]
        """The fraction of the documents' tokens that remain after truncation."""
        is_valid = partial(formats.is_reproduced, folder, _FILES, self._write)
        self._index = CheckedFolder(folder, self._arrays(folder, self._rows), is_valid).arrays

    def __len__(self) -> int:
        return self._rows

    @property
    def words(self) -> float:
        return self.kept * sum(self.store.words(*map(self.store.document_start, run)) for run in self.selection.ranges)

    def row(self, index: int, shift: int = 0) -> Row:
        """These rows are the same in each epoch, whatever the `shift`."""
        segments, words = [], 0.0
        for document in self._documents(index):
            start, stop = self.store.bounds(document, document + 1).tolist()
            stop = min(stop, start + self.seq_len + 1)
            targets = self.store.targets(start, stop) if self.store.has_targets else None
            segments.append(Segment(self.store.read(start, stop), targets=targets))
            words += self.store.words(start, stop)
        return Row(segments, words)

    def rows(self, indices: Sequence[int], shift: int) -> list[Row]:
        return list(map(self.row, indices))

    def document_starts(self, index: int, shift: int = 0) -> list[int]:
        """Where in the store each of the row's documents has its first token."""
        return [self.store.document_start(document) for document in self._documents(index)]

    def _documents(self, index: int) -> list[int]:
        if self._shared:
            return self._index["members"].read(*self._index["edges"].read(index, index + 2).tolist()).tolist()
        return [first for first, _ in self.selection.resolve(index, index + 1)]

    def _pools(self) -> Iterator[tuple[NDArray[np.int64], NDArray[np.int64]]]:
        for start, stop in chunks(len(self.selection), _POOL):
            runs = list(self.selection.resolve(start, stop))
            lengths = [np.diff(self.store.bounds(first, last)) for first, last in runs]
            yield np.concatenate([np.arange(first, last) for first, last in runs]), np.concatenate(lengths)

    def _arrays(self, folder: Location, rows: int) -> dict[str, Array]:
        return {
            "edges": FileArray(folder / "edges.bin", "<i8", rows * self._shared + 1),
            "members": FileArray(folder / "members.bin", "<i8", len(self.selection) * self._shared),
        }

    def _write(self, folder: Path) -> dict[str, Any]:
        rows = placed = tokens = total = truncated = 0
        with open(folder / "edges.bin", "wb") as edges, open(folder / "members.bin", "wb") as members:
            edges.write(bytes(8))
            for numbers, lengths in self._pools():
                sizes = np.clip(lengths - 1, 0, self.seq_len)  # A document's last token is only a target.
                tokens, total = tokens + int(sizes.sum()), total + int(lengths.sum())
                truncated += int((lengths - 1 > sizes).sum())
                if self._shared:
                    packed = best_fit(sizes.tolist(), self.seq_len)
                    members.write(numbers[np.concatenate(packed)].astype("<i8").data)
                    edges.write((placed + np.cumsum([len(row) for row in packed])).astype("<i8").data)
                    rows += len(packed)
                placed += len(numbers)
        rows = rows if self._shared else placed
        totals = {"rows": rows, "tokens": tokens, "truncated": truncated, "kept": (tokens + placed) / total}
        write_json(folder / "rows.json", **totals)
        write_checksums(folder, self._arrays(folder, rows))
        return totals


RowLayout = Windows | WholeDocuments


class Address(NamedTuple):
    layout: RowLayout
    row: int
    shift: int
