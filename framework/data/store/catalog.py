"""Where in the cache a source's tokens are, found without looking at the source."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from framework import files, hub
from framework.config.data import DataConfig, Source
from framework.data.encoder import Encoder, digest
from framework.data.listing import File, absolute, is_hub
from framework.data.store import Shard, Store, read_json
from framework.errors import UserError
from framework.redaction import redact


def cache_root(data: DataConfig) -> Path:
    return (data.cache_dir or files.cache_dir() / "tokens").absolute()


def settings(source: Source, data: DataConfig, encoder: Encoder) -> dict[str, Any]:
    """All that decides a shard but its input."""
    chosen = source.model_dump(exclude={"path", "name", "weight", "limit"}, exclude_defaults=True)
    chosen["tokenizer"] = encoder.fingerprint
    if source.has_examples:
        chosen["seq_len"] = data.seq_len
    if source.messages:
        chosen["chat"] = [encoder.tokenizer.chat_template, encoder.tokenizer.special_tokens_map]
    if source.messages and not source.legacy:
        chosen["chat rules"] = 2
    return chosen


def manifest_paths(source: Source, data: DataConfig, encoder: Encoder, commit: str | None) -> list[Path]:
    """That of the latest preparation. A hub dataset has one for each commit as well, since runs keep theirs."""
    place = source.path if is_hub(source) else redact(absolute(source.path))
    key = digest(place, source.limit, data.packing, settings(source, data, encoder))
    return [cache_root(data) / "sources" / f"{name}.json" for name in ([digest(key, commit), key] if commit else [key])]


def manifest_path(source: Source, data: DataConfig, encoder: Encoder) -> Path:
    *of_commit, latest = manifest_paths(
        source, data, encoder, hub.pins().get(hub.dataset_key(source.path, source.revision))
    )
    return next(filter(files.exists, of_commit), latest)


def shard_of(fields: dict[str, Any], source: Source) -> Shard:
    """The store has the URL of a token file without its query, which comes from the source."""
    shard = Shard.parse(fields)
    if shard.in_place and shard.in_place.url == redact(source.path):
        return replace(shard, in_place=replace(shard.in_place, url=source.path))
    return shard


def inputs_of(found: list[File]) -> str:
    """Changes when a file is added, removed or changed."""
    return digest([asdict(file) for file in found])


def end_token_of(source: Source, encoder: Encoder) -> int:
    return encoder.eos if source.end_token is None else source.end_token


def open_store(source: Source, data: DataConfig, encoder: Encoder) -> Store:
    manifest = read_json(manifest_path(source, data, encoder))
    if manifest is None:
        raise UserError(
            f"{source.path} has no token store in {cache_root(data)}. Run `pretrain prepare`, and on several "
            "nodes set data.cache_dir to a folder that they share."
        )
    shards = [shard_of(fields, source) for fields in manifest["shards"]]
    return Store(cache_root(data), shards, encoder.size, end_token_of(source, encoder))
