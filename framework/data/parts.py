"""Split a source into parts, each of which becomes one shard, and note the file and line of each of their documents."""

from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from framework.config.data import Source
from framework.data.arrays import Array, FileArray, chunks, open_lance
from framework.data.encoder import digest
from framework.data.listing import (
    FORMATS,
    File,
    compression_of,
    file_at,
    is_hub,
    list_files,
    locate_dataset,
    open_stream,
)
from framework.data.readers import is_json_lines, records, row_group_sizes, texts
from framework.data.reading import BadRecordError, FileSpan, Reading, decode_head, read_head
from framework.data.sft import ExampleEncoder
from framework.data.token_files import sidecar_stamps, token_column
from framework.data.token_store import read_json, write_json
from framework.system.errors import UserError
from framework.system.files import exists, write_chunks
from framework.system.redaction import redact
from framework.system.retry import retry

_INDEX, _LINES = "origins.json", "lines.bin"
PART_BYTES = 64 << 20


@dataclass(frozen=True)
class Part:
    """Several small files, one file, or a span of a large one."""

    files: tuple[File, ...]
    span: FileSpan
    size: int


def source_files(source: Source) -> list[File]:
    """List the source's files, and check that each key that the source sets applies to their formats."""
    files = retry(lambda: _with_sidecars(source), f"list {source.path}")
    formats = {file.format: FORMATS[file.format] for file in files}
    url_of = {formats[file.format].holds_tokens: file.url for file in reversed(files)}
    if len(url_of) > 1:
        both = f"tokens ({url_of[True]}) and text ({url_of[False]})"
        raise UserError(f"{source.path} holds both {both}. Choose with a glob.")
    if source.has_examples and (url := next((f.url for f in files if not formats[f.format].has_text_columns), None)):
        raise UserError(f"{url} has no columns for prompts or messages. Set the source's format, or narrow its path.")
    for key in source.model_dump(exclude_defaults=True):
        takers = {name for name, known in FORMATS.items() if key in known.keys}
        if takers and takers.isdisjoint(formats):
            raise UserError(
                f"{source.path} is read as {', '.join(sorted(formats))}, where the source's {key} has no effect. "
                "Remove it, or set the source's format."
            )
    return files


def holds_tokens(files: list[File]) -> bool:
    return FORMATS[files[0].format].holds_tokens


def split_into_parts(files: list[File], source: Source) -> list[Part]:
    """Split the files into parts of about `PART_BYTES`. A file is split only if its format allows seeking."""
    if holds_tokens(files):
        return [Part((file,), None, file.size) for file in files]
    parts = []
    for first, last in _groups(file.size for file in files):
        file, size = files[first], sum(file.size for file in files[first:last])
        is_large = size > PART_BYTES or file.format == "hub"
        spans = retry(partial(_spans, file, source), f"read {file.url}") if is_large else []
        split = [Part((file,), span, size // len(spans)) for span in spans]
        parts += split or [Part(tuple(files[first:last]), None, size)]
    return parts


def _with_sidecars(source: Source) -> list[File]:
    """The source's files. A token file's stamp also covers the index and the metadata beside it."""
    files = [locate_dataset(source)] if is_hub(source) else list_files(source)
    stamps = sidecar_stamps([file for file in files if FORMATS[file.format].holds_tokens])

    def refined(file: File) -> File:
        if file.format == "lance" and token_column(open_lance(file.url).schema, source):
            return replace(file, format="lance tokens")
        return replace(file, stamp=digest(file.stamp, next(stamps))) if FORMATS[file.format].holds_tokens else file

    return list(map(refined, files))


def _groups(sizes: Iterable[int]) -> Iterator[tuple[int, int]]:
    """Yield ranges of consecutive items whose sizes add up to at most `PART_BYTES`. A larger item stands alone."""
    first = last = total = 0
    for size in sizes:
        if last > first and total + size > PART_BYTES:
            yield first, last
            first, total = last, 0
        last, total = last + 1, total + size
    yield first, last


def _spans(file: File, source: Source) -> list[tuple[int, int]]:
    if file.format == "hub":
        count = open_stream(file, source).num_shards
        return [(index, count) for index in range(count)]
    if file.format == "lance":
        rows = open_lance(file.url).count_rows()
        return list(chunks(rows, max(1, rows * PART_BYTES // file.size)))
    refuses_ranges = "://" in file.url and (file_at(file.url) or {}).get("partial") is False
    if refuses_ranges or compression_of(file.url):
        return []
    try:
        if file.format == "parquet":
            return list(_groups(row_group_sizes(Reading(source).start_file(file))))
        head, marked = decode_head(read_head(file.url), source)
    except BadRecordError:
        return []  # The reader will meet the same error, and handle it as `on_error` says.
    is_json = file.format in ("jsonl", "json")
    by_line = is_json_lines(head) if is_json else file.format == "text" and source.document == "line"
    return list(chunks(file.size, PART_BYTES)) if by_line and (marked or source.encoding).startswith("utf-8") else []


@dataclass
class ShardOrigins:
    """The file and the line of each of a shard's documents, kept beside its tokens."""

    files: list[str] = field(default_factory=list)
    first_documents: list[int] = field(default_factory=list)
    """The number of the shard's documents before each file's first."""
    continues: bool = False
    """Whether the shard starts within a text file. Its lines then count on from those of the shard before it."""
    lines_read: int = 0
    """How many lines of its last file the shard spans."""
    lines: "array[int] | Array" = field(default_factory=lambda: array("q"))
    """The line on which each document begins, or 0 for one that is an entire text file."""

    def read_part(self, part: Part, reading: Reading, examples: ExampleEncoder | None) -> Iterator[Any]:
        """Yield the texts or examples that become the shard's documents, and note where each was read."""
        assert isinstance(self.lines, array)
        self.continues = bool(part.span and part.span[0]) and part.files[0].format in ("text", "jsonl", "json")
        documents: Iterator[Any]
        for file in part.files:
            if examples:
                documents = filter(
                    None, records(file, part.span, reading, partial(examples.parse, notes=reading.notes))
                )
            else:
                documents = texts(file, part.span, reading)
            for number, document in enumerate(documents):
                if not number:
                    self.files.append(redact(reading.file_name))
                    self.first_documents.append(len(self.lines))
                self.lines.append(reading.first_line or reading.position)
                yield document
        self.lines_read = reading.position

    def write(self, folder: Path) -> None:
        write_chunks(folder / _LINES, lambda: [np.asarray(self.lines, "<i8").tobytes()])
        write_json(folder / _INDEX, **{key: value for key, value in vars(self).items() if key != "lines"})

    @classmethod
    def read(cls, folder: Path, documents: int) -> Self | None:
        """None if the shard has no record of them."""
        if not (exists(folder / _LINES) and (fields := read_json(folder / _INDEX))):
            return None
        return cls(**fields, lines=FileArray(folder / _LINES, "<i8", documents))

    def locate(self, document: int) -> tuple[str, int]:
        line = self.lines[document] if isinstance(self.lines, array) else self.lines.item(document)
        return self.files[bisect_right(self.first_documents, document) - 1], line
