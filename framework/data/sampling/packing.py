"""Assign whole documents to rows. The assignment is computed once, and cached beside the token store."""

import filecmp
import tempfile
from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framework.data.arrays import Array, FileArray, chunks
from framework.data.encoder import digest
from framework.data.order import ORDER_VERSION
from framework.data.sampling.holdout import Ranges
from framework.data.sampling.rows import Row, Segment
from framework.data.store.checksums import DAMAGED, CheckedFolder, write_checksums
from framework.data.store.token_store import TokenStore, read_json, write_json
from framework.system import files
from framework.system.retry import retry

_FILES = ("rows.json", "edges.bin", "members.bin")
_POOL = 8192
"""The number of adjacent examples that are packed together. This bounds the memory."""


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
    """Rows that begin with a document: one document, truncated if necessary, or with `shared` as many as fit."""

    def __init__(self, store: TokenStore, documents: Ranges, seq_len: int, *, shared: bool) -> None:
        self.store, self.selection, self._seq_len, self._shared = store, documents, seq_len, shared
        key = digest(ORDER_VERSION, store.checksum, documents.ranges, seq_len, shared)
        self.folder = folder = store.root / "rows" / key
        # A scratch disk's cleanup job may delete the files and leave the folder.
        is_intact = all(files.exists(folder / name) for name in _FILES) and not files.exists(folder / DAMAGED)
        if not (totals := read_json(folder / "rows.json") if is_intact else None):
            totals = files.write_folder(folder, self._write, replace=files.exists(folder))
        self._rows: int = totals["rows"]
        self.tokens_per_row: float = totals["tokens"] / self._rows
        self.truncated: int = totals["truncated"]
        self.kept: float = totals["kept"]
        """The fraction of the documents' tokens that remain after truncation."""
        self._index = CheckedFolder(folder, self._arrays(folder, self._rows), lambda: self._is_valid(folder)).arrays

    def __len__(self) -> int:
        return self._rows

    @property
    def words(self) -> float:
        return self.kept * sum(self.store.words(*map(self.store.document_start, run)) for run in self.selection.ranges)

    def row(self, index: int) -> Row:
        segments, words = [], 0.0
        for document in self._documents(index):
            start, stop = self.store.bounds(document, document + 1).tolist()
            stop = min(stop, start + self._seq_len + 1)
            targets = self.store.targets(start, stop) if self.store.has_targets else None
            segments.append(Segment(self.store.read(start, stop), targets=targets))
            words += self.store.words(start, stop)
        return Row(segments, words)

    def document_starts(self, index: int) -> list[int]:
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

    def _arrays(self, folder: Path, rows: int) -> dict[str, Array]:
        return {
            "edges": FileArray(folder / "edges.bin", "<i8", rows * self._shared + 1),
            "members": FileArray(folder / "members.bin", "<i8", len(self.selection) * self._shared),
        }

    def _is_valid(self, folder: Path) -> bool:
        """Whether packing the documents again gives the same files."""
        with tempfile.TemporaryDirectory() as temp:
            self._write(Path(temp))
            pairs = [(folder / name, Path(temp, name)) for name in _FILES]
            return retry(lambda: all(filecmp.cmp(*pair, shallow=False) for pair in pairs), f"read {folder}")

    def _write(self, folder: Path) -> dict[str, Any]:
        rows = placed = tokens = total = truncated = 0
        with open(folder / "edges.bin", "wb") as edges, open(folder / "members.bin", "wb") as members:
            edges.write(bytes(8))
            for numbers, lengths in self._pools():
                sizes = np.clip(lengths - 1, 0, self._seq_len)  # A document's last token is only a target.
                tokens, total = tokens + int(sizes.sum()), total + int(lengths.sum())
                truncated += int((lengths - 1 > sizes).sum())
                if self._shared:
                    packed = best_fit(sizes.tolist(), self._seq_len)
                    members.write(numbers[np.concatenate(packed)].astype("<i8").data)
                    edges.write((placed + np.cumsum([len(row) for row in packed])).astype("<i8").data)
                    rows += len(packed)
                placed += len(numbers)
        rows = rows if self._shared else placed
        totals = {"rows": rows, "tokens": tokens, "truncated": truncated, "kept": (tokens + placed) / total}
        write_json(folder / "rows.json", **totals)
        write_checksums(folder, self._arrays(folder, rows))
        return totals
