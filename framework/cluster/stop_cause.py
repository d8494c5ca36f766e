"""Why a job exits before the end of its run."""

from enum import StrEnum


class StopCause(StrEnum):
    """The value is stored as `cause` in status.json. Code decides by it, and never by the `reason` beside it."""

    SIGNAL = "signal"
    STEP = "step"
    TIME_LIMIT = "time limit"
    STOP_FILE = "stop file"
    LAUNCHER_GONE = "launcher gone"
    CALLBACK = "callback"
    DIVERGENCE = "divergence"
    """The only one with which a job fails, and does not save."""
