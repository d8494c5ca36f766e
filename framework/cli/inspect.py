"""`pretrain inspect`: show the batch of any step."""

import json
import logging
from itertools import groupby
from typing import TYPE_CHECKING, Annotated

import typer

from framework import limits
from framework.cli.arguments import ConfigArguments, config_from
from framework.cli.output import say
from framework.errors import UserError
from framework.logs import escape_control_chars

if TYPE_CHECKING:
    from framework.data.batch import Batch
    from framework.data.sampling.corpus import Corpus

log = logging.getLogger(__name__)

Step = Annotated[int, typer.Option(min=1, metavar="N", help="The optimizer step, counted from 1.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print input_ids, labels and position_ids, each a list of rows.")]


def inspect(arguments: ConfigArguments = None, *, step: Step, as_json: AsJson = False) -> None:
    """Show the batch that a step trains on."""
    config = config_from(arguments)

    from framework.checkpoint.resume_point import find_and_pin
    from framework.data.isolation import choose_isolation
    from framework.data.loaders.batch_schedule import BatchSchedule
    from framework.data.loaders.corpus import CorpusLoader
    from framework.data.prepare.pipeline import prepare
    from framework.data.sampling.corpus import open_corpus
    from framework.distributed.parallel_dims import ParallelDims
    from framework.model.tokenizer import build_tokenizer

    resume_point = find_and_pin(config)
    config, size = resume_point.as_begun(config), config.train.global_batch_size
    if size * config.data.seq_len > limits.TOKENS_A_RANK:
        raise UserError(f"A step has more tokens than the limit of {limits.TOKENS_A_RANK:,} that one process may hold")
    tokenizer = build_tokenizer(config, resume_point.model_folder)
    prepare(config.data, tokenizer)
    isolated = choose_isolation(config.data, resume_point.state.isolated)
    corpus = open_corpus(config.data, tokenizer, seed=config.run.seed, isolated=isolated)
    batches = BatchSchedule(size, ParallelDims())
    loader = CorpusLoader(corpus, config.train.duration, batches)
    loader.seek(resume_point.state.progress.step, resume_point.state.data)
    if step > (total := loader.rates.steps(config.train.duration, "train.duration")):
        log.warning("The run ends at step %d. This is what a longer one would train on.", total)
    batch = loader.read(step)
    if as_json:
        print(json.dumps({name: getattr(batch, name).tolist() for name in ("input_ids", "labels", "position_ids")}))
        return
    for row, (name, index) in enumerate(map(loader.stream.locate, batches.samples(step))):
        say(f"--- step {step}, row {row + 1} of {size}: row {index:,} of {name}")
        print(escape_control_chars(_shown(batch, row, corpus)))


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
