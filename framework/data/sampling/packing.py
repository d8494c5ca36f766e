"""Which whole documents share a row. Worked out once, and kept beside the store."""

import filecmp
import tempfile
from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framework import files
from framework.data.arrays import Array, FileArray, chunks
from framework.data.checksums import DAMAGED, CheckedFolder, write_checksums
from framework.data.encoder import digest
from framework.data.holdout import Selection
from framework.data.order import ORDER_VERSION
from framework.data.store import Store, read_json, write_json
from framework.retry import retry

_FILES = ("rows.json", "edges.bin", "members.bin")
_POOL = 8192
"""How many neighbouring examples are packed together. This bounds the memory."""


def best_fit(sizes: Sequence[int], capacity: int) -> list[list[int]]:
    """Indices of `sizes` in rows: the largest first, each into the fullest row that has room."""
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


class Packing:
    """The documents of each row: one, or with `shared` as many as fit."""

    def __init__(self, store: Store, documents: Selection, seq_len: int, *, shared: bool) -> None:
        self._store, self._documents, self._seq_len, self._shared = store, documents, seq_len, shared
        folder = store.root / "rows" / digest(ORDER_VERSION, store.checksum, documents.ranges, seq_len, shared)
        # A scratch disk's cleaner may take the files and leave the folder.
        is_whole = all(files.exists(folder / name) for name in _FILES) and not files.exists(folder / DAMAGED)
        if not (totals := read_json(folder / "rows.json") if is_whole else None):
            totals = files.write_folder(folder, self._write, replace=files.exists(folder))
        self.rows: int = totals["rows"]
        self.tokens: int = totals["tokens"]
        self.truncated: int = totals["truncated"]
        self.kept: float = totals["kept"]
        """The share of the documents' tokens that truncation leaves."""
        checked = CheckedFolder(folder, self._arrays(folder, self.rows), lambda: self._certify(folder), str(folder))
        self._edges, self._members = checked["edges"], checked["members"]

    def members(self, row: int) -> list[int]:
        if self._shared:
            return self._members.read(*self._edges.read(row, row + 2).tolist()).tolist()
        return [first for first, _ in self._documents.resolve(row, row + 1)]

    def _pools(self) -> Iterator[tuple[NDArray[np.int64], NDArray[np.int64]]]:
        for start, stop in chunks(len(self._documents), _POOL):
            runs = list(self._documents.resolve(start, stop))
            lengths = [np.diff(self._store.bounds(first, last)) for first, last in runs]
            yield np.concatenate([np.arange(first, last) for first, last in runs]), np.concatenate(lengths)

    def _arrays(self, folder: Path, rows: int) -> dict[str, Array]:
        return {
            "edges": FileArray(folder / "edges.bin", "<i8", rows * self._shared + 1),
            "members": FileArray(folder / "members.bin", "<i8", len(self._documents) * self._shared),
        }

    def _certify(self, folder: Path) -> bool:
        with tempfile.TemporaryDirectory() as again:
            self._write(Path(again))
            return retry(
                lambda: all(filecmp.cmp(folder / name, Path(again, name), False) for name in _FILES), f"read {folder}"
            )

    def _write(self, folder: Path) -> dict[str, Any]:
        rows = placed = tokens = whole = truncated = 0
        with open(folder / "edges.bin", "wb") as edges, open(folder / "members.bin", "wb") as members:
            edges.write(bytes(8))
            for numbers, lengths in self._pools():
                sizes = np.clip(lengths - 1, 0, self._seq_len)  # A document's last token is only a target.
                tokens, whole = tokens + int(sizes.sum()), whole + int(lengths.sum())
                truncated += int((lengths - 1 > sizes).sum())
                if self._shared:
                    packed = best_fit(sizes.tolist(), self._seq_len)
                    members.write(numbers[np.concatenate(packed)].astype("<i8").data)
                    edges.write((placed + np.cumsum([len(row) for row in packed])).astype("<i8").data)
                    rows += len(packed)
                placed += len(numbers)
        rows = rows if self._shared else placed
        totals = {"rows": rows, "tokens": tokens, "truncated": truncated, "kept": (tokens + placed) / whole}
        write_json(folder / "rows.json", **totals)
        write_checksums(folder, self._arrays(folder, rows))
        return totals
