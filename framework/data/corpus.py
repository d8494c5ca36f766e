"""The prepared sources as the trainer uses them: the rows to train on, and those to validate on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

from framework.config.data import DataConfig, Source
from framework.config.values import Span
from framework.data.arrays import Fetcher, chunks
from framework.data.batch import IGNORE, Batch
from framework.data.catalog import CatalogEntry
from framework.data.demand import Demand, stock_key
from framework.data.encoder import Encoder, HFTokenizer, digest
from framework.data.fim import Infiller
from framework.data.order import ORDER_VERSION, Mixture, Weights, derive_key, permute
from framework.data.rows import (
    Ranges,
    Row,
    RowLayout,
    WholeDocuments,
    Windows,
    collate,
    held_out_documents,
    held_out_tokens,
)
from framework.data.stock import Lot, Stock
from framework.data.store_files import cache_root
from framework.data.stream import History, SampleStream
from framework.data.token_store import GoneStore, TokenStore, shard_folder
from framework.progress import StepRates
from framework.system.errors import UserError
from framework.system.remote import Location

Stocks = dict[str, Stock]
"""By `stock_key` and `validation_key`."""

_MEASURED_TOKENS = 1 << 20
"""Counting bytes requires decoding, so it uses at most this many tokens of a validation set."""


def validation_key(name: str, source: Source, seq_len: int) -> str:
    return f"validation/{stock_key(name, source, seq_len)}"


def recall_stocks(data: DataConfig, encoder: Encoder, demand: Demand) -> Stocks:
    """What `prepare` has left in the store for this demand. No source is accessed."""
    found = {}
    for name, source in data.training_sources.items():
        found[stock_key(name, source, data.seq_len)] = CatalogEntry(source, data, encoder).recall(name, demand)
    for name, source in data.validation_sources.items():
        found[validation_key(name, source, data.seq_len)] = CatalogEntry(source, data, encoder).recall(None, Demand())
    return {key: stock for key, stock in found.items() if stock}


def open_corpus(
    data: DataConfig,
    tokenizer: HFTokenizer,
    *,
    seed: int,
    isolated: bool,
    stocks: Stocks | None = None,
    order: int = ORDER_VERSION,
) -> "Corpus":
    """Open the `stocks` that `prepare` has returned, or else those that it made for a new run of this seed."""
    encoder = Encoder(tokenizer)
    return Corpus(data, encoder, seed, isolated, stocks or recall_stocks(data, encoder, Demand(seed, order)), order)


@dataclass
class Portions:
    """A training source's rows. It has one portion, and more for each time that it has grown."""

    stock: Stock
    layouts: list[RowLayout] = field(default_factory=list)
    preferred: list[int] = field(default_factory=list)
    """The portions in the order in which they are read: first those that were drawn for this context."""
    gone: set[int] = field(default_factory=set)

    def __len__(self) -> int:
        return sum(map(len, self.layouts))

    @property
    def store(self) -> TokenStore:
        """The first lot's."""
        return self.layouts[0].store

    @property
    def tokens_per_row(self) -> float:
        return sum(layout.tokens_per_row * (len(layout) / len(self)) for layout in self.layouts)

    @cached_property
    def words(self) -> float:
        return sum(layout.words for layout in self.layouts)


class Corpus:
    def __init__(
        self, data: DataConfig, encoder: Encoder, seed: int, isolated: bool, stocks: Stocks, order: int
    ) -> None:
        self.data, self.encoder, self.seed, self.isolated, self.order = data, encoder, seed, isolated, order
        self.infiller = Infiller(data.fim, encoder, data.seq_len) if data.fim else None
        self.training: dict[str, Portions] = {}
        self.validation: dict[str, HeldOutRows] = {}
        self.identity: dict[str, str] = {}
        """For each training source, a hash of its first portion. It includes no path or timestamp."""
        self.validation_identity: dict[str, str] = {}
        """A hash of the tokens of each separate validation source."""
        self.lost: list[str] = []
        """The sources from which nothing more is drawn, and whose tokens are gone."""
        self.cache_entries: list[Location] = []
        """The files and folders of the token cache that it reads."""
        for name, source in data.training_sources.items():
            if stock := stocks.get(stock_key(name, source, data.seq_len)):
                self._add_training(name, source, stock)
            elif data.is_retired(name):
                self.lost.append(name)
            else:
                raise self._unprepared(source)
        for name, source in data.validation_sources.items():
            if not (stock := stocks.get(validation_key(name, source, data.seq_len))):
                raise self._unprepared(source)
            store = self._open_store(source, stock.lots[0])
            self.validation_identity[name] = digest(store.checksum, *([] if stock.is_whole else [stock.lots[0].taken]))
            selection = self._all_of(source, store).between(0, stock.lots[0].taken)
            self.validation[name] = HeldOutRows(self, self._layout(source, store, selection))
        self.weights: Weights = {
            name: len(self.training[name]) if source.weight is None else source.weight
            for name, source in data.training_sources.items()
            if name in self.training
        }

    def token_file_hashes(self) -> dict[str, str]:
        """Map a source's identity to a full hash of its token files, if the identity covers only a sample of them."""
        hashes = {self.identity[name]: each.stock.lots[0].token_files for name, each in self.training.items()}
        return {identity: content for identity, content in hashes.items() if content}

    def rates(self, batch_size: int, weights: Weights | None = None) -> StepRates:
        """The average tokens, words and epochs per step, under a stage's weights or else the sources' own."""
        total = sum((weights := weights or self.weights).values())
        drawn = [(self.training[name], weight / total) for name, weight in weights.items() if weight]
        tokens = batch_size * sum(share * portions.tokens_per_row for portions, share in drawn)
        words = batch_size * sum(share * portions.words / len(portions) for portions, share in drawn)
        has_words = all(portions.stock.lots[0].words for portions in self.training.values())
        epochs = None if self.lost else batch_size / sum(map(len, self.training.values()))
        return StepRates(round(tokens, 6), words if has_words else None, epochs)

    def stream(
        self, first_sample_of: Callable[[Span], int], history: History | None = None, position: int = 0
    ) -> SampleStream:
        """The sample stream, which follows `history` before `position` and the config from there on."""
        stages = [(0, self.weights)]
        for stage in self.data.stages:
            stages.append((first_sample_of(stage.start), {name: stage.weights.get(name, 0) for name in self.training}))
        mixture = Mixture(self.identity, stages, [each for each in history or () if "shares" in each], position)
        mixture.log_changes()
        return SampleStream(
            self, mixture, [each for each in history or () if "passes" in each], position if history else 0
        )

    def collate(self, rows: Sequence[Row]) -> Batch:
        pad = self.infiller.pad if self.infiller else self.encoder.eos
        return collate(rows, self.data.seq_len, pad, isolated=self.isolated)

    def _open_store(self, source: Source, lot: Lot) -> TokenStore:
        if store := (entry := CatalogEntry(source, self.data, self.encoder)).open(lot):
            self.cache_entries += [
                entry.manifest(lot.manifest),
                *(shard_folder(store.root, each.key) for each in store.shards),
            ]
        if lot.is_gone and self._in_windows(source) and not (store and store.in_place):
            store = GoneStore(entry.root, lot, entry.end_token)
        if store is None:
            raise self._unprepared(source)
        return store

    def _unprepared(self, source: Source) -> UserError:
        return UserError(
            f"{source.path} has no token store in {cache_root(self.data)}. Run `pretrain prepare`, and on several "
            "nodes set data.cache_dir to a folder that they share."
        )

    def _in_windows(self, source: Source) -> bool:
        return self.data.packing and not source.has_examples

    def _shares_rows(self, source: Source) -> bool:
        return self.data.packing and source.has_examples and self.isolated

    def _all_of(self, source: Source, store: TokenStore) -> Ranges:
        return Ranges([(0, store.tokens if self._in_windows(source) else store.documents)])

    def _layout(self, source: Source, store: TokenStore, selection: Ranges) -> RowLayout:
        if self._in_windows(source) or not len(selection):
            return Windows(store, selection, self.data.seq_len)
        layout = WholeDocuments(store, selection, self.data.seq_len, shared=self._shares_rows(source))
        self.cache_entries.append(layout.folder)
        return layout

    def _add_training(self, name: str, source: Source, stock: Stock) -> None:
        self.training[name] = portions = Portions(stock)
        contexts: list[int] = []
        for index, lot in enumerate(stock.lots):
            store = self._open_store(source, lot)
            rest = self._all_of(source, store) if index else self._hold_out(name, source, lot, store)
            for start, (share, context) in lot.portions:
                portions.gone |= {len(contexts)} if lot.is_gone else set()
                portions.layouts.append(self._layout(source, store, rest.between(start, share)))
                contexts.append(context)
        seq_len, first = self.data.seq_len, stock.lots[0]
        portions.preferred = sorted(range(len(contexts)), key=lambda at: (contexts[at] != seq_len, contexts[at] != 0))
        if self._in_windows(source) and (tokens := sum(len(each.selection) for each in portions.layouts)) < seq_len:
            raise UserError(
                f"{source.path} has {tokens:,} tokens to train on, fewer than one window of {seq_len:,}. "
                "Add text, or lower data.seq_len."
            )
        facts = portions.layouts[0].selection.ranges, seq_len, self._in_windows(source), self._shares_rows(source)
        self.identity[name] = digest(first.checksum, *facts, *filter(None, [first.held_out]))

    def _hold_out(self, name: str, source: Source, lot: Lot, store: TokenStore) -> Ranges:
        """Add the validation set of a source's first lot, and return the rest. Without hashes it goes by position."""
        everything, in_windows = self._all_of(source, store), self._in_windows(source)
        if not (fraction := self.data.validation and self.data.validation.fraction):
            return everything
        if lot.held_out:
            if store.held_out and not lot.is_gone:
                layout = self._layout(source, store.held_out, self._all_of(source, store.held_out))
                self.validation[name] = HeldOutRows(self, layout)
            return everything
        held_out = held_out_tokens(store, fraction) if in_windows else held_out_documents(store.documents, fraction)
        if not (in_windows or len(held_out) < len(everything)):
            raise UserError(
                f"{source.path} has no document left to train on once {len(held_out)} of {store.documents} are held "
                "out. Add documents, split a text file with `document: line`, or set data.validation: null."
            )
        if not lot.is_gone:
            self.validation[name] = HeldOutRows(self, self._layout(source, store, held_out))
        return held_out.complement(len(everything))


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
