"""CSV and TSV. Every field is text, whatever it looks like."""

import csv
import io
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from framework.config.data import Source
from framework.data.readers import reading as limits
from framework.data.readers.reading import Broken, Reading, Record, find_columns, is_unicode, no_column, plain, too_long
from framework.data.readers.streams import FileSpan, not_text, open_text

HEADER_LINES = 100
_DELIMITERS = ",\t;|"
_NO_DELIMITER = "\udcfe"  # Decoded text never holds it.
_QUOTES = "If double quotes are part of the text, set the source's quoted: false"


def read_delimited(url: str, span: FileSpan, reading: Reading) -> Iterator[Record]:
    source = reading.source
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_RECORD))
    with open_text(url, span, reading) as stream:
        lines = _lines(stream)
        if not (head := list(islice(lines, HEADER_LINES))):
            return
        at, delimiter, header = _find_header(head, source)
        reading.at = at + 1
        places = {column: header.index(spelt) for column, spelt in find_columns(source, header).items()}
        width = max(index for index, name in enumerate(header) if name.strip()) + 1
        spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:])
        rows = _reader(chain(head[at + 1 :], lines), delimiter, source, strict=True, skipinitialspace=spaced)
        while True:
            reading.at = at + rows.line_num + 2
            try:
                row = next(rows)
            except StopIteration:
                return
            except csv.Error as error:
                if "field limit" in str(error):
                    raise too_long() from None
                if "end of data" in str(error):
                    raise Broken(f"a quote opens and never closes, or the file is cut short. {_QUOTES}") from None
                reading.problem(f"text follows a closing quote. {_QUOTES}")
                continue
            if not any(map(str.strip, row)):
                continue
            if len(row) < width or any(map(str.strip, row[len(header) :])):
                reading.problem(
                    f"the header has {len(header)} fields, and this row {len(row)}. "
                    f"Put double quotes around text that holds {delimiter!r} or a line break"
                )
            elif width > 1 and list(map(plain, row)) == list(map(plain, header)):
                reading.notes["repeated headers left out"] += 1
            elif all(is_unicode(row[index]) for index in places.values()):
                yield {column: row[index] for column, index in places.items()}
            else:
                reading.problem(not_text(stream))


def _lines(stream: io.TextIOWrapper) -> Iterator[str]:
    while line := stream.readline(limits.MAX_RECORD + 1):
        if len(line) > limits.MAX_RECORD:
            raise too_long()
        yield line


def _reader(lines: Iterable[str], delimiter: str, source: Source, **options: Any) -> Any:
    quoting: Any = csv.QUOTE_MINIMAL if source.quoted else csv.QUOTE_NONE
    return csv.reader(lines, delimiter=delimiter, quoting=quoting, **options)


def _find_header(head: list[str], source: Source) -> tuple[int, str, list[str]]:
    """The first line that names the source's column, the delimiter under which it does, and its fields."""
    wanted, widest = source.columns[-1], list[str]()
    for at, line in enumerate(head):
        splits = {mark: _header_fields(line, mark, source) for mark in source.delimiter or _DELIMITERS}
        for delimiter, fields in sorted(splits.items(), key=lambda split: -len(split[1])):
            if plain(wanted) in map(plain, fields):
                return at, source.delimiter or (delimiter if len(fields) > 1 else _NO_DELIMITER), fields
            if len(widest) < 2:
                widest = max(widest, [field for field in fields if field.strip()], key=len)
    raise no_column(wanted, widest)


def _header_fields(line: str, delimiter: str, source: Source) -> list[str]:
    """Spaces before a field stay, and quotes after them go."""
    fields: list[str] = next(_reader([line.rstrip("\n")], delimiter, source), [])
    return [f" {field.strip()[1:-1]}" if field.startswith(' "') and source.quoted else field for field in fields]
