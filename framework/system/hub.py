"""Pins hub repositories to commits, so that a push between two starts of a run does not change the run.

Loaders all over the project name a repository, so the pins are global for the length of a command.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from framework.system.patching import replaced

T = TypeVar("T")

AS_PREPARED = ""
"""The pin of a dataset whose commit is unknown. Its existing token store is then used as it is."""

_scopes: list[dict[str, str]] = []


@contextmanager
def pinning() -> Iterator[None]:
    """In this context a repository stays at the first commit that it is pinned to."""
    _scopes.append({})
    try:
        yield
    finally:
        _scopes.pop()


def pins() -> dict[str, str]:
    """The commit of each `models/NAME` and `datasets/NAME@REVISION`."""
    return dict(_scopes[-1]) if _scopes else {}


def pin(commits: Mapping[str, str]) -> None:
    if _scopes:
        _scopes[-1] |= {key: commit for key, commit in commits.items() if not _scopes[-1].get(key)}


def dataset_key(name: str, revision: str | None) -> str:
    return f"datasets/{name}@{revision or 'main'}"


def model_key(name: str) -> str:
    return f"models/{name}"


def model_commit(name: str) -> str | None:
    """The `revision` at which to load a model or a tokenizer. A folder or an unknown name has none."""
    if not name or os.path.exists(name):
        return None
    if commit := pins().get(model_key(name)):
        return commit
    from transformers.utils.hub import resolve_revision

    # If the hub is unreachable, this gives the commit in the local cache. It leaves every error to the loader.
    revision = resolve_revision(name)
    if commit := getattr(revision, "resolved", None):
        pin({model_key(name): commit})
    return commit


def has_pinned_models() -> bool:
    return any(key.startswith(model_key("")) for key in pins())


def cached_model_files() -> list[Path]:
    """The files of the pinned models that this machine has downloaded, relative to the hub's cache."""
    from huggingface_hub import constants

    cache, models = Path(constants.HF_HUB_CACHE), [key for key in pins() if key.startswith(model_key(""))]
    snapshots = (cache / key.replace("/", "--") / "snapshots" / pins()[key] for key in models)
    return [path.relative_to(cache) for snapshot in snapshots for path in snapshot.rglob("*")]


def offline_if_cached(files: Sequence[Path], load: Callable[[], T]) -> T:
    """Call `load`, offline if the cache has `files`. transformers makes requests even for a cached, pinned model."""
    from huggingface_hub import constants

    is_cached = bool(files) and all(Path(constants.HF_HUB_CACHE, file).exists() for file in files)
    with replaced(constants, "HF_HUB_OFFLINE", constants.HF_HUB_OFFLINE or is_cached):
        return load()
