"""Keeping credentials out of everything that is stored or printed."""

import hashlib
import re
from typing import Any

_URL = re.compile(r"(?<![\w+.-])[A-Za-z][\w+.-]*://[^\s'\"<>]*[^\s'\"<>.,:;)]")
# A password may hold any character, a slash too, so only a port tells `host:80/a@b` from `user:80/a@host`.
_USER = re.compile(
    r"(?<=://)(?:[^/@]*:(?!\d+/)\S*|[^/@.]*:\d+/\S*(?=@(?:localhost|[\w-]+(?:\.[\w-]+)+)[:/]))@"
    r"|(?:(?<=http://)|(?<=https://))[^/?]*@"
)
_REDACTED = "?redacted="
WITHHELD = "<redacted>"
_SECRET_NAME = re.compile(
    r"(?i)(.*[_-])?(token|secret|passw(or)?d|credentials?|auth|authorization|jwt|pat|sas"
    r"|(api|access|account|private|secret|license)[_-]?key|connection[_-]string)"
)
_CREDENTIAL_TOKEN = re.compile(r"(?i)(.*[_-])?(hf|hub|auth|api|access|secret|session|bearer|github)[_-]token")
# A long run of letters and digits that is neither a word nor a commit's hash.
_OPAQUE = re.compile(r"(?![0-9a-f]{40}$)[\w.-]*?(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z\d]{24}[\w.=-]*")


def redact(text: str) -> str:
    """Remove the user, the password and the query of each URL in `text`.

    A short hash stands in for a query, so that two URLs that differ only there stay apart.
    """
    return _URL.sub(lambda match: _redact_url(match[0]), text) if "://" in text else text


def _redact_url(url: str) -> str:
    bare, query = split_query(_USER.sub("", url))
    if not query or re.fullmatch(rf"{re.escape(_REDACTED)}\w{{8}}", query):
        return bare + query
    return bare + _REDACTED + hashlib.sha256(query.encode(errors="replace")).hexdigest()[:8]


def split_query(url: str) -> tuple[str, str]:
    """The URL up to its query, and the rest. Outside HTTP a question mark may be a glob's, and a query has a `=`."""
    query = re.search(r"[?#].*" if re.search("(?i)https?://", url) else r"\?[A-Za-z][\w.-]*=.*", url)
    query = query if "://" in url and not url.startswith("file://") else None
    return (url[: query.start()], query[0]) if query else (url, "")


def has_user(url: str) -> bool:
    return bool(_USER.search(url))


def is_redacted(url: str) -> bool:
    return split_query(url)[1].startswith(_REDACTED)


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.fullmatch(name))


def is_secret(name: str, value: Any) -> bool:
    """Whether a free-form setting holds a credential. `pad_token: <pad>` and `pool_token: first` do not."""
    if not isinstance(value, str) or len(value) > 8192:
        return False
    is_a_models_token = name.lower().endswith("_token") and not _CREDENTIAL_TOKEN.fullmatch(name)
    is_spelling = value.startswith(("<", "[")) or len(value) < 4
    if is_spelling or (is_a_models_token and re.fullmatch(r"[A-Za-z_]{1,15}", value)):
        return False
    is_label = re.fullmatch(r"(?i)(.*[_-])?(id|name|group|tag|revision|commit|hash|sha\d*|md5|checksum)", name)
    return is_secret_name(name) or (not is_label and bool(_OPAQUE.fullmatch(value)))


def without_secrets(value: Any, *, marked: bool = False) -> Any:
    """A tree of free-form settings as it may be stored. If `marked`, a credential's key stays, with `WITHHELD`."""
    if isinstance(value, dict):
        return {
            key: WITHHELD if is_secret(str(key), item) else without_secrets(item, marked=marked)
            for key, item in value.items()
            if marked or not is_secret(str(key), item)
        }
    if isinstance(value, list):
        return [without_secrets(item, marked=marked) for item in value]
    return redact(value) if isinstance(value, str) else value
