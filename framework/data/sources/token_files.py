"""The layouts of other tools' token files: Megatron, llm.c, nanoGPT and datatrove."""

import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import fsspec
import numpy as np
from numpy.typing import NDArray

from framework.data.arrays import FileArray, chunks
from framework.data.listing import File, info_of, stamp_of
from framework.data.readers import Broken
from framework.data.readers.streams import is_archive, read_head, refuse_numpy, refuse_pointer
from framework.redaction import split_query
from framework.retry import retry

_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_LLMC_HEADER = 1024
_LLMC_KINDS = {20240520: (1, "<u2"), 20240801: (7, "<u4")}


@dataclass(frozen=True)
class TokenFile:
    dtype: str
    tokens: int
    offset: int = 0
    ends: Callable[[], Iterator[NDArray[Any]]] | None = None
    """Where the documents end, a chunk at a time, if an index says."""


def companion_stamps(file: File) -> list[str | None]:
    """Stamps of the files that describe this one."""
    names = [_megatron_index(file.url), _beside(file.url, ".index"), _beside(file.url, ".metadata")]
    return [stamp_of(info) if info else None for info in map(_info, names)]


def describe(file: File, vocabulary: int, dtype: str | None) -> TokenFile:
    """`dtype` is the source's."""
    refuse_pointer(head := read_head(file.url))
    refuse_numpy(head)
    if is_archive(head) and not file.url.endswith((".bin", ".ds")):
        raise Broken("tokens are read in place, so the file cannot be compressed. Unpack it")
    if file.format == "datatrove":
        return _datatrove(file, vocabulary)
    magic, _, count = struct.unpack_from("<3i", head.ljust(12, b"\0"))
    has_header = magic in _LLMC_KINDS or (
        count > 0 and file.size - _LLMC_HEADER in (2 * count, 4 * count) and not any(head[12:1024])
    )
    if file.format == "megatron" or (file.format == "bin" and _info(_megatron_index(file.url))):
        found = _megatron(file)
    elif file.format == "llmc" or (file.format == "bin" and has_header):
        found = _llmc(file, head)
    else:
        return _headerless(file, _bare_type(head, vocabulary, dtype))
    if dtype:
        raise Broken("its header or index gives the type of its ids. Remove the source's dtype")
    return found


def _bare_type(head: bytes, vocabulary: int, stated: str | None) -> str:
    """Ids that are read as narrower ones would train without an error, on a 0 after each."""
    advice = "Set the source's dtype to uint16, uint32 or int64, or put its Megatron .idx beside it"
    if vocabulary > 1 << 16 and not stated:
        raise Broken(f"nothing says how wide its ids are, and 16 bits cannot hold {vocabulary:,} tokens. {advice}")
    dtype = np.dtype(stated or "uint16").newbyteorder("<")
    ids = np.frombuffer(head, dtype, len(head) // dtype.itemsize)
    if len(ids) >= 32 and ids.any() and not ids[1::2].any():
        raise Broken(f"read as {dtype.name}, every second id is 0, so they are likely wider. {advice}")
    return dtype.str


def _info(url: str) -> dict[str, Any] | None:
    return retry(lambda: info_of(*fsspec.url_to_fs(url)), f"look for {url}")


def _beside(url: str, suffix: str, instead_of: str = "") -> str:
    path, query = split_query(url)
    return path.removesuffix(instead_of) + suffix + query


def _headerless(file: File, dtype: str, ends: Any = None) -> TokenFile:
    tokens, spare = divmod(file.size, width := np.dtype(dtype).itemsize)
    if spare:
        raise Broken(f"its {file.size:,} bytes are no whole number of {width}-byte tokens: it is cut short")
    return TokenFile(dtype, tokens, ends=ends)


def _llmc(file: File, head: bytes) -> TokenFile:
    if len(head) < _LLMC_HEADER:
        raise Broken(f"it is cut short: an llm.c header alone takes {_LLMC_HEADER} bytes")
    magic, version, count = struct.unpack_from("<3i", head)
    if magic not in _LLMC_KINDS:
        raise Broken(f"its llm.c header is damaged: the magic number is {magic}, not 20240520 or 20240801")
    known, dtype = _LLMC_KINDS[magic]
    if version != known:
        raise Broken(f"its llm.c header has version {version}, and only {known} goes with the magic number {magic}")
    if file.size != _LLMC_HEADER + count * np.dtype(dtype).itemsize:
        held = (file.size - _LLMC_HEADER) // np.dtype(dtype).itemsize
        raise Broken(f"its llm.c header counts {count:,} tokens, but it holds {held:,}: it is cut short or damaged")
    return TokenFile(dtype, count, _LLMC_HEADER)


def _megatron_index(url: str) -> str:
    return _beside(url, ".idx", instead_of=".bin")


def _megatron(file: File) -> TokenFile:
    url = _megatron_index(file.url)
    if not (info := _info(url)):
        raise Broken(f"its Megatron index, {url}, is missing")
    refuse_pointer(head := read_head(url))
    if len(head) < _MEGATRON_HEADER.size or not head.startswith(b"MMIDIDX\0\0"):
        raise Broken(f"{url} is damaged, or not a Megatron index: it does not start with an MMIDIDX header")
    _, version, code, count, bounds = _MEGATRON_HEADER.unpack_from(head)
    if version != 1:
        raise Broken(f"{url} has version {version}, and only version 1 is known")
    if code not in _MEGATRON_TYPES:
        raise Broken(
            f"{url} has type code {code}, which is {'for floats' if code in (6, 7) else 'unknown'}, not tokens"
        )
    size = _MEGATRON_HEADER.size + 12 * count + 8 * bounds
    if info["size"] not in (size, size + count):
        raise Broken(f"{url} has {info['size']:,} bytes where its header needs {size:,}: it is cut short or damaged")
    width = np.dtype(_MEGATRON_TYPES[code]).itemsize
    lengths = FileArray(url, "<i4", count, _MEGATRON_HEADER.size)
    offsets = FileArray(url, "<i8", count, lengths.offset + 4 * count)
    documents = FileArray(url, "<i8", bounds, offsets.offset + 8 * count)
    needed = int(offsets.read(count - 1, count)[0]) + width * int(lengths.read(count - 1, count)[0]) if count else 0
    if needed != file.size:
        raise Broken(f"it has {file.size:,} bytes where {url} needs {needed:,}: one of them is cut short or damaged")

    def ends() -> Iterator[NDArray[Any]]:
        position = 0
        for span in chunks(count):
            sizes = lengths.read(*span).astype(np.int64) * width
            if sizes.min() < 0 or not np.array_equal(offsets.read(*span), position + np.cumsum(sizes) - sizes):
                raise Broken(f"{url} is damaged: its offsets do not follow from its lengths")
            position += int(sizes.sum())
        for span in chunks(bounds, 1 << 16):
            firsts = documents.read(*span)
            if firsts[0] < 0 or firsts[-1] > count or (np.diff(firsts) < 0).any():
                raise Broken(f"{url} is damaged: its document bounds do not ascend within its sequences")
            if len(firsts := firsts[firsts < count]):
                yield offsets.read(int(firsts[0]), int(firsts[-1]) + 1)[firsts - firsts[0]] // width

    return TokenFile(_MEGATRON_TYPES[code], file.size // width, ends=ends)


def _datatrove(file: File, vocabulary: int) -> TokenFile:
    width = None
    if _info(metadata := _beside(file.url, ".metadata")):
        _, bar, stated = read_head(metadata).decode(errors="replace").partition("\n")[0].strip().rpartition("|")
        if bar and stated not in ("2", "4"):
            raise Broken(f"{metadata} says that a token takes '{stated[:20]}' bytes, not 2 or 4")
        width = int(stated) if bar else None
    if not (info := _info(url := _beside(file.url, ".index"))) or not file.size:
        return _headerless(file, f"<u{width or (4 if vocabulary > 1 << 16 else 2)}")
    count, spare = divmod(info["size"], 8)
    index = FileArray(url, "<u8", count)
    tokens = int(index.read(count - 1, count)[0]) if count else 0
    if spare or file.size not in ([width * tokens] if width else [2 * tokens, 4 * tokens]):
        raise Broken(f"it has {file.size:,} bytes, and {url} counts {tokens:,} tokens: one is cut short or damaged")
    return _headerless(file, f"<u{file.size // tokens}", lambda: (index.read(*span) for span in chunks(count)))
