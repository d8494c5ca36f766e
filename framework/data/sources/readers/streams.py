"""Turn a file's bytes into lines of text: decompression, byte-order marks and line endings."""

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

from fsspec.utils import seek_delimiter

from framework.data.sources.readers.reading import BadRecordError, Reading, is_unicode, too_long_error
from framework.data.sources.readers.source_file import open_raw
from framework.system import limits
from framework.system.errors import first_line

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

HEAD_BYTES = 4096
_BUFFER = 1 << 18
_LONG_WINDOW: Any = {zstd.DecompressionParameter.window_log_max: 31}
# fsspec picks a codec by the suffix and rejects `zstd --long`. xopen takes the output of pzstd for plain text.
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": lambda file: zstd.open(file, options=_LONG_WINDOW),
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
}
_BOMS = {
    **dict.fromkeys((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    **dict.fromkeys((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
    codecs.BOM_UTF8: "utf-8-sig",
}
# The decoder reads ahead, so raising there would blame the wrong line. Bad bytes become a lone surrogate instead.
# "surrogateescape" does the same only for bytes above 127, which is not enough for UTF-16.
codecs.register_error("framework.mark", lambda error: ("\udcff", error.end))


def read_head(url: str) -> bytes:
    with open_raw(url) as file:
        return file.read(HEAD_BYTES)


def refuse_lfs_pointer(head: bytes) -> None:
    if head.startswith(b"version https://git-lfs.github.com/spec/"):
        raise BadRecordError("it is a Git LFS pointer, not the data. Fetch the data with `git lfs pull`")


def refuse_numpy(head: bytes) -> None:
    if head.startswith(b"\x93NUMPY"):
        raise BadRecordError("it is a NumPy array. If it holds tokens, set the source's format: nanogpt")


def is_compressed(head: bytes) -> bool:
    return any(re.match(magic, head) for magic in _DECOMPRESSORS)


def detect_encoding(head: bytes, default: str) -> str:
    return next((name for bom, name in _BOMS.items() if head.startswith(bom)), default)


class _LimitedReader(io.RawIOBase):
    """Reads at most `size` bytes of a file, and reports its progress."""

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
def open_bytes(reading: Reading) -> Iterator[io.BufferedReader]:
    """Open a file, decompressed if its magic bytes say so. With a span, read only the lines that start within it."""
    url, span = reading.file.url, reading.span
    try:
        with ExitStack() as stack:
            raw, size = stack.enter_context(open_raw(url)), sys.maxsize
            if span:
                stop, start = _line_start(raw, span[1]), _line_start(raw, span[0])
                size, reading.count_earlier_lines = stop - start, lambda: _count_lines(url, start)
            stream: Any = io.BufferedReader(_LimitedReader(raw, size, reading), _BUFFER)
            refuse_lfs_pointer(head := stream.peek(HEAD_BYTES))
            for magic, decompress in _DECOMPRESSORS.items():
                if not span and re.match(magic, head):
                    stream = io.BufferedReader(stack.enter_context(decompress(stream)), _BUFFER)
            yield stream
    except EOFError:
        raise BadRecordError("the compressed file is cut short. Download or copy it again") from None
    except (OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        raise BadRecordError(f"the compressed file is damaged ({first_line(error)})") from None


@contextmanager
def open_text(reading: Reading) -> Iterator[io.TextIOWrapper]:
    """Open a file as text, with universal newlines."""
    with open_bytes(reading) as stream:
        head = stream.peek(HEAD_BYTES)[:HEAD_BYTES]
        encoding = detect_encoding(head, reading.source.encoding)
        if head.startswith(b"PK\x03\x04") or head[257:263] in (b"ustar\0", b"ustar "):
            raise BadRecordError("it is a zip or tar archive. Unpack it, and give the folder as the path")
        refuse_numpy(head)
        if not encoding.startswith(("utf-16", "utf-32")) and 10 * head.count(0) > len(head):
            raise BadRecordError(
                "it is binary, or UTF-16 with no byte-order mark. Set the source's encoding, or for bare token ids its "
                "format: nanogpt"
            )
        try:
            yield io.TextIOWrapper(stream, encoding, "framework.mark")
        except UnicodeError as error:
            advice = "Set the source's encoding, such as utf-16-le"
            raise BadRecordError(f"it is not {encoding} ({error}). {advice}") from None


def decode_error(stream: io.TextIOWrapper) -> BadRecordError:
    encoding = stream.encoding.upper().removesuffix("-SIG")
    return BadRecordError(f"the bytes are not valid {encoding}. Set the source's encoding, such as cp1252 or latin-1")


def lines(stream: io.TextIOWrapper, reading: Reading) -> Iterator[str]:
    """Yield each valid line, including its line feed."""
    while line := stream.readline(limits.RECORD_CHARACTERS + 1):
        reading.position += 1
        if len(line) > limits.RECORD_CHARACTERS and not line.endswith("\n"):
            reading.fail_or_skip(too_long_error())
            while line and not line.endswith("\n"):
                line = stream.readline(_BUFFER)
        elif is_unicode(line):
            yield line
        else:
            reading.fail_or_skip(decode_error(stream))


def _line_start(file: IO[bytes], offset: int) -> int:
    """Seek to the first line that starts at or after `offset`, and return its position."""
    file.seek(max(offset - 1, 0))
    seek_delimiter(file, b"\n", 1 << 16)
    return file.tell()


def _count_lines(url: str, size: int) -> int:
    with open_raw(url) as file:
        return sum(file.read(min(_BUFFER, size - at)).count(b"\n") for at in range(0, size, _BUFFER))
