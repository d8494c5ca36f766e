"""From the tokens of a sample back to the files and lines that they were read from."""

import logging
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from framework.data.arrays import chunks
from framework.data.prepare.parts import Part, source_files, split_into_parts
from framework.data.prepare.pipeline import documents_of
from framework.data.prepare.sft import ExampleEncoder
from framework.data.sampling.corpus import Corpus, SampleStream
from framework.data.sampling.rows import documents_by_column
from framework.data.sources.readers import Reading
from framework.data.store.catalog import CatalogEntry, hash_inputs
from framework.data.store.origins import ShardOrigins
from framework.data.store.token_store import shard_folder
from framework.system.errors import Failure
from framework.system.redaction import redact

log = logging.getLogger(__name__)

_REREAD_BYTES = 2**31
"""A store of release 1 has no lines. They are found by reading its files again, up to this much of each source."""


class Origin(NamedTuple):
    file: str
    line: int | None
    """Where the document begins, counted from 1. It is a row in a table, and the document's number in a token file."""
    document: int | None
    """Its number in the source, counted from 1."""
    token: int | None = None
    """In a token file, the offset of the passage."""

    def __str__(self) -> str:
        if self.line is not None:
            return f"{self.file}:{self.line}"
        return self.file + (f", token {self.token}" if self.document is None else f", document {self.document}")


@dataclass(frozen=True)
class Passage:
    """The part of a document that one row has."""

    source: str
    token: int
    """Where it starts in the source's store."""
    columns: NDArray[np.int64]
    """The columns of the row whose labels belong to the passage."""


def passages_of(stream: SampleStream, sample: int) -> list[Passage]:
    (name, index), (_, (row,)) = stream.locate(sample), stream.rows(sample, sample + 1)
    starts = stream.corpus.training[name].document_starts(index)
    places = documents_by_column(row).clip(max=len(starts) - 1)  # Infilling splits at any end token in a document.
    return [Passage(name, starts[place], np.flatnonzero(places == place)) for place in np.unique(places)]


class Provenance:
    def __init__(self, corpus: Corpus) -> None:
        self._source = cache(lambda name: _SourceOrigins(corpus, name))

    def origin_of(self, passage: Passage) -> Origin:
        return self._source(passage.source).locate(passage.token)


class _SourceOrigins:
    def __init__(self, corpus: Corpus, name: str) -> None:
        self._corpus, self._name, self._store = corpus, name, corpus.training[name].store
        self._source, self._reread = corpus.data.training_sources[name], 0
        self._shards: dict[int, ShardOrigins | None] = {}
        self._line_breaks = cache(self._count_line_breaks)
        self._breaks_in_token = cache(lambda token: corpus.encoder.decode([token]).count("\n"))

    def locate(self, token: int) -> Origin:
        index, offset, numbers = self._store.place_of(token)
        if external := self._store.shards[index].in_place:
            line, number = (numbers[0] + 1, numbers[1] + 1) if numbers else (None, None)
            return Origin(redact(external.url), line, number, offset)
        assert numbers is not None
        document, number = numbers[0], numbers[1] + 1
        if not (origins := self._of_shard(index)):
            files = self._parts[index].files if self._parts else ()
            return Origin(redact(files[0].url if len(files) == 1 else self._source.path), None, number)
        file, line = origins.locate(document)
        if not line:  # The document is the entire file, so the passage's own line tells more.
            start = self._store.document_start(number - 1)
            breaks = (self._line_breaks(start + low, start + high) for low, high in chunks(token - start))
            return Origin(file, 1 + sum(breaks), number)
        while origins.continues:
            if not (origins := self._of_shard(index := index - 1)):
                return Origin(file, None, number)
            line += origins.lines_read
        return Origin(file, line, number)

    def _count_line_breaks(self, start: int, stop: int) -> int:
        counts = np.bincount(self._store.read(start, stop))
        return sum(self._breaks_in_token(int(each)) * int(counts[each]) for each in np.flatnonzero(counts))

    def _of_shard(self, index: int) -> ShardOrigins | None:
        if index not in self._shards:
            shard = self._store.shards[index]
            stored = ShardOrigins.read(shard_folder(self._store.root, shard.key), shard.documents)
            self._shards[index] = stored or self._read_again(index)
        return self._shards[index]

    def _read_again(self, index: int) -> ShardOrigins | None:
        if not self._parts or (self._reread and self._reread + self._parts[index].size > _REREAD_BYTES):
            return None
        part, source, reading = self._parts[index], self._source, Reading(self._source)
        self._reread += part.size or _REREAD_BYTES // 8  # A hub dataset does not tell its files' sizes.
        examples = (
            ExampleEncoder(source, self._corpus.encoder, self._corpus.data.seq_len) if source.has_examples else None
        )
        origins = ShardOrigins(continues=part.continues_lines)
        for _ in islice(origins.noting(documents_of(part, reading, examples), reading), source.limit):
            pass
        return origins

    @cached_property
    def _parts(self) -> list[Part]:
        """One for each shard. It is empty unless the files are as they were when they were tokenized."""
        try:
            files = source_files(self._source)
            entry = CatalogEntry(self._source, self._corpus.data, self._corpus.encoder)
            if entry.find_store(hash_inputs(files, self._source)):
                log.info("The store of %s has no line numbers, so its files are read again", self._name)
                return split_into_parts(files, self._source)
            cause = "its files have changed"
        except Failure as error:
            cause = str(error)
        log.warning("The store of %s has no line numbers, and they cannot be found again: %s", self._name, cause)
        return []
