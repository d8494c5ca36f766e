"""The commands on trained models: eval, generate, export and import."""

import json
import math
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import typer

from framework.cli.arguments import (
    AsJson,
    Model,
    Overrides,
    config_from,
    library_output_to_stderr,
    output_path,
    refuse_bare_words,
    say,
    split,
)
from framework.system.errors import UserError
from framework.system.files import exists, is_url, local_path
from framework.system.logs import escape_control_chars
from framework.system.redaction import redact
from framework.system.remote import locate

Data = Annotated[
    list[str] | None,
    typer.Option(metavar="PATH", help="A source to score, in place of the run's validation text. May be repeated."),
]
Tasks = Annotated[
    str | None, typer.Option(metavar="A,B", help="Tasks of lm-evaluation-harness, by name or as YAML files.")
]


def evaluate(
    model: Model, overrides: Overrides = None, data: Data = None, tasks: Tasks = None, as_json: AsJson = False
) -> None:
    """Score a model on text or on tasks."""
    names = [name.strip() for name in (tasks or "").split(",") if name.strip()]
    if tasks is not None and not names:
        raise UserError("--tasks is empty: name some, such as hellaswag,lambada_openai")
    refuse_bare_words(overrides, "If it is text to score, put --data before each path.")

    from framework.inference.evaluate import score_model

    with library_output_to_stderr():
        scores = score_model(model, overrides or [], data or [], names)
    if as_json:
        finite = {redact(name): value if math.isfinite(value) else None for name, value in scores.items()}
        print(json.dumps(finite, indent=1))
        return
    for name, value in scores.items():
        say(f"{name:<{max(map(len, scores))}}  {value:,{'d' if isinstance(value, int) else '.4f'}}")


Prompt = Annotated[str, typer.Option(metavar="TEXT", help="The text to continue; - reads it from standard input.")]
Suffix = Annotated[str | None, typer.Option(metavar="TEXT", help="Generate the text between the prompt and this.")]
MaxNewTokens = Annotated[int, typer.Option(min=1, metavar="N", help="The most tokens to generate.")]
Temperature = Annotated[float, typer.Option(min=0, metavar="T", help="0 is greedy. Above 0, tokens are sampled.")]
TopP = Annotated[float | None, typer.Option(metavar="P", help="Nucleus sampling with this probability mass.")]
Seed = Annotated[int, typer.Option(metavar="N", help="The seed for sampling.")]


def generate(
    model: Model,
    overrides: Overrides = None,
    prompt: Prompt = "",
    suffix: Suffix = None,
    max_new_tokens: MaxNewTokens = 64,
    temperature: Temperature = 0.0,
    top_p: TopP = None,
    seed: Seed = 0,
) -> None:
    """Continue a prompt, or fill in the middle before a suffix."""
    if top_p is not None and not (0 < top_p <= 1 and temperature):
        raise UserError("--top-p must be above 0 and up to 1, and needs a --temperature above 0")
    if not 0 <= temperature < float("inf"):
        raise UserError(f"--temperature is {temperature}: give a number, such as 0.8")
    refuse_bare_words(overrides, "If it is the prompt, put --prompt before it.")
    prompt = sys.stdin.read() if prompt == "-" else prompt

    from framework.config.schema import Generation
    from framework.inference.generate import complete

    # Without `top_k=0`, transformers samples among 50 tokens.
    sampling = {"do_sample": True, "temperature": temperature, "top_p": top_p, "top_k": 0} if temperature else {}
    settings = Generation.model_validate({"max_new_tokens": max_new_tokens, **sampling})
    with library_output_to_stderr():
        text = prompt + complete(model, overrides or [], prompt, suffix, settings, seed) + (suffix or "")
    print(escape_control_chars(text) if sys.stdout.isatty() else text)


Sources = Annotated[
    list[str],
    typer.Argument(
        metavar="RUN_DIR... [key=value ...]", help="A run, its mirror or a checkpoint. Several are averaged."
    ),
]
Out = Annotated[
    Path | None,
    typer.Option(metavar="DIR", parser=output_path, help="A new folder. By default one in RUN_DIR/exports/."),
]
Precision = Annotated[Literal["fp32", "bf16", "fp16"] | None, typer.Option(help="By default the run's precision.")]
Average = Annotated[int | None, typer.Option(min=1, metavar="N", help="Average the run's N newest checkpoints.")]
ShardSize = Annotated[str, typer.Option(metavar="SIZE", help="The largest size of one weights file.")]
Merge = Annotated[bool, typer.Option("--merge", help="Merge a LoRA adapter into its base model.")]
Push = Annotated[str | None, typer.Option(metavar="ORG/NAME", help="Upload it to the hub, with a run's milestones.")]
Revision = Annotated[str | None, typer.Option(metavar="NAME", help="Push to this branch, and push no milestones.")]
Public = Annotated[bool, typer.Option("--public", help="Push to a public repository, and not to a private one.")]


def export(
    arguments: Sources,
    out: Out = None,
    precision: Precision = None,
    average: Average = None,
    shard_size: ShardSize = "5GB",
    merge: Merge = False,
    push: Push = None,
    revision: Revision = None,
    public: Public = False,
) -> None:
    """Write a Hugging Face folder, or push one to the hub."""
    if push is None and (revision or public):
        raise UserError("--revision and --public need --push ORG/NAME")
    shard_bytes = _parse_size(shard_size)
    overrides = [word for word in arguments if "=" in word and not (is_url(word) or Path(word).exists())]
    paths = [locate(word) for word in arguments if word not in overrides]
    if not paths:
        raise UserError("Name the run or the checkpoint to export")
    if len(paths) > 1 and not exists(paths[-1]):
        raise UserError(f"{paths[-1]} does not exist. If it is the folder to write, put --out before it.")

    from framework.checkpoint.manifest import is_step_folder
    from framework.inference.export import choose_checkpoints, export_checkpoints
    from framework.inference.push import Repository, push_export

    checkpoints = choose_checkpoints(paths, average)
    write = partial(
        export_checkpoints, checkpoints, overrides, precision=precision, shard_bytes=shard_bytes, merge=merge
    )
    with library_output_to_stderr():
        if push is None:
            result: object = write(out)
        else:
            is_run = len(paths) == 1 and not is_step_folder(paths[0])
            result = push_export(write, out, checkpoints[-1], Repository(push, public=public), revision, is_run=is_run)
    say(result)


def _parse_size(text: str) -> int:
    from accelerate.utils import convert_file_size_to_int

    with suppress(ValueError, OverflowError):
        if size := convert_file_size_to_int(text.upper()):  # It would read a lower-case b as bits.
            return size
    raise UserError(f"--shard-size is '{text}': write a size such as 500MB, 5GB or 2GiB")


Folder = Annotated[
    str, typer.Argument(metavar="CHECKPOINT_DIR", help="One that the Trainer, Accelerate or DeepSpeed has saved.")
]
Arguments = Annotated[
    list[str], typer.Argument(metavar="CONFIG [key=value ...]", help="The config with which the run is to go on.")
]


def import_checkpoint(folder: Folder, arguments: Arguments) -> None:
    """Turn another trainer's checkpoint into step N of a run."""
    if split(arguments)[1] == arguments:
        raise UserError("Name the config after the checkpoint's folder. It must describe the checkpoint's model.")
    source, config = local_path(folder, "CHECKPOINT_DIR"), config_from(arguments)
    with library_output_to_stderr():
        from framework.importing import command

        path = command.import_checkpoint(source, config)
    say(path)
