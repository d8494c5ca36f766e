"""Refusing credentials in what `submit` must store as it is: the job's script, and the copy of its config."""

import os
import re
from collections.abc import Iterator
from typing import Any, NoReturn

from framework.config import Config
from framework.errors import UserError
from framework.redaction import has_user, is_secret, is_secret_name, redact, without_secrets

# A word that the shell passes on as it is. A variable, a command's output, a path and the next option are none.
_LITERAL = r"[\"']?([^\s\"'$`<>|&;/~.(-][^\s\"'`;]*)"
_ASSIGNMENT = re.compile(rf"(?<![\w.-])(?:--)?([\w-]+)=(?={_LITERAL})")
# Whatever a variable of such a name is set to is a credential, even if it begins as a path or an option does.
_VARIABLE = re.compile(r"\b([A-Z\d_]*(?:TOKEN|SECRET|PASSWORD|(?:API|ACCESS|SECRET)_KEY))=[\"']?[^\s\"'$`]")
_FILE = re.compile(r"[\w./-]+\.(json|ya?ml|toml|ini|cfg|txt|env|pem|key)")
_OPTION = re.compile(rf"(?<![\w.-])(?:--|configure set +)([\w-]+)[ \t]+{_LITERAL}")
_COMMANDS = {
    "a key after `wandb login`": rf"wandb +login(?: +--(?:host +\S+|\S+))* +{_LITERAL}",
    "a password after `login -p`": rf"\b(?:docker|podman|az|oc|registry|remote) +login\b[^;&|\n]* -p *{_LITERAL}",
    "a key that is piped to `login`": rf"\b(?:echo|printf) +{_LITERAL}.*\|.*\blogin\b|\blogin\b.*<<< *{_LITERAL}",
    "an authorization header": rf"(?i)authorization: *(?:bearer|basic|token) +{_LITERAL}",
    "a password after `-u`": rf"\bcurl\b.* (?:-u|--user) *[\"']?[^\s:]+:{_LITERAL}",
}
_SHORTEST_SECRET = 12


def refuse_secrets(text: str, place: str) -> None:
    """`text` holds lines of bash and overrides."""
    for kind in _secrets_in(text):
        _refuse(place, kind)


def refuse_secret_config(config: Config, text: str, place: str) -> None:
    """`text` is the config's file, in whose comments a URL may well have a query."""
    for kind in _secrets_in(text, queries=False):
        _refuse(place, kind)
    model, sources = config.model, (*config.data.sources, *config.data.validation_sources.values())
    free_form: dict[str, Any] = {key: getattr(model, key) for key in ("config", "overrides", "factory_args")}
    for key, settings in free_form.items():
        if without_secrets(settings) != settings:
            _refuse(place, f"in model.{key}")
    if any(redact(source.path) != source.path for source in sources):
        _refuse(place, "perhaps, in a URL's query")


def _secrets_in(text: str, *, queries: bool = True) -> Iterator[str]:
    yield from _VARIABLE.findall(text)
    for name, value in _ASSIGNMENT.findall(text) + _OPTION.findall(text):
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
        if has_user(url) and not re.search(r"[:/]\$[^@]*@", url):
            yield "a password in a URL"
        elif queries and re.search(r"[?&][^=&]*=[^$&]", url):
            yield "perhaps, in a URL's query"


def _refuse(place: str, kind: str) -> NoReturn:
    """The message must not repeat what was found."""
    raise UserError(
        f"{place} holds a secret ({kind}), which would be stored in the run's folder. Keep it in your "
        "environment, or let the job read it from a file: --setup 'source ~/.secrets'."
    )
