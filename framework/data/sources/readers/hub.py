"""Locate datasets on the Hugging Face hub, or in a folder with the same layout. They are streamed, not downloaded."""

import os
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

from framework.config.data import Source
from framework.data.encoder import digest
from framework.data.sources.listing import File, UnreachableError, absolute, is_hub, is_remote, list_files
from framework.system import hub
from framework.system.errors import OutageError, UserError, first_line
from framework.system.retry import retry


def locate_dataset(source: Source) -> File:
    """The dataset as one `File`, whose stamp is its commit."""
    if not is_remote(source):
        stamps = [(file.url, file.stamp) for file in list_files(source)]
        return File(absolute(source.path), "hub", 0, digest(stamps))
    key = hub.dataset_key(source.path, source.revision)
    commit = hub.pins().get(key) or _latest_commit(source)
    hub.pin({key: commit})
    return File(source.path, "hub", 0, commit)


def pin_dataset(source: Source, *, as_prepared: bool) -> None:
    """Pin the commit of a hub dataset that has no pin yet. Hub errors are left for `prepare` to report."""
    key = hub.dataset_key(source.path, source.revision)
    if is_hub(source) and is_remote(source) and key not in hub.pins():
        hub.pin({key: hub.AS_PREPARED})
        if not as_prepared:
            with suppress(UnreachableError, OutageError):
                locate_dataset(source)


def _latest_commit(source: Source) -> str:
    from huggingface_hub import HfApi
    from huggingface_hub.utils import httpx

    query = partial(HfApi().dataset_info, source.path, revision=source.revision, timeout=30)
    try:
        return str(retry(query, f"reach the hub for {source.path}, which is no file or folder here").sha)
    except (OSError, ValueError, httpx.HTTPError) as error:
        raise UnreachableError(
            f"{source.path}: no such file or folder, and no such dataset could be reached on the hub. Check the path; "
            f"for a gated dataset, accept its terms and run `hf auth login`. ({first_line(error)})"
        ) from None


@lru_cache(8)  # Listing a large dataset's files takes minutes, and this is called once for each file.
def open_stream(file: File, source: Source) -> Any:
    import datasets

    # Read at the stamped commit, so that a push cannot change the data in the middle of a preparation.
    revision = None if os.path.isabs(file.url) else file.stamp
    options = {"split": source.split or "train", "revision": revision, "streaming": True}
    try:
        return retry(lambda: datasets.load_dataset(file.url, source.config, **options), f"load {source.path}")
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        raise UserError(f"Cannot load the dataset {source.path}: {' '.join(str(error).split())}") from None
