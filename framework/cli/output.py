"""Keeping standard output for a command's result, which may be piped."""

import sys
from contextlib import AbstractContextManager, redirect_stdout


def libraries_aside() -> AbstractContextManager[object]:
    """Within this, what is printed goes to standard error. DeepSpeed prints when transformers so much as imports it."""
    return redirect_stdout(sys.stderr)
