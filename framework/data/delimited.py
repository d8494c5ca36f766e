"""CSV and TSV, parsed by `csv`. Every field is read as text, whatever it looks like."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice, product
from typing import Any

from framework.config.data import Source
from framework.data.filters import filtered_columns
from framework.data.reading import (
    BadRecordError,
    Reading,
    Record,
    decode_error,
    find_columns,
    is_unicode,
    no_column_error,
    normalize_name,
    open_text,
    too_long_error,
)
from framework.system import limits

HEADER_LINES = 100
_DELIMITERS = ",\t;|"
_NAME = re.compile(r"[^\W\d][\w.-]*( [\w.-]+){0,2}")
_NO_DELIMITER = "\udcfe"  # For files with one column. Decoded text never contains this character.
_QUOTES_ADVICE = "If double quotes are part of the text, set the source's quoted: false"


def read_delimited(reading: Reading) -> Iterator[Record]:
    source = reading.source
    csv.field_size_limit(max(csv.field_size_limit(), limits.RECORD_CHARACTERS))
    with open_text(reading) as (stream, _):
        lines = _lines(stream)
        if not (head := list(islice(lines, HEADER_LINES))):
            return
        header_line, delimiter, header = _find_header(head, source)
        reading.position = header_line + 1
        names = filtered_columns(source, header) | find_columns(source, header)
        indices = {column: header.index(name) for column, name in names.items()}
        width = max(index for index, name in enumerate(header) if name.strip()) + 1
        spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:])
        # pyarrow.csv is not used: it accepts unbalanced quotes, which merge rows or drop characters without an error.
        rows = _reader(chain(head[header_line + 1 :], lines), delimiter, source, strict=True, skipinitialspace=spaced)
        while True:
            reading.position = header_line + rows.line_num + 2
            try:
                row = next(rows)
            except StopIteration:
                return
            except csv.Error as error:
                if "field limit" in str(error):
                    raise too_long_error() from None
                if "end of data" in str(error):
                    cause = f"a quote opens and never closes, or the file is cut short. {_QUOTES_ADVICE}"
                    raise BadRecordError(cause) from None
                reading.fail_or_skip(f"text follows a closing quote. {_QUOTES_ADVICE}")
                continue
            if not any(map(str.strip, row)):
                continue
            if len(row) < width or any(map(str.strip, row[len(header) :])):
                reading.fail_or_skip(
                    f"the header has {len(header)} fields, and this row {len(row)}. "
                    f"Put double quotes around text that holds {delimiter!r} or a line break"
                )
            elif width > 1 and list(map(normalize_name, row)) == list(map(normalize_name, header)):
                reading.notes["repeated headers left out"] += 1
            elif all(is_unicode(row[index]) for index in indices.values()):
                yield {column: row[index] for column, index in indices.items()}
            else:
                reading.fail_or_skip(decode_error(stream))


def _lines(stream: io.TextIOWrapper) -> Iterator[str]:
    while line := stream.readline(limits.RECORD_CHARACTERS + 1):
        if len(line) > limits.RECORD_CHARACTERS:
            raise too_long_error()
        yield line


def _reader(lines: Iterable[str], delimiter: str, source: Source, **options: Any) -> Any:
    quoting: Any = csv.QUOTE_MINIMAL if source.quoted else csv.QUOTE_NONE
    return csv.reader(lines, delimiter=delimiter, quoting=quoting, **options)


def _find_header(head: list[str], source: Source) -> tuple[int, str, list[str]]:
    """The index, delimiter and fields of the first line that names the source's column."""
    # csv.Sniffer is not used: it fails on files with one column, and cannot find a header below a title.
    wanted, widest = source.columns[-1], list[str]()
    for index, line in enumerate(head):
        splits = {option: _header_fields(line, option, source) for option in source.delimiter or _DELIMITERS}
        for delimiter, fields in sorted(splits.items(), key=lambda split: -len(split[1])):
            if normalize_name(wanted) in map(normalize_name, fields):
                column = [*map(normalize_name, fields)].index(normalize_name(wanted))
                below = (_header_fields(row, delimiter, source)[column : column + 1] for row in head[index + 1 :])
                is_like_a_row = any(field.strip().isdigit() for field in fields) or [fields[column]] in below
                if header := _header_above(head[:index], len(fields), source, is_like_a_row):
                    raise no_column_error(wanted, header)
                return index, source.delimiter or (delimiter if len(fields) > 1 else _NO_DELIMITER), fields
            if len(widest) < 2:
                widest = max(widest, [field for field in fields if field.strip()], key=len)
    raise no_column_error(wanted, widest)


def _header_above(lines: list[str], width: int, source: Source, is_like_a_row: bool) -> list[str] | None:
    """The names in an earlier line that is the real header, if the line below these is a row that spells the column.

    A title is narrower than its table, or has empty cells, or is prose. Above a line that is like a row, prose
    counts as names.
    """
    for line, delimiter in product(lines, source.delimiter or _DELIMITERS):
        fields = _header_fields(line, delimiter, source)
        names = fields[1:] if fields and not fields[0] else fields  # pandas gives its index no name.
        is_spaced = width > 1 and all(name.startswith(" ") for name in names[1:])
        are_names = all(_NAME.fullmatch(name.strip() if is_spaced else name) for name in names)
        is_wide = len(names) > 1 and len(fields) >= width
        if is_like_a_row and is_wide and len(fields) == width and all(map(str.strip, names)):
            return names
        if are_names and (is_wide or (width == 1 and line is lines[0] and line.strip().islower() and " " not in line)):
            return names
    return None


def _header_fields(line: str, delimiter: str, source: Source) -> list[str]:
    """Split a header line. A space before a field is kept, and quotes that follow the space are removed."""
    fields: list[str] = next(_reader([line.rstrip("\n")], delimiter, source), [])
    return [f" {field.strip()[1:-1]}" if field.startswith(' "') and source.quoted else field for field in fields]
