"""Recognizes the transient errors of disks and servers, and retries them."""

import errno
import logging
import math
import os
import re
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import tenacity

from framework.errors import Failure, OutageError, RunError, UserError, first_line

log = logging.getLogger(__name__)
T = TypeVar("T")

_FIRST_WAIT, _LONGEST_WAIT = 0.1, 15.0
# A network file system gives EACCES while it fails over, or renews a Kerberos ticket.
_TRANSIENT_ERRNOS = {
    *(errno.EIO, errno.ESTALE, errno.EACCES, errno.EAGAIN, errno.EBUSY, errno.EINTR, errno.ETIMEDOUT),
    *(errno.ENOTCONN, errno.ESHUTDOWN, errno.ECONNABORTED, errno.ECONNREFUSED, errno.ECONNRESET, errno.ENETDOWN),
    *(errno.ENETRESET, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.EMFILE, errno.ENFILE),
}
_DISK_FULL_ERRNOS = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS}
# The base classes of aiohttp, httpx, requests, botocore and http.client, by name so that none need be imported.
_NETWORK_ERRORS = {
    *("TimeoutError", "ConnectionError", "ClientConnectionError", "ClientPayloadError", "TransportError"),
    *("Timeout", "ChunkedEncodingError", "HTTPClientError", "IncompleteReadError", "IncompleteRead"),
}
_PERMANENT_ERRORS = {"OfflineModeIsEnabled", "BrokenPipeError", "UnsupportedProtocol"}


def retry(work: Callable[[], T], what: str) -> T:
    """Call `work`, which must be safe to repeat, and retry transient errors. `what` follows "Cannot" in messages."""
    try:
        return work()  # Every read of a row comes through here, so tenacity is set up only after a failure.
    except Exception as error:
        if not is_transient(error):
            raise
        if not (limit := retry_seconds()):
            raise outage(what, error) from None
        log.warning("Cannot %s: %s. Trying again for up to %g s.", what, cause_of(error), limit)
    time.sleep(first_wait := min(_FIRST_WAIT, limit / 100))
    try:
        return tenacity.Retrying(
            retry=tenacity.retry_if_exception(is_transient),
            wait=tenacity.wait_exponential(2 * first_wait, max=_LONGEST_WAIT),
            stop=lambda state: first_wait + state.idle_for + state.upcoming_sleep >= limit,
        )(work)
    except tenacity.RetryError as error:
        raise outage(what, error.last_attempt.exception() or error) from None


def retry_loading(load: Callable[[], T], name: str) -> T:
    """`retry` for transformers' loaders, some of which report a file that failed to open as missing."""
    with retried_lookups(name):
        try:
            return retry(load, f"load {name}")
        except Exception as error:
            if isinstance(error, Failure) or not os.path.exists(name):
                raise
        return retry(load, f"load {name}")


@contextmanager
def retried_lookups(name: str) -> Iterator[None]:
    """Retry `os.stat`. On a disk error `os.path.isfile` is false, and transformers would load without that file."""
    original = os.stat

    def stat(path: Any, **options: Any) -> os.stat_result:
        try:
            return original(path, **options)
        except OSError as error:
            # Libraries also probe paths outside the user's folder, where a denied permission is permanent.
            if not is_transient(error) or (error.errno == errno.EACCES and not str(path).startswith(name)):
                raise
        return retry(lambda: original(path, **options), f"look for {path}")

    os.stat = stat
    try:
        yield
    finally:
        os.stat = original


def outage(what: str, error: BaseException) -> OutageError:
    return OutageError(f"Cannot {what}: {cause_of(error)}. Nothing is lost: start again when it works.")


def is_transient(error: BaseException) -> bool:
    """Whether the same call may succeed later. Libraries wrap such errors, so the whole chain of causes is checked."""
    for cause in _causes(error):
        kinds = {kind.__name__ for kind in type(cause).__mro__}
        if kinds & _PERMANENT_ERRORS:
            return False
        if status := _http_status(cause):
            return status >= 500 or status in (408, 425, 429)
        if isinstance(cause, FileExistsError) and cause.filename and not cause.filename2:
            # `os.makedirs` raises this when it fails to stat a folder. A temporary folder has been removed by now.
            return os.path.isdir(cause.filename) or not os.path.lexists(cause.filename)
        if kinds & _NETWORK_ERRORS or isinstance(cause, socket.gaierror) or _errno(cause) in _TRANSIENT_ERRNOS:
            return True
    return False


def io_failure(error: BaseException) -> RunError | None:
    """A short message for an uncaught error of a disk or a server, or None if the error is of another kind."""
    place = next((f" {path}" for cause in _causes(error) if (path := getattr(cause, "filename", None))), "")
    if any(_errno(cause) in _DISK_FULL_ERRNOS for cause in _causes(error)):
        return RunError(f"Cannot write{place}: {cause_of(error)}. What was saved is intact. Make room.")
    return outage(f"read or write{place}", error) if is_transient(error) else None


def cause_of(error: BaseException) -> str:
    """The server's or else the system's description of the error, from anywhere in its chain of causes."""
    if status := next(filter(None, map(_http_status, _causes(error))), None):
        return f"the server answered with status {status}"
    for cause in _causes(error):
        if (number := _errno(cause)) and number > 0:
            return os.strerror(number)
    return first_line(error).rstrip(".")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """The chain of causes. It ends at a `Failure`, which has been classified already."""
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


def retry_seconds() -> float:
    text = os.environ.get("PRETRAIN_RETRY_SECONDS") or "30"
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise UserError(f"PRETRAIN_RETRY_SECONDS is '{text}': give a number of seconds, such as 300") from None
