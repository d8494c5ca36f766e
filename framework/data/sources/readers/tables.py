"""Parquet, Arrow and Lance, read in small batches of rows."""

import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import IO, Any

from framework.data.sources.lance import open_dataset
from framework.data.sources.readers.reading import BadRecordError, Reading, Record, find_columns
from framework.data.sources.readers.source_file import open_raw
from framework.data.sources.readers.streams import is_compressed, open_bytes, read_head, refuse_lfs_pointer
from framework.system.errors import first_line
from framework.system.retry import outage

_ROWS = 256


@contextmanager
def _seekable(kind: str, reading: Reading) -> Iterator[IO[bytes]]:
    """These formats keep their index at the end, so a compressed file is first unpacked to a temporary one."""
    import pyarrow

    try:
        refuse_lfs_pointer(head := read_head(reading.file.url))
        with tempfile.TemporaryFile() if is_compressed(head) else open_raw(reading.file.url) as file:
            if is_compressed(head):
                with open_bytes(reading) as content:
                    shutil.copyfileobj(content, file)
                file.seek(0)
            yield file
    except (pyarrow.ArrowException, OSError) as error:
        raise BadRecordError(f"it is cut short, damaged or not {kind} ({first_line(error)})") from None


def row_group_sizes(reading: Reading) -> list[int]:
    from pyarrow import parquet

    with _seekable("Parquet", reading) as file:
        metadata = parquet.read_metadata(file)
        return [metadata.row_group(index).total_byte_size for index in range(metadata.num_row_groups)]


def read_parquet(reading: Reading) -> Iterator[Record]:
    from pyarrow import parquet

    with _seekable("Parquet", reading) as file:
        table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        first, last = reading.span or (0, table.num_row_groups)
        columns = _columns(table.schema_arrow, reading)
        reading.rows = table.metadata.num_rows
        reading.position = sum(table.metadata.row_group(index).num_rows for index in range(first))
        for group in range(first, last):
            yield from _records(table.iter_batches(_ROWS, [group], columns, use_threads=False), columns, reading)


def read_arrow(reading: Reading) -> Iterator[Record]:
    from pyarrow import ipc

    with _seekable("Arrow", reading) as file:
        has_index = file.read(6) == b"ARROW1"
        file.seek(0)
        table = ipc.open_file(file) if has_index else ipc.open_stream(file)
        batches = map(table.get_batch, range(table.num_record_batches)) if has_index else table
        yield from _records(batches, _columns(table.schema, reading), reading)


def read_lance(reading: Reading) -> Iterator[Record]:
    dataset = open_dataset(url := reading.file.url)
    columns = _columns(dataset.schema, reading)
    reading.rows = dataset.count_rows()
    reading.position, last = reading.span or (0, reading.rows)
    try:
        batches = dataset.to_batches(columns, offset=reading.position, limit=last - reading.position, batch_size=_ROWS)
        yield from _records(batches, columns, reading)
    except (OSError, ValueError) as error:
        if "://" in url:  # Lance has already retried, and its errors do not distinguish an outage from corruption.
            raise outage(f"read {url}", error) from None
        raise BadRecordError(f"the Lance dataset is damaged ({first_line(error)})") from None


def _columns(schema: Any, reading: Reading) -> list[str]:
    return list(dict.fromkeys(find_columns(reading.source, schema.names).values()))


def _records(batches: Iterable[Any], columns: list[str], reading: Reading, size: int = _ROWS) -> Iterator[Record]:
    reading.unit = "row"
    for batch in batches:
        for start in range(0, len(batch), size):
            rows = batch.select(columns).slice(start, size)
            try:
                for record in rows.to_pylist():
                    reading.position += 1
                    yield record
            except UnicodeDecodeError:
                if size > 1:  # Convert one row at a time, to find the bad ones.
                    yield from _records([rows], columns, reading, 1)
                else:
                    reading.position += 1
                    reading.fail_or_skip("the bytes are not valid UTF-8")
