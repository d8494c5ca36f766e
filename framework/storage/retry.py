"""Telling a passing fault of a disk or a server from every other error, and retrying it."""

import errno
import logging
import math
import os
import re
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from framework.errors import Failure, OutageError, RunError, UserError, first_line

log = logging.getLogger(__name__)
T = TypeVar("T")

DEFAULT_SECONDS = 30.0
_FIRST_WAIT, _LONGEST_WAIT = 0.1, 15.0
# A network file system gives EACCES while it fails over, or renews a ticket.
_PASSING = {
    *(errno.EIO, errno.ESTALE, errno.EACCES, errno.EAGAIN, errno.EBUSY, errno.EINTR, errno.ETIMEDOUT),
    *(errno.ENOTCONN, errno.ESHUTDOWN, errno.ECONNABORTED, errno.ECONNREFUSED, errno.ECONNRESET, errno.ENETDOWN),
    *(errno.ENETRESET, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.EMFILE, errno.ENFILE),
}
_NO_ROOM = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS}
# The base classes of aiohttp, httpx, requests, botocore and http.client, by name so that none need be imported.
_NETWORK_ERRORS = {
    *("TimeoutError", "ConnectionError", "ClientConnectionError", "ClientPayloadError", "TransportError"),
    *("Timeout", "ChunkedEncodingError", "HTTPClientError", "IncompleteReadError", "IncompleteRead"),
}
_LASTING_ERRORS = {"OfflineModeIsEnabled", "BrokenPipeError", "UnsupportedProtocol"}


def retry(work: Callable[[], T], what: str) -> T:
    """Call `work`, which must be safe to repeat, until no passing fault stops it. `what` follows the word "cannot"."""
    try:
        return work()  # This is the path of every read of a row, so the library only sees what has failed.
    except Exception as error:
        if not is_passing(error):
            raise
        first = [error]
    import tenacity

    def attempt() -> T:
        if first:
            raise first.pop()
        return work()

    def announce(state: tenacity.RetryCallState) -> None:
        if state.attempt_number == 1 and state.outcome and (error := state.outcome.exception()):
            log.warning("Cannot %s: %s. Trying again for up to %g s.", what, cause_of(error), patience)

    patience = _patience()
    try:
        return tenacity.Retrying(
            retry=tenacity.retry_if_exception(is_passing),
            wait=tenacity.wait_exponential(min(_FIRST_WAIT, patience / 100), max=_LONGEST_WAIT),
            stop=lambda state: state.idle_for + state.upcoming_sleep >= patience,
            before_sleep=announce,
            reraise=True,
        )(attempt)
    except Exception as error:
        if not is_passing(error):
            raise
        raise outage(what, error) from None


def retry_loading(load: Callable[[], T], name: str) -> T:
    """As `retry`, for transformers' loaders. Some report a file that a disk fails to open as one that is missing."""
    with retried_lookups(name):
        try:
            return retry(load, f"load {name}")
        except Exception as error:
            if isinstance(error, Failure) or not os.path.exists(name):
                raise
        return retry(load, f"load {name}")


@contextmanager
def retried_lookups(name: str) -> Iterator[None]:
    """`os.path.isfile` says no when a disk fails, and transformers then builds a tokenizer without that file."""
    original = os.stat

    def stat(path: Any, **options: Any) -> os.stat_result:
        try:
            return original(path, **options)
        except OSError as error:
            # A library also looks in places that are none of the user's, and that stay closed.
            if not is_passing(error) or (error.errno == errno.EACCES and not str(path).startswith(name)):
                raise
        return retry(lambda: original(path, **options), f"look for {path}")

    os.stat = stat
    try:
        yield
    finally:
        os.stat = original


def outage(what: str, error: BaseException) -> OutageError:
    return OutageError(f"Cannot {what}: {cause_of(error)}. Nothing is lost: start again when it works.")


def is_passing(error: BaseException) -> bool:
    """Whether the same call may succeed later. Libraries wrap such errors in others, so all causes count."""
    for cause in _causes(error):
        kinds = {kind.__name__ for kind in type(cause).__mro__}
        if kinds & _LASTING_ERRORS:
            return False
        if status := _http_status(cause):
            return status >= 500 or status in (408, 425, 429)
        if isinstance(cause, FileExistsError) and cause.filename and not cause.filename2:
            # `os.makedirs` blames a folder that it has failed to look up. A draft has been removed by now.
            return os.path.isdir(cause.filename) or not os.path.lexists(cause.filename)
        if kinds & _NETWORK_ERRORS or isinstance(cause, socket.gaierror) or _errno(cause) in _PASSING:
            return True
    return False


def io_failure(error: BaseException) -> RunError | None:
    """Our own words for an error of a disk or a server that nothing has explained on its way up."""
    place = next((f" {path}" for cause in _causes(error) if (path := getattr(cause, "filename", None))), "")
    if any(_errno(cause) in _NO_ROOM for cause in _causes(error)):
        return RunError(f"Cannot write{place}: {cause_of(error)}. What was saved is intact. Make room.")
    return outage(f"read or write{place}", error) if is_passing(error) else None


def cause_of(error: BaseException) -> str:
    """The system's or the server's own words, wherever they are among the causes."""
    for cause in _causes(error):
        if status := _http_status(cause):
            return f"the server answered with status {status}"
        if (number := _errno(cause)) and number > 0:
            return os.strerror(number)
    return first_line(error).rstrip(".")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """An error of ours has been judged already, so the search ends at it."""
    seen = set()
    while error is not None and not isinstance(error, Failure) and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _errno(error: BaseException) -> int | None:
    """Libraries that are written in Rust, and `shutil`, keep the number only in their message."""
    if isinstance(error, OSError) and isinstance(error.errno, int):
        return error.errno
    found = re.search(r"\(os error (\d+)\)|\[Errno (\d+)\]|Os \{ code: (\d+)", str(error))
    return int(found[found.lastindex or 0]) if found else None


def _http_status(error: BaseException) -> int | None:
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    status = getattr(response, "status_code", None) or getattr(error, "status", None)
    return status if isinstance(status, int) and status >= 400 else None


def _patience() -> float:
    text = os.environ.get("PRETRAIN_RETRY_SECONDS") or DEFAULT_SECONDS
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise UserError(f"PRETRAIN_RETRY_SECONDS is '{text}': give a number of seconds, such as 300") from None
    return seconds
