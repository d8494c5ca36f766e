"""Datasets on the Hugging Face hub, or in a folder laid out as one. They are streamed, never downloaded whole."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

from framework import hub
from framework.config.data import Source
from framework.data.encoder import digest
from framework.data.listing import File, Unreachable, absolute, is_hub, is_remote, list_files
from framework.data.readers.reading import Reading, Record, find_columns
from framework.data.readers.streams import FileSpan
from framework.errors import OutageError, UserError, first_line
from framework.retry import io_failure, retry


def locate(source: Source) -> File:
    """The dataset, stamped with its commit."""
    if not is_remote(source):
        stamps = [(file.url, file.stamp) for file in list_files(source)]
        return File(absolute(source.path), "hub", 0, digest(stamps))
    key = hub.dataset_key(source.path, source.revision)
    commit = hub.pins().get(key) or _latest_commit(source)
    hub.pin({key: commit})
    return File(source.path, "hub", 0, commit)


def pin_dataset(source: Source, *, as_prepared: bool) -> None:
    """Pin a hub dataset that has no pin yet. Preparing it reports the hub's errors, if it needs the hub."""
    key = hub.dataset_key(source.path, source.revision)
    if is_hub(source) and is_remote(source) and key not in hub.pins():
        hub.pin({key: hub.AS_PREPARED})
        if not as_prepared:
            with suppress(Unreachable, OutageError):
                locate(source)


def _latest_commit(source: Source) -> str:
    from huggingface_hub import HfApi
    from huggingface_hub.utils import httpx

    def ask() -> str:
        return str(HfApi().dataset_info(source.path, revision=source.revision, timeout=30).sha)

    try:
        return retry(ask, f"reach the hub for {source.path}, which is no file or folder here")
    except (OSError, ValueError, httpx.HTTPError) as error:
        raise Unreachable(
            f"{source.path}: no such file or folder, and no such dataset could be reached on the hub. Check the path; "
            f"for a gated dataset, accept its terms and run `hf auth login`. ({first_line(error)})"
        ) from None


@lru_cache(8)  # Listing a large dataset's files takes minutes, and each of them is a part.
def open_stream(file: File, source: Source) -> Any:
    import datasets

    # Read at the commit that was stamped, so that a push cannot change the data half way.
    revision = None if os.path.isabs(file.url) else file.stamp
    options = {"split": source.split or "train", "revision": revision, "streaming": True}
    try:
        return retry(lambda: datasets.load_dataset(file.url, source.config, **options), f"load {source.path}")
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        raise UserError(f"Cannot load the dataset {source.path}: {' '.join(str(error).split())}") from None


def read_hub(file: File, span: FileSpan, reading: Reading) -> Iterator[Record]:
    """`span` is the index of one of the dataset's files, and their number."""
    import datasets
    from huggingface_hub.utils import httpx

    stream = open_stream(file, reading.source)
    reading.unit = "row"
    if span:
        stream, reading.unit = stream.shard(span[1], span[0]), f"file {span[0] + 1}, row"
    if names := stream.column_names:
        stream = stream.select_columns(sorted(set(find_columns(reading.source, names).values())))
    try:
        for record in stream:
            reading.at += 1
            yield record
    except (OSError, ValueError, httpx.HTTPError, datasets.exceptions.DatasetsError) as error:
        if io_failure(error):  # Whoever reads starts this file again.
            raise
        raise UserError(f"Cannot read {file.url} after {reading.unit} {reading.at}: {first_line(error)}") from None
