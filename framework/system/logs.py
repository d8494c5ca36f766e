"""Where log lines and progress bars go."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from rich.console import Console

from framework.system.files import fence
from framework.system.redaction import redact
from framework.system.retry import cause_of

console = Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)
"""The console of the log. Progress bars draw on it too, so that log lines scroll above them."""

_logger = logging.getLogger("framework")
# Terminal control characters, bidirectional overrides, and the surrogates for a file name's undecodable bytes.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if getattr(record, "file_only", False) or (getattr(record, "on_bar", False) and console.is_terminal):
            return
        message = printable(record.getMessage())
        if record.levelno >= logging.WARNING:
            _show(f"{record.levelname.lower()}: {message}", "yellow")
        else:
            _show(message)


def _show(message: str, style: str | None = None) -> None:
    with suppress(OSError):  # Under a scheduler stderr is a file. Rich then writes this line with the next one.
        console.print(message, style=style)


class _FileHandler(logging.Handler):
    """Opens the file for each line, so that a stale handle or a failed write costs no more than that line."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path, self._failing = path.absolute(), False
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)-7s %(message)s", "%Y-%m-%d %H:%M:%S"))

    def emit(self, record: logging.LogRecord) -> None:
        try:
            fence()
            with self._path.open("a", encoding="utf-8") as file:
                file.write(printable(self.format(record)) + "\n")
            self._failing = False
        except OSError as error:
            if not self._failing:
                _show(printable(f"warning: {self._path} is missing lines: {cause_of(error)}"), "yellow")
            self._failing = True


_console_handler = _ConsoleHandler()


def log_to_console(rank: int = 0) -> None:
    """Send the log to stderr: all of it on rank 0, and only errors on the other ranks."""
    _console_handler.setLevel(logging.INFO if rank == 0 else logging.ERROR)
    _logger.addHandler(_console_handler)
    _logger.setLevel(logging.INFO)
    suppress_log("transformers.modeling_utils", "`loss_type=None` was set")  # Wrongly logged for every GPT-2.
    # A family's default ids are checked before the tokenizer's take their place.
    suppress_log("transformers.configuration_utils", "(bos|eos)_token_id must be .* within the vocabulary")
    suppress_log("DeepSpeed", "Setting accelerator to CPU")  # Logged when another library merely imports it.


@cache
def suppress_log(logger: str, pattern: str) -> None:
    """Drop a library's log lines that match. This is for needless warnings, on which a user cannot act."""
    logging.getLogger(logger).addFilter(lambda record: not re.search(pattern, str(record.msg)))


@contextmanager
def log_to_file(path: Path) -> Iterator[None]:
    path.parent.mkdir(parents=True, exist_ok=True)
    handler = _FileHandler(path)
    _logger.addHandler(handler)
    try:
        yield
    finally:
        _logger.removeHandler(handler)
        handler.close()


def escape_control_chars(text: str) -> str:
    """Escape what a terminal would interpret in a corpus, a file's name or a model's sample."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def printable(message: str) -> str:
    return escape_control_chars(redact(message))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


# Where the fp8 extra is installed, importing transformers imports torchao, whose kernels for inference we never use.
suppress_log("torchao", "Failed to load")
suppress_log("torch.utils._pytree", "is an Enum subclass")
