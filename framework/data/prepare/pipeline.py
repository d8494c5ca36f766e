"""Turning each source into a token store, once."""

import logging
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from itertools import combinations, islice, product
from pathlib import Path
from typing import TYPE_CHECKING, Any

from framework import files, hub
from framework.config.data import DataConfig, Source
from framework.data.catalog import (
    cache_root,
    end_token_of,
    inputs_of,
    manifest_path,
    manifest_paths,
    settings,
    shard_of,
)
from framework.data.checksums import DamagedTokens, write_checksums
from framework.data.corpus import Corpus
from framework.data.encoder import Encoder, digest
from framework.data.examples import Examples
from framework.data.in_place import index_tokens
from framework.data.listing import File, Unreachable, is_remote
from framework.data.parts import Part, divide, holds_tokens, source_files
from framework.data.readers import Reading, records, texts
from framework.data.report import Meter, check_shards, metered, report
from framework.data.store import Shard, read_json, shard_folder, write_json, write_shard
from framework.data.tokenizing import encode_texts
from framework.errors import OutageError, RunError, UserError
from framework.redaction import redact
from framework.retry import cause_of

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

log = logging.getLogger(__name__)

_ABANDONED_SECONDS = 24 * 3600


def prepare(
    data: DataConfig,
    tokenizer: "PreTrainedTokenizerBase",
    shard: tuple[int, int] = (0, 1),
    *,
    training: bool = True,
    verify: bool = False,
) -> None:
    """Tokenize what is not yet in the cache, and report on each source.

    With `shard=(i, n)` this is job `i` of `n`, counted from 0. Whichever job finishes last completes the stores.
    Without `training`, validation sources alone will do. With `verify`, what is cached is read, and made again if it is
    damaged.
    """
    if training:
        data.require_sources()
    encoder = Encoder(tokenizer)
    # All are listed first, so that a wrong path is not found hours in.
    trained = [_Preparation(name, source, data, encoder) for name, source in data.training_sources.items()]
    validation = [_Preparation(name, source, data, encoder) for name, source in data.validation_sources.items()]
    _refuse_overlap(trained, validation, holds_out=bool(data.validation and data.validation.fraction))
    everything = trained + validation
    try:
        done = [source.run((shard[0] + turn) % shard[1], shard[1], verify) for turn, source in enumerate(everything)]
        if all(done) or all(source.finish() for source in everything):
            report(Corpus(data, encoder, 0, data.isolate_documents is not False))
        else:
            log.info(f"Job {shard[0]}/{shard[1]} is done. The last job to finish completes the token store.")
    except OSError as error:
        raise RunError(
            f"Cannot write the token store in {cache_root(data)} (data.cache_dir): {cause_of(error)}"
        ) from None


def _refuse_overlap(training: list["_Preparation"], validation: list["_Preparation"], *, holds_out: bool) -> None:
    for trained, held in product(training, validation):
        if url := trained.shared_file(held):
            raise UserError(
                f"{url} is in both the training source {trained.name} and the validation source {held.name}. "
                "Keep them apart, or hold out a part with data.validation.fraction."
            )
    for one, other in combinations(training if holds_out else [], 2):
        # Sources of the very same documents hold out the same ones.
        if (url := one.shared_file(other)) and one.documents != other.documents:
            raise UserError(
                f"{url} is in both {one.name} and {other.name}, so one would train on what the other holds out. "
                "Keep them apart, or validate on data.validation.sources."
            )


class _Preparation:
    def __init__(self, name: str, source: Source, data: DataConfig, encoder: Encoder) -> None:
        self.name, self.source, self._data, self._encoder = name, source, data, encoder
        self._root = cache_root(data)
        self._examples = Examples(source, encoder, data.seq_len) if source.has_examples else None
        self._settings = settings(source, data, encoder)
        if source.messages and source.legacy:
            log.warning(
                f"{name}: Chats keep the targets that they had in release 1, which began this run. Some templates "
                "lose earlier answers there, and no tools column is read. A new run learns every answer."
            )
        self._parts: list[Part] = []
        if source.end_token is not None and source.end_token >= encoder.size:
            raise UserError(f"{source.path}: end_token is {source.end_token}, but the ids end at {encoder.size - 1}.")
        self._files = self._list()
        if self._files and holds_tokens(self._files):
            self._settings["packing"] = data.packing
        self._inputs = inputs_of(self._files) if self._files else None

    def _list(self) -> list[File]:
        """Empty if a source that is out of reach is used as it was last prepared."""
        key = hub.dataset_key(self.source.path, self.source.revision)
        reason = "The commit that it had is not known, or the hub is out of reach."
        if hub.pins().get(key) != hub.AS_PREPARED or not self._is_prepared(None):
            try:
                return source_files(self.source)
            except (Unreachable, OutageError) as error:
                if not (is_remote(self.source) and self._is_prepared(None)):
                    raise
                reason = str(error)
        log.warning(f"Using {self.name} as it was last prepared. {reason}")
        if commit := self._manifest().get("commit"):
            hub.pin({key: commit})
        return []

    def _manifest(self) -> dict[str, Any]:
        return read_json(manifest_path(self.source, self._data, self._encoder)) or {}

    @property
    def documents(self) -> tuple[object, ...]:
        """All that decides which documents the source has."""
        return self._inputs, self._settings, self.source.limit

    def shared_file(self, other: "_Preparation") -> str | None:
        """A file from which both read the same text."""
        ours, theirs = ((one.columns, one.config, one.split or "train") for one in (self.source, other.source))
        both = {file.url for file in self._files} & {file.url for file in other._files}
        return min(both) if both and ours == theirs else None

    def run(self, job: int, jobs: int, verify: bool) -> bool:
        """Make this job's shards. Returns whether the store is complete."""
        if verify and (manifest := self._manifest()) and self._inputs in (None, manifest["inputs"]):
            self._verify(self._share(manifest["shards"], job, jobs))
        if self._is_prepared(self._inputs):
            return True
        if not self._files:
            raise RunError(f"The tokens of {self.name} are damaged, and {self.source.path} is out of reach.")
        self._parts = divide(self._files, self.source)
        _remove_abandoned_drafts(self._root)
        mine = self._share(self._parts, job, jobs)
        with metered(f"Preparing {self.name}", sum(part.size for part in mine)) as meter:
            for _ in self._shards(mine, meter):
                pass
        return self.finish()

    def _share(self, parts: list[Any], job: int, jobs: int) -> list[Any]:
        """Under a limit, each part depends on how many documents those before it gave."""
        return parts[job::jobs] if self.source.limit is None else parts if job == 0 else []

    def _verify(self, shards: list[dict[str, Any]]) -> None:
        """Damage leaves a mark in the shard's folder, by which it is made again."""
        log.info(f"Checking the tokens of {self.name}")
        for shard in (shard_of(fields, self.source) for fields in shards):
            if shard.is_whole(folder := shard_folder(self._root, shard.key)):
                with suppress(DamagedTokens):
                    shard.checked(folder).verify(mend=True)

    def finish(self) -> bool:
        """Write the manifest if every shard is there."""
        if self._is_prepared(self._inputs):
            return True
        shards = []
        for shard in self._shards(self._parts, None):
            if shard is None:
                return False
            shards.append(shard)
        check_shards(shards, self.source, self._data.seq_len)
        commit = self._files[0].stamp if self._files[0].format == "hub" and is_remote(self.source) else None
        for path in manifest_paths(self.source, self._data, self._encoder, commit):
            write_json(path, path=redact(self.source.path), inputs=self._inputs, commit=commit, shards=shards)
        return True

    def _is_prepared(self, inputs: str | None) -> bool:
        manifest = self._manifest()
        if not manifest or inputs not in (None, manifest["inputs"]):
            return False
        return all(
            shard.is_whole(shard_folder(self._root, shard.key)) for shard in map(Shard.parse, manifest["shards"])
        )

    def _shards(self, parts: list[Part], meter: Meter | None) -> Iterator[Shard | None]:
        """The shard of each part, up to the limit. With a meter, those that are missing are made."""
        left = self.source.limit
        for part in parts:
            key = digest(asdict(part), self._settings, left)
            folder = shard_folder(self._root, key)
            fields = read_json(folder / "shard.json")
            shard = Shard.parse(fields) if fields else None
            if shard and not shard.is_whole(folder):
                shard = None
            if meter:
                shard = shard or self._make(part, key, left, meter)
                meter.finish_part(part.size)
            yield shard
            if shard and left and not (left := left - shard.documents):
                return

    def _make(self, part: Part, key: str, limit: int | None, meter: Meter) -> Shard:
        folder, encoder = shard_folder(self._root, key), self._encoder
        if files.exists(folder) and not (
            (fields := read_json(folder / "shard.json")) and Shard.parse(fields).is_whole(folder)
        ):
            log.warning(f"{folder} is damaged, and is made again.")
            files.remove_folder(folder)

        def fill(draft: Path) -> Shard:
            if holds_tokens(self._files):
                options = {"vocabulary": encoder.size, "end": end_token_of(self.source, encoder)}
                shard = index_tokens(
                    draft, key, part.files[0], self.source, limit=limit, whole=not self._data.packing, **options
                )
            else:
                shard = self._tokenize(draft, key, part, limit, Reading(self.source, meter.advance))
            write_checksums(draft, shard.arrays(draft))
            if shard.in_place:
                shard = replace(shard, in_place=replace(shard.in_place, url=redact(shard.in_place.url)))
            write_json(draft / "shard.json", **asdict(shard))
            return shard

        return files.write_folder(folder, fill, task=f"prepare {part.files[0].url} in {self._root}")

    def _tokenize(self, folder: Path, key: str, part: Part, limit: int | None, reading: Reading) -> Shard:
        if self._examples:
            found = (record for file in part.files for record in records(file, part.span, reading))
            batches = self._examples.encode(islice(self._examples.read(found, reading), limit))
        else:
            documents = (text for file in part.files for text in texts(file, part.span, reading))
            batches = encode_texts(
                islice(documents, limit),
                self._encoder,
                special=self.source.special_tokens,
                bounded=not self.source.legacy,
            )
        shard = write_shard(folder, key, batches, self._encoder.size)
        return replace(shard, notes={**shard.notes, **reading.notes}, first_problem=reading.first_problem)


def _remove_abandoned_drafts(root: Path) -> None:
    """What killed jobs left behind. A younger draft may be another job's work in progress."""
    for draft in filter(lambda path: path.match(".*.tmp"), files.entries(root / "shards")):
        with suppress(OSError):  # Its job has finished it, or another has removed it.
            if time.time() - max(path.stat().st_mtime for path in [draft, *draft.iterdir()]) > _ABANDONED_SECONDS:
                shutil.rmtree(draft)
