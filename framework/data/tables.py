"""Read records from Parquet, Arrow and Lance. Only the rows and the columns that are needed are fetched."""

import io
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import IO, Any

import numpy as np

from framework.data import filters
from framework.data.arrays import open_lance, overlaps
from framework.data.listing import compression_of
from framework.data.reading import BadRecordError, Reading, Record, find_columns, open_bytes, open_raw, read_head
from framework.system.errors import first_line
from framework.system.retry import outage

_ROWS = 256
"""How many rows are read at a time."""
_BUFFER = 1 << 20
ALIGNED_BYTES = 64 << 20
"""Spans of a Parquet file that end on multiples of this share no row group. It decides samples, and never changes."""


@contextmanager
def _seekable(kind: str, reading: Reading) -> Iterator[IO[bytes]]:
    """These formats keep their index at the end, so a compressed file is first unpacked to a temporary one."""
    import pyarrow

    is_compressed = compression_of(url := reading.file.url)
    exact = {"cache_type": "none"} if kind == "Parquet" else {}
    with tempfile.TemporaryFile() if is_compressed else open_raw(url, reading.content, **exact) as file:
        if is_compressed:
            with open_bytes(reading) as content:
                shutil.copyfileobj(content, file)
            file.seek(0)
        try:
            yield file
        except (pyarrow.ArrowException, OSError) as error:
            read_head(url)  # It names a Git LFS pointer as one.
            raise BadRecordError(f"it is cut short, damaged or not {kind} ({first_line(error)})") from None


def read_parquet(reading: Reading) -> Iterator[Record]:
    from pyarrow import parquet

    with _seekable("Parquet", reading) as file:
        metadata = parquet.read_metadata(_footer(file))
        table = parquet.ParquetFile(file, metadata=metadata, buffer_size=_BUFFER, pre_buffer=False)
        columns = needed_columns(table.schema_arrow.names, reading)
        starts = [0, *accumulate(metadata.row_group(index).num_rows for index in range(metadata.num_row_groups))]
        reading.rows, reading.unit = metadata.num_rows, "row"
        for group, first, last in overlaps(starts, *_row_range(reading, starts)):
            reading.position = starts[group] + first
            if reading.source.filters and not _may_meet_filters(table, group, reading):
                reading.notes[filters.ROWS_SKIPPED] += last - first
            else:
                batches = table.iter_batches(_ROWS, [group], columns, use_threads=False)
                yield from _rows(_within(batches, first, last), columns, reading)


def _footer(file: IO[bytes]) -> IO[bytes]:
    """A Parquet file's metadata alone. pyarrow would fetch the last 64 KB, however short that is."""
    size = file.seek(0, io.SEEK_END)
    file.seek(max(0, size - 8))
    if not (tail := file.read(8)).endswith(b"PAR1"):
        return file
    file.seek(start := max(0, size - 8 - int.from_bytes(tail[:4], "little")))
    return io.BytesIO(b"PAR1" + file.read(size - 8 - start) + tail)


def _row_range(reading: Reading, starts: Sequence[int]) -> tuple[int, int]:
    """The rows that stand for a span of bytes. `starts` are those of the row groups."""
    if not (reading.span and starts[-1]):
        return 0, starts[-1]
    edges = np.array([*range(0, reading.file.size, ALIGNED_BYTES), reading.file.size])
    nearest = np.interp(edges / edges[-1] * starts[-1], starts, range(len(starts))).round().astype(int)
    first, last = np.interp(reading.span, edges, np.take(starts, nearest)).round()
    return int(first), int(last)


def _may_meet_filters(table: Any, group: int, reading: Reading) -> bool:
    """Go by the row group's statistics, and then by the columns of the filters alone."""
    source, metadata, bounds = reading.source, table.metadata.row_group(group), {}
    for chunk in map(metadata.column, range(metadata.num_columns)):
        known = chunk.path_in_schema in source.filter_columns and chunk.statistics
        if known and known.has_min_max and known.null_count == 0:
            bounds[chunk.path_in_schema] = known.min, known.max
    names = list({*filters.filtered_columns(source, table.schema_arrow.names).values()})
    try:
        if not filters.may_meet(source, bounds):
            return False
        if {*names} & {*find_columns(source, table.schema_arrow.names).values()}:
            return True
        batches = table.iter_batches(_ROWS, [group], names, use_threads=False)
        records = [record for batch in batches for record in batch.to_pylist()]
        is_misspelt = not group and all(filters.lacks_a_field(source, record) for record in records)  # Reading tells.
        return is_misspelt or any(filters.meets(source, record) for record in records)
    except (BadRecordError, UnicodeDecodeError):  # Reading the rows will tell which one is at fault.
        return True


def _within(batches: Iterable[Any], first: int, last: int) -> Iterator[Any]:
    for batch in batches:
        if first < len(batch):
            yield batch.slice(max(first, 0), last - max(first, 0))
        if (last := last - len(batch)) <= 0:
            return
        first -= len(batch)


def read_arrow(reading: Reading) -> Iterator[Record]:
    from pyarrow import ipc

    with _seekable("Arrow", reading) as file:
        has_index = file.read(6) == b"ARROW1"
        file.seek(0)
        table = ipc.open_file(file) if has_index else ipc.open_stream(file)
        batches = map(table.get_batch, range(table.num_record_batches)) if has_index else table
        yield from _rows(batches, needed_columns(table.schema.names, reading), reading)


def read_lance(reading: Reading) -> Iterator[Record]:
    dataset, size = open_lance(url := reading.file.url), reading.file.size
    columns = needed_columns(dataset.schema.names, reading)
    reading.rows = rows = dataset.count_rows()
    reading.position, last = (rows * edge // size for edge in reading.span) if reading.span else (0, rows)
    try:
        batches = dataset.to_batches(columns, offset=reading.position, limit=last - reading.position, batch_size=_ROWS)
        yield from _rows(batches if last > reading.position else [], columns, reading)
    except (OSError, ValueError) as error:
        if "://" in url:  # Lance has already retried, and its errors do not distinguish an outage from corruption.
            raise outage(f"read {url}", error) from None
        raise BadRecordError(f"the Lance dataset is damaged ({first_line(error)})") from None


def needed_columns(names: Iterable[str], reading: Reading) -> list[str]:
    source = reading.source
    return list(
        dict.fromkeys([*find_columns(source, names).values(), *filters.filtered_columns(source, names).values()])
    )


def _rows(batches: Iterable[Any], columns: list[str], reading: Reading, size: int = _ROWS) -> Iterator[Record]:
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
                    yield from _rows([rows], columns, reading, 1)
                else:
                    reading.position += 1
                    reading.fail_or_skip("the bytes are not valid UTF-8")
