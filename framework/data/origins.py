"""Read the documents of a part, and keep the file and the line of each beside the shard's tokens."""

from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from framework.data.arrays import Array, FileArray
from framework.data.readers import records, texts
from framework.data.reading import Reading, count_lines, open_raw
from framework.data.sft import ExampleEncoder
from framework.data.stock import Part, Slice
from framework.data.store_files import read_json, write_json
from framework.system.errors import Failure
from framework.system.files import exists, write_chunks
from framework.system.remote import Location
from framework.system.threads import mapped_ahead

_INDEX, _LINES = "origins.json", "lines.bin"
_SMALL_FILE, _FILES_AHEAD = 1 << 20, 16
_COUNTED_BYTES = 16 << 20
"""The lines before a slice of a local file are counted at once if it starts this early, and else when one is shown."""


class Document(NamedTuple):
    content: Any
    """A text or an example."""
    slice: int
    line: int


@dataclass
class ShardOrigins:
    files: list[str] = field(default_factory=list)
    """The file of each slice."""
    first_documents: list[int] = field(default_factory=list)
    """The number of the shard's documents before each slice's first."""
    continues: bool = False
    """Whether the lines count on from those of the shard before it."""
    lines_read: int = 0
    """How many lines of its last file the shard spans."""
    first_bytes: dict[str, int] = field(default_factory=dict)
    """The offset in its file from which a slice's lines count, by the slice's index, unless that is 0."""
    contaminated: list[tuple[int, int, str]] = field(default_factory=list)
    """The slice and the line of each document that `data.decontaminate` has left out, and what it shares text with."""
    lines: "array[int] | Array" = field(default_factory=lambda: array("q"))
    """The line on which each document begins, or 0 for one that is an entire text file."""

    def read_part(self, part: Part, reading: Reading, examples: ExampleEncoder | None) -> Iterator[Document]:
        is_remote = "://" in part[0].file.url
        fetched = mapped_ahead(partial(_fetch, reading), part, _FILES_AHEAD) if is_remote else [None] * len(part)
        documents: Iterator[Any]
        for index, (each, content) in enumerate(zip(part, fetched, strict=True)):
            self.files.append(each.file.name)
            reading.content, earlier = content, None
            if examples:
                parse = partial(examples.parse, notes=reading.notes)
                documents = filter(None, records(each.file, each.span, reading, parse))
            else:
                documents = texts(each.file, each.span, reading)
            for document in documents:
                self.continues = self.continues and reading.first_byte > 0
                earlier = self._lines_before(index, reading) if earlier is None else earlier
                yield Document(document, index, earlier + (reading.first_line or reading.position))
        self.lines_read, self.continues = reading.position, self.continues and reading.first_byte > 0

    def _lines_before(self, index: int, reading: Reading) -> int:
        if self.continues or not reading.first_byte:
            return 0
        file = reading.file  # A URL that is not stored in full cannot be read later.
        if file.name != file.url or (reading.first_byte <= _COUNTED_BYTES and "://" not in file.url):
            return reading.count_earlier_lines()
        self.first_bytes[str(index)] = reading.first_byte
        return 0

    def add(self, document: Document) -> None:
        assert isinstance(self.lines, array)
        self.first_documents += [len(self.lines)] * (document.slice + 1 - len(self.first_documents))
        self.lines.append(document.line)

    def write(self, folder: Path) -> None:
        write_chunks(folder / _LINES, lambda: [np.asarray(self.lines, "<i8").tobytes()])
        write_json(folder / _INDEX, **{key: value for key, value in vars(self).items() if key != "lines"})

    @classmethod
    def read(cls, folder: Location, documents: int) -> Self | None:
        """None if the shard has no record of them."""
        if not (exists(folder / _LINES) and (fields := read_json(folder / _INDEX))):
            return None
        return cls(**fields, lines=FileArray(folder / _LINES, "<i8", documents))

    def locate(self, document: int) -> tuple[int, int]:
        """A document's slice, and its line as `line_in_file` takes it."""
        line = self.lines[document] if isinstance(self.lines, array) else self.lines.item(document)
        return bisect_right(self.first_documents, document) - 1, line


def line_in_file(of_shard: Callable[[int], ShardOrigins | None], shard: int, slice: int, line: int) -> int | None:
    """A line's number from the start of its file. None if the lines before its slice can no longer be counted."""
    origins = of_shard(shard)
    if origins and (start := origins.first_bytes.get(str(slice))):
        with suppress(Failure, OSError):
            return line + _count_lines(origins.files[slice], start)
        return None
    while origins and origins.continues:
        origins = of_shard(shard := shard - 1)
        line += origins.lines_read if origins else 0
    return line if origins else None


_count_lines = lru_cache(64)(count_lines)


def _fetch(reading: Reading, slice: Slice) -> bytes | None:
    """A small file in full, unless only some of it is needed."""
    file = slice.file
    is_skipped_in = file.format in ("lance", "hub") or (file.format == "parquet" and reading.source.filters)
    if slice.span or is_skipped_in or not 0 < file.size <= _SMALL_FILE:
        return None
    with open_raw(file.url, cache_type="none") as opened:
        return opened.read(file.size)
