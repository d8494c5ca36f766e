"""Dividing a source into parts, each of which becomes one shard of the store."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from framework.config.data import Source
from framework.data.arrays import chunks
from framework.data.encoder import digest
from framework.data.lance import open_dataset, token_column
from framework.data.listing import File, is_hub, list_files
from framework.data.readers import Broken, Reading, hub
from framework.data.readers.json_records import is_by_line
from framework.data.readers.streams import FileSpan, encoding_of, is_archive, read_head
from framework.data.readers.tables import row_groups
from framework.data.token_files import companion_stamps
from framework.errors import UserError

PART_BYTES = 64 << 20
TOKEN_FORMATS = {"bin", "megatron", "nanogpt", "llmc", "datatrove", "lance tokens"}

_LINED = {"text", "jsonl", "json", "csv", "tsv"}
_TABLES = {"jsonl", "json", "csv", "tsv", "parquet", "arrow", "lance", "hub"}
_READ_BY = {
    "document": {"text"},
    "encoding": _LINED,
    "column": {*_TABLES, "lance tokens"},
    "end_token": TOKEN_FORMATS,
    "dtype": {"bin", "nanogpt"},
    "delimiter": {"csv", "tsv"},
    "quoted": {"csv", "tsv"},
    "special_tokens": {"text", *_TABLES},
    "on_error": {"text", *_TABLES},
    "config": {"hub"},
    "revision": {"hub"},
    "split": {"hub", "arrow"},
}


@dataclass(frozen=True)
class Part:
    """Several small files, one file, or a span of a large one."""

    files: tuple[File, ...]
    span: FileSpan
    size: int


def source_files(source: Source) -> list[File]:
    """The source's files, once it is known that each of its keys means something for them."""
    files = [hub.locate(source)] if is_hub(source) else [_refined(file, source) for file in list_files(source)]
    formats = {file.format for file in files}
    if formats & TOKEN_FORMATS and formats - TOKEN_FORMATS:
        tokens, text = (next(f.url for f in files if (f.format in TOKEN_FORMATS) == kind) for kind in (True, False))
        raise UserError(f"{source.path} holds both tokens ({tokens}) and text ({text}). Choose with a glob.")
    if source.has_examples and (odd := next((file for file in files if file.format not in _TABLES), None)):
        raise UserError(
            f"{odd.url} has no columns for prompts or messages. Set the source's format, or narrow its path."
        )
    for key in source.model_dump(exclude_defaults=True):
        if key in _READ_BY and not formats & _READ_BY[key]:
            raise UserError(
                f"{source.path} is read as {', '.join(sorted(formats))}, where the source's {key} has no effect. "
                "Remove it, or set the source's format."
            )
    return files


def holds_tokens(files: list[File]) -> bool:
    return files[0].format in TOKEN_FORMATS


def divide(files: list[File], source: Source) -> list[Part]:
    """Parts of about `PART_BYTES`, where the format lets a reader start in the middle."""
    if holds_tokens(files):
        return [Part((file,), None, file.size) for file in files]
    parts = []
    for first, last in _groups(file.size for file in files):
        file, size = files[first], sum(file.size for file in files[first:last])
        spans = _spans(file, source) if size > PART_BYTES or file.format == "hub" else []
        parts += [Part((file,), span, size // len(spans)) for span in spans] or [
            Part((*files[first:last],), None, size)
        ]
    return parts


def _refined(file: File, source: Source) -> File:
    if file.format == "lance" and token_column(open_dataset(file.url).schema, source):
        return replace(file, format="lance tokens")
    if file.format in TOKEN_FORMATS:
        return replace(file, stamp=digest(file.stamp, companion_stamps(file)))
    return file


def _groups(sizes: Iterable[int]) -> Iterator[tuple[int, int]]:
    """Runs of items that together stay within `PART_BYTES`, and larger items alone."""
    first = last = held = 0
    for size in sizes:
        if last > first and held + size > PART_BYTES:
            yield first, last
            first, held = last, 0
        last, held = last + 1, held + size
    yield first, last


def _spans(file: File, source: Source) -> list[tuple[int, int]]:
    if file.format == "hub":
        count = hub.open_stream(file, source).num_shards
        return [(index, count) for index in range(count)]
    if file.format == "lance":
        rows = open_dataset(file.url).count_rows()
        return list(chunks(rows, max(1, rows * PART_BYTES // file.size)))
    try:
        if is_archive(head := read_head(file.url)):
            return []
        if file.format == "parquet":
            return list(_groups(group.total_byte_size for group in row_groups(file.url, Reading(source))))
    except Broken:
        return []  # Reading it whole meets the same fault, and reports it as the source says.
    if file.format == "text":
        by_line = source.document == "line"
    else:
        by_line = file.format in ("jsonl", "json") and is_by_line(head.decode(errors="replace"))
    is_utf8 = encoding_of(head, source.encoding).startswith("utf-8")
    return list(chunks(file.size, PART_BYTES)) if by_line and is_utf8 else []
