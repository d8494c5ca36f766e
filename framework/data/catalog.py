"""Find a source's token store in the cache, without accessing the source itself."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from framework.config.data import DataConfig, Source
from framework.data.encoder import Encoder, digest
from framework.data.listing import File, absolute, is_hub
from framework.data.token_store import Shard, TokenStore, read_json, write_json
from framework.system import files, hub
from framework.system.redaction import redact


def cache_root(data: DataConfig) -> Path:
    return (data.cache_dir or files.cache_dir() / "tokens").absolute()


def hash_inputs(found: list[File], source: Source) -> str:
    """A hash that changes when a file is added, removed or modified, or is read by other rules."""
    return digest([asdict(file) for file in found], *rules_of(source).values())


def rules_of(source: Source) -> dict[str, int]:
    """The version of the rules for reading. A new one has the source tokenized again, unless it is out of reach."""
    return {"turn rules": 1} if source.messages else {}


class CatalogEntry:
    """The manifest that lists one source's shards, for one tokenizer and data config."""

    def __init__(self, source: Source, data: DataConfig, encoder: Encoder) -> None:
        self.source, self.data, self.encoder, self.root = source, data, encoder, cache_root(data)
        self.end_token = encoder.eos if source.end_token is None else source.end_token
        self.separator = -1 if encoder.has_bare_ids and source.end_token is None else self.end_token
        """The id that ends a document wherever it occurs. -1 occurs nowhere."""
        self.hub_key = hub.dataset_key(source.path, source.revision)
        self.settings = source.model_dump(exclude={"path", "name", "weight", "limit"}, exclude_defaults=True)
        """Everything that decides a shard's content, apart from its input files."""
        self.settings["tokenizer"] = encoder.fingerprint
        if source.has_examples:
            self.settings["seq_len"] = data.seq_len
        if source.messages:
            self.settings["chat"] = [encoder.tokenizer.chat_template, encoder.tokenizer.special_tokens_map]
            self.settings["chat rules"] = 3  # Another number here, unlike in `rules_of`, hides the stores that exist.
        location = source.path if is_hub(source) else redact(absolute(source.path))
        self._key = digest(location, source.limit, data.packing, self.settings)

    def find_store(self, inputs: str | None = None) -> TokenStore | None:
        """Return None if the source was never prepared or, given the hash of its files, was prepared from others."""
        manifest = self.read_manifest()
        if not manifest or inputs not in (None, manifest["inputs"]):
            return None
        shards = list(map(self._parse_shard, manifest["shards"]))
        return TokenStore(self.root, shards, self.encoder.size, self.end_token, self.separator)

    def read_manifest(self) -> dict[str, Any]:
        return read_json(self.manifest) or {}

    @property
    def manifest(self) -> Path:
        *of_commit, latest = self._paths(hub.pins().get(self.hub_key))
        return next(filter(files.exists, of_commit), latest)

    def write_manifest(self, shards: list[Shard], inputs: str | None, commit: str | None) -> None:
        for path in self._paths(commit):
            write_json(path, path=redact(self.source.path), inputs=inputs, commit=commit, shards=shards)

    def _paths(self, commit: str | None) -> list[Path]:
        """The last path is the latest preparation's. Hub datasets also have one per commit, since runs pin theirs."""
        names = [digest(self._key, commit), self._key] if commit else [self._key]
        return [self.root / "sources" / f"{name}.json" for name in names]

    def _parse_shard(self, fields: dict[str, Any]) -> Shard:
        """A token file's URL is stored with its query redacted, so restore it from the source."""
        shard = Shard.parse(fields)
        if shard.in_place and shard.in_place.url == redact(self.source.path):
            return replace(shard, in_place=replace(shard.in_place, url=self.source.path))
        return shard
