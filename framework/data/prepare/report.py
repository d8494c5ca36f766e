"""Report on a preparation: its progress, what each source holds, and what was skipped."""

import logging
import time
from collections import Counter
from collections.abc import Container, Sequence

from rich import progress

from framework.config.data import Source
from framework.data.encoder import DROPPED_CHARACTERS, UNKNOWN_TOKENS
from framework.data.prepare.sft import LONG_PROMPTS
from framework.data.sampling.corpus import Corpus, RowLayout
from framework.data.sampling.packing import WholeDocuments
from framework.data.sources.readers import EMPTY_DOCUMENTS
from framework.data.store.token_store import Shard
from framework.system.errors import UserError
from framework.system.logs import console, counted, printable
from framework.system.redaction import redact

log = logging.getLogger(__name__)

_LINE_SECONDS = 30
_MOST_LOST = 0.05


class ProgressMeter(progress.Progress):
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


def check_shards(shards: Sequence[Shard], source: Source, seq_len: int) -> None:
    """Refuse a source that gives nothing to train on."""
    notes = _notes(shards)
    if not any(shard.tokens for shard in shards):
        raise UserError(f"{source.path} holds no documents. {_left_out(shards)}".strip())
    if notes[LONG_PROMPTS] == sum(shard.documents for shard in shards) > 0:
        raise UserError(
            f"{source.path}: all {notes[LONG_PROMPTS]:,} prompts are longer than the context of {seq_len:,} tokens. "
            "Raise data.seq_len."
        )


def report(corpus: Corpus, known: Container[str]) -> None:
    """It refuses a source of which the tokenizer loses much, unless a run has trained on that: those are `known`."""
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
        _report(name, layout, use)
    for name in corpus.data.validation_sources:
        _report(name, corpus.validation[name].layout, f"{counted(len(corpus.validation[name]), 'row')} to validate on")


def _refuse_losses(shards: Sequence[Shard], source: Source) -> None:
    notes, size = _notes(shards), sum(shard.bytes or 0 for shard in shards)
    share = notes[UNKNOWN_TOKENS] / sum(shard.tokens for shard in shards) + notes[DROPPED_CHARACTERS] / max(1, size)
    if share > _MOST_LOST:
        raise UserError(
            f"{source.path}: the tokenizer has no tokens for {share:.0%} of the text. Choose another, or train one "
            "with tokenizer.train. To go on without that text, set the source's on_error: skip."
        )


def _report(name: str, layout: RowLayout, use: str) -> None:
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
