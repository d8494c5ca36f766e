"""Where log lines and progress bars go."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from rich.console import Console

console = Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)
"""Progress bars draw on this too, so that log lines scroll above them."""

_logger = logging.getLogger("framework")


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if getattr(record, "file_only", False) or (getattr(record, "on_bar", False) and console.is_terminal):
            return
        if record.levelno >= logging.WARNING:
            console.print(f"{record.levelname.lower()}: {record.getMessage()}", style="yellow")
        else:
            console.print(record.getMessage())


_console_handler = _ConsoleHandler()


def log_to_console(rank: int = 0) -> None:
    """Rank 0 speaks for the job. The others only report errors."""
    _console_handler.setLevel(logging.INFO if rank == 0 else logging.ERROR)
    _logger.addHandler(_console_handler)
    _logger.setLevel(logging.INFO)
    hush("transformers.modeling_utils", "`loss_type=None` was set")  # Said of every GPT-2, whose config does not.
    hush("DeepSpeed", "Setting accelerator to CPU")  # Said when another library merely imports it.


@cache
def hush(logger: str, pattern: str) -> None:
    """Drop the lines of a library that match. For false alarms, on which a user cannot act."""
    logging.getLogger(logger).addFilter(lambda record: not re.search(pattern, str(record.msg)))


@contextmanager
def log_to_file(path: Path) -> Iterator[None]:
    path.parent.mkdir(parents=True, exist_ok=True)
    handler = logging.FileHandler(path, encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)-7s %(message)s", "%Y-%m-%d %H:%M:%S"))
    _logger.addHandler(handler)
    try:
        yield
    finally:
        _logger.removeHandler(handler)
        handler.close()


def harmless(text: str) -> str:
    """What a model wrote, with no control character for a terminal to obey."""
    return "".join(c if c.isprintable() or c in "\n\t" else c.encode("unicode_escape").decode() for c in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
