"""From the tokens of a sample back to the files and lines that they were read from."""

from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from framework.data.arrays import chunks
from framework.data.catalog import hash_inputs
from framework.data.corpus import Corpus
from framework.data.listing import members_of
from framework.data.origins import ShardOrigins, line_in_file
from framework.data.parts import source_files, split_into_parts, unread
from framework.data.reading import Reading
from framework.data.rows import documents_by_column
from framework.data.sft import ExampleEncoder
from framework.data.stock import Part
from framework.data.stream import Sample, SampleStream
from framework.data.token_store import shard_folder
from framework.migration.formats import LineFinder
from framework.system.redaction import redact


class Origin(NamedTuple):
    file: str
    line: int | None
    """Where the document begins, counted from 1. It is a row in a table, and the document's number in a token file."""
    document: int | None
    """The document's number in the source, counted from 1."""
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
    portion: int = 0


def passages_of(stream: SampleStream, sample: Sample) -> list[Passage]:
    (name, (layout, index, shift), _), (row,) = sample, stream.rows([sample])
    starts, portion = layout.document_starts(index, shift), stream.corpus.training[name].layouts.index(layout)
    places = documents_by_column(row).clip(max=len(starts) - 1)  # Infilling splits at any end token in a document.
    return [Passage(name, starts[place], np.flatnonzero(places == place), portion) for place in np.unique(places)]


class Provenance:
    def __init__(self, corpus: Corpus) -> None:
        self._source = cache(lambda name, portion: _SourceOrigins(corpus, name, portion))

    def origin_of(self, passage: Passage) -> Origin:
        return self._source(passage.source, passage.portion).locate(passage.token)


class _SourceOrigins:
    def __init__(self, corpus: Corpus, name: str, portion: int) -> None:
        self._corpus, self._stock = corpus, corpus.training[name].stock
        self._source, self._store = corpus.data.training_sources[name], corpus.training[name].layouts[portion].store
        self._finder = LineFinder(name, self._unchanged_parts, self._read_again)
        self._of_shard = cache(self._read_origins)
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
            return Origin(redact(self._finder.only_file_of(index) or self._source.path), None, number)
        slice, line = origins.locate(document)
        file = origins.files[slice]
        if not line:  # The document is the entire file, so the passage's own line tells more.
            start = self._store.document_start(number - 1)
            breaks = (self._line_breaks(start + low, start + high) for low, high in chunks(token - start))
            return Origin(file, 1 + sum(breaks), number)
        return Origin(file, line_in_file(self._of_shard, index, slice, line), number)

    def _count_line_breaks(self, start: int, stop: int) -> int:
        counts = np.bincount(self._store.read(start, stop))
        return sum(self._breaks_in_token(int(each)) * int(counts[each]) for each in np.flatnonzero(counts))

    def _read_origins(self, index: int) -> ShardOrigins | None:
        shard = self._store.shards[index]
        stored = ShardOrigins.read(shard_folder(self._store.root, shard.key), shard.documents)
        found = stored or self._finder.lines_of(index)
        return found if stored or (found and len(found.lines) == shard.documents) else None  # type: ignore[arg-type]

    def _unchanged_parts(self) -> list[Part]:
        """One part for each shard, or none unless the files are as they were when they were tokenized."""
        files = source_files(source := self._source)
        if hash_inputs(files, source) != self._stock.inputs or len(self._stock.lots) > 1 or not self._stock.is_whole:
            return []
        return split_into_parts(unread(members_of(files, source, sized=False)), source)

    def _read_again(self, part: Part) -> ShardOrigins:
        source, origins = self._source, ShardOrigins(continues=True)
        examples = ExampleEncoder.of(source, self._corpus.encoder, self._corpus.data.seq_len)
        for document in islice(origins.read_part(part, Reading(source), examples), source.limit):
            origins.add(document)
        return origins
