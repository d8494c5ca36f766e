"""The file and the line of each of a shard's documents, kept beside its tokens."""

from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self, TypeVar

import numpy as np

from framework.data.arrays import Array, FileArray
from framework.data.sources.readers import Reading
from framework.data.store.token_store import read_json, write_json
from framework.system import files
from framework.system.redaction import redact

T = TypeVar("T")

_INDEX, _LINES = "origins.json", "lines.bin"


@dataclass
class ShardOrigins:
    files: list[str] = field(default_factory=list)
    first_documents: list[int] = field(default_factory=list)
    """The number of the shard's documents before each file's first."""
    continues: bool = False
    """Whether the shard starts within a text file. Its lines then count on from those of the shard before it."""
    lines_read: int = 0
    """How many lines of its last file the shard spans."""
    lines: "array[int] | Array" = field(default_factory=lambda: array("q"))
    """The line on which each document begins, or 0 for one that is an entire text file."""

    def noting(self, documents: Iterable[T], reading: Reading) -> Iterator[T]:
        """Pass the documents on, and note where each was read."""
        assert isinstance(self.lines, array)
        file = None
        for document in documents:
            if reading.file is not file:
                file = reading.file
                self.files.append(redact(reading.file_name))
                self.first_documents.append(len(self.lines))
            self.lines.append(reading.first_line or reading.position)
            yield document
        self.lines_read = reading.position

    def write(self, folder: Path) -> None:
        files.write_chunks(folder / _LINES, lambda: [np.asarray(self.lines, "<i8").tobytes()])
        write_json(folder / _INDEX, **{key: value for key, value in vars(self).items() if key != "lines"})

    @classmethod
    def read(cls, folder: Path, documents: int) -> Self | None:
        """None for a shard of release 1, which kept none."""
        if not (files.exists(folder / _LINES) and (fields := read_json(folder / _INDEX))):
            return None
        return cls(**fields, lines=FileArray(folder / _LINES, "<i8", documents))

    def locate(self, document: int) -> tuple[str, int]:
        line = self.lines[document] if isinstance(self.lines, array) else self.lines.item(document)
        return self.files[bisect_right(self.first_documents, document) - 1], line
