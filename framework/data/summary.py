"""What the log says of the prepared sources, and the refusal of one that is of no use."""

import logging
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from functools import cache

from framework.config.data import Source
from framework.data.catalog import CatalogEntry
from framework.data.corpus import Corpus
from framework.data.encoder import DROPPED_CHARACTERS, UNKNOWN_TOKENS
from framework.data.filters import ROWS_DROPPED, ROWS_KEPT, ROWS_SKIPPED, nulls_of
from framework.data.origins import ShardOrigins, line_in_file
from framework.data.readers import EMPTY_DOCUMENTS
from framework.data.rows import RowLayout, WholeDocuments
from framework.data.sft import LONG_PROMPTS
from framework.data.sieve import CONTAMINATED, COPIES
from framework.data.stock import Lot
from framework.data.store_files import write_bytes
from framework.data.token_store import Shard, shard_folder
from framework.system.errors import UserError
from framework.system.files import exists, read_bytes
from framework.system.logs import counted, printable
from framework.system.redaction import is_redacted, redact
from framework.system.remote import Location

log = logging.getLogger(__name__)

_MOST_LOST = 0.05
"""The share of a source's text for which the tokenizer may have no tokens."""
_EXPECTED = {EMPTY_DOCUMENTS, CONTAMINATED}
"""The notes that call for no warning."""


def check_shards(shards: Sequence[Shard], source: Source, seq_len: int) -> None:
    """Refuse a source that gives nothing to train on."""
    notes = _notes(shards)
    for column in source.filter_columns:
        if notes[nulls_of(column)] == notes[ROWS_KEPT] + notes[ROWS_DROPPED] > 0:
            raise UserError(f"{source.path}: no row that was read has '{column}', which the source's filters name.")
    if not any(shard.tokens for shard in shards):
        only = " other than those of the validation sources" if notes[COPIES] else ""
        raise UserError(f"{source.path} holds no documents{only}. {_left_out(shards, notes)}".strip())
    if notes[LONG_PROMPTS] == sum(each.documents for shard in shards for each in shard.with_held_out) > 0:
        raise UserError(
            f"{source.path}: all {notes[LONG_PROMPTS]:,} prompts are longer than the context of {seq_len:,} tokens. "
            "Raise data.seq_len."
        )


def _list_of(root: Location, lot: Lot) -> Location:
    return root / "sources" / f"{lot.manifest}.txt"


def write_contaminated(entry: CatalogEntry, lot: Lot, shards: Sequence[Shard]) -> None:
    """List the documents that `data.decontaminate` has left out, beside the lot's manifest."""
    of_shard = cache(lambda index: ShardOrigins.read(shard_folder(entry.root, shards[index].key), 0))
    lines = []
    for index, shard in enumerate(shards):
        if CONTAMINATED in shard.notes and (origins := of_shard(index)):
            for slice, line, name in origins.contaminated:
                file, number = origins.files[slice], line_in_file(of_shard, index, slice, max(line, 1))
                place = f"{file}{' ' * is_redacted(file)}:{number or '?'}"  # A query would swallow the line.
                lines.append(printable(f"{place}: shares a passage with {name}") + "\n")
    if lines:
        write_bytes(_list_of(entry.root, lot), "".join(lines).encode())


def contaminated_lines(root: Location, lots: Iterable[Lot]) -> Iterator[str]:
    for path in filter(exists, (_list_of(root, lot) for lot in lots)):
        yield from read_bytes(path).decode().splitlines()


def report(corpus: Corpus, known: Container[str]) -> None:
    """Log each source's content. Refuse one of which the tokenizer loses much, unless it is `known` to the run."""
    total, data = sum(corpus.weights.values()), corpus.data
    for name in corpus.lost:
        log.warning(f"{name} has weight 0, and its tokens are gone. Its held-out text is no longer scored.")
    for name, portions in corpus.training.items():
        source, held_out = data.training_sources[name], None if data.validation_sources else corpus.validation.get(name)
        use = f"{counted(len(portions), 'row')} to train on"
        use += f", {len(held_out):,} to validate on" if held_out else ""
        use += f"; {corpus.weights[name] / total:.1%} of the mixture" if len(corpus.training) > 1 else ""
        _report_source(name, source, portions.layouts, use, known)
        stock = portions.stock
        if source.max_tokens and stock.is_whole:
            log.info(f"{name}: max_tokens takes all of the source")
        if stock.lots[0].is_gone and data.validation and data.validation.fraction:
            log.warning(f"{name}: The text that the run began with is gone, so what it held out is no longer scored.")
        root = portions.store.root
        for path in filter(exists, (_list_of(root, lot) for lot in stock.lots if data.decontaminate)):
            log.info(f"{name}: The file and the line of each contaminated document are in {path}")
    for name, source in data.validation_sources.items():
        rows = corpus.validation[name]
        _report_source(name, source, [rows.layout], f"{counted(len(rows), 'row')} to validate on", known)


def _report_source(name: str, source: Source, layouts: Sequence[RowLayout], use: str, known: Container[str]) -> None:
    shards = [shard for store in dict.fromkeys(layout.store for layout in layouts) for shard in store.shards]
    notes, everything = _notes(shards), [each for shard in shards for each in shard.with_held_out]
    documents, tokens, words, size = (
        sum(getattr(shard, count) or 0 for shard in everything) for count in ("documents", "tokens", "words", "bytes")
    )
    share = notes[UNKNOWN_TOKENS] / tokens + notes[DROPPED_CHARACTERS] / max(1, size)
    if share > _MOST_LOST and redact(source.path) not in known and source.on_error == "fail":
        raise UserError(
            f"{source.path}: the tokenizer has no tokens for {share:.0%} of the text. Choose another, or train one "
            "with tokenizer.train. To go on without that text, set the source's on_error: skip."
        )
    counts = {"document": documents, "token": tokens, "word": round(words)}
    contents = ", ".join(counted(count, unit) for unit, count in counts.items() if count)
    log.info(f"{name}: {contents}{', read in place' if layouts[0].store.in_place else ''}; {use}")
    kept, dropped = notes.pop(ROWS_KEPT, 0), notes.pop(ROWS_DROPPED, 0) + notes.pop(ROWS_SKIPPED, 0)
    if kept + dropped:
        log.info(f"{name}: The filters keep {kept / (kept + dropped):.1%} of the rows: {kept:,} of {kept + dropped:,}.")
    if left_out := _left_out(shards, notes):
        is_expected = notes.keys() <= {*_EXPECTED, *map(nulls_of, source.filter_columns)}
        log.log(logging.INFO if is_expected else logging.WARNING, f"{name}: {left_out}")
    whole = [layout for layout in layouts if isinstance(layout, WholeDocuments)]
    if truncated := sum(layout.truncated for layout in whole):
        kept_share = sum(layout.kept * len(layout) for layout in whole) / sum(map(len, whole))
        log.warning(
            f"{name}: Documents longer than data.seq_len: {truncated:,}. Truncating them leaves out "
            f"{1 - kept_share:.1%} of the tokens, which data.packing: true would keep."
        )


def _notes(shards: Sequence[Shard]) -> Counter[str]:
    notes: Counter[str] = Counter()
    for each in (each for shard in shards for each in shard.with_held_out):
        notes.update(each.notes)
    return notes


def _left_out(shards: Sequence[Shard], notes: Counter[str]) -> str:
    counts = "; ".join(f"{what}: {count:,}" for what, count in sorted(notes.items()))
    first = next((f" The first fault: {shard.first_problem}" for shard in shards if shard.first_problem), "")
    return counts and f"{counts[0].upper()}{counts[1:]}.{first}"
