"""The hub commits that a run keeps, so that a push between two starts changes nothing of it.

Loaders all over the project name a repository, so the commits are kept for the length of a command, not passed around.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

AS_PREPARED = ""
"""Stands for a dataset's commit where that is not known, and its token store is used as it is."""

_scopes: list[dict[str, str]] = []


@contextmanager
def pinning() -> Iterator[None]:
    """Within this, a repository stays at the first commit that it is pinned to."""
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
    """The `revision` at which to load a model or a tokenizer. None for a folder, or what the hub does not know."""
    if not name or os.path.exists(name):
        return None
    if commit := pins().get(model_key(name)):
        return commit
    from transformers.utils.hub import resolve_revision

    # Without the hub this gives the commit in the local cache. It leaves every error to the loader.
    revision = resolve_revision(name)
    if commit := getattr(revision, "resolved", None):
        pin({model_key(name): commit})
    return commit
