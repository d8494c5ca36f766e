"""The prepared sources as the trainer uses them: a stream of training samples, and validation rows."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from framework.config.data import DataConfig, Source
from framework.config.values import Span
from framework.data.arrays import Fetcher, chunks
from framework.data.batch import IGNORE, Batch
from framework.data.catalog import CatalogEntry, cache_root
from framework.data.encoder import Encoder, HFTokenizer, digest
from framework.data.fim import Infiller
from framework.data.listing import file_at
from framework.data.order import Mixture, Weights, derive_key, permute, shuffled
from framework.data.rows import Ranges, Row, WholeDocuments, Windows, collate, held_out_documents, held_out_tokens
from framework.data.token_store import TokenStore, shard_folder
from framework.progress import StepRates
from framework.system.errors import UserError

RowLayout = Windows | WholeDocuments

_MEASURED_TOKENS = 1 << 20
"""Counting bytes requires decoding, so it uses at most this many tokens of a validation set."""


def open_corpus(data: DataConfig, tokenizer: HFTokenizer, *, seed: int, isolated: bool) -> "Corpus":
    """Open the stores that `prepare` wrote. This reads each source's manifest, and none of its original files."""
    return Corpus(data, Encoder(tokenizer), seed, isolated)


class Corpus:
    def __init__(self, data: DataConfig, encoder: Encoder, seed: int, isolated: bool) -> None:
        self.data, self.encoder, self.seed, self.isolated = data, encoder, seed, isolated
        self.infiller = Infiller(data.fim, encoder, data.seq_len) if data.fim else None
        self.training: dict[str, RowLayout] = {}
        self.validation: dict[str, HeldOutRows] = {}
        self.identity: dict[str, str] = {}
        """For each training source, a hash of what decides its samples. It includes no path or timestamp."""
        self.validation_identity: dict[str, str] = {}
        """A hash of the tokens of each separate validation source."""
        self.lost: list[str] = []
        """The sources from which nothing more is drawn, and whose tokens are gone."""
        self.cache_entries: list[Path] = []
        """The files and folders of the token cache that it reads."""
        for name, source in data.training_sources.items():
            if data.is_retired(name) and not self._has_tokens(source):
                self.lost.append(name)
            else:
                self._add_training(name, source)
        for name, source in data.validation_sources.items():
            store = self._open_store(source)
            self.validation_identity[name] = digest(store.checksum)
            total = store.tokens if self._in_windows(source) else store.documents
            self.validation[name] = HeldOutRows(self, self._layout(source, store, Ranges([(0, total)])))
        self.weights: Weights = {
            name: len(self.training[name]) if source.weight is None else source.weight
            for name, source in data.training_sources.items()
            if name in self.training
        }

    def token_file_hashes(self) -> dict[str, str]:
        """Map a source's identity to a full hash of its token files, if the identity covers only a sample of them."""
        hashes = {self.identity[name]: layout.store.token_file_hash() for name, layout in self.training.items()}
        return {identity: content for identity, content in hashes.items() if content}

    def rates(self, batch_size: int, weights: Weights | None = None) -> StepRates:
        """The average tokens, words and epochs per step, under a stage's weights or else the sources' own."""
        total = sum((weights := weights or self.weights).values())
        drawn = [(self.training[name], weight / total) for name, weight in weights.items() if weight]
        tokens = batch_size * sum(share * layout.tokens_per_row for layout, share in drawn)
        words = batch_size * sum(share * layout.words / len(layout) for layout, share in drawn)
        has_words = not any(layout.store.in_place for layout in self.training.values())
        epochs = None if self.lost else batch_size / sum(map(len, self.training.values()))
        return StepRates(round(tokens, 6), words if has_words else None, epochs)

    def stream(
        self, first_sample_of: Callable[[Span], int], history: list[dict[str, Any]] | None = None, position: int = 0
    ) -> "SampleStream":
        """The sample stream, which follows `history` before `position` and the config from there on."""
        stages = [(0, self.weights)]
        for stage in self.data.stages:
            stages.append((first_sample_of(stage.start), {name: stage.weights.get(name, 0) for name in self.training}))
        return SampleStream(self, Mixture(self.identity, stages, history or (), position))

    def collate(self, rows: Sequence[Row]) -> Batch:
        pad = self.infiller.pad if self.infiller else self.encoder.eos
        return collate(rows, self.data.seq_len, pad, isolated=self.isolated)

    def _has_tokens(self, source: Source) -> bool:
        store = CatalogEntry(source, self.data, self.encoder).find_store()
        if store is None or not store.is_intact:
            return False
        return not (place := store.shards[0].in_place) or file_at(place.url) is not None

    def _open_store(self, source: Source) -> TokenStore:
        if store := (entry := CatalogEntry(source, self.data, self.encoder)).find_store():
            self.cache_entries += [entry.manifest, *(shard_folder(store.root, shard.key) for shard in store.shards)]
            return store
        raise UserError(
            f"{source.path} has no token store in {cache_root(self.data)}. Run `pretrain prepare`, and on several "
            "nodes set data.cache_dir to a folder that they share."
        )

    def _in_windows(self, source: Source) -> bool:
        return self.data.packing and not source.has_examples

    def _shares_rows(self, source: Source) -> bool:
        return self.data.packing and source.has_examples and self.isolated

    def _layout(self, source: Source, store: TokenStore, selection: Ranges) -> RowLayout:
        if self._in_windows(source):
            return Windows(store, selection, self.data.seq_len)
        layout = WholeDocuments(store, selection, self.data.seq_len, shared=self._shares_rows(source))
        self.cache_entries.append(layout.folder)
        return layout

    def _add_training(self, name: str, source: Source) -> None:
        store, seq_len = self._open_store(source), self.data.seq_len
        in_windows, held_out = self._in_windows(source), Ranges([])
        if fraction := self.data.validation and self.data.validation.fraction:
            held_out = held_out_tokens(store, fraction) if in_windows else held_out_documents(store.documents, fraction)
        rest = held_out.complement(store.tokens if in_windows else store.documents)
        if in_windows and len(rest) < seq_len:
            raise UserError(
                f"{source.path} has {len(rest):,} tokens to train on, fewer than one window of {seq_len:,}. "
                "Add text, or lower data.seq_len."
            )
        if not len(rest):
            raise UserError(
                f"{source.path} has no document left to train on once {len(held_out)} of {store.documents} are held "
                "out. Add documents, split a text file with `document: line`, or set data.validation: null."
            )
        self.training[name] = self._layout(source, store, rest)
        self.identity[name] = digest(store.checksum, rest.ranges, seq_len, in_windows, self._shares_rows(source))
        if len(held_out):
            self.validation[name] = HeldOutRows(self, self._layout(source, store, held_out))


class SampleStream:
    """The endless sequence of training samples."""

    def __init__(self, corpus: Corpus, mixture: Mixture) -> None:
        self.corpus, self._mixture, self._fetch = corpus, mixture, Fetcher()
        self._numbers = {name: number for number, name in enumerate(corpus.training)}
        self.history = mixture.history
        """JSON data from which `Corpus.stream` can resume this stream at any position."""

    def batch(self, start: int, stop: int) -> Batch:
        names, rows = self.rows(start, stop)
        sources = np.array([self._numbers[name] for name in names], np.int64) if len(self._numbers) > 1 else None
        return replace(self.corpus.collate(rows), sources=sources)

    def rows(self, start: int, stop: int) -> tuple[list[str], list[Row]]:
        """The names of the samples' sources, and their rows."""
        corpus, places = self.corpus, list(map(self.locate, range(start, stop)))
        rows = self._fetch([partial(corpus.training[name].row, row) for name, row in places])
        for at, (name, _) in enumerate(places):
            if corpus.infiller and not (store := corpus.training[name].store).has_targets:
                rows[at] = corpus.infiller.training_row(rows[at], corpus.seed, start + at, store.end_token)
        return [name for name, _ in places], rows

    def locate(self, sample: int) -> tuple[str, int]:
        """The name of a sample's source, and its row in that source."""
        share, position = self._mixture.locate(sample)
        identity, name = self.corpus.identity, share.name
        if identity.get(name) != share.identity:
            name = next((other for other in identity if identity[other] == share.identity), "")
        if not name:
            raise UserError(f"Sample {sample:,} came from source {share.name}, which has since changed or gone.")
        return name, shuffled(position, len(self.corpus.training[name]), self.corpus.seed)

    def epochs(self, position: int) -> dict[str, float]:
        """How many epochs of each source the samples before `position` amount to."""
        consumed = self._mixture.consumed(position)
        return {name: consumed[name] / len(layout) for name, layout in self.corpus.training.items()}


class HeldOutRows:
    """A validation set in a fixed shuffled order, so that its first rows are a fair sample of it."""

    def __init__(self, corpus: Corpus, layout: RowLayout) -> None:
        self._corpus, self.layout, self._fetch = corpus, layout, Fetcher()
        middles = corpus.data.fim and corpus.data.fim.evaluate == "middles" and not layout.store.has_targets
        self._infiller = corpus.infiller if middles else None

    def __len__(self) -> int:
        return len(self.layout)

    def batch(self, start: int, stop: int) -> Batch:
        order = [permute(index, len(self), derive_key("validation")) for index in range(start, min(stop, len(self)))]
        rows = self._fetch([partial(self.layout.row, index) for index in order])
        if infiller := self._infiller:
            end_token = self.layout.store.end_token
            rows = [infiller.middles_row(row, index, end_token) for row, index in zip(rows, order, strict=True)]
        return self._corpus.collate(rows)

    @cached_property
    def bytes_per_token(self) -> float | None:
        """The average number of UTF-8 bytes of text per target token."""
        if self._corpus.encoder.has_bare_ids:
            return None
        layout, store = self.layout, self.layout.store
        in_windows = isinstance(layout, Windows) and not self._infiller
        if in_windows and len(layout.selection) == store.tokens and not store.in_place:
            return sum(shard.bytes or 0 for shard in store.shards) / store.tokens
        if in_windows and len(layout.selection) <= _MEASURED_TOKENS:
            runs = [store.read(start, stop) for start, stop in layout.selection.ranges]
        else:
            rows = min(len(self), max(1, _MEASURED_TOKENS // self._corpus.data.seq_len))
            runs = [row[row != IGNORE] for span in chunks(rows, 64) for row in self.batch(*span).labels]
        size = sum(len(self._corpus.encoder.decode(run.tolist()).encode()) for run in runs)
        return size / sum(map(len, runs)) if size else None
