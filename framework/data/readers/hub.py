"""Datasets on the Hugging Face hub, or in a folder laid out as one. They are streamed, never downloaded whole."""

import os
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from framework.config.data import Source
from framework.data.encoder import digest
from framework.data.listing import File, absolute, list_files
from framework.data.readers.reading import Reading, Record, find_column
from framework.data.readers.streams import FileSpan
from framework.errors import UserError, first_line


class Unreachable(UserError):
    """The hub does not say what the dataset now holds."""


def locate(source: Source) -> File:
    """The dataset, stamped with its commit."""
    if os.path.isdir(folder := absolute(source.path)):
        return File(folder, "hub", 0, digest([(file.url, file.stamp) for file in list_files(source)]))
    from huggingface_hub import HfApi
    from huggingface_hub.utils import httpx

    try:
        commit = HfApi().dataset_info(source.path, revision=source.revision, timeout=30).sha
    except (OSError, ValueError, httpx.HTTPError) as error:
        raise Unreachable(
            f"{source.path}: no such file or folder, and no such dataset could be reached on the hub. Check the path; "
            f"for a gated dataset, accept its terms and run `hf auth login`. ({first_line(error)})"
        ) from None
    return File(source.path, "hub", 0, str(commit))


@lru_cache(8)  # Listing a large dataset's files takes minutes, and each of them is a part.
def open_stream(file: File, source: Source) -> Any:
    import datasets

    # Read at the commit that was stamped, so that a push cannot change the data half way.
    revision = None if os.path.isabs(file.url) else file.stamp
    try:
        return datasets.load_dataset(
            file.url, source.config, split=source.split or "train", revision=revision, streaming=True
        )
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
        stream = stream.select_columns(sorted({find_column(column, names) for column in reading.source.columns}))
    try:
        for record in stream:
            reading.at += 1
            yield record
    except (OSError, ValueError, httpx.HTTPError, datasets.exceptions.DatasetsError) as error:
        # Never skipped: a connection that drops must not leave a shorter corpus in the cache.
        raise UserError(
            f"Cannot read {file.url} after {reading.unit} {reading.at}: {first_line(error)}. "
            "If the network failed, start again: what is prepared is kept."
        ) from None
