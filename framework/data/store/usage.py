"""Which entries of a cache are being read, and when each was last used. `pretrain cache --prune` goes by both."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from framework.system import lease
from framework.system.errors import OutageError
from framework.system.files import entries
from framework.system.retry import cause_of

log = logging.getLogger(__name__)

_READERS = "readers"


class Reader(NamedTuple):
    record: Path
    paths: frozenset[Path] | None
    """None stands for all of the cache, while the process has yet to find out what it needs."""
    last_beat: float
    is_alive: bool

    def reads(self, path: Path) -> bool:
        return self.is_alive if self.paths is None else path in self.paths


@contextmanager
def reading(root: Path, paths: Sequence[Path] | None = None) -> Iterator[None]:
    """Keep these entries of the cache at `root` from being pruned, or by default all of them."""
    names = None if paths is None else [str(path.relative_to(root)) for path in paths]
    with ExitStack() as stack:
        if not root.is_dir() or os.access(root, os.W_OK):
            try:
                stack.enter_context(lease.announce(root / _READERS, paths=names))
            except (OSError, OutageError) as error:
                log.warning("Cannot mark %s as in use, so do not prune it while this runs: %s", root, cause_of(error))
        elif paths:
            log.info("%s is read-only here, so `pretrain cache` cannot tell that this run reads it", root)
        stack.callback(note_use, paths or ())
        yield


def note_use(paths: Iterable[Path]) -> None:
    for path in paths:
        with suppress(OSError):  # It is another user's, or is not there.
            os.utime(path)


def readers_of(root: Path) -> list[Reader]:
    """Those that were killed are listed too, since their last heartbeat is the last use of what they read."""
    owners = {path: owner for path in entries(root / _READERS) if (owner := lease.owner_of(path))}
    return [
        Reader(
            path,
            None if owner["paths"] is None else frozenset(root / name for name in owner["paths"]),
            lease.last_beat(path),
            lease.has_heartbeat(path),
        )
        for path, owner in owners.items()
    ]
