"""Turn each source into tokens in the store, reusing whatever is there, and report what they hold."""

import logging
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import combinations, islice, product
from pathlib import Path

from framework.config.data import DataConfig
from framework.data import usage
from framework.data.batch import choose_isolation
from framework.data.building import ShardBuilder, store_error
from framework.data.corpus import Corpus, Stocks, validation_key
from framework.data.demand import Demand, stock_key
from framework.data.encoder import Encoder, HFTokenizer
from framework.data.exclusions import store_copies, store_passages
from framework.data.lots import PendingError
from framework.data.origins import ShardOrigins
from framework.data.preparation import Preparation
from framework.data.reading import Reading
from framework.data.sft import ExampleEncoder
from framework.data.sieve import content_hash
from framework.data.stock import Stock
from framework.data.summary import report
from framework.data.workers import Workers
from framework.system import files
from framework.system.errors import UserError
from framework.system.retry import retry

log = logging.getLogger(__name__)

_ABANDONED_SECONDS = 24 * 3600


def prepare(
    data: DataConfig,
    tokenizer: HFTokenizer,
    demand: Demand | None = None,
    workers: Workers | None = None,
    *,
    training: bool = True,
    verify: bool = False,
) -> Stocks | None:
    """Tokenize what the store lacks, and report on each source. None means that other jobs have yet to finish.

    With `training=False` the config needs no training sources. With `verify`, the shards that are there are read in
    full, and damaged ones are rebuilt.
    """
    if training:
        data.require_sources()
    builder, demand, workers = ShardBuilder(data, Encoder(tokenizer)), demand or Demand(), workers or Workers()
    # List all sources first, so that a wrong path is not discovered hours later.
    trained = [Preparation(*named, builder, demand, trains=True) for named in data.training_sources.items()]
    validated = [Preparation(*named, builder, demand, trains=False) for named in data.validation_sources.items()]
    _refuse_overlap(trained, validated, {each.label for each in trained if demand.order > 1 and not each.in_place})
    try:
        with usage.reading(builder.root):
            if isinstance(builder.root, Path):
                _remove_abandoned_shards(builder.root)
            for each in trained + validated if verify else ():
                each.verify(workers)
            if (stocks := _run(trained, validated, demand, workers)) is None:
                log.info(f"Job {workers.job}/{workers.jobs} is done. The last job to finish completes the token store.")
                return None
            corpus = Corpus(data, builder.encoder, demand.seed, choose_isolation(data), stocks, demand.order)
            hashed = {name for name, each in corpus.training.items() if each.stock.lots[0].held_out}
            _refuse_overlap(trained, [], hashed)
            _refuse_copies(corpus)
            report(corpus, demand.known)
            usage.note_use(corpus.cache_entries)
            return stocks
    except OSError as error:
        raise store_error(data, error) from None


def prepare_contexts(
    data: DataConfig,
    contexts: Sequence[int],
    tokenizer: HFTokenizer,
    demand: Demand | None = None,
    workers: Workers | None = None,
    *,
    training: bool = True,
    verify: bool = False,
) -> Stocks | None:
    """Plain text has one stock for all contexts. Prompts and chats are cut to fit, and so have one for each."""
    has_examples = any(source.has_examples for source in (*data.sources, *data.validation_sources.values()))
    found = [
        prepare(data.at_context(seq_len), tokenizer, demand, workers, training=training, verify=verify)
        for seq_len in (contexts if has_examples else contexts[:1])
    ]
    return None if None in found else {key: stock for each in found for key, stock in (each or {}).items()}


def _run(trained: list[Preparation], validated: list[Preparation], demand: Demand, workers: Workers) -> Stocks | None:
    """What training leaves out depends on the validation sources, so no job of an array waits for another's."""
    stocks: Stocks = {}
    data, compared = (trained + validated)[0].entry.data, list[tuple[Preparation, Stock]]()
    for each in validated:
        stock = each.run(workers, may_divide=False)
        assert stock is not None
        stocks[validation_key(each.label, each.source, data.seq_len)] = stock
        compared += [(each, stock)] if demand.order > 1 and not each.in_place else []
    texts = [lot.checksum for _, stock in compared for lot in stock.lots]

    def hashes() -> list[int]:
        return retry(lambda: [each for pair in compared for each in _hashes(*pair)], "read the validation sources")

    passages = store_passages(data) if trained else ""
    copies = store_copies(data, texts, hashes) if trained and texts else ""
    pending = list(trained)
    for each in trained + trained:  # Another job may finish one source while this one is at the next.
        with suppress(PendingError):
            if each in pending:
                if stock := each.run(workers, passages, copies):
                    stocks[stock_key(each.label, each.source, data.seq_len)] = stock
                pending.remove(each)
    return None if pending else stocks


def _hashes(preparation: Preparation, stock: Stock) -> Iterator[int]:
    source, entry = preparation.source, preparation.entry
    examples = ExampleEncoder.of(source, entry.encoder, entry.data.seq_len)
    parts = (part for lot in stock.lots for part in preparation.parts_of(lot))
    documents = (each for part in parts for each in ShardOrigins().read_part(part, Reading(source), examples))
    return (content_hash(document.content) for document in islice(documents, source.limit))


def _refuse_overlap(training: list[Preparation], validation: list[Preparation], hashed: set[str]) -> None:
    """`hashed` are the sources that hold documents out by their hash."""
    for trained, validated in product(training, validation):
        if trained.source.filters == validated.source.filters and (url := _shared_file(trained, validated)):
            raise UserError(
                f"{url} is in both the training source {trained.label} and the validation source {validated.label}. "
                "Keep them apart, or hold out a part with data.validation.fraction."
            )
    for one, other in combinations(training, 2):
        # Sources hold out the same documents if those are the same, or if their hashes decide.
        held_out = one.entry.data.validation
        documents = [(each.entry.settings, each.source.limit, each.source.max_tokens) for each in (one, other)]
        is_alike = one.real_files.keys() == other.real_files.keys() and documents[0] == documents[1]
        by_hash = {one.label, other.label} <= hashed and one.source.document == other.source.document
        if held_out and held_out.fraction and not (is_alike or by_hash) and (url := _shared_file(one, other)):
            raise UserError(
                f"{url} is in both {one.label} and {other.label}, so one would train on what the other holds out. "
                "Keep them apart, or validate on data.validation.sources."
            )


def _shared_file(one: Preparation, other: Preparation) -> str | None:
    """A file from which both sources read the same text, if there is one."""
    ours, theirs = ((each.columns, each.config, each.split or "train") for each in (one.source, other.source))
    return next((url for key, url in other.real_files.items() if key in one.real_files and ours == theirs), None)


def _refuse_copies(corpus: Corpus) -> None:
    """Token files have no text to compare, but a copy of an entire one has the same checksum."""
    stores = [rows.layout.store for name, rows in corpus.validation.items() if name in corpus.data.validation_sources]
    validated = {shard.checksum: shard.in_place.url for store in stores for shard in store.shards if shard.in_place}
    for layout in (layout for portions in corpus.training.values() for layout in portions.layouts):
        for shard in layout.store.shards if corpus.order > 1 else ():
            if shard.in_place and shard.tokens and shard.checksum in validated:
                copy = validated[shard.checksum]
                raise UserError(
                    f"{copy} is a copy of {shard.in_place.url}, which is trained on. Validate on other tokens."
                )


def _remove_abandoned_shards(root: Path) -> None:
    """Remove the temporary folders of killed jobs. A recent one may belong to a job that is still running."""
    for temp in filter(lambda path: path.match(".*.tmp"), files.entries(root / "shards")):
        with suppress(OSError):  # Its job has just finished it, or another job has removed it.
            if time.time() - max(path.stat().st_mtime for path in [temp, *temp.iterdir()]) > _ABANDONED_SECONDS:
                shutil.rmtree(temp)
