"""Turn each source into a token store, reusing whatever is already cached, and report what it holds."""

import logging
import os
import shutil
import time
from collections import Counter
from collections.abc import Container, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cached_property
from itertools import combinations, islice, product
from pathlib import Path
from typing import TypeVar

from rich import progress

from framework.config.data import DataConfig, Source
from framework.data import usage
from framework.data.batch import choose_isolation
from framework.data.catalog import CatalogEntry, cache_root, hash_inputs, rules_of
from framework.data.checksums import CorruptTokensError, write_checksums
from framework.data.corpus import Corpus, RowLayout
from framework.data.encoder import DROPPED_CHARACTERS, UNKNOWN_TOKENS, Encoder, HFTokenizer, digest
from framework.data.listing import File, UnreachableError, is_remote
from framework.data.parts import Part, ShardOrigins, holds_tokens, source_files, split_into_parts
from framework.data.readers import EMPTY_DOCUMENTS, Reading
from framework.data.rows import WholeDocuments
from framework.data.sft import LONG_PROMPTS, ExampleEncoder
from framework.data.token_files import index_tokens
from framework.data.token_store import Shard, read_json, shard_folder, write_json, write_shard
from framework.data.tokenizing import encode_texts
from framework.system import files, hub
from framework.system.errors import OutageError, RunError, UserError
from framework.system.logs import console, counted, printable
from framework.system.redaction import redact
from framework.system.retry import cause_of

log = logging.getLogger(__name__)

T = TypeVar("T")

_ABANDONED_SECONDS, _LINE_SECONDS = 24 * 3600, 30
_MOST_LOST = 0.05
"""The share of a source's text for which the tokenizer may have no tokens."""


def prepare(
    data: DataConfig,
    tokenizer: HFTokenizer,
    shard: tuple[int, int] = (0, 1),
    *,
    training: bool = True,
    verify: bool = False,
    known: Container[str] = (),
) -> None:
    """Tokenize what is not yet in the cache, and report on each source.

    With `shard=(i, n)` this is job `i` of `n`, counted from 0. The job that finishes last completes the stores.
    With `training=False` the config needs no training sources. With `verify`, cached shards are read in full, and
    damaged ones are rebuilt. `known` are the paths of the sources that the run has read before. Only those may be
    out of reach, since a checkpoint can tell whether their last store is the right one.
    """
    if training:
        data.require_sources()
    encoder = Encoder(tokenizer)
    # List all sources first, so that a wrong path is not discovered hours later.
    trained = [_Preparation(name, source, data, encoder, known) for name, source in data.training_sources.items()]
    validation = [_Preparation(name, source, data, encoder, known) for name, source in data.validation_sources.items()]
    _refuse_overlap(trained, validation, holds_out=bool(data.validation and data.validation.fraction))
    everything = [each for each in trained + validation if not each.is_gone]
    try:
        with usage.reading(cache_root(data)):
            done = [each.run((shard[0] + turn) % shard[1], shard[1], verify) for turn, each in enumerate(everything)]
            if all(done) or all(source.finish() for source in everything):
                _report(corpus := Corpus(data, encoder, 0, choose_isolation(data)), known)
                usage.note_use(corpus.cache_entries)
            else:
                log.info(f"Job {shard[0]}/{shard[1]} is done. The last job to finish completes the token store.")
    except OSError as error:
        message = f"Cannot use the token store in {cache_root(data)} (data.cache_dir): {cause_of(error)}"
        raise RunError(message) from None


def prepare_contexts(
    data: DataConfig,
    contexts: Sequence[int],
    tokenizer: HFTokenizer,
    shard: tuple[int, int] = (0, 1),
    *,
    verify: bool = False,
    known: Container[str] = (),
) -> None:
    """Plain text has one store for all contexts. Prompts and chats are cut to fit, and so have one for each."""
    has_examples = any(source.has_examples for source in (*data.sources, *data.validation_sources.values()))
    for seq_len in contexts if has_examples else contexts[:1]:
        prepare(data.at_context(seq_len), tokenizer, shard, verify=verify, known=known)


def _refuse_overlap(training: list["_Preparation"], validation: list["_Preparation"], *, holds_out: bool) -> None:
    for trained, validated in product(training, validation):
        if url := trained.shared_file(validated):
            raise UserError(
                f"{url} is in both the training source {trained.name} and the validation source {validated.name}. "
                "Keep them apart, or hold out a part with data.validation.fraction."
            )
    for one, other in combinations(training if holds_out else [], 2):
        # Sources with identical documents hold out the same ones, so they may overlap.
        if (url := one.shared_file(other)) and one.documents_key != other.documents_key:
            raise UserError(
                f"{url} is in both {one.name} and {other.name}, so one would train on what the other holds out. "
                "Keep them apart, or validate on data.validation.sources."
            )


class _ProgressMeter(progress.Progress):
    """Shows the bytes of input read, as a progress bar on a terminal and as periodic log lines elsewhere."""

    def __init__(self, label: str, total: int) -> None:
        log.info(f"{label} ({total / 1e6:,.1f} MB)" if total else label)
        bar = (progress.TextColumn("{task.description}", markup=False), progress.BarColumn(), progress.DownloadColumn())
        rates = (progress.TransferSpeedColumn(), progress.TimeRemainingColumn())
        super().__init__(*bar, *rates, console=console, transient=True, disable=not console.is_terminal)
        self._label, self._total = label, total
        self._task = self.add_task(printable(label), total=total or None)
        self._finished = self._read = self._parts = 0
        self._logged_at = time.monotonic()

    def add_bytes(self, size: int) -> None:
        self._read += size
        self.update(self._task, completed=self._read)
        if self.disable and time.monotonic() - self._logged_at > _LINE_SECONDS:
            self._logged_at = time.monotonic()
            share = f"{self._read / self._total:.0%}, " if self._total else ""
            log.info(f"{self._label}: {share}{self._parts:,} shards done")

    def finish_part(self, size: int) -> None:
        self._read = self._finished = self._finished + size
        self._parts += 1
        self.add_bytes(0)


class _Preparation:
    """Builds the token store of one source."""

    def __init__(self, name: str, source: Source, data: DataConfig, encoder: Encoder, known: Container[str]) -> None:
        self.name, self.source, self._entry = name, source, CatalogEntry(source, data, encoder)
        self._examples = ExampleEncoder.of(source, encoder, data.seq_len)
        self._parts: list[Part] = []
        if source.end_token is not None and source.end_token >= encoder.size:
            raise UserError(f"{source.path}: end_token is {source.end_token}, but the ids end at {encoder.size - 1}.")
        self._is_known, self.is_gone = redact(source.path) in known, False
        try:
            self._files = self._list_files()
        except UserError:
            if source.weight is None or not data.is_retired(name):
                raise
            self._files, self.is_gone = [], True
        self._in_place = bool(self._files) and holds_tokens(self._files)
        if encoder.has_bare_ids and ((self._files and not self._in_place) or data.fim):
            raise UserError(f"{source.path}: text and data.fim need a tokenizer. Set tokenizer.pretrained.")
        self._settings = self._entry.settings | rules_of(source) | ({"packing": data.packing} if self._in_place else {})
        self._inputs = hash_inputs(self._files, source) if self._files else None

    def _list_files(self) -> list[File]:
        """Return no files if the source is unreachable and its last prepared store is used instead."""
        reason = "Its commit is not known, or the hub is unreachable."
        if hub.pins().get(self._entry.hub_key) != hub.AS_PREPARED or not self._is_prepared(None):
            try:
                return source_files(self.source)
            except (UnreachableError, OutageError) as error:
                if not (is_remote(self.source) and self._is_prepared(None) and self._is_vouched_for()):
                    raise
                reason = str(error)
        log.warning(f"Using {self.name} as it was last prepared. {reason}")
        if commit := self._entry.read_manifest().get("commit"):
            hub.pin({self._entry.hub_key: commit})
        return []

    def _is_vouched_for(self) -> bool:
        """Whether the last store is the run's own, or that of its commit, or all that there is offline."""
        from huggingface_hub import is_offline_mode

        commit = self._entry.read_manifest().get("commit")
        return self._is_known or bool(commit and (is_offline_mode() or commit == hub.pins().get(self._entry.hub_key)))

    @property
    def documents_key(self) -> tuple[object, ...]:
        """Everything that decides which documents the source has."""
        return [*self._real_files], self._settings, self.source.limit

    def shared_file(self, other: "_Preparation") -> str | None:
        """A file from which both sources read the same text, if there is one."""
        ours, theirs = ((one.columns, one.config, one.split or "train") for one in (self.source, other.source))
        both = [url for key, url in other._real_files.items() if key in self._real_files]
        return both[0] if both and ours == theirs else None

    @cached_property
    def _real_files(self) -> dict[object, str]:
        """Each file's URL, by what is the same for all links to it."""
        is_local = not is_remote(self.source)
        found = (
            (Path(file.url).stat() if is_local and os.path.isabs(file.url) else None, file.url) for file in self._files
        )
        return {(status.st_dev, status.st_ino) if status and status.st_ino else url: url for status, url in found}

    def run(self, job: int, jobs: int, verify: bool) -> bool:
        """Build this job's shards, and return whether the store is complete."""
        if verify and (store := self._entry.find_store(self._inputs)):
            log.info(f"Checking the tokens of {self.name}")
            for shard in self._for_job(store.shards, job, jobs):
                if shard.is_intact(store.root):
                    with suppress(CorruptTokensError):  # The shard is now marked as damaged, and is rebuilt below.
                        shard.checked(store.root).verify(repair=True)
        if self._is_prepared(self._inputs):
            return True
        if not self._files:
            raise RunError(f"The tokens of {self.name} are damaged, and {self.source.path} is unreachable.")
        self._parts = split_into_parts(self._files, self.source)
        _remove_abandoned_shards(self._entry.root)
        parts = self._for_job(self._parts, job, jobs)
        with _ProgressMeter(f"Preparing {self.name}", sum(part.size for part in parts)) as meter:
            self._shards(parts, meter)
        return self.finish()

    def _for_job(self, parts: Sequence[T], job: int, jobs: int) -> Sequence[T]:
        """With a `limit`, job 0 takes all parts, since each depends on the number of documents before it."""
        return parts[job::jobs] if self.source.limit is None else parts if job == 0 else []

    def finish(self) -> bool:
        """Write the manifest if every shard exists, and return whether the store is complete."""
        if self._is_prepared(self._inputs):
            return True
        if (shards := self._shards(self._parts)) is None:
            return False
        _check_shards(shards, self.source, self._entry.data.seq_len)
        commit = self._files[0].stamp if self._files[0].format == "hub" and is_remote(self.source) else None
        self._entry.write_manifest(shards, self._inputs, commit)
        return True

    def _is_prepared(self, inputs: str | None) -> bool:
        store = self._entry.find_store(inputs)
        return store is not None and store.is_intact

    def _shards(self, parts: Sequence[Part], meter: _ProgressMeter | None = None) -> list[Shard] | None:
        """The parts' shards, up to the limit. With a meter, build the missing ones. Without, return None."""
        shards, left = [], self.source.limit
        for part in parts:
            shard = self._intact_shard(key := digest(asdict(part), self._settings, left))
            if meter:
                shard = shard or self._build(part, key, left, meter)
                meter.finish_part(part.size)
            if shard is None:
                return None
            shards.append(shard)
            if left and not (left := left - shard.documents):
                break
        return shards

    def _intact_shard(self, key: str) -> Shard | None:
        fields = read_json(shard_folder(self._entry.root, key) / "shard.json")
        return shard if fields and (shard := Shard.parse(fields)).is_intact(self._entry.root) else None

    def _build(self, part: Part, key: str, limit: int | None, meter: _ProgressMeter) -> Shard:
        folder = shard_folder(self._entry.root, key)
        if files.exists(folder) and not self._intact_shard(key):  # Another job may have just finished it.
            log.warning(f"{folder} is damaged, and is rebuilt.")
            files.remove_folder(folder)

        def fill(temp: Path) -> Shard:
            if self._in_place:
                shard = index_tokens(temp, key, part.files[0], self._entry, limit)
            else:
                shard = self._tokenize(temp, key, part, limit, Reading(self.source, meter.add_bytes))
            write_checksums(temp, shard.arrays(temp))
            if shard.in_place:
                shard = replace(shard, in_place=replace(shard.in_place, url=redact(shard.in_place.url)))
            write_json(temp / "shard.json", **asdict(shard))
            return shard

        # After a transient error of the source or the cache, the part is read again from its start.
        return files.write_folder(folder, fill, task=f"prepare {part.files[0].url} in {self._entry.root}")

    def _tokenize(self, folder: Path, key: str, part: Part, limit: int | None, reading: Reading) -> Shard:
        origins = ShardOrigins()
        documents = islice(origins.read_part(part, reading, self._examples), limit)
        if self._examples:
            batches = self._examples.encode(documents)
        else:
            batches = encode_texts(documents, self._entry.encoder, special=self.source.special_tokens)
        shard = write_shard(folder, key, batches, self._entry.encoder.size)
        origins.write(folder)
        return replace(shard, notes={**shard.notes, **reading.notes}, first_problem=reading.first_problem)


def _remove_abandoned_shards(root: Path) -> None:
    """Remove the temporary folders of killed jobs. A recent one may belong to a job that is still running."""
    for temp in filter(lambda path: path.match(".*.tmp"), files.entries(root / "shards")):
        with suppress(OSError):  # Its job has just finished it, or another job has removed it.
            if time.time() - max(path.stat().st_mtime for path in [temp, *temp.iterdir()]) > _ABANDONED_SECONDS:
                shutil.rmtree(temp)


def _check_shards(shards: Sequence[Shard], source: Source, seq_len: int) -> None:
    """Refuse a source that gives nothing to train on."""
    notes = _notes(shards)
    if not any(shard.tokens for shard in shards):
        raise UserError(f"{source.path} holds no documents. {_left_out(shards)}".strip())
    if notes[LONG_PROMPTS] == sum(shard.documents for shard in shards) > 0:
        raise UserError(
            f"{source.path}: all {notes[LONG_PROMPTS]:,} prompts are longer than the context of {seq_len:,} tokens. "
            "Raise data.seq_len."
        )


def _report(corpus: Corpus, known: Container[str]) -> None:
    """Log each source's content. Refuse one of which the tokenizer loses much, unless it is `known` to the run."""
    total, data = sum(corpus.weights.values()), corpus.data
    layouts = {name: rows.layout for name, rows in corpus.validation.items()} | corpus.training
    for name, source in (data.training_sources | data.validation_sources).items():
        if name in layouts and redact(source.path) not in known and source.on_error == "fail":
            _refuse_losses(layouts[name].store.shards, source)
    for name in corpus.lost:
        log.warning(f"{name} has weight 0, and its tokens are gone. Its held-out text is no longer scored.")
    for name, layout in corpus.training.items():
        held_out = corpus.validation.get(name) if not corpus.data.validation_sources else None
        use = f"{counted(len(layout), 'row')} to train on"
        use += f", {len(held_out):,} to validate on" if held_out else ""
        use += f"; {corpus.weights[name] / total:.1%} of the mixture" if len(corpus.training) > 1 else ""
        _report_source(name, layout, use)
    for name in corpus.data.validation_sources:
        _report_source(
            name, corpus.validation[name].layout, f"{counted(len(corpus.validation[name]), 'row')} to validate on"
        )


def _refuse_losses(shards: Sequence[Shard], source: Source) -> None:
    notes, size = _notes(shards), sum(shard.bytes or 0 for shard in shards)
    share = notes[UNKNOWN_TOKENS] / sum(shard.tokens for shard in shards) + notes[DROPPED_CHARACTERS] / max(1, size)
    if share > _MOST_LOST:
        raise UserError(
            f"{source.path}: the tokenizer has no tokens for {share:.0%} of the text. Choose another, or train one "
            "with tokenizer.train. To go on without that text, set the source's on_error: skip."
        )


def _report_source(name: str, layout: RowLayout, use: str) -> None:
    store = layout.store
    counts = {"document": store.documents, "token": store.tokens, "word": round(store.words(0, store.tokens))}
    contents = ", ".join(counted(count, unit) for unit, count in counts.items() if count)
    log.info(f"{name}: {contents}{', read in place' if store.in_place else ''}; {use}")
    if left_out := _left_out(store.shards):
        only_empty = _notes(store.shards).keys() == {EMPTY_DOCUMENTS}
        log.log(logging.INFO if only_empty else logging.WARNING, f"{name}: {left_out}")
    if isinstance(layout, WholeDocuments) and layout.truncated:
        log.warning(
            f"{name}: Documents longer than data.seq_len: {layout.truncated:,}. Truncating them leaves out "
            f"{1 - layout.kept:.1%} of the tokens, which data.packing: true would keep."
        )


def _notes(shards: Sequence[Shard]) -> Counter[str]:
    return sum((Counter(shard.notes) for shard in shards), Counter())


def _left_out(shards: Sequence[Shard]) -> str:
    counts = "; ".join(f"{what}: {count:,}" for what, count in sorted(_notes(shards).items()))
    first = next((f" The first fault: {shard.first_problem}" for shard in shards if shard.first_problem), "")
    return counts and f"{counts[0].upper()}{counts[1:]}.{first}"
