"""What all readers share: opening a file as bytes or text, the position in it, broken records, and column lookup."""

import codecs
import io
import lzma
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, Self, TypeVar

import fsspec
import webencodings
from fsspec.compression import compr, register_compression
from fsspec.utils import seek_delimiter

from framework.config.data import Source
from framework.data.listing import STDLIB, File, compression_of, is_bucket
from framework.system import limits
from framework.system.errors import UserError, first_line
from framework.system.redaction import redact
from framework.system.retry import cause_of, io_failure, is_transient

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

T = TypeVar("T")

_HEAD_BYTES = 4096
UNDECODABLE = "\udcff"
"""Stands for bytes that are not valid. The decoder reads ahead, so an error from it would blame the wrong line."""
_BUFFER, _READ_AHEAD = 1 << 18, 1 << 22
_BINARY = (
    "it is binary, UTF-32, or UTF-16 with no byte-order mark. Unpack an archive, give a compressed file its suffix, "
    "and for bare token ids set the source's format: nanogpt. For text, save it as UTF-8, or set the source's encoding"
)

codecs.register_error("framework.mark", lambda error: (UNDECODABLE, error.end))
# fsspec's own zstd refuses the large windows of `zstd --long`.
_LONG_WINDOW: Any = {zstd.DecompressionParameter.window_log_max: 31}
register_compression("zstd-long", partial(zstd.ZstdFile, options=_LONG_WINDOW), [])

Record = dict[str, Any]
FileSpan = tuple[int, int] | None
"""A range of a file's bytes, which stands for the same share of a table's rows. None means the entire file."""


class BadRecordError(Exception):
    """A record or a file cannot be read. The message gives the cause and the fix, and `Reading` adds the location."""


def too_long_error() -> BadRecordError:
    return BadRecordError(f"a record is longer than the limit of {limits.RECORD_CHARACTERS:,} characters")


class Reading:
    """The state of one pass over a source's files: the current file and line, and counts of what was skipped."""

    def __init__(self, source: Source, advance: Callable[[int], None] = lambda size: None) -> None:
        self.source, self.advance = source, advance
        self.skip_errors = source.on_error == "skip" or source.path.startswith(STDLIB)
        self.notes: Counter[str] = Counter()
        self.first_problem: str | None = None
        self.content: bytes | None = None
        """The current file, if it has been fetched ahead."""
        self.is_skipping = False
        """Whether the reader is on its way to its span. What is broken there belongs to another span."""

    def start_file(self, file: File, span: FileSpan = None) -> Self:
        self.file, self.span, self.unit, self.position = file, span, "line", 0
        self.first_line = 0
        """Where the latest document began, if the reader has moved on from there."""
        self.rows: int | None = None
        """The number of rows in the file, if its format states that."""
        self.count_earlier_lines: Callable[[], int] = lambda: 0
        """Counts the lines before the span being read, which is slow."""
        self.first_byte = 0
        """The offset from which `position` counts lines."""
        return self

    def fail_or_skip(self, cause: object, counted_as: str = "broken records left out") -> None:
        """Raise an error with the location and the cause, or only count it if the source has `on_error: skip`.

        I/O and memory errors are always raised: skipping them would leave a truncated corpus in the cache.
        """
        error = cause.__context__ if isinstance(cause, BadRecordError) else None
        if error and (io_failure(error) or isinstance(error, MemoryError)):
            raise error
        if self.is_skipping:
            return
        if self.first_problem is None:
            location = f", {self.unit} {self.count_earlier_lines() + self.position}" if self.position else ""
            self.first_problem = redact(f"{self.file.url}{location}: {str(cause).rstrip('.')}.")
        if not self.skip_errors:
            raise UserError(f"{self.first_problem} To leave out what is broken, set the source's on_error: skip.")
        self.notes[counted_as] += 1

    @contextmanager
    def broken_file(self, *, left_out: bool = False) -> Iterator[None]:
        """Handle an error that ends the reading of a file. With `left_out`, nothing of the file has been used."""
        try:
            yield
        except BadRecordError as cause:
            self.is_skipping = False
            kind = "slices of broken files" if self.span else "broken files"
            self.fail_or_skip(cause, f"{kind} {'left out' if left_out else 'read up to the fault'}")


def normalize_name(name: str) -> str:
    return name.strip().strip("\ufeff").casefold()


def find_column(wanted: str, names: list[str], key: str = "") -> str:
    """The file's spelling of a column. An exact match wins over one that ignores case and outer spaces."""
    exact = [name for name in names if name == wanted]
    found = exact or [name for name in names if normalize_name(name) == normalize_name(wanted)]
    if len(found) > 1:
        raise BadRecordError(f"{len(found)} columns are named '{wanted}'. Rename all but one")
    if not found:
        raise no_column_error(wanted, names, key)
    return found[0]


def find_columns(source: Source, names: Iterable[str]) -> dict[str, str]:
    """Map the source's columns, and the optional ones that the file has, to the file's names for them."""
    names = list(names)
    present = [column for column in source.optional_columns if column in map(normalize_name, names)]
    return {column: find_column(column, names) for column in (*source.columns, *present)}


def no_column_error(wanted: str, names: list[str], key: str = "") -> BadRecordError:
    listed = ", ".join(repr(name[:40]) for name in names[:30]) or "none"
    role = f"in the source's {key}" if key else "as the source's column"
    role += "" if key or wanted == "text" else ", prompt, completion or messages"
    return BadRecordError(f"there is no column '{wanted}'. The columns are {listed}; give one of them {role}")


def as_text(value: Any, column: str) -> str:
    if not isinstance(value, str):
        raise BadRecordError(f"'{column}' is {'null' if value is None else f'{value!r:.40}'}, where text is expected")
    if len(value) > limits.RECORD_CHARACTERS:
        raise too_long_error()
    if not is_unicode(value):
        raise BadRecordError(f"'{column}' holds half of a surrogate pair, which is not Unicode text")
    return value


def is_unicode(text: str) -> bool:
    """Whether the text is free of lone surrogates. Undecodable bytes are read as those too."""
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


class _SourceFile(io.RawIOBase):
    """An open file whose reads are complete, or else fail. It keeps the failure, which a decoder may hide."""

    def __init__(self, file: Any, full_size: Callable[[], int | None]) -> None:
        self._file, self._full_size = file, full_size
        self.stop = sys.maxsize
        """The offset at which reading ends."""
        self.advance: Callable[[int], None] = lambda size: None
        self.failure: Exception | None = None

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._keeping_failure(lambda: self._file.seek(offset, whence))
        return self._file.tell()

    def tell(self) -> int:
        return self._file.tell()

    def readinto(self, buffer: Any) -> int:
        content = self._keeping_failure(lambda: self._read(min(len(buffer), self.stop - self.tell())))
        buffer[: len(content)] = content
        self.advance(len(content))
        return len(content)

    def _read(self, size: int) -> bytes:
        content = b""
        while len(content) < size and (more := self._file.read(size - len(content))):
            content += more
        if len(content) < size and self.tell() < (self._full_size() or 0):
            raise ConnectionError("the response was cut short")
        return content

    def _keeping_failure(self, work: Callable[[], T]) -> T:
        try:
            return work()
        except Exception as error:
            self.failure = error
            raise


@contextmanager
def open_raw(url: str, content: bytes | None = None, **options: Any) -> Iterator[Any]:
    """Open a file as it is stored. A failure of the disk or the server is never taken for damage, and so skipped.

    `content` is the file, if it is at hand. `options` say how far fsspec reads ahead in a bucket.
    """
    file: Any
    try:
        if content is not None:
            raw = _SourceFile(file := io.BytesIO(content), lambda: None)
        elif "://" in url:
            system, path = fsspec.url_to_fs(url)
            # HTTP's own cache would join a response that was cut short to what it has, and so shift the bytes.
            sizes = {"block_size": _READ_AHEAD} | options if is_bucket(system) else {}
            file = system.open(path, "rb", **{"cache_type": "readahead"} | sizes)
            raw = _SourceFile(file, cache(lambda: getattr(file, "size", None) or system.size(path)))
        else:  # fsspec would take a name such as `A::B.txt` for a chain of URLs.
            raw = _SourceFile(file := open(url, "rb"), lambda: None)  # noqa: SIM115 - It is closed below.
    except Exception as error:  # Each fsspec driver has its own exception types.
        raise _unreadable(url, error) from error
    try:
        with file:
            yield raw
    except Exception:
        if raw.failure:
            raise _unreadable(url, raw.failure) from raw.failure
        raise


def _unreadable(url: str, error: Exception) -> Exception:
    """A transient error stays an OSError, on which the part is read again from its start."""
    message = redact(f"Cannot read {url}: {cause_of(error)}. What is prepared so far is kept.")
    return OSError(message) if is_transient(error) else UserError(message)


def read_head(url: str) -> bytes:
    with open_raw(url, cache_type="none") as file:
        return _refuse_lfs_pointer(file.read(_HEAD_BYTES))


def _refuse_lfs_pointer(head: bytes) -> bytes:
    if head.startswith(b"version https://git-lfs.github.com/spec/"):
        raise BadRecordError("it is a Git LFS pointer, not the data. Fetch the data with `git lfs pull`")
    return head


@contextmanager
def open_bytes(reading: Reading) -> Iterator[io.BufferedReader]:
    """Open a file, decompressed if its suffix says so. With a span, read only the lines that start within it."""
    url, span = reading.file.url, reading.span
    size = span[1] - span[0] if span else _READ_AHEAD
    with open_raw(url, reading.content, block_size=min(size // 16 + _HEAD_BYTES, _READ_AHEAD) if span else size) as raw:
        if span:
            raw.stop, reading.first_byte = _seek_line(raw, span[1]), _seek_line(raw, span[0])
            reading.count_earlier_lines = partial(count_lines, url, reading.first_byte)
        raw.advance, stream = reading.advance, io.BufferedReader(raw, _BUFFER)
        _refuse_lfs_pointer(stream.peek(_HEAD_BYTES))
        if not (compression := compression_of(url)):
            yield stream
            return
        try:
            with compr[compression](stream, mode="rb") as content:
                yield io.BufferedReader(content, _BUFFER)
        except EOFError:
            raise BadRecordError("the compressed file is cut short. Download or copy it again") from None
        except (OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
            raise BadRecordError(f"it is damaged, or not compressed as its suffix says ({first_line(error)})") from None


def _seek_line(file: Any, offset: int) -> int:
    """Seek to the first line that starts at or after `offset`, and return its position."""
    file.seek(max(offset - 1, 0))
    seek_delimiter(file, b"\n", 1 << 14)
    return file.tell()


def count_lines(url: str, size: int) -> int:
    with open_raw(url) as file:
        return sum(file.read(min(_BUFFER, size - at)).count(b"\n") for at in range(0, size, _BUFFER))


def decode_head(head: bytes, source: Source) -> tuple[str, str | None]:
    """The start of a file as text, and the encoding that its byte-order mark names, if it has one."""
    # Python's codec is passed, since the web's names mean other things: its latin-1 is cp1252.
    stated = webencodings.Encoding(source.encoding, codecs.lookup(source.encoding))
    text, found = webencodings.decode(head[:_HEAD_BYTES], stated, "framework.mark")
    return text, None if found is stated else found.codec_info.name


@contextmanager
def open_text(reading: Reading) -> Iterator[tuple[io.TextIOWrapper, str]]:
    """Open a file as text, with universal newlines. Beside the stream comes a preview of its start."""
    with open_bytes(reading) as stream:
        head, marked = decode_head(stream.peek(_HEAD_BYTES), reading.source)
        if "\0" in head and 10 * (head.count("\0") + head.count(UNDECODABLE)) > len(head):
            raise BadRecordError(_BINARY)
        text = io.TextIOWrapper(stream, marked or reading.source.encoding, "framework.mark")
        try:
            text.read(1 if marked else 0)  # The mark is no part of the text.
            yield text, head
        except UnicodeError as error:
            advice = "Set the source's encoding, such as utf-16-le"
            raise BadRecordError(f"it is not {text.encoding} ({error}). {advice}") from None


def decode_error(stream: io.TextIOWrapper) -> BadRecordError:
    encoding = stream.encoding.upper()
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
