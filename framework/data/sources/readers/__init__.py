"""Read documents and records from a source's files, in any supported format."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from framework.data.sources.listing import File
from framework.data.sources.readers.delimited import read_delimited
from framework.data.sources.readers.hub import read_hub
from framework.data.sources.readers.json_records import read_json_records
from framework.data.sources.readers.reading import BadRecordError, FileSpan, Reading, Record, as_text, find_columns
from framework.data.sources.readers.tables import read_arrow, read_lance, read_parquet
from framework.data.sources.readers.text import Text, read_text

__all__ = ["EMPTY_DOCUMENTS", "BadRecordError", "FileSpan", "Reading", "Record", "Text", "records", "texts"]

T = TypeVar("T")

EMPTY_DOCUMENTS = "empty documents left out"

_READERS: dict[str, Callable[[Reading], Iterator[Any]]] = {
    "text": read_text,
    **dict.fromkeys(("jsonl", "json"), read_json_records),
    **dict.fromkeys(("csv", "tsv"), read_delimited),
    "parquet": read_parquet,
    "arrow": read_arrow,
    "lance": read_lance,
    "hub": read_hub,
}


def records(file: File, span: FileSpan, reading: Reading, parse: Callable[[Record], T]) -> Iterator[T]:
    """Call `parse` on the source's columns of each record, under their names in the config, and yield the results."""
    columns, optional = reading.source.columns, reading.source.optional_columns
    for record in _read(file, span, reading):
        try:
            if not optional and all(name in record for name in columns):
                yield parse({name: record[name] for name in columns})
            else:
                yield parse({name: record[key] for name, key in find_columns(reading.source, record).items()})
        except BadRecordError as cause:
            reading.fail_or_skip(cause)


def texts(file: File, span: FileSpan, reading: Reading) -> Iterator[Text]:
    """Yield the file's non-empty documents."""
    (column,) = reading.source.columns
    if file.format == "text":
        documents = _read(file, span, reading)
    else:
        documents = records(file, span, reading, lambda record: as_text(record[column], column))
    for text in documents:
        if isinstance(text, str) and (not text or text.isspace()):
            reading.notes[EMPTY_DOCUMENTS] += 1
        else:
            yield text


def _read(file: File, span: FileSpan, reading: Reading) -> Iterator[Any]:
    items = _READERS[file.format](reading.start_file(file, span))
    is_one_document = file.format == "text" and reading.source.document == "file"
    with reading.broken_file(left_out=is_one_document):
        try:
            yield next(items)
        except StopIteration:
            if not span:  # A failed export often leaves an empty file.
                reading.notes["files with no documents"] += 1
        yield from items
