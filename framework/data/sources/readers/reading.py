"""What all readers share: the current position, the handling of bad records, and column lookup."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Self

from framework.config.data import Source
from framework.data.sources.listing import STDLIB, File
from framework.system import limits
from framework.system.errors import UserError
from framework.system.redaction import redact
from framework.system.retry import io_failure

Record = dict[str, Any]
FileSpan = tuple[int, int] | None
"""A range of a file, in bytes, row groups or rows. None means the entire file."""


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

    def start_file(self, file: File, span: FileSpan = None) -> Self:
        self.file, self.span, self.unit, self.position = file, span, "line", 0
        self.first_line = 0
        """Where the latest document began, if the reader has moved on from there."""
        self.rows: int | None = None
        """The number of rows in the file, if its format states that."""
        self.count_earlier_lines: Callable[[], int] = lambda: 0
        """Counts the lines before the span being read. It is slow, so it is called only for an error message."""
        return self

    @property
    def file_name(self) -> str:
        """A hub dataset is read one of its files at a time."""
        return f"{self.file.url}, file {self.span[0] + 1}" if self.file.format == "hub" and self.span else self.file.url

    def fail_or_skip(self, cause: object, counted_as: str = "broken records left out") -> None:
        """Raise an error with the location and the cause, or only count it if the source has `on_error: skip`.

        I/O and memory errors are always raised: skipping them would leave a truncated corpus in the cache.
        """
        error = cause.__context__ if isinstance(cause, BadRecordError) else None
        if error and (io_failure(error) or isinstance(error, MemoryError)):
            raise error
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
            self.fail_or_skip(cause, "broken files left out" if left_out else "broken files read up to the fault")


def normalize_name(name: str) -> str:
    return name.strip().strip("\ufeff").casefold()


def _find_column(wanted: str, names: list[str]) -> str:
    """The file's spelling of a column. An exact match wins over one that ignores case and outer spaces."""
    exact = [name for name in names if name == wanted]
    found = exact or [name for name in names if normalize_name(name) == normalize_name(wanted)]
    if len(found) > 1:
        raise BadRecordError(f"{len(found)} columns are named '{wanted}'. Rename all but one")
    if not found:
        raise no_column_error(wanted, names)
    return found[0]


def find_columns(source: Source, names: Iterable[str]) -> dict[str, str]:
    """Map the source's columns, and the optional ones that the file has, to the file's names for them."""
    names = list(names)
    present = [column for column in source.optional_columns if column in map(normalize_name, names)]
    return {column: _find_column(column, names) for column in (*source.columns, *present)}


def no_column_error(wanted: str, names: list[str]) -> BadRecordError:
    listed = ", ".join(repr(name[:40]) for name in names[:30]) or "none"
    role = "column" if wanted == "text" else "column, prompt, completion or messages"
    return BadRecordError(
        f"there is no column '{wanted}'. The columns are {listed}; give one of them as the source's {role}"
    )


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
