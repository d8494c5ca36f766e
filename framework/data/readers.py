"""Read documents and records from a source's files: plain text, JSON, tables and hub datasets."""

import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any, TypeVar

from framework.config.data import Source
from framework.data import filters, tables
from framework.data.delimited import read_delimited
from framework.data.listing import compression_of, file_at, open_stream
from framework.data.order import GOLDEN
from framework.data.reading import (
    UNDECODABLE,
    BadRecordError,
    FileSpan,
    Reading,
    Record,
    as_text,
    decode_error,
    decode_head,
    find_columns,
    is_unicode,
    lines,
    normalize_name,
    open_text,
    read_head,
    too_long_error,
)
from framework.data.stock import File
from framework.system import limits
from framework.system.errors import UserError, first_line
from framework.system.retry import io_failure

T = TypeVar("T")
Text = str | Iterator[str]
"""A document. A long one is an iterator of blocks, which must be exhausted before the next document is read."""

EMPTY_DOCUMENTS = "empty documents left out"
TOO_DEEP = f"a record is nested deeper than the limit of {limits.RECORD_DEPTH} levels"
_BLOCK = 1 << 20
"""How many characters of a text are read at a time."""
DEALT_BYTES, _UNPACKED = 4 << 20, 3
"""The size of a small file, and the characters in a compressed byte. Both decide samples, and so never change."""
_SEPARATORS = re.compile(r"[\s\ufeff,]*")
_ARRAY_OR_OPEN_OBJECT = re.compile(r"[\s\ufeff]*(\[|\{[ \t]*[\r\n])")


def records(file: File, span: FileSpan, reading: Reading, parse: Callable[[Record], T]) -> Iterator[T]:
    """Call `parse` on the source's columns of each record, under their names in the config, and yield the results."""
    columns, optional = reading.source.columns, reading.source.optional_columns
    items = _read(file, span, reading)
    for record in _filtered(items, reading) if reading.source.filters else items:
        try:
            if not optional and all(name in record for name in columns):
                yield parse({name: record[name] for name in columns})
            else:
                yield parse({name: record[key] for name, key in find_columns(reading.source, record).items()})
        except BadRecordError as cause:
            reading.fail_or_skip(cause)


def _filtered(items: Iterable[Record], reading: Reading) -> Iterator[Record]:
    for record in items:
        try:
            filters.note_nulls(reading, record)
            is_kept = filters.meets(reading.source, record)
        except BadRecordError as cause:
            reading.fail_or_skip(cause)
            continue
        reading.notes[filters.ROWS_KEPT if is_kept else filters.ROWS_DROPPED] += 1
        if is_kept:
            yield record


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
    seeks = span is None or can_seek(file, reading.source)
    items = _READERS[file.format](reading.start_file(file, span if seeks else None))
    if span and not seeks:
        items = _skipping_to(span, items, reading)
    is_one_document = file.format == "text" and reading.source.document == "file"
    with reading.broken_file(left_out=is_one_document):
        try:
            yield next(items)
        except StopIteration:
            if not span and not reading.rows:  # A failed export often leaves an empty file.
                reading.notes["files with no documents"] += 1
        yield from items


def may_seek(file: File, source: Source) -> bool:
    """Whether a file of this kind can be read from its middle."""
    by_line = file.format in ("jsonl", "json") or (file.format == "text" and source.document == "line")
    return (by_line or file.format in ("parquet", "lance")) and not compression_of(file.url)


def can_seek(file: File, source: Source) -> bool:
    """Whether this file can, going by its server and its start."""
    if not may_seek(file, source) or (
        file.url.startswith("http") and (file_at(file.url) or {}).get("partial") is False
    ):
        return False
    if file.format in ("parquet", "lance"):
        return True
    try:
        head, marked = decode_head(read_head(file.url), source)
    except BadRecordError:
        return False  # The reader will meet the same error, and handle it as `on_error` says.
    return (file.format == "text" or is_json_lines(head)) and (marked or source.encoding).startswith("utf-8")


def _skipping_to(span: tuple[int, int], items: Iterator[Any], reading: Reading) -> Iterator[Any]:
    """The items of a span, in a file that can be read only from its start.

    Those of a small file are dealt evenly over its bytes. In a large one their characters stand for its bytes, so that
    the reading can stop early.
    """
    file, place, notes = reading.file, 0.0, reading.notes.copy()
    scale = _UNPACKED if file.member or compression_of(file.url) else 1
    reading.is_skipping = span[0] > 0
    for number, item in enumerate(items, 1):
        if reading.is_skipping:
            reading.notes.subtract(reading.notes - notes)
        else:
            yield item
            notes = reading.notes.copy()
        if file.size <= DEALT_BYTES:
            place = number * GOLDEN % 1 * file.size
        else:
            values = item.values() if isinstance(item, dict) else [item]
            place = min(place + (1 + sum(len(str(value)) for value in values)) / scale, file.size - 1)
            if place >= span[1]:
                break
        reading.is_skipping = not span[0] <= place < span[1]
    reading.is_skipping = False


def _read_text(reading: Reading) -> Iterator[Text]:
    if reading.source.document == "file":
        yield _read_as_one_document(reading)
        return
    with open_text(reading) as (stream, _):
        if reading.source.document == "line":
            yield from (line.removesuffix("\n") for line in lines(stream, reading) if not line.isspace())
        else:
            yield from _paragraphs(lines(stream, reading), reading)


def _paragraphs(text: Iterable[str], reading: Reading) -> Iterator[str]:
    paragraph: list[str] = []
    size = 0
    for line in chain(text, "\n"):
        if line.isspace():
            if 0 < size <= limits.RECORD_CHARACTERS:
                yield "".join(paragraph).removesuffix("\n")
            paragraph, size = [], 0
        elif size <= limits.RECORD_CHARACTERS:
            reading.first_line = reading.first_line if paragraph else reading.position
            paragraph.append(line)
            if (size := size + len(line)) > limits.RECORD_CHARACTERS:
                reading.fail_or_skip(too_long_error())


def _read_as_one_document(reading: Reading) -> Text:
    blocks = _blocks(reading)
    first = next(blocks, "")
    if (second := next(blocks, None)) is None:
        return first
    if reading.skip_errors:  # Blocks cannot be withdrawn once tokenized, so check the entire file first.
        for _ in blocks:
            pass
        return _up_to_a_fault(_blocks(Reading(reading.source).start_file(reading.file)), reading)
    return _up_to_a_fault(chain([first, second], blocks), reading)


def _blocks(reading: Reading) -> Iterator[str]:
    line = 1
    with open_text(reading) as (stream, _):
        while block := stream.read(_BLOCK):
            if not is_unicode(block):
                reading.position = line + block.partition(UNDECODABLE)[0].count("\n")
                raise decode_error(stream)
            line += block.count("\n")
            yield block


def _up_to_a_fault(blocks: Iterator[str], reading: Reading) -> Iterator[str]:
    with reading.broken_file():
        yield from blocks


class _DuplicateKey:
    """Replaces the value of a key that an object has twice, so that it is an error only if the key is used."""

    def __repr__(self) -> str:
        return "given twice"


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in pairs:
        record[key] = _DuplicateKey() if key in record and record[key] != value else value
    return record


_decoder = json.JSONDecoder(object_pairs_hook=_build_object, strict=False)


def is_json_lines(head: str) -> bool:
    return not _ARRAY_OR_OPEN_OBJECT.match(head)


def _read_json(reading: Reading) -> Iterator[Any]:
    """The content decides between JSON and JSON Lines, since both occur under either suffix."""
    column = reading.source.columns[0]
    with open_text(reading) as (stream, head):
        parse = _parse_lines if reading.span or is_json_lines(head) else _parse_values
        for value in parse(stream, reading):
            if is_too_deep(value):
                reading.fail_or_skip(TOO_DEEP)
                continue
            for record in _unwrap(value, column):
                if isinstance(record, dict):
                    yield record
                else:
                    reading.fail_or_skip(f"expected an object with a key '{column}', not {record!r:.40}")


def _parse_lines(stream: io.TextIOWrapper, reading: Reading) -> Iterator[Any]:
    for line in lines(stream, reading):
        if line := line.strip().removeprefix("\ufeff"):
            try:
                yield _decoder.decode(line)
            except (ValueError, RecursionError) as error:
                reading.fail_or_skip(_error_message(error))


def _error_message(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return TOO_DEEP
    detail = error.msg.removesuffix(" at") if isinstance(error, json.JSONDecodeError) else error
    return f"it is not valid JSON ({detail})"


def is_too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(limits.RECORD_DEPTH):
        inner = (item for outer in level for item in (outer.values() if isinstance(outer, dict) else outer))
        if not (level := [item for item in inner if isinstance(item, dict | list)]):
            return False
    return True


def _unwrap(value: Any, column: str) -> list[Any]:
    """The records in a wrapper such as `{"data": [...]}` if only one list has the column, or else `[value]`."""
    if isinstance(value, dict) and column not in value and normalize_name(column) not in map(normalize_name, value):
        lists = [item for item in value.values() if isinstance(item, list) and item and isinstance(item[0], dict)]
        candidates = [items for items in lists if normalize_name(column) in map(normalize_name, items[0])]
        if len(candidates) == 1:
            return candidates[0]
    return [value]


# ijson is not used. It turns half of a surrogate pair into `?` or another character without an error, and it refuses
# the NaN that Python writes, trailing commas and integers past 63 bits.
def _parse_values(stream: io.TextIOWrapper, reading: Reading) -> Iterator[Any]:
    """Yield the items of top-level arrays, and any other top-level values, with only one in memory at a time."""
    text, at, end, is_in_array, reading.position = "", 0, 0, False, 1
    while True:
        end = _SEPARATORS.match(text, end).end()  # type: ignore[union-attr]
        reading.position, at = reading.position + text.count("\n", at, end), end
        if text.startswith("]" if is_in_array else "[", at):
            end, is_in_array = at + 1, not is_in_array
            continue
        try:
            value, end = _decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            may_continue = error.msg.startswith("Unterminated") or error.pos > len(text) - 16
            if may_continue and (more := _read_more(stream, len(text) - at)):
                text, at, end = text[at:] + more, 0, 0
                continue
            if at < len(text):
                reading.position += text.count("\n", at, error.pos)
                raise BadRecordError(_error_message(error)) from None
            if is_in_array:
                raise BadRecordError("the JSON ends before its closing bracket: the file is cut short") from None
            return
        except (ValueError, RecursionError) as error:
            raise BadRecordError(_error_message(error)) from None
        if is_unicode(text[at:end]):
            yield value
        else:
            reading.fail_or_skip(decode_error(stream))


def _read_more(stream: io.TextIOWrapper, buffered: int) -> str:
    """Doubling the buffer keeps the time to parse a long value linear."""
    if buffered > limits.RECORD_CHARACTERS:
        raise too_long_error()
    return stream.read(min(max(_BLOCK, buffered), limits.RECORD_CHARACTERS + 1 - buffered))


def _read_hub(reading: Reading) -> Iterator[Record]:
    import datasets
    from huggingface_hub.utils import httpx

    stream = open_stream(reading.file, reading.source)
    reading.unit = "row"
    if member := reading.file.member:
        stream, reading.unit = stream.shard(member[1], member[0]), f"file {member[0] + 1}, row"
    if names := stream.column_names:
        stream = stream.select_columns(sorted(tables.needed_columns(names, reading)))
    try:
        for record in stream:
            reading.position += 1
            yield record
    except (OSError, ValueError, httpx.HTTPError, datasets.exceptions.DatasetsError) as error:
        if io_failure(error):  # The caller retries this file from its start.
            raise
        location = f"{reading.file.url} after {reading.unit} {reading.position}"
        raise UserError(f"Cannot read {location}: {first_line(error)}") from None


_READERS: dict[str, Callable[[Reading], Iterator[Any]]] = {
    "text": _read_text,
    **dict.fromkeys(("jsonl", "json"), _read_json),
    **dict.fromkeys(("csv", "tsv"), read_delimited),
    "parquet": tables.read_parquet,
    "arrow": tables.read_arrow,
    "lance": tables.read_lance,
    "hub": _read_hub,
}
