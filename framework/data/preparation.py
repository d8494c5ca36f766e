"""Bring one source's stock into the token store: what the run has had so far, and what it needs beyond that."""

import logging
import math
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from framework.config.data import Source
from framework.data.budget import Budget
from framework.data.building import ShardBuilder
from framework.data.catalog import CatalogEntry, hash_inputs
from framework.data.checksums import CorruptTokensError
from framework.data.demand import Demand
from framework.data.listing import UnreachableError, is_remote, members_of
from framework.data.lots import LotMaker
from framework.data.order import derive_key
from framework.data.parts import holds_tokens, source_files, split_into_parts, unread
from framework.data.restocking import restore_lots, with_lot
from framework.data.sampling import Sampler
from framework.data.stock import File, Lot, Part, Slice, Stock
from framework.data.store_files import mark_damaged
from framework.data.summary import check_shards
from framework.data.token_store import Shard, shard_folder
from framework.data.workers import Workers
from framework.system import hub
from framework.system.errors import Failure, OutageError, UserError
from framework.system.logs import counted
from framework.system.redaction import redact

log = logging.getLogger(__name__)

_LEAST_TRAINED = 0.8
"""Hashes must leave this much of what `validation.fraction` promises to training. A few long documents may not."""


class Preparation:
    """Making one lists the source's files."""

    def __init__(self, label: str, source: Source, builder: ShardBuilder, demand: Demand, *, trains: bool) -> None:
        data, encoder = builder.data, builder.encoder
        self.label, self.source, self.entry, self._builder = label, source, CatalogEntry(source, data, encoder), builder
        self._name, self._demand = label if trains else None, demand if trains else Demand(known=demand.known)
        self._saved = self.entry.saved(self._name, self._demand)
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
        self._budget = self._budget_for(self._demand.rows)

    def _budget_for(self, rows: Mapping[str, Mapping[int, int]]) -> Budget:
        return Budget(self.source, self.entry.data, rows.get(self.label), self._fraction)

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
        return self.entry.recall(self._name, self._demand)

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

    def run(
        self, workers: Workers, passages: str = "", validation: str = "", *, may_divide: bool = True
    ) -> Stock | None:
        """The source's stock, all of which is then in the store. None if the source is retired, and lost."""
        fraction = self._fraction if self._demand.order > 1 else 0.0
        settings = self.entry.hash_settings(fraction, passages)
        maker = LotMaker(self.label, self._name is None, self.entry, self._builder, workers, self.in_place, may_divide)
        if not self.in_place:
            maker = replace(maker, fraction=fraction, passages=passages, validation=validation)
        saved = self._saved if self._saved and not self._budget.is_exceeded(self._saved.lots) else None
        is_enough = saved and (saved.is_whole or self._budget.is_met(saved.lots))
        stock = self._if_current(saved, settings, maker) if is_enough else None
        stock = stock or self._if_current(self._recalled(), settings, maker)
        if self._failure:
            return self._without_files(stock, self._failure)
        stock = stock or self._made(saved, settings, maker)
        if not stock.lots[0].files:  # A store of version 1 does not say what it was made of.
            stock = replace(stock, lots=(stock.lots[0].made_of(split_into_parts(unread(self._members), self.source)),))
        if self._saved:
            self._warn_of_kept_text(stock, maker)
        return stock

    def _if_current(self, stock: Stock | None, settings: str, maker: LotMaker) -> Stock | None:
        return stock if stock and stock.settings == settings and self._is_current(stock, maker) else None

    def _without_files(self, stock: Stock | None, failure: Failure) -> Stock | None:
        if stock:
            hub.pin({self.entry.hub_key: stock.commit} if stock.commit else {})
            log.warning(f"Using {self.label} as it was last prepared. {failure}")
        elif not self.is_retired:
            raise failure
        return stock

    def _made(self, saved: Stock | None, settings: str, maker: LotMaker) -> Stock:
        """The lots that the run has had, as far as they still apply, and what it needs beyond them."""
        as_saved = replace(maker, fraction=0.0) if saved and not saved.by_hash else maker
        is_alike = saved is not None and saved.settings == settings
        lots = restore_lots(saved, self._members, as_saved, has_same_settings=is_alike) if saved else []
        if not lots:  # The source starts from its beginning.
            self._budget = self._budget_for(self._demand.rows_ahead)
        stock = replace(self._grown(lots, as_saved if lots else maker), settings=settings)
        return self.entry.note(self._name, self._demand, stock)

    def _warn_of_kept_text(self, stock: Stock, maker: LotMaker) -> None:
        if maker.validation and any(lot.validation != maker.validation for lot in stock.lots):
            log.warning(
                f"{self.label} was tokenized for other validation sources, and may hold copies of the new ones."
            )
        listed = {file.name for file in self.files}
        gone = [file.name for lot in stock.lots for file in lot.files if file.name not in listed]
        if gone and self.files[0].format != "hub":
            log.warning(f"{self.label} keeps the text of {counted(len({*gone}), 'deleted file')}, such as {gone[0]}.")

    def _is_current(self, stock: Stock, maker: LotMaker) -> bool:
        if self.files:
            own = [lot.content for lot in self._saved.lots] if self._saved else []
            is_cleared = all(lot.validation == maker.validation for lot in stock.lots if lot.content not in own)
            return is_cleared and stock.inputs == self._inputs and all(map(self.entry.holds, stock.lots))
        lots = [lot for lot in stock.lots if not lot.is_gone]
        are_files_lost = not isinstance(self._failure, UnreachableError | OutageError)
        return all(self.entry.holds(lot) and not (are_files_lost and self.entry.is_in_place(lot)) for lot in lots)

    @cached_property
    def _members(self) -> list[File]:
        """The files that parts are made of, where a hub dataset stands for many."""
        was_sized = self._saved and any(file.size for file in self._saved.lots[0].files)
        is_sized = bool(self.source.max_tokens or self.source.filters or was_sized)
        return members_of(self.files, self.source, sized=is_sized)

    def _grown(self, before: list[Lot], maker: LotMaker) -> Stock:
        """The stock with as much more text as the run needs, as far as the source has any."""
        lots, source = before, self.source
        if not before or (self._demand.may_grow and not source.limit and not self.is_retired):
            if self._budget.lacking(before) > 0 and (not before or self._unread(before)):
                parts, shards = self._new_shards(before, maker)
                if not before and self._holds_out_too_much(shards):
                    return self._grown([], replace(maker, fraction=0.0))
                if not before:
                    check_shards(shards, source, self.entry.data.seq_len)
                lots = with_lot(before, maker.publish(parts, shards), self._members, source.path)
            lots = self._budget.cut(lots)
        is_whole = all(lot.taken == 1 for lot in lots) and bool(source.limit or not self._unread(lots))
        commit = self.files[0].stamp if self.files[0].format == "hub" and is_remote(source) else None
        by_hash = bool(maker.fraction or not self._fraction)
        return Stock(redact(source.path), tuple(lots), self._inputs, "", by_hash, is_whole, commit)

    def _unread(self, lots: Sequence[Lot]) -> list[Slice]:
        return unread(self._members, [part for lot in lots for part in lot.parts])

    def _new_shards(self, lots: Sequence[Lot], maker: LotMaker) -> tuple[list[Part], list[Shard]]:
        if (wanted := self._budget.lacking(lots)) == math.inf:
            return (parts := split_into_parts(self._unread(lots), self.source)), maker.build(parts)
        seed, seq_len = self._demand.seed, self.entry.data.seq_len
        if self.source.has_examples and seq_len in [*self._demand.rows.get(self.label, ())][1:]:
            seed = derive_key(seed, "context", seq_len)  # Each context has a stock, and so needs a sample, of its own.
        sampler = Sampler(self._members, self.source, seed, [part for lot in lots for part in lot.parts])
        return maker.sample(sampler, wanted, partial(self._budget.size, is_first=not lots))

    def _holds_out_too_much(self, shards: Sequence[Shard]) -> bool:
        everything = sum(each.tokens for shard in shards for each in shard.with_held_out)
        return sum(shard.tokens for shard in shards) < _LEAST_TRAINED * (1 - self._fraction) * everything
