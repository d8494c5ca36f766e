"""Transient errors of disks and servers: recognizing them, describing them, and the one policy that retries them."""

import errno
import logging
import math
import os
import re
import site
import socket
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

import tenacity

from framework.system.errors import Failure, OutageError, RunError, UserError, first_line
from framework.system.patching import replaced

log = logging.getLogger(__name__)
T = TypeVar("T")

_FIRST_WAIT, _LONGEST_WAIT = 0.1, 15.0
_LONGEST_WINDOW, _WINDOWS = 330, 3
"""The Hub counts requests in windows of 5 minutes. This many of those are waited for, on top of the retries."""
# A network file system gives EACCES while it fails over, or renews a Kerberos ticket.
_TRANSIENT_ERRNOS = {
    *(errno.EIO, errno.ESTALE, errno.EACCES, errno.EAGAIN, errno.EBUSY, errno.EINTR, errno.ETIMEDOUT),
    *(errno.ENOTCONN, errno.ESHUTDOWN, errno.ECONNABORTED, errno.ECONNREFUSED, errno.ECONNRESET, errno.ENETDOWN),
    *(errno.ENETRESET, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.EMFILE, errno.ENFILE),
}
_UNWRITABLE_ADVICE = {
    errno.ENOSPC: "Make room.",
    errno.EDQUOT: "Make room, or have the quota raised.",
    errno.EFBIG: "Raise `ulimit -f`, or use a file system that takes larger files.",
    errno.EROFS: "Mount the disk for writing.",
}
# The base classes of aiohttp, httpx, requests, botocore and http.client, by name so that none need be imported.
_NETWORK_ERRORS = {
    *("TimeoutError", "ConnectionError", "ClientConnectionError", "ClientPayloadError", "TransportError"),
    *("Timeout", "ChunkedEncodingError", "HTTPClientError", "IncompleteReadError", "IncompleteRead"),
}
# botocore and google-auth raise these when the service that renews a credential does not answer.
_RENEWAL_ERRORS = {"CredentialRetrievalError", "MetadataRetrievalError", "RefreshError"}
# S3 gives these with a status of 4xx. A HEAD request's answer has no body, so its code is only the status.
_TRANSIENT_S3_CODES = {
    **dict.fromkeys(("ExpiredToken", "TokenRefreshRequired", "RequestExpired"), "the credentials have expired"),
    "400": "the server answered with status 400, as S3 does when credentials have expired",
    "RequestTimeout": "the connection was idle for too long",
    "RequestTimeTooSkewed": "the request took too long, or this machine's clock is wrong",
    **dict.fromkeys(("OperationAborted", "ConditionalRequestConflict"), "another request was in progress"),
    **dict.fromkeys(("BadDigest", "IncompleteBody"), "the upload arrived damaged"),
}
_LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_BUGS = (LookupError, TypeError, AttributeError, NameError, ArithmeticError, AssertionError)
_PERMANENT_ERRORS = {"OfflineModeIsEnabled", "BrokenPipeError", "UnsupportedProtocol"}


def retry(work: Callable[[], T], what: str) -> T:
    """Call `work`, which must be safe to repeat, and retry transient errors. `what` follows "Cannot" in messages.

    This is for checkpoints, tokens, the parts of a source, the hub and the mirror. Elsewhere a fault ends the job.
    """
    try:
        return work()  # Every read of a row comes through here, so tenacity is set up only after a failure.
    except Exception as error:
        if not is_transient(error):
            raise
        first_failure = [error]

    def attempt() -> T:
        if first_failure:
            raise first_failure.pop()
        return work()

    return _policy(what)(attempt)


def _policy(what: str) -> tenacity.Retrying:
    """Exponential backoff for PRETRAIN_RETRY_SECONDS, not counting the waits that a server asks for."""
    limit, windows = retry_seconds(), list[int]()
    backoff = tenacity.wait_exponential(min(_FIRST_WAIT, limit / 100), max=_LONGEST_WAIT)

    def wait(state: Any) -> float:
        error = state.outcome.exception()
        if limit and len(windows) < _WINDOWS and (asked := _wait_asked_for(error)):
            log.warning("Cannot %s: %s. Waiting %d s, as it asks.", what, cause_of(error), asked)
            windows.append(asked)
            return asked
        if limit and state.attempt_number == 1:
            log.warning("Cannot %s: %s. Trying again for up to %g s.", what, cause_of(error), limit)
        return backoff(state)

    def give_up(state: Any) -> None:
        raise outage(what, state.outcome.exception()) from None

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(is_transient),
        wait=wait,
        stop=lambda state: state.idle_for + state.upcoming_sleep >= limit + sum(windows),
        retry_error_callback=give_up,
    )


def retry_loading(load: Callable[[], T], name: str) -> T:
    """`retry` for transformers' loaders, which take a file that they fail to look up or to open for a missing one.

    They look with `os.path.isfile`, and have no hook for that. After a disk's error a tokenizer would load without its
    special tokens or its template, and the run would keep it. So `os.stat` is retried while they load.
    """
    original = os.stat

    def stat(path: Any, **options: Any) -> os.stat_result:
        try:
            return original(path, **options)
        except OSError as error:
            # Libraries also probe paths outside the user's folder, where a denied permission is permanent.
            if not is_transient(error) or (error.errno == errno.EACCES and not str(path).startswith(name)):
                raise
        return retry(lambda: original(path, **options), f"look for {path}")

    with replaced(os, "stat", stat):
        try:
            return retry(load, f"load {name}")
        except Exception as error:
            if isinstance(error, Failure) or not os.path.exists(name):
                raise
        return retry(load, f"load {name}")


def outage(what: str, error: BaseException) -> OutageError:
    return OutageError(f"Cannot {what}: {cause_of(error)}. Nothing is lost: start again when it works.")


def is_transient(error: BaseException) -> bool:
    """Whether the same call may succeed later. Libraries wrap such errors, so the whole chain of causes is checked."""
    for cause in _causes(error):
        kinds = {kind.__name__ for kind in type(cause).__mro__}
        if kinds & _PERMANENT_ERRORS:
            return False
        if status := _http_status(cause):
            return status >= 500 or status in (408, 425, 429) or _s3_code(cause) in _TRANSIENT_S3_CODES
        if isinstance(cause, FileExistsError) and cause.filename and not cause.filename2:
            # `os.makedirs` raises this when it fails to stat a folder. A temporary folder has been removed by now.
            return os.path.isdir(cause.filename) or not os.path.lexists(cause.filename)
        if kinds & (_NETWORK_ERRORS | _RENEWAL_ERRORS) or isinstance(cause, socket.gaierror):
            return True
        if _errno(cause) in _TRANSIENT_ERRNOS:
            return True
    return False


def io_failure(error: BaseException) -> RunError | None:
    """A short message for an uncaught error of a disk or a server, or None if the error is of another kind."""
    place = next((f" {path}" for cause in _causes(error) if (path := getattr(cause, "filename", None))), "")
    if advice := advice_on_writing(error):
        return RunError(f"Cannot write{place}: {cause_of(error)}. What was saved is intact. {advice}")
    return outage(f"read or write{place}", error) if is_transient(error) else None


def failure_of(error: Exception) -> Failure | None:
    """The message with which an uncaught error ends a command, or None for a bug, which needs its traceback."""
    if isinstance(error, Failure):
        return error
    return io_failure(error) or (RunError(first_line(error)) if isinstance(error, OSError) else None)


def advice_on_writing(error: BaseException) -> str:
    """The advice for a disk that takes no more writes, or "" for any other error."""
    return next(filter(None, (_UNWRITABLE_ADVICE.get(_errno(cause) or 0) for cause in _causes(error))), "")


def cause_of(error: BaseException) -> str:
    """The server's or else the system's description of the error, from anywhere in its chain of causes."""
    if meaning := next(filter(None, (_TRANSIENT_S3_CODES.get(_s3_code(cause)) for cause in _causes(error))), None):
        return meaning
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
        error = error.__cause__ or (error.__context__ if _may_wrap(error) else None)


def _may_wrap(error: BaseException) -> bool:
    """Whether an error that was raised while another was handled may stand for that one, and is no bug of its own."""
    if isinstance(error, _BUGS) or not isinstance(error, ValueError | RuntimeError):
        return not isinstance(error, _BUGS)
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    return not files or not os.path.isabs(files[-1]) or files[-1].startswith(_LIBRARIES)


def _errno(error: BaseException) -> int | None:
    """The system's error number. Libraries that are written in Rust, and `shutil`, keep it only in their message."""
    if isinstance(error, OSError) and isinstance(error.errno, int):
        return error.errno
    found = re.search(r"\(os error (\d+)\)|\[Errno (\d+)\]|Os \{ code: (\d+)", str(error))
    return int(found[found.lastindex or 0]) if found else None


def _http_status(error: BaseException) -> int | None:
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    # aiohttp has `status`, Azure's client `status_code`, and gcsfs and urllib have `code`.
    found = (getattr(response, "status_code", None), *(vars(error).get(name) for name in ("status_code", "code")))
    return next((each for each in (*found, getattr(error, "status", None)) if each in range(400, 600)), None)


def _s3_code(error: BaseException) -> str:
    response = getattr(error, "response", None)
    return str(response.get("Error", {}).get("Code")) if isinstance(response, dict) else ""


def _wait_asked_for(error: BaseException) -> int:
    """The seconds until a server's limit on requests is lifted, or 0 if it does not say."""
    for cause in _causes(error):
        headers = getattr(getattr(cause, "response", None), "headers", None) or getattr(cause, "headers", None) or {}
        stated = f"{headers.get('RateLimit', '')};t={headers.get('Retry-After', '')}"
        if _http_status(cause) == 429 and (found := re.search(r";\s*t=(\d+)", stated)):
            return min(int(found[1]) + 1, _LONGEST_WINDOW)
    return 0


def retry_seconds() -> float:
    text = os.environ.get("PRETRAIN_RETRY_SECONDS") or "30"
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise UserError(f"PRETRAIN_RETRY_SECONDS is '{text}': give a number of seconds, such as 300") from None
