"""From files of any format to documents."""

from collections.abc import Iterator
from typing import Any, TypeVar

from framework.data.listing import File
from framework.data.readers import reading as limits
from framework.data.readers.delimited import read_delimited
from framework.data.readers.hub import read_hub
from framework.data.readers.json_records import read_json_records
from framework.data.readers.reading import Broken, Reading, Record, find_columns, is_unicode, too_long
from framework.data.readers.streams import FileSpan
from framework.data.readers.tables import read_arrow, read_lance, read_parquet
from framework.data.readers.text import Text, read_text

__all__ = ["EMPTY_DOCUMENTS", "Broken", "Reading", "Text", "as_text", "records", "texts"]

T = TypeVar("T")

EMPTY_DOCUMENTS = "empty documents left out"

_READERS = {
    **dict.fromkeys(("jsonl", "json"), read_json_records),
    **dict.fromkeys(("csv", "tsv"), read_delimited),
    "parquet": read_parquet,
    "arrow": read_arrow,
    "lance": read_lance,
}


def records(file: File, span: FileSpan, reading: Reading) -> Iterator[Record]:
    """The source's columns in each record, under the names that the source gives them."""
    reading.enter(file.url)
    columns, optional = reading.source.columns, reading.source.optional_columns
    found = read_hub(file, span, reading) if file.format == "hub" else _READERS[file.format](file.url, span, reading)
    try:
        for record in _noting_none(found, span, reading):
            try:
                if not optional and all(name in record for name in columns):
                    yield {name: record[name] for name in columns}
                else:
                    yield {name: record[spelt] for name, spelt in find_columns(reading.source, record).items()}
            except Broken as cause:
                reading.problem(cause)
    except Broken as cause:
        reading.problem(cause, "broken files read up to the fault")


def texts(file: File, span: FileSpan, reading: Reading) -> Iterator[Text]:
    """The documents that are not empty."""
    for text in _plain(file, span, reading) if file.format == "text" else _column(file, span, reading):
        if isinstance(text, str) and (not text or text.isspace()):
            reading.notes[EMPTY_DOCUMENTS] += 1
        else:
            yield text


def as_text(value: Any, column: str) -> str:
    if not isinstance(value, str):
        raise Broken(f"'{column}' is {'null' if value is None else f'{value!r:.40}'}, where text is expected")
    if len(value) > limits.MAX_RECORD:
        raise too_long()
    if not is_unicode(value):
        raise Broken(f"'{column}' holds half of a surrogate pair, which is not Unicode text")
    return value


def _noting_none(found: Iterator[T], span: FileSpan, reading: Reading) -> Iterator[T]:
    """A file with nothing in it is what a failed export leaves, so it is worth a report."""
    if (first := next(found, None)) is not None:
        yield first
        yield from found
    elif not span:
        reading.notes["files with no documents"] += 1


def _plain(file: File, span: FileSpan, reading: Reading) -> Iterator[Text]:
    reading.enter(file.url)
    try:
        yield from _noting_none(read_text(file.url, span, reading), span, reading)
    except Broken as cause:
        whole = reading.source.document == "file"
        reading.problem(cause, "broken files left out" if whole else "broken files read up to the fault")


def _column(file: File, span: FileSpan, reading: Reading) -> Iterator[str]:
    (column,) = reading.source.columns
    for record in records(file, span, reading):
        try:
            yield as_text(record[column], column)
        except Broken as cause:
            reading.problem(cause)
