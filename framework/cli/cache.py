"""`pretrain cache`."""

from datetime import datetime
from typing import Annotated

import typer

from framework.cli.output import say
from framework.system.errors import UserError
from framework.system.files import compilation_caches, local_path
from framework.system.formatting import size, table

Folder = Annotated[str | None, typer.Argument(metavar="DIR", help="A data.cache_dir, in place of the default one.")]
Prune = Annotated[bool, typer.Option("--prune", help="Remove what is old, and no live job reads.")]
Days = Annotated[float, typer.Option(min=0, metavar="DAYS", help="What has not been used for this long is old.")]


def cache(folder: Folder = None, prune: Prune = False, older_than: Days = 30) -> None:
    """List the cached tokens and compiled code, or prune them."""
    from framework.config.data import DataConfig
    from framework.data import usage
    from framework.data.catalog import cache_root

    tokens = local_path(folder, "DIR").absolute() if folder else cache_root(DataConfig())
    tokens = tokens / "tokens" if folder and (tokens / "tokens/shards").is_dir() else tokens
    if folder and not (tokens / "shards").is_dir():
        raise UserError(f"{folder} is not a token cache: it has no shards/. Name what data.cache_dir names.")
    seconds = older_than * 86400
    found = usage.list_entries(tokens, None if folder else compilation_caches())
    if not found:
        say(f"Nothing is cached in {tokens if folder else tokens.parent}")
        return
    verdict = "will be removed" if prune else "--prune would remove it"
    rows = [
        [
            each.kind,
            size(each.bytes),
            "in use" if each.is_in_use else f"{datetime.fromtimestamp(each.last_use):%Y-%m-%d %H:%M}",
            each.name,
            verdict if each.is_old(seconds) else "",
        ]
        for each in found
    ]
    total = sum(map(usage.size_of, {path for each in found for path in each.paths}))
    say(table(["kind", "size", "last use", "source", ""], rows, left={0, 2, 3, 4}))
    say(f"{size(total)} in {tokens if folder else tokens.parent}")
    if prune:
        say(f"Freed {size(usage.prune(found, seconds, say))}")
