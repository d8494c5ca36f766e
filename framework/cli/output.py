"""Keeping standard output for a command's result, which may be piped."""

import sys
from contextlib import AbstractContextManager, redirect_stdout

from framework.logs import printable


def say(*lines: object) -> None:
    """Print a result that holds users' names or paths."""
    print(printable("\n".join(map(str, lines))))


def libraries_aside() -> AbstractContextManager[object]:
    """Within this, what is printed goes to standard error. DeepSpeed prints when transformers so much as imports it."""
    return redirect_stdout(sys.stderr)
