"""Keeps standard output for a command's result, which may be piped."""

import sys
from contextlib import AbstractContextManager, redirect_stdout

from framework.system.logs import printable


def say(*lines: object) -> None:
    """Print a result, with secrets redacted and control characters escaped."""
    print(printable("\n".join(map(str, lines))))


def library_output_to_stderr() -> AbstractContextManager[object]:
    """In this context, prints go to standard error. DeepSpeed prints even when transformers only imports it."""
    return redirect_stdout(sys.stderr)
