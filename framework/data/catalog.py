"""Where in the cache a source's tokens are, found without looking at the source."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from framework import files
from framework.config.data import DataConfig, Source
from framework.data.encoder import Encoder, digest
from framework.data.listing import File, absolute, is_hub
from framework.data.store import Shard, Store, read_json
from framework.errors import UserError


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
    return chosen


def manifest_path(source: Source, data: DataConfig, encoder: Encoder) -> Path:
    key = digest(
        source.path if is_hub(source) else absolute(source.path),
        source.limit,
        data.packing,
        settings(source, data, encoder),
    )
    return cache_root(data) / "sources" / f"{key}.json"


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
    shards = [Shard.parse(fields) for fields in manifest["shards"]]
    return Store(cache_root(data), shards, encoder.size, end_token_of(source, encoder))
