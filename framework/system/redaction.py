"""Decides what a credential is, and keeps credentials out of everything that is stored or printed."""

import hashlib
import os
import re
from collections.abc import Iterator
from typing import Any

_URL = re.compile(r"(?<![\w+.-])[A-Za-z][\w+.-]*://[^\s'\"<>]*[^\s'\"<>.,:;)]")
# A password may hold any character, a slash too, so only a port tells `host:80/a@b` from `user:80/a@host`.
_USER = re.compile(
    r"(?<=://)(?:[^/@]*:(?!\d+/)\S*|[^/@.]*:\d+/\S*(?=@(?:localhost|[\w-]+(?:\.[\w-]+)+)[:/]))@"
    r"|(?:(?<=http://)|(?<=https://))[^/?]*@"
)
# Any query is redacted when a URL is stored. Signed ones are also refused, since they would expire during a run.
_SIGNED = re.compile(r"(?i)://.*[?&][\w-]*(sig|token|key|secret|auth|pass)[\w-]*=")
_REDACTED = "?redacted="
WITHHELD = "<redacted>"
_SECRET_NAME = re.compile(
    r"(?i)(.*[_-])?(token|secret|passw(or)?d|credentials?|auth|authorization|jwt|pat|sas"
    r"|(api|access|account|private|secret|license)[_-]?key|connection[_-]string)"
)
_CREDENTIAL_TOKEN = re.compile(r"(?i)(.*[_-])?(hf|hub|auth|api|access|secret|session|bearer|github)[_-]token")
# A long run of letters and digits that is neither a word nor a commit's hash.
_OPAQUE = re.compile(r"(?![0-9a-f]{40}$)[\w.-]*?(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z\d]{24}[\w.=-]*")

_CAMEL_CASE_WORD = re.compile(r"[A-Z][a-z]{2,}")
# A literal word of bash. A variable, a command substitution, a path and the next option do not match.
_LITERAL = r"[\"']?([^\s\"'$`<>|&;/~.(-][^\s\"'`;]*)"
# The name and the value in `name=value`, `--name=value`, `--name value` and `configure set name value`.
_SETTING = re.compile(rf"(?<![\w.-])(?:--|configure set +|(?=[\w-]+=))([\w-]+)(?:=|[ \t]+)(?={_LITERAL})")
# A variable with such a name holds a credential even if its value begins like a path or an option.
_SECRET_VARIABLE = re.compile(r"\b([A-Z\d_]*(?:TOKEN|SECRET|PASSWORD|(?:API|ACCESS|SECRET)_KEY))=[\"']?[^\s\"'$`]")
_FILE = re.compile(r"[\w./-]+\.(json|ya?ml|toml|ini|cfg|txt|env|pem|key)")
_COMMANDS = {
    "a key after `wandb login`": rf"wandb +login(?: +--(?:host +\S+|\S+))* +{_LITERAL}",
    "a password after `login -p`": rf"\b(?:docker|podman|az|oc|registry|remote) +login\b[^;&|\n]* -p *{_LITERAL}",
    "a key that is piped to `login`": rf"\b(?:echo|printf) +{_LITERAL}.*\|.*\blogin\b|\blogin\b.*<<< *{_LITERAL}",
    "an authorization header": rf"(?i)authorization: *(?:bearer|basic|token) +{_LITERAL}",
    "a password after `-u`": rf"\bcurl\b.* (?:-u|--user) *[\"']?[^\s:]+:{_LITERAL}",
}
_SHORTEST_SECRET = 12


def redact(text: str) -> str:
    """Remove the user, the password and the query of each URL in `text`.

    A short hash stands in for a query, so that two URLs that differ only in their queries remain different.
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


def holds_credential(url: str) -> bool:
    return bool(_USER.search(url) or _SIGNED.search(url))


def is_redacted(url: str) -> bool:
    return split_query(url)[1].startswith(_REDACTED)


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.fullmatch(name))


def is_secret(name: str, value: Any) -> bool:
    """Whether a free-form setting holds a credential. `pad_token: <pad>` and `pool_token: first` do not."""
    if not isinstance(value, str) or len(value) > 8192:
        return False
    is_special_token_name = name.lower().endswith("_token") and not _CREDENTIAL_TOKEN.fullmatch(name)
    is_token_text = value.startswith(("<", "[")) or len(value) < 4
    # A credential is ASCII without spaces or markup, unless it follows `Bearer`.
    is_text = re.fullmatch(
        r"[A-Za-z_]{1,15}|(?!(?i:bearer|basic|token) ).*([^\w.+/=~:-]|:$).*|[\W_]+", value, re.A | re.S
    )
    if is_token_text or (is_special_token_name and is_text):
        return False
    is_label = re.fullmatch(r"(?i)(.*[_-])?(id|name|group|tag|revision|commit|hash|sha\d*|md5|checksum)", name)
    return is_secret_name(name) or (not is_label and bool(_OPAQUE.fullmatch(value)) and not _is_class_name(value))


def _is_class_name(value: str) -> bool:
    """Whether it reads like `Qwen2ForSequenceClassification`. Random letters hardly ever form such long words."""
    name = value.rpartition(".")[2]
    in_words = sum(map(len, _CAMEL_CASE_WORD.findall(name)))
    return name[:1].isupper() and len(re.findall(r"[\d_]+", name)) <= 2 and in_words >= 0.6 * len(name)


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


def secrets_in_script(text: str, *, queries: bool = True) -> Iterator[str]:
    """The name or the kind of each credential in lines of bash or overrides, and never its value."""
    yield from _SECRET_VARIABLE.findall(text)
    for name, value in _SETTING.findall(text):
        if _FILE.fullmatch(value):
            continue
        # Any variable that ends in KEY counts, unless its value is a plain word or short.
        is_key = re.fullmatch(r"[A-Z\d_]*_(KEY|PASS|PWD)", name) and not re.fullmatch(r"[a-z_]{1,15}|.{1,6}", value)
        if is_key or (is_secret_name(name) and name.isupper()) or is_secret(name, value):
            yield name
    for name, value in os.environ.items():
        if is_secret_name(name) and len(value) >= _SHORTEST_SECRET and value[0] != "/" and value in text:
            yield name
    yield from (kind for kind, pattern in _COMMANDS.items() if re.search(pattern, text))
    for url in re.findall(r"\w+://[^\s'\"]+", text):
        if _USER.search(url) and not re.search(r"[:/]\$[^@]*@", url):
            yield "a password in a URL"
        elif queries and re.search(r"[?&][^=&]*=[^$&]", url):
            yield "perhaps, in a URL's query"
