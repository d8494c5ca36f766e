"""Split a source into parts, each of which becomes one shard of the token store."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from framework.config.data import Source
from framework.data.arrays import chunks
from framework.data.encoder import digest
from framework.data.sources.formats import FORMATS
from framework.data.sources.lance import open_dataset, token_column
from framework.data.sources.listing import File, is_hub, list_files
from framework.data.sources.readers import BadRecordError, FileSpan, Reading, hub
from framework.data.sources.readers.json_records import is_json_lines
from framework.data.sources.readers.streams import detect_encoding, is_compressed, read_head
from framework.data.sources.readers.tables import row_group_sizes
from framework.data.sources.token_files import sidecar_stamps
from framework.system.errors import UserError

PART_BYTES = 64 << 20


@dataclass(frozen=True)
class Part:
    """Several small files, one file, or a span of a large one."""

    files: tuple[File, ...]
    span: FileSpan
    size: int

    @property
    def continues_lines(self) -> bool:
        """Whether it starts within a file whose reader counts lines from the start of the span."""
        return bool(self.span and self.span[0]) and self.files[0].format in ("text", "jsonl", "json")


def source_files(source: Source) -> list[File]:
    """List the source's files, and check that each key that the source sets applies to their formats."""
    listed = [hub.locate(source)] if is_hub(source) else list_files(source)
    files = [_refine_lance(file, source) for file in listed]
    stamps = sidecar_stamps([file for file in files if _has_sidecars(file)])
    files = [replace(file, stamp=digest(file.stamp, next(stamps))) if _has_sidecars(file) else file for file in files]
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
        spans = _spans(file, source) if size > PART_BYTES or file.format == "hub" else []
        split = [Part((file,), span, size // len(spans)) for span in spans]
        parts += split or [Part(tuple(files[first:last]), None, size)]
    return parts


def _refine_lance(file: File, source: Source) -> File:
    has_ids = file.format == "lance" and token_column(open_dataset(file.url).schema, source)
    return replace(file, format="lance tokens") if has_ids else file


def _has_sidecars(file: File) -> bool:
    return FORMATS[file.format].holds_tokens and file.format != "lance tokens"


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
        count = hub.open_stream(file, source).num_shards
        return [(index, count) for index in range(count)]
    if file.format == "lance":
        rows = open_dataset(file.url).count_rows()
        return list(chunks(rows, max(1, rows * PART_BYTES // file.size)))
    try:
        if is_compressed(head := read_head(file.url)):
            return []
        if file.format == "parquet":
            return list(_groups(row_group_sizes(Reading(source).start_file(file))))
    except BadRecordError:
        return []  # The reader will meet the same error, and handle it as `on_error` says.
    if file.format == "text":
        by_line = source.document == "line"
    else:
        by_line = file.format in ("jsonl", "json") and is_json_lines(head.decode(errors="replace"))
    is_utf8 = detect_encoding(head, source.encoding).startswith("utf-8")
    return list(chunks(file.size, PART_BYTES)) if by_line and is_utf8 else []
