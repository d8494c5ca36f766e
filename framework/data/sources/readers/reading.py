"""What all readers share: where they are, what they have left out, and how a column is found."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from framework.config.data import Source
from framework.data.listing import STDLIB
from framework.errors import UserError
from framework.redaction import redact
from framework.retry import io_failure

MAX_RECORD = 100_000_000
"""Characters in one line, row or JSON value. A text file that is one document has no limit."""
MAX_NESTING = 100

Record = dict[str, Any]


class Broken(Exception):
    """A record or a file cannot be read. The message gives the cause and the fix, but not the place."""


def too_long() -> Broken:
    return Broken(f"a record is longer than the limit of {MAX_RECORD:,} characters")


class Reading:
    """One pass over some of a source's files."""

    def __init__(self, source: Source, advance: Callable[[int], None] = lambda size: None) -> None:
        self.source, self.advance = source, advance
        self.skips = source.on_error == "skip" or source.path.startswith(STDLIB)
        self.notes: Counter[str] = Counter()
        self.first_problem: str | None = None
        self.enter("")

    def enter(self, url: str) -> None:
        self.url, self.unit, self.at = url, "line", 0
        self.before: Callable[[], int] = int
        """Counts the lines before the place where reading began. It is slow, so only a message asks."""

    def problem(self, cause: object, counted_as: str = "broken records left out") -> None:
        """Stop with the place and the cause, or count it if the source says to skip.

        Only wrong content is a problem. What the machine failed to do must not leave a shorter corpus in the cache.
        """
        if (
            isinstance(cause, Broken)
            and (error := cause.__context__)
            and (io_failure(cause) or isinstance(error, MemoryError))
        ):
            raise error
        if self.first_problem is None:
            place = f", {self.unit} {self.before() + self.at}" if self.at else ""
            self.first_problem = redact(f"{self.url}{place}: {str(cause).rstrip('.')}.")
        if not self.skips:
            raise UserError(f"{self.first_problem} To leave out what is broken, set the source's on_error: skip.")
        self.notes[counted_as] += 1


def plain(name: str) -> str:
    return name.strip().strip("\ufeff").casefold()


def find_column(wanted: str, names: Iterable[str]) -> str:
    """The name as the file spells it. Letter case and spaces around it count only where two columns need them to."""
    names = list(names)
    found = [name for name in names if name == wanted] or [name for name in names if plain(name) == plain(wanted)]
    if len(found) > 1:
        raise Broken(f"{len(found)} columns are named '{wanted}'. Rename all but one")
    if not found:
        raise no_column(wanted, names)
    return found[0]


def find_columns(source: Source, names: Iterable[str]) -> dict[str, str]:
    """The file's name for each of the source's columns, and for each optional one that it has."""
    names = list(names)
    present = [column for column in source.optional_columns if column in map(plain, names)]
    return {column: find_column(column, names) for column in (*source.columns, *present)}


def no_column(wanted: str, names: list[str]) -> Broken:
    listed = ", ".join(repr(name[:40]) for name in names[:30]) or "none"
    role = "column" if wanted == "text" else "column, prompt, completion or messages"
    return Broken(f"there is no column '{wanted}'. The columns are {listed}; give one of them as the source's {role}")


def is_unicode(text: str) -> bool:
    """False for lone surrogates, which is also what bytes that cannot be decoded are read as."""
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False
