"""`pretrain export`."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import typer

from framework.cli.arguments import output_path
from framework.cli.output import library_output_to_stderr, say
from framework.system.errors import UserError
from framework.system.files import exists, is_url
from framework.system.remote import locate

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
