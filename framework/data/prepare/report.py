"""What preparing tells the user: how far it is, what the sources hold, and what was left out."""

import logging
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rich import progress

from framework.config.data import Source
from framework.data.corpus import Corpus
from framework.data.examples import LONG_PROMPTS
from framework.data.readers import EMPTY_DOCUMENTS
from framework.data.rows import RowLayout, WholeDocuments
from framework.data.store import Shard
from framework.errors import UserError
from framework.logs import console, counted, printable

log = logging.getLogger(__name__)

_LINE_SECONDS = 30


class Meter:
    """Bytes of input read: a bar on a terminal, and now and then a line elsewhere."""

    def __init__(self, bar: progress.Progress, label: str, total: int) -> None:
        self._bar, self._label, self._total = bar, label, total
        self._task = bar.add_task(printable(label), total=total or None)
        self._finished = self._read = self._parts = 0
        self._said = time.monotonic()

    def advance(self, size: int) -> None:
        self._read += size
        self._bar.update(self._task, completed=self._read)
        if self._bar.disable and time.monotonic() - self._said > _LINE_SECONDS:
            self._said = time.monotonic()
            share = f"{self._read / self._total:.0%}, " if self._total else ""
            log.info(f"{self._label}: {share}{self._parts:,} shards done")

    def finish_part(self, size: int) -> None:
        self._read = self._finished = self._finished + size
        self._parts += 1
        self.advance(0)


@contextmanager
def metered(label: str, total: int) -> Iterator[Meter]:
    log.info(f"{label} ({total / 1e6:,.1f} MB)" if total else label)
    columns = (progress.TextColumn("{task.description}", markup=False), progress.BarColumn(), progress.DownloadColumn())
    rates = (progress.TransferSpeedColumn(), progress.TimeRemainingColumn())
    bar = progress.Progress(*columns, *rates, console=console, transient=True, disable=not console.is_terminal)
    with bar:
        yield Meter(bar, label, total)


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


def report(corpus: Corpus) -> None:
    total, sources = sum(corpus.weights.values()), corpus.data.training_sources
    bare = [name for name, source in sources.items() if source.weight is None]
    if bare and any(source.weight for source in sources.values()):
        log.warning(
            f"{bare[0]} has no weight, so its number of rows stands in: {corpus.weights[bare[0]] / total:.1%} of the "
            "mixture. Give every source a weight, or none."
        )
    for name, layout in corpus.training.items():
        held = corpus.validation.get(name) if not corpus.data.validation_sources else None
        use = f"{counted(len(layout), 'row')} to train on" + (f", {len(held):,} to validate on" if held else "")
        _report(
            name, layout, use + (f"; {corpus.weights[name] / total:.1%} of the mixture" * (len(corpus.training) > 1))
        )
    for name in corpus.data.validation_sources:
        _report(name, corpus.validation[name].layout, f"{counted(len(corpus.validation[name]), 'row')} to validate on")


def _report(name: str, layout: RowLayout, use: str) -> None:
    store = layout.store
    counts = {"document": store.documents, "token": store.tokens, "word": round(store.words(0, store.tokens))}
    held = ", ".join(counted(count, unit) for unit, count in counts.items() if count)
    log.info(f"{name}: {held}{', read in place' * store.in_place}; {use}")
    if left_out := _left_out(store.shards):
        harmless = _notes(store.shards).keys() == {EMPTY_DOCUMENTS}
        log.log(logging.INFO if harmless else logging.WARNING, f"{name}: {left_out}")
    if isinstance(layout, WholeDocuments) and layout.packing.truncated:
        log.warning(
            f"{name}: Documents longer than data.seq_len: {layout.packing.truncated:,}. Truncating them leaves out "
            f"{1 - layout.packing.kept:.1%} of the tokens, which data.packing: true would keep."
        )


def _notes(shards: Sequence[Shard]) -> Counter[str]:
    return sum((Counter(shard.notes) for shard in shards), Counter())


def _left_out(shards: Sequence[Shard]) -> str:
    counts = "; ".join(f"{what}: {count:,}" for what, count in sorted(_notes(shards).items()))
    first = next((f" The first fault: {shard.first_problem}" for shard in shards if shard.first_problem), "")
    return counts and f"{counts[0].upper()}{counts[1:]}.{first}"
