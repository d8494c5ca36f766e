"""The commands on tokens: prepare, inspect and cache."""

import json
import logging
import re
from datetime import datetime
from itertools import groupby, pairwise
from typing import TYPE_CHECKING, Annotated

import typer

from framework.cli.arguments import ConfigArguments, Step, config_from, say
from framework.system import limits
from framework.system.errors import UserError
from framework.system.files import compilation_caches, is_url, local_path
from framework.system.formatting import size, table
from framework.system.logs import escape_control_chars

if TYPE_CHECKING:
    from framework.data.batch import Batch
    from framework.data.corpus import Corpus
    from framework.data.provenance import Origin

log = logging.getLogger(__name__)

Job = Annotated[str, typer.Option(metavar="I/N", help="Do the share of job I of an array of N, counted from 0.")]
Ray = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Tokenize on the Ray cluster there, or `auto`.")]


def prepare(arguments: ConfigArguments = None, shard: Job = "0/1", ray: Ray = None) -> None:
    """Tokenize the data ahead of a run. It also checks what is tokenized already."""
    match = re.fullmatch(r"(\d+)/(\d+)", shard)
    if not match or int(match[1]) >= int(match[2]):
        raise UserError(f"--shard is '{shard}': write I/N with I from 0 to N - 1, such as 0/8")
    if ray and int(match[2]) > 1:
        raise UserError("--ray and --shard exclude each other: Ray divides the work itself")
    config = config_from(arguments)

    from framework.data import pipeline
    from framework.data.store_files import cache_root
    from framework.data.summary import contaminated_lines
    from framework.data.workers import RayWorkers, Workers
    from framework.model.tokenizer import build_tokenizer
    from framework.run.compatibility import check_source_weights
    from framework.run.resume_point import find_start

    resume_point = find_start(config)
    check_source_weights(config.data, resume_point)
    workers = RayWorkers(ray) if ray else Workers(int(match[1]), int(match[2]))
    demand, tokenizer = resume_point.demand(config), build_tokenizer(config, resume_point.model_folder)
    stocks = pipeline.prepare_contexts(config.data, config.contexts, tokenizer, demand, workers, verify=True) or {}
    lots = [lot for stock in stocks.values() for lot in stock.lots if config.data.decontaminate]
    for line in dict.fromkeys(contaminated_lines(cache_root(config.data), lots)):
        say(line)


BatchAsJson = Annotated[
    bool, typer.Option("--json", help="Print input_ids, labels and position_ids, each a list of rows.")
]


def inspect(arguments: ConfigArguments = None, *, step: Step, as_json: BatchAsJson = False) -> None:
    """Show the batch that a step trains on."""
    config = config_from(arguments)

    from framework.data.loader import CorpusLoader, open_corpora
    from framework.data.pipeline import prepare_contexts
    from framework.data.provenance import Provenance, passages_of
    from framework.model.tokenizer import build_tokenizer
    from framework.run.resume_point import find_start
    from framework.training.planner import isolation_ahead_of_job

    resume_point = find_start(config)
    if any(each.train.global_batch_size * each.data.seq_len > limits.TOKENS_A_RANK for each in config.by_stage()):
        raise UserError(f"A step has more tokens than the limit of {limits.TOKENS_A_RANK:,} that one process may hold")
    tokenizer = build_tokenizer(config, resume_point.model_folder)
    stocks = prepare_contexts(config.data, config.contexts, tokenizer, resume_point.demand(config))
    isolated = isolation_ahead_of_job(config, tokenizer, resume_point)
    corpora = open_corpora(config, config.data, tokenizer, isolated, stocks, resume_point.order)
    loader = CorpusLoader(config, corpora, resume_point.past(config))
    loader.seek(resume_point.step, resume_point.state.data)
    if step > (total := loader.schedule.total_steps):
        log.warning("The run ends at step %d. This is what a longer one would train on.", total)
    batch = loader.read(step)
    if as_json:
        print(json.dumps({name: getattr(batch, name).tolist() for name in ("input_ids", "labels", "position_ids")}))
        return
    stream, samples = loader.stream_at(step), loader.samples(step)
    provenance = Provenance(stream.corpus)
    for row, sample in enumerate(samples):
        name, index = sample.source, sample.address.row
        origins = _listed([provenance.origin_of(passage) for passage in passages_of(stream, sample)])
        say(f"--- step {step}, row {row + 1} of {len(samples)}: row {index:,} of {name}, from {origins}")
        print(escape_control_chars(_shown(batch, row, stream.corpus)))


def _listed(origins: list["Origin"]) -> str:
    """A file is named once for the lines that follow it."""
    texts = [
        str(origin.line) if origin.line and before and before.file == origin.file else str(origin)
        for before, origin in pairwise([None, *dict.fromkeys(origins)])
        if origin
    ]
    return ", ".join(texts)


def _shown(batch: "Batch", row: int, corpus: "Corpus") -> str:
    """The text up to the last target, with what is read but not learnt between ⟦ and ⟧."""
    from framework.data.batch import IGNORE

    ids, labels, positions = (part[row].tolist() for part in (batch.input_ids, batch.labels, batch.position_ids))
    tokens = [(ids[0], False)]
    for at in range(max((at + 1 for at, label in enumerate(labels) if label != IGNORE), default=0)):
        if at and not positions[at] and labels[at - 1] != ids[at]:  # Another example starts.
            tokens.append((ids[at], False))
        tokens.append((ids[at + 1], False) if labels[at] == IGNORE else (labels[at], True))
    runs = ((learnt, [id for id, _ in run]) for learnt, run in groupby(tokens, lambda token: token[1]))
    texts = ((learnt, corpus.encoder.decode(run, special=True)) for learnt, run in runs)
    return "".join(text if learnt else f"⟦{text}⟧" for learnt, text in texts)


Folder = Annotated[str | None, typer.Argument(metavar="DIR", help="A data.cache_dir, in place of the default one.")]
Prune = Annotated[bool, typer.Option("--prune", help="Remove what is old, and no live job reads.")]
Days = Annotated[float, typer.Option(min=0, metavar="DAYS", help="What has not been used for this long is old.")]


def cache(folder: Folder = None, prune: Prune = False, older_than: Days = 30) -> None:
    """List the cached tokens and compiled code, or prune them."""
    from framework.config.data import DataConfig
    from framework.data import usage
    from framework.data.store_files import cache_root

    if is_url(folder):
        raise UserError(f"{folder} is in a bucket, where no use is recorded. Delete it in full when no run needs it.")
    tokens = local_path(folder or str(cache_root(DataConfig())), "DIR").absolute()
    tokens = tokens / "tokens" if folder and (tokens / "tokens/shards").is_dir() else tokens
    if folder and not (tokens / "shards").is_dir():
        raise UserError(f"{folder} is not a token cache: it has no shards/. Name what data.cache_dir names.")
    seconds = older_than * 86400
    found = usage.list_entries(tokens, None if folder else compilation_caches())
    if not found:
        say(f"Nothing is cached in {tokens if folder else tokens.parent}")
        return
    verdict = "will be removed" if prune else "--prune would remove it"
    rows = [
        [
            each.kind,
            size(each.bytes),
            "in use" if each.is_in_use else f"{datetime.fromtimestamp(each.last_use):%Y-%m-%d %H:%M}",
            each.name,
            verdict if each.is_old(seconds) else "",
        ]
        for each in found
    ]
    total = sum(map(usage.size_of, {path for each in found for path in each.paths}))
    say(table(["kind", "size", "last use", "source", ""], rows, left={0, 2, 3, 4}))
    say(f"{size(total)} in {tokens if folder else tokens.parent}")
    if prune:
        say(f"Freed {size(usage.prune(found, seconds, say))}")
