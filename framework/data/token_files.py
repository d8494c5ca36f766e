"""Other tools' token files (Megatron, llm.c, nanoGPT, datatrove and Lance), indexed as shards without being copied."""

import io
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

import fsspec
import numpy as np

from framework.config.data import Source
from framework.data.arrays import Array, FileArray, InPlace, chunks, open_lance
from framework.data.catalog import CatalogEntry
from framework.data.checksums import SAMPLES, sampled_checksum
from framework.data.listing import compression_of, file_at, file_stamp, is_bucket
from framework.data.reading import BadRecordError, read_head
from framework.data.stock import File
from framework.data.token_store import Shard, check_ids
from framework.system.errors import UserError, first_line
from framework.system.redaction import split_query
from framework.system.retry import io_failure

_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_LLMC_HEADER = 1024
_LLMC_KINDS = {20240520: (1, "<u2"), 20240801: (7, "<u4")}
_DAMAGED = "a file is cut short or damaged"


@dataclass(frozen=True)
class TokenFile:
    location: InPlace
    dtype: str
    tokens: int
    """For a nested Lance column this is an estimate, and only `ends` gives the exact number."""
    ends: Iterator[np.ndarray] | None = None
    """The documents' end offsets, in chunks. None if the file has no index."""


def sidecar_stamps(files: list[File]) -> Iterator[list[str | None]]:
    """For each token file, the stamps of the index and metadata files that may lie beside it."""

    @cache
    def listing(folder: str) -> dict[str, Any]:
        system, path = fsspec.url_to_fs(folder)
        infos = system.ls(path, detail=True, refresh=True)
        return {f"{folder}/{info['name'].rpartition('/')[2]}": info for info in infos}

    def in_listing(url: str) -> dict[str, Any] | None:
        return listing(url.rpartition("/")[0]).get(url)

    look_up = in_listing if len(files) > 1 and is_bucket(fsspec.url_to_fs(files[0].url)[0]) else file_at
    for file in files:
        names = [_megatron_index(file.url), _beside(file.url, ".index"), _beside(file.url, ".metadata")]
        yield [file_stamp(info) if info else None for info in map(look_up, names)]


def read_layout(file: File, source: Source, vocabulary: int) -> TokenFile:
    """Detect and validate a token file's layout."""
    if file.format == "lance tokens":
        return _lance(file, source)
    head = read_head(file.url)
    if compression_of(file.url):
        raise BadRecordError("tokens are read in place, so the file cannot be compressed. Unpack it")
    if head.startswith(b"\x93NUMPY"):
        return _numpy(file, head, source)
    if file.format == "datatrove":
        return _datatrove(file, vocabulary)
    magic, _, count = struct.unpack_from("<3i", head.ljust(12, b"\0"))
    has_llmc_size = count > 0 and file.size - _LLMC_HEADER in (2 * count, 4 * count)
    has_header = magic in _LLMC_KINDS or (has_llmc_size and not any(head[12:1024]))
    if file.format == "megatron" or (file.format == "bin" and file_at(_megatron_index(file.url))):
        found = _megatron(file)
    elif file.format == "llmc" or (file.format == "bin" and has_header):
        found = _llmc(file, head)
    else:
        return _headerless(file, _headerless_dtype(head, vocabulary, source.dtype))
    if source.dtype:
        raise BadRecordError("its header or index gives the type of its ids. Remove the source's dtype")
    return found


def _headerless_dtype(head: bytes, vocabulary: int, configured: str | None) -> str:
    """Check the width of the ids. Read too narrowly, each id is followed by a 0, and training would not notice."""
    advice = "Set the source's dtype to uint16, uint32 or int64, or put its Megatron .idx beside it"
    if vocabulary > 1 << 16 and not configured:
        cause = f"nothing says how wide its ids are, and 16 bits cannot hold {vocabulary:,} tokens"
        raise BadRecordError(f"{cause}. {advice}")
    dtype = np.dtype(configured or "uint16").newbyteorder("<")
    ids = np.frombuffer(head, dtype, len(head) // dtype.itemsize)
    if len(ids) >= 32 and ids.any() and not ids[1::2].any():
        raise BadRecordError(f"read as {dtype.name}, every second id is 0, so they are likely wider. {advice}")
    return dtype.str


def _beside(url: str, suffix: str, instead_of: str = "") -> str:
    path, query = split_query(url)
    return path.removesuffix(instead_of) + suffix + query


def _headerless(file: File, dtype: str, ends: Any = None) -> TokenFile:
    tokens, remainder = divmod(file.size, width := np.dtype(dtype).itemsize)
    if remainder:
        raise BadRecordError(f"its {file.size:,} bytes are not a multiple of {width}, a token's size: it is cut short")
    return TokenFile(InPlace(file.url), dtype, tokens, ends)


def _numpy(file: File, head: bytes, source: Source) -> TokenFile:
    """OLMo's and Dolma's `.npy` files have no header, and are read as any bare file is. One of `np.save` has one."""
    try:
        version = np.lib.format.read_magic(stream := io.BytesIO(head))
        read = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
        shape, by_column, dtype = read(stream)
    except (ValueError, SyntaxError):
        raise BadRecordError("its NumPy header is damaged") from None
    if dtype.kind not in "iu" or len(shape) != 1 or by_column:
        raise BadRecordError(f"it is a NumPy array of {dtype.name} {list(shape)}, and tokens are one row of integers")
    if source.dtype not in (None, dtype.name):
        raise BadRecordError(f"its header says that its ids are {dtype.name}. Remove the source's dtype")
    if file.size != stream.tell() + shape[0] * dtype.itemsize:
        raise BadRecordError(f"its NumPy header counts {shape[0]:,} tokens, but it has {file.size:,} bytes: {_DAMAGED}")
    return TokenFile(InPlace(file.url, stream.tell()), dtype.str, shape[0])


def _llmc(file: File, head: bytes) -> TokenFile:
    if len(head) < _LLMC_HEADER:
        raise BadRecordError(f"it is cut short: an llm.c header alone takes {_LLMC_HEADER} bytes")
    magic, version, count = struct.unpack_from("<3i", head)
    if magic not in _LLMC_KINDS:
        raise BadRecordError(f"its llm.c header is damaged: the magic number is {magic}, not 20240520 or 20240801")
    known, dtype = _LLMC_KINDS[magic]
    if version != known:
        raise BadRecordError(f"its llm.c header has version {version}, but the magic number {magic} needs {known}")
    if file.size != _LLMC_HEADER + count * (width := np.dtype(dtype).itemsize):
        actual = (file.size - _LLMC_HEADER) // width
        raise BadRecordError(f"its llm.c header counts {count:,} tokens, but it holds {actual:,}: {_DAMAGED}")
    return TokenFile(InPlace(file.url, _LLMC_HEADER), dtype, count)


def _megatron_index(url: str) -> str:
    return _beside(url, ".idx", instead_of=".bin")


def _megatron(file: File) -> TokenFile:
    url = _megatron_index(file.url)
    if not (info := file_at(url)):
        raise BadRecordError(f"its Megatron index, {url}, is missing")
    head = read_head(url)
    if len(head) < _MEGATRON_HEADER.size or not head.startswith(b"MMIDIDX\0\0"):
        raise BadRecordError(f"{url} is damaged, or not a Megatron index: it does not start with an MMIDIDX header")
    _, version, code, count, bounds = _MEGATRON_HEADER.unpack_from(head)
    if version != 1:
        raise BadRecordError(f"{url} has version {version}, and only version 1 is known")
    if code not in _MEGATRON_TYPES:
        kind = "for floats" if code in (6, 7) else "unknown"
        raise BadRecordError(f"{url} has type code {code}, which is {kind}, not tokens")
    size = _MEGATRON_HEADER.size + 12 * count + 8 * bounds
    if info["size"] not in (size, size + count):
        raise BadRecordError(f"{url} has {info['size']:,} bytes where its header needs {size:,}: {_DAMAGED}")
    width = np.dtype(_MEGATRON_TYPES[code]).itemsize
    lengths = FileArray(url, "<i4", count, _MEGATRON_HEADER.size)
    offsets = FileArray(url, "<i8", count, lengths.offset + 4 * count)
    documents = FileArray(url, "<i8", bounds, offsets.offset + 8 * count)
    needed = offsets.item(count - 1) + width * lengths.item(count - 1) if count else 0
    if needed != file.size:
        raise BadRecordError(f"it has {file.size:,} bytes where {url} needs {needed:,}: {_DAMAGED}")

    def ends() -> Iterator[np.ndarray]:
        position = 0
        for span in chunks(count):
            sizes = lengths.read(*span).astype(np.int64) * width
            if sizes.min() < 0 or not np.array_equal(offsets.read(*span), position + np.cumsum(sizes) - sizes):
                raise BadRecordError(f"{url} is damaged: its offsets do not follow from its lengths")
            position += int(sizes.sum())
        for span in chunks(bounds, 1 << 16):
            firsts = documents.read(*span)
            if firsts[0] < 0 or firsts[-1] > count or (np.diff(firsts) < 0).any():
                raise BadRecordError(f"{url} is damaged: its document bounds do not ascend within its sequences")
            if len(firsts := firsts[firsts < count]):
                yield offsets.read(int(firsts[0]), int(firsts[-1]) + 1)[firsts - firsts[0]] // width

    return TokenFile(InPlace(file.url), _MEGATRON_TYPES[code], file.size // width, ends())


def _datatrove(file: File, vocabulary: int) -> TokenFile:
    width = None
    if file_at(metadata := _beside(file.url, ".metadata")):
        _, bar, stated = read_head(metadata).decode(errors="replace").partition("\n")[0].strip().rpartition("|")
        if bar and stated not in ("2", "4"):
            raise BadRecordError(f"{metadata} says that a token takes '{stated[:20]}' bytes, not 2 or 4")
        width = int(stated) if bar else None
    if not (info := file_at(url := _beside(file.url, ".index"))) or not file.size:
        return _headerless(file, f"<u{width or (4 if vocabulary > 1 << 16 else 2)}")
    count, remainder = divmod(info["size"], 8)
    index = FileArray(url, "<u8", count)
    tokens = index.item(count - 1) if count else 0
    if remainder or file.size not in ([width * tokens] if width else [2 * tokens, 4 * tokens]):
        raise BadRecordError(f"it has {file.size:,} bytes, and {url} counts {tokens:,} tokens: {_DAMAGED}")
    return _headerless(file, f"<u{file.size // tokens}", (index.read(*span) for span in chunks(count)))


def token_column(schema: Any, source: Source) -> tuple[str, bool] | None:
    """The name of the token column and whether it holds lists, or None if the source reads text."""
    from pyarrow import types

    names = {name.casefold(): name for name in schema.names} | {name: name for name in schema.names}
    wanted = [source.column, source.column.casefold()] if source.column else ["input_ids", "value"]
    for name in (names[name] for name in wanted if name in names and not source.has_examples):
        kind = schema.field(name).type
        nested = types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)
        if types.is_integer(kind.value_type if nested else kind):
            return name, nested
    return None


def _lance(file: File, source: Source) -> TokenFile:
    dataset = open_lance(file.url)
    column, nested = token_column(dataset.schema, source) or ("", False)
    location, rows = InPlace(file.url, column=column, version=dataset.version, nested=nested), dataset.count_rows()
    if not nested:
        return TokenFile(location, "<i8", rows)

    def ends() -> Iterator[np.ndarray]:
        position = 0
        for batch in dataset.to_batches([column], batch_size=1024):
            lengths = batch.column(0).value_lengths().fill_null(0).to_numpy()
            yield position + np.cumsum(lengths, dtype=np.int64)
            position += int(lengths.sum(dtype=np.int64))

    head = dataset.head(1024, columns=[column]).column(0).combine_chunks()
    return TokenFile(location, "<i8", len(head.flatten()) * rows // max(len(head), 1), ends())


def index_tokens(folder: Path, key: str, file: File, entry: CatalogEntry, limit: int | None) -> Shard:
    """Index a token file as a shard. Without an index, a scan finds its documents, unless packing needs none."""
    try:
        layout = read_layout(file, entry.source, entry.encoder.size)
        ends, location = layout.ends, layout.location
        if ends is None and (limit or not entry.data.packing):
            ends = _scan_for_ends(location.array(layout.dtype, layout.tokens), entry.separator)
        documents, tokens = _write_ends(folder, ends, layout.tokens, limit, keep_empty=location.nested)
    except BadRecordError as cause:
        raise UserError(f"{file.url}: {cause}.") from None
    except OSError as error:
        if io_failure(error):
            raise
        raise UserError(f"Cannot index {file.url}: {first_line(error)}") from None
    shard = Shard(key, layout.dtype, tokens, documents, "", in_place=location)
    arrays = shard.arrays(folder)
    marked = layout.ends is None or _has_end_tokens(arrays["tokens"], arrays["ends"], entry.separator)
    check = partial(check_ids, vocabulary=entry.encoder.size, url=file.url)
    checksum = sampled_checksum(arrays["tokens"], None if marked else arrays["ends"], check)
    return replace(shard, checksum=checksum, marked=marked)


def _scan_for_ends(array: Array, end: int) -> Iterator[np.ndarray]:
    """Yield the offset after each end token. One at the very start of the file, as in llm.c, ends no document."""
    for start, stop in chunks(array.length):
        found = start + 1 + np.flatnonzero(array.read(start, stop) == end)
        yield found[found > 1]


def _write_ends(
    folder: Path, ends: Iterable[np.ndarray] | None, tokens: int, limit: int | None, *, keep_empty: bool
) -> tuple[int, int]:
    """The numbers of documents and tokens kept. Lance needs `keep_empty`, as its rows are read by index."""
    documents = last = 0
    with open(folder / "ends.bin", "wb") as out:
        if ends is None:
            return 0, tokens
        for found in chain(ends, [] if keep_empty else [np.array([tokens])]):
            steps = np.diff(found := found.astype("<i8"), prepend=last)
            if (steps < 0).any():
                raise BadRecordError("its index is damaged: the documents' ends do not ascend")
            found = (found if keep_empty else found[steps > 0])[: limit and limit - documents]
            out.write(found.data)
            documents, last = documents + len(found), int(found[-1]) if len(found) else last
            if documents == limit:
                break
    return documents, last


def _has_end_tokens(array: Array, bounds: Array, end: int) -> bool:
    """Whether the documents finish with the end token, judged by a sample of them."""
    sample = sorted({(bounds.length - 1) * n // (SAMPLES - 1) for n in range(SAMPLES)}) if bounds.length else []
    return all(array.item(stop - 1) == end for stop in map(bounds.item, sample) if stop)
