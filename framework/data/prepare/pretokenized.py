"""Making a shard of another tool's tokens, without copying them."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framework.config.data import Source
from framework.data.arrays import Array, chunks
from framework.data.fingerprints import PLACES, sampled_checksum
from framework.data.lance import open_dataset, token_column
from framework.data.listing import File
from framework.data.readers import Broken
from framework.data.store import InPlace, Shard, check_ids
from framework.data.token_files import describe
from framework.errors import UserError, first_line
from framework.retry import io_failure


def index_tokens(
    folder: Path, key: str, file: File, source: Source, *, vocabulary: int, end: int, limit: int | None, whole: bool
) -> Shard:
    """`whole` asks for the documents' bounds even if it takes a pass over all tokens to find them."""
    try:
        shard, ends = (
            _lance(key, file, source) if file.format == "lance tokens" else _flat(key, file, source, vocabulary)
        )
        indexed, is_nested = ends is not None, bool(shard.in_place and shard.in_place.nested)
        if ends is None and (whole or limit):
            ends = _scan(shard.arrays(folder)["tokens"], shard.tokens, end)
        documents, tokens = _write_ends(folder, ends, shard.tokens, limit, keep_empty=is_nested)
    except Broken as cause:
        raise UserError(f"{file.url}: {cause}.") from None
    except OSError as error:
        if io_failure(error):
            raise
        raise UserError(f"Cannot index {file.url}: {first_line(error)}") from None
    shard = replace(shard, documents=documents, tokens=tokens)
    arrays = shard.arrays(folder)
    marked = not indexed or _is_marked(arrays["tokens"], arrays["ends"], end)
    checksum = sampled_checksum(
        arrays["tokens"],
        None if marked else arrays["ends"],
        lambda ids, start: check_ids(ids, start, vocabulary, file.url),
    )
    return replace(shard, checksum=checksum, marked=marked)


def _flat(key: str, file: File, source: Source, vocabulary: int) -> tuple[Shard, Iterable[NDArray[Any]] | None]:
    layout = describe(file, vocabulary, source.dtype)
    shard = Shard(key, layout.dtype, layout.tokens, 0, "", in_place=InPlace(file.url, layout.offset))
    return shard, layout.ends() if layout.ends else None


def _lance(key: str, file: File, source: Source) -> tuple[Shard, Iterable[NDArray[Any]] | None]:
    dataset = open_dataset(file.url)
    column, nested = token_column(dataset.schema, source) or ("", False)
    place = InPlace(file.url, column=column, version=dataset.version, nested=nested)

    def ends() -> Iterator[NDArray[Any]]:
        position = 0
        for batch in dataset.to_batches([column], batch_size=1024):
            if len(
                found := position + np.cumsum(batch.column(0).value_lengths().fill_null(0).to_numpy(), dtype=np.int64)
            ):
                position = int(found[-1])
                yield found

    # Lists are counted as their ends are written.
    return Shard(key, "<i8", -1 if nested else dataset.count_rows(), 0, "", in_place=place), ends() if nested else None


def _scan(array: Array, tokens: int, end: int) -> Iterator[NDArray[Any]]:
    """An end token that opens the file, as in llm.c, closes no document."""
    for start, stop in chunks(tokens):
        found = start + 1 + np.flatnonzero(array.read(start, stop) == end)
        yield found[found > 1]


def _write_ends(
    folder: Path, ends: Iterable[NDArray[Any]] | None, tokens: int, limit: int | None, *, keep_empty: bool
) -> tuple[int, int]:
    """Returns the documents and the tokens that are kept. Empty Lance rows stay, since rows are found by number."""
    documents = last = 0
    with open(folder / "ends.bin", "wb") as out:
        if ends is None:
            return 0, tokens
        for found in chain(ends, [] if keep_empty else [np.array([tokens])]):
            steps = np.diff(found := found.astype("<i8"), prepend=last)
            if (steps < 0).any():
                raise Broken("its index is damaged: the documents' ends do not ascend")
            found = (found if keep_empty else found[steps > 0])[: limit and limit - documents]
            out.write(found.data)
            documents, last = documents + len(found), int(found[-1]) if len(found) else last
            if documents == limit:
                break
    return documents, last


def _is_marked(array: Array, bounds: Array, end: int) -> bool:
    """Whether the documents end with the end token, by a sample of them."""
    sample = sorted({(bounds.length - 1) * place // (PLACES - 1) for place in range(PLACES)}) if bounds.length else []
    stops = (int(bounds.read(document, document + 1)[0]) for document in sample)
    return all(array.read(stop - 1, stop)[0] == end for stop in stops if stop)
