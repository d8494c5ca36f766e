"""`pretrain prepare`: tokenize the data ahead of a run."""

import re
from typing import Annotated

import typer

from framework.cli.arguments import ConfigArguments, config_from
from framework.system.errors import UserError

Job = Annotated[str, typer.Option(metavar="I/N", help="Do the share of job I of an array of N, counted from 0.")]


def prepare(arguments: ConfigArguments = None, shard: Job = "0/1") -> None:
    """Tokenize the data ahead of a run. It also checks what is tokenized already."""
    match = re.fullmatch(r"(\d+)/(\d+)", shard)
    if not match or int(match[1]) >= int(match[2]):
        raise UserError(f"--shard is '{shard}': write I/N with I from 0 to N - 1, such as 0/8")
    config = config_from(arguments)

    from framework.data import pipeline
    from framework.model.tokenizer import build_tokenizer
    from framework.run.compatibility import check_weights
    from framework.run.resume_point import find_and_pin

    resume_point = find_and_pin(config)
    check_weights(config.data, resume_point)
    tokenizer = build_tokenizer(config, resume_point.model_folder)
    job, known = (int(match[1]), int(match[2])), resume_point.known_sources
    pipeline.prepare_contexts(config.data, config.contexts, tokenizer, job, verify=True, known=known)
