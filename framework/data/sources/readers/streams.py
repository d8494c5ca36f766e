"""From a file's bytes to its lines: decompression, the byte-order mark and line ends."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any

from framework.data.readers import reading as limits
from framework.data.readers.reading import Broken, Reading, is_unicode, too_long
from framework.data.readers.source_file import open_raw
from framework.errors import first_line

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

FileSpan = tuple[int, int] | None
"""A part of a file, in bytes, row groups or rows. None is all of it."""

HEAD = 4096
_BUFFER = 1 << 18
_LONG_WINDOW: Any = {zstd.DecompressionParameter.window_log_max: 31}
_ARCHIVES: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": lambda file: zstd.open(file, options=_LONG_WINDOW),
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
}
_MARKS = {
    **dict.fromkeys((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    **dict.fromkeys((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
    codecs.BOM_UTF8: "utf-8-sig",
}
# Decoding runs ahead of the line being read. A mark in place of the bad bytes lets the right line take the blame.
codecs.register_error("framework.mark", lambda error: ("\udcff", error.end))


def read_head(url: str) -> bytes:
    with open_raw(url) as file:
        return file.read(HEAD)


def refuse_pointer(head: bytes) -> None:
    if head.startswith(b"version https://git-lfs.github.com/spec/"):
        raise Broken("it is a Git LFS pointer, not the data. Fetch the data with `git lfs pull`")


def refuse_numpy(head: bytes) -> None:
    if head.startswith(b"\x93NUMPY"):
        raise Broken("it is a NumPy array. If it holds tokens, write them to a .bin with `tofile`, and set dtype")


def is_archive(head: bytes) -> bool:
    return any(re.match(magic, head) for magic in _ARCHIVES)


def encoding_of(head: bytes, stated: str) -> str:
    return next((name for mark, name in _MARKS.items() if head.startswith(mark)), stated)


class _Window(io.RawIOBase):
    """The next `size` bytes of a file, reported as they are read."""

    def __init__(self, file: IO[bytes], size: int, reading: Reading) -> None:
        self._file, self._left, self._reading = file, size, reading

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        content = self._file.read(min(len(buffer), self._left))
        buffer[: len(content)] = content
        self._left -= len(content)
        self._reading.advance(len(content))
        return len(content)


@contextmanager
def open_bytes(url: str, span: FileSpan, reading: Reading) -> Iterator[io.BufferedReader]:
    """The content, decompressed if its first bytes say so. With a span, the lines that start within it."""
    try:
        with ExitStack() as stack:
            raw, size = stack.enter_context(open_raw(url)), sys.maxsize
            if span:
                stop, start = _line_start(raw, span[1]), _line_start(raw, span[0])
                size, reading.before = stop - raw.seek(start), lambda: _count_lines(url, start)
            stream: Any = io.BufferedReader(_Window(raw, size, reading), _BUFFER)
            refuse_pointer(head := stream.peek(HEAD))
            for magic, decompress in _ARCHIVES.items():
                if not span and re.match(magic, head):
                    stream = io.BufferedReader(stack.enter_context(decompress(stream)), _BUFFER)
            yield stream
    except EOFError:
        raise Broken("the archive is cut short. Download or copy it again") from None
    except (OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        raise Broken(f"the archive is damaged ({first_line(error)})") from None


@contextmanager
def open_text(url: str, span: FileSpan, reading: Reading) -> Iterator[io.TextIOWrapper]:
    """Every line end reads as a line feed."""
    with open_bytes(url, span, reading) as stream:
        head = stream.peek(HEAD)[:HEAD]
        encoding = encoding_of(head, reading.source.encoding)
        if head.startswith(b"PK\x03\x04") or head[257:263] in (b"ustar\0", b"ustar "):
            raise Broken("it is a zip or tar archive. Unpack it, and give the folder as the path")
        refuse_numpy(head)
        if not encoding.startswith(("utf-16", "utf-32")) and 10 * head.count(0) > len(head):
            raise Broken("it is binary, or UTF-16 with no byte-order mark. Set the source's format, or its encoding")
        try:
            yield io.TextIOWrapper(stream, encoding, "framework.mark")
        except UnicodeError as error:
            raise Broken(f"it is not {encoding} ({error}). Set the source's encoding, such as utf-16-le") from None


def not_text(stream: io.TextIOWrapper) -> Broken:
    encoding = stream.encoding.upper().removesuffix("-SIG")
    return Broken(f"the bytes are not valid {encoding}. Set the source's encoding, such as cp1252 or latin-1")


def lines(stream: io.TextIOWrapper, reading: Reading) -> Iterator[str]:
    """Each line that can be read, with its end."""
    while line := stream.readline(limits.MAX_RECORD + 1):
        reading.at += 1
        if len(line) > limits.MAX_RECORD and not line.endswith("\n"):
            reading.problem(too_long())
            while line and not line.endswith("\n"):
                line = stream.readline(_BUFFER)
        elif is_unicode(line):
            yield line
        else:
            reading.problem(not_text(stream))


def _line_start(file: IO[bytes], offset: int) -> int:
    """Where the first line starts that does not start before `offset`."""
    if not offset:
        return 0
    at = file.seek(offset - 1)
    while block := file.read(1 << 16):
        if (end := block.find(b"\n")) >= 0:
            return at + end + 1
        at += len(block)
    return at


def _count_lines(url: str, size: int) -> int:
    with open_raw(url) as file:
        return sum(file.read(min(_BUFFER, size - at)).count(b"\n") for at in range(0, size, _BUFFER))
