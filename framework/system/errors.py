"""The failures that end a command with a message and no traceback."""

import difflib
from collections.abc import Iterable

from framework.system.redaction import redact

HUB_ADVICE = "Check the folder or hub id; for a gated model, accept its terms and run `hf auth login` or set HF_TOKEN."


class Failure(Exception):
    """A failure that its message explains in full."""

    exit_status = 1

    def __init__(self, *arguments: object) -> None:
        super().__init__(*(redact(argument) if isinstance(argument, str) else argument for argument in arguments))


class UserError(Failure):
    """A mistake in the config or the data. The message names the key, or the file and line, and the fix."""

    exit_status = 2


class RunError(Failure):
    """The run cannot continue, as with a full disk, damaged checkpoints or divergence. A Slurm job may be requeued."""


class DivergenceError(RunError):
    """Training is unstable with these settings, and would be so again."""


class OutageError(RunError):
    """A disk or a server kept failing for as long as it was retried."""


def suggest(word: str, known: Iterable[str], fallback: str = "") -> str:
    """A sentence that offers the nearest of `known`. If none is near, it is `fallback`, or else lists them."""
    choices = sorted(known)
    if nearest := difflib.get_close_matches(word.lower(), choices, n=1):
        return f"Did you mean '{nearest[0]}'?"
    return fallback or f"Choose from: {', '.join(choices)}."


def first_line(error: BaseException) -> str:
    """The first line of a library's error, redacted, to quote inside one of ours."""
    return redact(str(error).strip().partition("\n")[0]) or type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    """On the host or on a device. torch's class goes by its name, since light commands must not import torch."""
    is_torchs = type(error).__name__ == "OutOfMemoryError" or "can't allocate memory" in str(error)
    return is_torchs or isinstance(error, MemoryError)
