"""Bring one source's stock into the token store: what the run has had so far, and what it needs beyond that."""

import logging
import math
import os
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from framework.config.data import Source
from framework.data.arrays import Fetcher
from framework.data.building import ShardBuilder, Task
from framework.data.catalog import CatalogEntry, hash_inputs, rules_of
from framework.data.checksums import CorruptTokensError
from framework.data.demand import Demand, stock_key
from framework.data.encoder import digest
from framework.data.listing import UnreachableError, is_remote, members_of
from framework.data.order import derive_key
from framework.data.parts import holds_tokens, source_files, split_into_parts, unread
from framework.data.sampling import Sampler
from framework.data.stock import Cut, File, Lot, Part, Stock
from framework.data.store_files import mark_damaged
from framework.data.summary import check_shards, write_contaminated
from framework.data.token_store import Shard, shard_folder
from framework.data.workers import Workers
from framework.system import hub
from framework.system.errors import Failure, OutageError, UserError
from framework.system.logs import counted
from framework.system.redaction import redact

log = logging.getLogger(__name__)

_PILOT_SLICES, _PILOT_GROWTH = 32, 7
"""Until so many small slices tell the tokens in a byte, a round of sampling reads at most 7 times what is known."""
_MARGIN = 1.01
_LEAST_TRAINED = 0.8
"""Hashes must leave this much of what `validation.fraction` promises to training. A few long documents may not."""


class PendingError(Exception):
    """Other jobs of the array have yet to build their shards."""


class Preparation:
    """Making one lists the source's files. `name` is None for a validation source, which goes by its `label`."""

    def __init__(self, label: str, source: Source, builder: ShardBuilder, demand: Demand, *, trains: bool) -> None:
        data, encoder = builder.data, builder.encoder
        self.label, self.source, self.entry, self._builder = label, source, CatalogEntry(source, data, encoder), builder
        self._name, self._demand = label if trains else None, demand if trains else Demand(known=demand.known)
        self._saved = self._demand.stocks.get(stock_key(label, source, data.seq_len))
        self._fraction = (trains and data.validation and data.validation.fraction) or 0.0
        if source.end_token is not None and source.end_token >= encoder.size:
            raise UserError(f"{source.path}: end_token is {source.end_token}, but the ids end at {encoder.size - 1}.")
        self._failure: Failure | None = None
        """Why the source has no files."""
        self.files = self._list_files()
        self.in_place = bool(self.files) and holds_tokens(self.files)
        if encoder.has_bare_ids and ((self.files and not self.in_place) or data.fim):
            raise UserError(f"{source.path}: text and data.fim need a tokenizer. Set tokenizer.pretrained.")
        if self.in_place and trains and data.decontaminate:
            raise UserError(f"data.decontaminate compares text, and {source.path} holds tokens. Name its text instead.")
        self._inputs = hash_inputs(self.files, source) if self.files else None
        self._workers, self._exclusions, self._by_hash, self._may_divide = Workers(), "", True, True

    def _list_files(self) -> list[File]:
        """No files if the source is out of reach, but its tokens may serve."""
        if hub.pins().get(self.entry.hub_key) == hub.AS_PREPARED and self._recalled():
            self._failure = UnreachableError(
                f"The commit of {self.source.path} is not known, or the hub is unreachable."
            )
            return []
        try:
            return source_files(self.source)
        except (UserError, OutageError) as error:
            is_own = self._saved and self._saved.path == redact(self.source.path)
            is_away = isinstance(error, UnreachableError | OutageError) and is_remote(self.source)
            if not (is_own or self.is_retired or (is_away and self._is_vouched_for())):
                raise
            self._failure = error
            return []

    @property
    def is_retired(self) -> bool:
        return self._name is not None and self.entry.data.is_retired(self._name)

    def _recalled(self) -> Stock | None:
        return self.entry.recall(self._name, self._demand, self._saved)

    def _is_vouched_for(self) -> bool:
        """Whether the last store is the run's own, or that of its commit, or all that there is offline."""
        from huggingface_hub import is_offline_mode

        if not (stock := self._recalled()):
            return False
        is_pinned = stock.commit and (is_offline_mode() or stock.commit == hub.pins().get(self.entry.hub_key))
        return bool(is_pinned) or redact(self.source.path) in self._demand.known

    @cached_property
    def real_files(self) -> dict[object, str]:
        """Each file's URL, by what is the same for all links to it."""
        is_local = not is_remote(self.source)
        found = (
            (Path(file.url).stat() if is_local and os.path.isabs(file.url) else None, file.url) for file in self.files
        )
        return {(status.st_dev, status.st_ino) if status and status.st_ino else url: url for status, url in found}

    def verify(self, workers: Workers) -> None:
        """Read this job's share of the shards that are there, and mark the damaged ones."""
        stock = self._recalled() or self._saved
        lots = stock.lots if stock and (self._saved or self._inputs in (None, stock.inputs)) else ()
        for store in filter(None, (self.entry.open(lot) for lot in lots if not lot.is_gone)):
            log.info(f"Checking the tokens of {self.label}")
            for shard in store.shards[workers.job :: workers.jobs]:
                if not shard.is_intact(store.root):
                    mark_damaged(shard_folder(store.root, shard.key))
                elif not shard.in_place or shard.in_place.url in self.real_files.values():
                    with suppress(CorruptTokensError):
                        for each in shard.with_held_out:
                            each.checked(store.root).verify(repair=True)

    def parts_of(self, lot: Lot) -> list[Part]:
        """With their files' full URLs."""
        listed = {file.name: file for file in self._members}
        return [tuple(each._replace(file=listed.get(each.file.name, each.file)) for each in part) for part in lot.parts]

    def run(self, workers: Workers, exclusions: str = "", *, may_divide: bool = True) -> Stock | None:
        """The source's stock, all of which is then in the store. None if the source is retired, and lost."""
        self._workers, self._exclusions, self._may_divide = workers, "" if self.in_place else exclusions, may_divide
        saved = self._saved if self._saved and not self._exceeds_budget(self._saved.lots) else None
        is_enough = saved and (saved.is_whole or not any(self._shortfalls(saved.lots).values()))
        stock = saved if is_enough and self._is_current(saved) else None
        if stock is None and self._is_current(recalled := self._recalled()):
            stock = recalled
        if self._failure:
            if stock and stock.commit:
                hub.pin({self.entry.hub_key: stock.commit})
            if stock:
                log.warning(f"Using {self.label} as it was last prepared. {self._failure}")
            elif not self.is_retired:
                raise self._failure
        elif stock is None:
            self._by_hash = saved.by_hash if saved else True
            stock = self._grown(self._restored(saved) if saved else [])
            self.entry.note(self._name, self._demand, self._saved, stock)
        elif not stock.lots[0].files:  # A store of version 1 does not say what it was made of.
            stock = replace(stock, lots=(stock.lots[0].made_of(split_into_parts(unread(self._members), self.source)),))
        return stock

    def _is_current(self, stock: Stock | None) -> bool:
        if stock is None or self._inputs not in (None, stock.inputs):
            return False
        if self.files and stock.settings not in (self._settings(stock.by_hash), "" if not self._is_sifted else None):
            return False
        stores = [self.entry.open(lot) for lot in stock.lots if self.files or not lot.is_gone]
        is_readable = self.files or isinstance(self._failure, UnreachableError | OutageError)
        return all(store and store.is_intact and (is_readable or not store.in_place) for store in stores)

    @property
    def _is_sifted(self) -> bool:
        return bool(self._exclusions or self._hashed_fraction(True))

    def _hashed_fraction(self, by_hash: bool) -> float:
        return self._fraction if by_hash and self._demand.order > 1 and not self.in_place else 0.0

    def _settings(self, by_hash: bool) -> str:
        """A hash of all that decides a shard's content, apart from its part."""
        sifting = self._hashed_fraction(by_hash), self._exclusions, self.source.limit
        return digest(self.entry.settings, rules_of(self.source), self.in_place and self.entry.data.packing, sifting)

    @cached_property
    def _members(self) -> list[File]:
        """The files that parts are made of, where a hub dataset stands for many."""
        was_sized = self._saved and any(file.size for file in self._saved.lots[0].files)
        return members_of(
            self.files, self.source, sized=bool(self.source.max_tokens or self.source.filters or was_sized)
        )

    def _restored(self, saved: Stock) -> list[Lot]:
        """The run's lots, from wherever their files are now. There are none if the source holds other text."""
        recorded = list(dict.fromkeys(file for lot in saved.lots for file in lot.files))
        listed = {file.name: file for file in self._members}
        kept = {file: listed[file.name] for file in recorded if file.name in listed}
        if any(old.size != new.size for old, new in kept.items()):
            return []
        moved = _likely_moves([file for file in recorded if file not in kept], {*self._members} - {*kept.values()})
        for places in [kept | moved, kept] if moved else [kept]:
            if not places and saved.path != redact(self.source.path):
                break
            lots = [self._restored_lot(lot, places, saved.settings) for lot in saved.lots]
            if all(new.content == old.content for new, old in zip(lots, saved.lots, strict=True)):
                if missing := len(recorded) - len(places):
                    log.info(f"{self.label}: {missing:,} of the files that the run has taken text from are gone")
                return lots
        return []

    def _restored_lot(self, lot: Lot, places: dict[File, File], settings: str) -> Lot:
        parts = [tuple(each._replace(file=places.get(each.file, each.file)) for each in part) for part in lot.parts]
        lost = {index for index, part in enumerate(lot.parts) if any(each.file not in places for each in part)}
        store, lot = self.entry.open(lot), replace(lot, is_gone=False)
        if lost and self.in_place:
            return replace(lot.made_of(parts), is_gone=True)
        is_unchanged = lot.made_of(parts) == lot and settings in ("", self._settings(self._by_hash))
        if is_unchanged and store and store.is_intact:
            return lot
        stored = dict(enumerate(store.shards)) if store and len(store.shards) == len(parts) else {}
        if not all(index in stored and self._builder.find(stored[index].key) for index in lost):
            return replace(lot.made_of(parts), is_gone=True)
        shards = self._build(parts, {index: stored[index] for index in lost})
        return replace(self._published(parts, shards), cuts=lot.cuts)

    def _grown(self, lots: list[Lot]) -> Stock:
        """The stock with as much more text as the run needs, as far as the source has any."""
        before, taken = list(lots), [part for lot in lots for part in lot.parts]
        may_grow = not lots or (self._demand.may_grow and not self.source.limit and not self.is_retired)
        spare = sum((1 - lot.taken) * self._size(lot, lot is lots[0]) for lot in lots if not lot.is_gone)
        if may_grow and (wanted := sum(self._shortfalls(lots).values()) - spare) > 0 and unread(self._members, taken):
            parts, shards = self._sample(wanted, taken, is_first=not lots)
            if not lots and self._holds_out_too_much(shards):
                self._by_hash = False
                return self._grown([])
            if not lots:
                check_shards(shards, self.source, self.entry.data.seq_len)
            lots, taken = self._with(lots, self._published(parts, shards)), taken + parts
        lots = self._cut(lots) if may_grow else lots
        if before and (
            added := sum(each.taken * each.tokens for each in lots) - sum(each.taken * each.tokens for each in before)
        ):
            log.info(f"{self.label} grows by {counted(round(added), 'token')}, which are read before any text repeats")
        is_whole = all(lot.taken == 1 for lot in lots) and bool(self.source.limit or not unread(self._members, taken))
        commit = self.files[0].stamp if self.files[0].format == "hub" and is_remote(self.source) else None
        settings = self._settings(self._by_hash)
        return Stock(redact(self.source.path), tuple(lots), self._inputs, settings, self._by_hash, is_whole, commit)

    def _with(self, lots: list[Lot], new: Lot) -> list[Lot]:
        """The text of files that are gone may come back in new ones, as when a corpus is converted to Parquet."""
        same = next((lot for lot in lots if lot.content == new.content), None)
        listed = {file.name for file in self._members}
        if same and not any(file.name in listed for file in same.files):
            return [replace(new, cuts=lot.cuts) if lot is same else lot for lot in lots]
        totals = [sum(getattr(lot, count) for lot in lots) for count in ("tokens", "documents")]
        if (
            not self.in_place
            and totals == [new.tokens, new.documents]
            and not any(f.name in listed for f in lots[0].files)
        ):
            raise UserError(
                f"{self.source.path} seems to hold the run's text in other files than it was read from. Restore "
                "those, or take the new ones away: the run goes on from its tokens."
            )
        return [*lots, new]

    def _holds_out_too_much(self, shards: Sequence[Shard]) -> bool:
        trained, held = (
            sum(each.tokens for each in shards),
            sum(each.held_out.tokens for each in shards if each.held_out),
        )
        return trained < _LEAST_TRAINED * (1 - self._fraction) * (trained + held)

    def _size(self, lot: Lot, is_first: bool) -> float:
        """What the lot has to train on, in the unit of `_budgets`."""
        size = lot.tokens
        if self.source.max_tokens == "auto":  # The last token of an example takes no place in its row.
            size = size - lot.documents * self.source.has_examples if self.entry.data.packing else lot.documents
        return size * (1 - self._fraction if is_first and not lot.held_out else 1)

    @cached_property
    def _budgets(self) -> dict[int, float]:
        """The tokens that the run needs for each of `Cut.context`, or else the documents if each has a row."""
        if self.source.max_tokens != "auto":
            return {0: self.source.max_tokens or math.inf}
        data, rows = self.entry.data, dict(self._demand.rows.get(self.label) or {self.entry.data.seq_len: 0})
        rows = {data.seq_len: rows[data.seq_len]} if self.source.has_examples else rows
        margin = _MARGIN + self._fraction / 3  # The share that is held out may be a little larger than asked.
        return {
            seq_len * bool(index): math.ceil(margin * count + (count > 0 or not index))
            * (seq_len if data.packing else 1)
            for index, (seq_len, count) in enumerate(rows.items())
        }

    def _shortfalls(self, lots: Sequence[Lot]) -> dict[int, float]:
        short = dict(self._budgets)
        for index, lot in enumerate(lots):
            for start, (share, context) in lot.portions:
                if (context := context if self.source.max_tokens == "auto" else 0) in short:
                    short[context] -= (share - start) * self._size(lot, not index)
        return {context: amount if amount >= 0.5 else 0 for context, amount in short.items()}

    def _exceeds_budget(self, lots: Sequence[Lot]) -> bool:
        held = sum(lot.taken * self._size(lot, not index) for index, lot in enumerate(lots))
        return self.source.max_tokens != "auto" and held > self._budgets[0] + 1

    def _cut(self, lots: list[Lot]) -> list[Lot]:
        """Take a portion for each shortfall from what the lots have to spare."""
        lots = list(lots)
        for context in self._budgets:
            for index, lot in enumerate(lots):
                amount, size = self._shortfalls(lots)[context], self._size(lot, not index)
                if (amount or not (index or lot.cuts)) and lot.taken < 1 and not lot.is_gone:
                    share = min(1.0, lot.taken + amount / size) if size else 1.0
                    lots[index] = replace(lot, cuts=(*lot.cuts, Cut(share, context)))
        return lots

    def _sample(self, wanted: float, taken: list[Part], *, is_first: bool) -> tuple[list[Part], list[Shard]]:
        """Tokenize `wanted` more, in rounds. Each follows from those before it, so all workers agree on them."""
        if wanted == math.inf:
            parts = split_into_parts(unread(self._members, taken), self.source)
            return parts[: len(shards := self._build(parts))], shards
        sampler = Sampler(self._members, self.source, self._demand.seed, taken)
        parts, shards, size = [], [], 0.0
        while size < wanted:
            read = sum(each.size for part in parts for each in part)
            amount = _MARGIN * (wanted - size) * read / size if size else math.inf
            is_pilot = not size or (read < _PILOT_SLICES * sampler.smallest and amount > _PILOT_GROWTH * read)
            if not (drawn := sampler.draw(_PILOT_GROWTH * read if is_pilot else amount)):
                break
            parts += drawn
            shards = self._build(parts, dict(enumerate(shards)), is_pilot=is_pilot)
            size = self._size(self.entry.describe(shards), is_first)
        return parts, shards

    def _build(
        self, parts: Sequence[Part], built: dict[int, Shard] | None = None, *, is_pilot: bool = False
    ) -> list[Shard]:
        """The parts' shards, up to the source's `limit`. Those that are `built` are given by their index."""
        is_divided, self._may_divide = self._may_divide and not is_pilot, self._may_divide and is_pilot
        shards, tasks = dict(built or {}), list(self._tasks(parts))
        if not (left := self.source.limit):
            todo = [index for index in range(len(parts)) if index not in shards]
            shards |= zip(todo, self._run_tasks([tasks[index] for index in todo], is_divided), strict=True)
        for index, task in enumerate(tasks if left else ()):  # Each depends on the number of documents before it.
            limited = replace(task, key=digest(task.key, left), number=tasks[0].number, limit=left)
            shards[index] = shard = shards.get(index) or self._run_tasks([limited], is_divided)[0]
            if not (left := (left or 0) - sum(each.documents for each in shard.with_held_out)):
                break
        return [shards[index] for index in sorted(shards)]

    def _tasks(self, parts: Sequence[Part]) -> Iterator[Task]:
        settings, fraction, reached = self._settings(self._by_hash), self._hashed_fraction(self._by_hash), None
        for number, part in enumerate(parts, derive_key(self.label)):
            continues = len(part) == 1 and reached == (part[0].file, part[0].start)
            reached = (part[0].file, part[0].stop) if continues or (len(part) == 1 and not part[0].start) else None
            key = digest([(file.name, file.format, file.stamp, *span) for file, *span in part], continues, settings)
            yield Task(key, number, self.label, self._name is None, part, continues, fraction, self._exclusions, None)

    def _run_tasks(self, tasks: Sequence[Task], is_divided: bool) -> list[Shard]:
        def look_up(keys: list[str]) -> dict[str, Shard]:
            found = Fetcher()([partial(self._builder.find, key) for key in keys])
            return {shard.key: shard for shard in found if shard}

        shards = look_up([task.key for task in tasks])
        if missing := [task for task in tasks if task.key not in shards]:
            size = sum(task.size for task in missing)
            log.info(f"Preparing {self.label}" + (f" ({size / 1e6:,.1f} MB)" if size else ""))
            shards |= {each.key: each for each in self._workers.build(self._builder, missing, is_divided=is_divided)}
            shards |= look_up([task.key for task in missing if task.key not in shards])
        if any(task.key not in shards for task in tasks):
            raise PendingError
        return [shards[task.key] for task in tasks]

    def _published(self, parts: Sequence[Part], shards: Sequence[Shard]) -> Lot:
        lot = self.entry.describe(shards).made_of(parts)
        self._builder.remove_drafts(shards)
        write_contaminated(self.entry, lot, shards)
        self.entry.publish(lot, shards)
        return lot


def _likely_moves(missing: Sequence[File], new: set[File]) -> dict[File, File]:
    """Pair files of the same size, first those whose paths end most alike. Only the tokens can confirm a pair."""
    moves: dict[File, File] = {}
    for depth in range(4, -1, -1):
        likeness: Callable[[File], object] = partial(_size_and_end, depth)
        candidates = defaultdict[object, deque[File]](deque)
        for file in sorted(new - {*moves.values()}, key=lambda file: file.name):
            candidates[likeness(file)].append(file)
        for file in missing:
            if file not in moves and candidates[likeness(file)]:
                moves[file] = candidates[likeness(file)].popleft()
    return moves


def _size_and_end(depth: int, file: File) -> tuple[object, ...]:
    return file.size, *file.name.split("/")[::-1][:depth]
