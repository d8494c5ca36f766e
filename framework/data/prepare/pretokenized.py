"""Index another tool's token file as a shard, without copying the tokens."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

from framework.data.arrays import Array, chunks
from framework.data.sources.listing import File
from framework.data.sources.readers import BadRecordError
from framework.data.sources.token_files import read_layout
from framework.data.store.catalog import CatalogEntry
from framework.data.store.fingerprints import SAMPLES, sampled_checksum
from framework.data.store.token_store import Shard, check_ids
from framework.system.errors import UserError, first_line
from framework.system.retry import io_failure


def index_tokens(folder: Path, key: str, file: File, entry: CatalogEntry, limit: int | None) -> Shard:
    """If the file has no index, a pass over all tokens finds the documents, unless packing makes that unnecessary."""
    try:
        layout = read_layout(file, entry.source, entry.encoder.size)
        ends, location = layout.ends, layout.location
        if ends is None and (limit or not entry.data.packing):
            ends = _scan_for_ends(location.array(layout.dtype, layout.tokens), entry.separator)
        documents, tokens = _write_ends(folder, ends, layout.tokens, limit, keep_empty=location.nested)
    except BadRecordError as cause:
        raise UserError(f"{file.url}: {cause}.") from None
    except OSError as error:
        if io_failure(error):
            raise
        raise UserError(f"Cannot index {file.url}: {first_line(error)}") from None
    shard = Shard(key, layout.dtype, tokens, documents, "", in_place=location)
    arrays = shard.arrays(folder)
    marked = layout.ends is None or _has_end_tokens(arrays["tokens"], arrays["ends"], entry.separator)
    check = partial(check_ids, vocabulary=entry.encoder.size, url=file.url)
    checksum = sampled_checksum(arrays["tokens"], None if marked else arrays["ends"], check)
    return replace(shard, checksum=checksum, marked=marked)


def _scan_for_ends(array: Array, end: int) -> Iterator[np.ndarray]:
    """Yield the offset after each end token. One at the very start of the file, as in llm.c, ends no document."""
    for start, stop in chunks(array.length):
        found = start + 1 + np.flatnonzero(array.read(start, stop) == end)
        yield found[found > 1]


def _write_ends(
    folder: Path, ends: Iterable[np.ndarray] | None, tokens: int, limit: int | None, *, keep_empty: bool
) -> tuple[int, int]:
    """The numbers of documents and tokens kept. Lance needs `keep_empty`, as its rows are read by index."""
    documents = last = 0
    with open(folder / "ends.bin", "wb") as out:
        if ends is None:
            return 0, tokens
        for found in chain(ends, [] if keep_empty else [np.array([tokens])]):
            steps = np.diff(found := found.astype("<i8"), prepend=last)
            if (steps < 0).any():
                raise BadRecordError("its index is damaged: the documents' ends do not ascend")
            found = (found if keep_empty else found[steps > 0])[: limit and limit - documents]
            out.write(found.data)
            documents, last = documents + len(found), int(found[-1]) if len(found) else last
            if documents == limit:
                break
    return documents, last


def _has_end_tokens(array: Array, bounds: Array, end: int) -> bool:
    """Whether the documents finish with the end token, judged by a sample of them."""
    sample = sorted({(bounds.length - 1) * n // (SAMPLES - 1) for n in range(SAMPLES)}) if bounds.length else []
    return all(array.item(stop - 1) == end for stop in map(bounds.item, sample) if stop)
