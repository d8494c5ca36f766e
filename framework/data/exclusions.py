"""What training must not contain, in the token store, from where every process that tokenizes reads it."""

import logging
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import xxhash

from framework.config.data import DataConfig, Source
from framework.data.encoder import digest
from framework.data.listing import is_hub, is_remote
from framework.data.parts import holds_tokens, source_files
from framework.data.passages import SHORTEST, index_passages
from framework.data.reading import Reading
from framework.data.sample import plain_texts
from framework.data.sieve import Exclusions
from framework.data.store_files import cache_root, read_json, size_of, write_bytes, write_json
from framework.data.tasks import task_texts
from framework.system.errors import RunError, UserError
from framework.system.files import read_bytes
from framework.system.redaction import redact
from framework.system.retry import retry

log = logging.getLogger(__name__)

_KEY = "data.decontaminate"


def store_copies(data: DataConfig, version: object, hashes: Callable[[], Iterable[int]]) -> str:
    """Store the hashes of documents to leave out, and return their key. They are read once for each `version`."""
    return _stored(data, version, lambda: ({"copies": np.unique(np.fromiter(hashes(), np.uint64))}, []))["key"]


def store_passages(data: DataConfig) -> str:
    """Store the benchmarks' passages, and return their key, which is empty if there are none."""
    if not data.decontaminate:
        return ""
    version = None if any(map(_is_file, data.decontaminate)) else list(map(_version_of, data.decontaminate))
    found = _stored(data, version, lambda: index_passages(map(_texts_of, data.decontaminate)))
    for name, count in zip(_names(data), found["texts"], strict=True):
        if not count:
            raise UserError(f"{_KEY}: {name} has no text of {SHORTEST} letters or more, so nothing can be found.")
        log.info(f"Decontaminating against {count:,} texts of {name}")
    return found["key"]


def _stored(
    data: DataConfig, version: object, make: Callable[[], tuple[dict[str, np.ndarray], list[int]]]
) -> dict[str, Any]:
    """A key depends only on the content. What has no `version` is made each time."""
    folder = cache_root(data) / "exclusions"
    found = read_json(note := folder / f"{digest(version)}.json") if version else None
    if not found or size_of(folder / f"{found['key']}.safetensors") != found["bytes"]:
        arrays, counts = make()
        content = safetensors.numpy.save(arrays)
        found = {"key": xxhash.xxh3_128_hexdigest(content), "bytes": len(content), "texts": counts}
        write_bytes(folder / f"{found['key']}.safetensors", content)
        if version:
            write_json(note, **found)
    return found


def load_exclusions(data: DataConfig, keys: tuple[str, ...]) -> Exclusions:
    arrays: dict[str, np.ndarray] = {}
    for key in filter(None, keys):
        content = read_bytes(path := cache_root(data) / "exclusions" / f"{key}.safetensors")
        if xxhash.xxh3_128_hexdigest(content) != key:
            write_bytes(path, b"")
            raise RunError(f"{path} is damaged. The next start makes it again.")
        arrays |= safetensors.numpy.load(content)
    return Exclusions(arrays, _names(data))


def _names(data: DataConfig) -> list[str]:
    return [each if isinstance(each, str) else redact(each.name or each.path) for each in data.decontaminate]


def _is_file(benchmark: Source | str) -> bool:
    """A task's own file does not tell whether its data has changed."""
    return isinstance(benchmark, str) and Path(benchmark).is_file()


def _version_of(benchmark: Source | str) -> object:
    """What is on the hub stays as it was first read, so that no later start needs the hub."""
    if isinstance(benchmark, str):
        return benchmark
    files = [] if is_hub(benchmark) and is_remote(benchmark) else source_files(benchmark)
    return benchmark.model_dump(mode="json", exclude_defaults=True), [(file.name, file.stamp) for file in files]


def _texts_of(benchmark: Source | str) -> list[str]:
    if isinstance(benchmark, Source):
        return retry(lambda: list(_source_texts(benchmark))[: benchmark.limit], f"read {benchmark.path}")
    if _is_file(benchmark) and Path(benchmark).suffix not in (".yaml", ".yml"):
        raise UserError(f"{_KEY}: '{benchmark}' is no task. Name a file as {{path: {benchmark}, column: question}}.")
    return list(dict.fromkeys(task_texts(benchmark, _KEY)))


def _source_texts(source: Source) -> Iterator[str]:
    if holds_tokens(files := source_files(source)):
        raise UserError(f"{_KEY}: {source.path} holds tokens, and only text can be compared.")
    for file in files:
        yield from (text if isinstance(text, str) else "".join(text) for text in plain_texts(file, Reading(source)))
