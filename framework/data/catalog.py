"""Find a source's tokens in the store, without accessing the source itself."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

from pydantic import TypeAdapter

from framework.config.data import DataConfig, Source
from framework.data.demand import Demand, stock_key
from framework.data.encoder import Encoder, digest
from framework.data.listing import absolute, is_hub
from framework.data.stock import Cut, File, Lot, Stock
from framework.data.store_files import cache_root, read_json, write_json
from framework.data.token_store import Shard, TokenStore
from framework.system import hub
from framework.system.errors import RunError
from framework.system.redaction import redact
from framework.system.remote import Location

_STOCK = TypeAdapter(Stock)


def hash_inputs(found: list[File], source: Source) -> str:
    """A hash that changes when a file is added, removed or modified, or is read by other rules."""
    files = [{"url": file.url, "format": file.format, "size": file.size, "stamp": file.stamp} for file in found]
    return digest(files, *rules_of(source).values())


def rules_of(source: Source) -> dict[str, int]:
    """The version of the rules for reading. A new one has the source tokenized again, unless it is out of reach."""
    return {"turn rules": 1} if source.messages else {}


class CatalogEntry:
    """One source in the store, for one tokenizer and data config."""

    def __init__(self, source: Source, data: DataConfig, encoder: Encoder) -> None:
        self.source, self.data, self.encoder, self.root = source, data, encoder, cache_root(data)
        self.end_token = encoder.eos if source.end_token is None else source.end_token
        self.separator = -1 if encoder.has_bare_ids and source.end_token is None else self.end_token
        """The id that ends a document wherever it occurs. -1 occurs nowhere."""
        self.hub_key = hub.dataset_key(source.path, source.revision)
        unrelated = {"path", "name", "weight", "limit", "max_tokens"}
        self.settings = source.model_dump(exclude=unrelated, exclude_defaults=True)
        """What decides how a document is read and tokenized."""
        self.settings["tokenizer"] = encoder.fingerprint
        if source.has_examples:
            self.settings["seq_len"] = data.seq_len
        if source.messages:
            self.settings["chat"] = [encoder.tokenizer.chat_template, encoder.tokenizer.special_tokens_map]
            self.settings["chat rules"] = 3  # Another number here, unlike in `rules_of`, hides the stores that exist.
        self._key = digest(_location(source), source.limit, data.packing, self.settings)

    def hash_settings(self, fraction: float = 0.0, passages: str = "") -> str:
        """The `settings` of a stock."""
        return digest(self.settings, self.source.limit, fraction, passages)

    def manifest(self, key: str) -> Location:
        return self.root / "sources" / f"{key}.json"

    def store_of(self, shards: Sequence[Shard]) -> TokenStore:
        """A token file's URL is stored with its query redacted, so it is restored from the source."""
        path = self.source.path
        shards = [
            replace(each, in_place=replace(each.in_place, url=path))
            if each.in_place and each.in_place.url == redact(path)
            else each
            for each in shards
        ]
        return TokenStore(self.root, shards, self.encoder.size, self.end_token, self.separator)

    def open(self, lot: Lot) -> TokenStore | None:
        """None if the store has no list of the lot's shards."""
        manifest = read_json(self.manifest(lot.manifest))
        store = self.store_of(list(map(Shard.parse, manifest["shards"]))) if manifest else None
        return store if store and store.checksum == lot.checksum else None

    def holds(self, lot: Lot) -> bool:
        """Whether the store has all of the lot, as it was."""
        store = None if lot.is_gone else self.open(lot)
        return store is not None and store.is_intact and self.describe(store.shards).content == lot.content

    def is_in_place(self, lot: Lot) -> bool:
        return (store := self.open(lot)) is not None and store.in_place

    def describe(self, shards: Sequence[Shard]) -> Lot:
        store = self.store_of(shards)
        held_out = store.held_out.checksum if store.held_out else None
        counts = store.tokens, store.documents, store.words(0, store.tokens)
        return Lot(digest([each.key for each in shards]), store.checksum, held_out, store.token_file_hash(), *counts)

    def publish(self, lot: Lot, shards: Sequence[Shard]) -> None:
        write_json(self.manifest(lot.manifest), path=redact(self.source.path), shards=shards)

    def recall(self, name: str | None, demand: Demand) -> Stock | None:
        """What the last preparation gave for this demand. `name` is that of a training source."""
        for path in self._notes(name, demand, hub.pins().get(self.hub_key)):
            if fields := read_json(path):
                return _STOCK.validate_python(fields)
        if saved := self.saved(name, demand):
            return saved if saved.request == self._request(name, demand) else None
        return None if self._amount(name, demand) or self._sifting(name, demand) else self._of_version_1()

    def note(self, name: str | None, demand: Demand, stock: Stock) -> Stock:
        stock = replace(stock, request=self._request(name, demand))
        for path in self._notes(name, demand, stock.commit):
            write_json(path, **asdict(stock))
        return stock

    def saved(self, name: str | None, demand: Demand) -> Stock | None:
        return demand.stocks.get(stock_key(name, self.source, self.data.seq_len)) if name else None

    def _notes(self, name: str | None, demand: Demand, commit: str | None) -> list[Location]:
        saved = self.saved(name, demand)
        history = saved and [demand.may_grow, [(lot.manifest, lot.cuts) for lot in saved.lots]]
        key = digest(self._request(name, demand), history)
        return [self.root / "stocks" / f"{each}.json" for each in _of_commit(key, commit)]

    def _request(self, name: str | None, demand: Demand) -> str:
        return digest(self._key, self._sifting(name, demand), self._amount(name, demand))

    def _amount(self, name: str | None, demand: Demand) -> list[Any] | None:
        """What decides the sample, if there is one."""
        amount = demand.rows.get(name or "") if self.source.max_tokens == "auto" else self.source.max_tokens
        return [amount, demand.seed if name else 0] if amount else None

    def _sifting(self, name: str | None, demand: Demand) -> list[Any]:
        """The settings by which documents are set aside, if any are."""
        validation, data = self.data.validation if demand.order > 1 else None, self.data
        named = [*data.decontaminate, *((validation and validation.sources) or ())] if name else []
        keys = [each if isinstance(each, str) else CatalogEntry(each, data, self.encoder)._key for each in named]
        return [*keys, *([validation.fraction] if name and validation and validation.fraction else [])]

    def _of_version_1(self) -> Stock | None:
        """There the latest list of a source's shards has the source's own key."""
        for key in _of_commit(self._key, hub.pins().get(self.hub_key)):
            if manifest := read_json(self.manifest(key)):
                store = self.store_of(list(map(Shard.parse, manifest["shards"])))
                with suppress(RunError):  # It is damaged.
                    lot = replace(self.describe(store.shards), manifest=key, cuts=(Cut(1.0),))
                    stock = Stock(manifest["path"], (lot,), manifest["inputs"], self.hash_settings())
                    return replace(stock, commit=manifest.get("commit"), request=digest(self._key, [], None))
        return None


def _location(source: Source) -> str:
    return source.path if is_hub(source) else redact(absolute(source.path))


def _of_commit(key: str, commit: str | None) -> list[str]:
    """The last key is the latest preparation's. Hub datasets also have one per commit, since runs pin theirs."""
    return [digest(key, commit), key] if commit else [key]
