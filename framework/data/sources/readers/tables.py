"""Parquet, Arrow and Lance, read a few rows at a time."""

import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import IO, Any

from framework.data.lance import open_dataset
from framework.data.readers.reading import Broken, Reading, Record, find_columns
from framework.data.readers.source_file import open_raw
from framework.data.readers.streams import (
    FileSpan,
    is_archive,
    open_bytes,
    read_head,
    refuse_pointer,
)
from framework.errors import first_line
from framework.retry import outage

_ROWS = 256


@contextmanager
def _seekable(url: str, kind: str, reading: Reading) -> Iterator[IO[bytes]]:
    """These formats keep their index at the end, so one that was compressed whole is unpacked first."""
    import pyarrow

    try:
        refuse_pointer(head := read_head(url))
        with tempfile.TemporaryFile() if is_archive(head) else open_raw(url) as file:
            if is_archive(head):
                with open_bytes(url, None, reading) as content:
                    shutil.copyfileobj(content, file)
                file.seek(0)
            yield file
    except (pyarrow.ArrowException, OSError) as error:
        raise Broken(f"it is cut short, damaged or not {kind} ({first_line(error)})") from None


def row_groups(url: str, reading: Reading) -> list[Any]:
    from pyarrow import parquet

    with _seekable(url, "Parquet", reading) as file:
        metadata = parquet.read_metadata(file)
        return [metadata.row_group(index) for index in range(metadata.num_row_groups)]


def read_parquet(url: str, span: FileSpan, reading: Reading) -> Iterator[Record]:
    from pyarrow import parquet

    with _seekable(url, "Parquet", reading) as file:
        table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        first, last = span or (0, table.num_row_groups)
        columns = _columns(table.schema_arrow, reading)
        reading.at = sum(table.metadata.row_group(index).num_rows for index in range(first))
        for group in range(first, last):
            yield from _records(table.iter_batches(_ROWS, [group], columns, use_threads=False), columns, reading)


def read_arrow(url: str, span: FileSpan, reading: Reading) -> Iterator[Record]:
    from pyarrow import ipc

    with _seekable(url, "Arrow", reading) as file:
        has_index = file.read(6) == b"ARROW1"
        file.seek(0)
        table = ipc.open_file(file) if has_index else ipc.open_stream(file)
        batches = map(table.get_batch, range(table.num_record_batches)) if has_index else table
        yield from _records(batches, _columns(table.schema, reading), reading)


def read_lance(url: str, span: FileSpan, reading: Reading) -> Iterator[Record]:
    dataset = open_dataset(url)
    columns = _columns(dataset.schema, reading)
    reading.at, last = span or (0, dataset.count_rows())
    try:
        batches = dataset.to_batches(columns, offset=reading.at, limit=last - reading.at, batch_size=_ROWS)
        yield from _records(batches, columns, reading)
    except (OSError, ValueError) as error:
        if "://" in url:  # Lance has retried, and its errors do not tell a server's fault from damage.
            raise outage(f"read {url}", error) from None
        raise Broken(f"the Lance dataset is damaged ({first_line(error)})") from None


def _columns(schema: Any, reading: Reading) -> list[str]:
    return list(dict.fromkeys(find_columns(reading.source, schema.names).values()))


def _records(batches: Iterable[Any], columns: list[str], reading: Reading) -> Iterator[Record]:
    reading.unit = "row"
    for batch in batches:
        chosen = batch.select(columns)
        for start in range(0, len(chosen), _ROWS):
            rows = chosen.slice(start, _ROWS)
            try:
                records = rows.to_pylist()
            except UnicodeDecodeError:
                records = [_record(rows.slice(index, 1)) for index in range(len(rows))]
            for record in records:
                reading.at += 1
                if record is None:
                    reading.problem("the bytes are not valid UTF-8")
                else:
                    yield record


def _record(row: Any) -> Record | None:
    try:
        return row.to_pylist()[0]
    except UnicodeDecodeError:
        return None
