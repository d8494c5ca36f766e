"""`pretrain export`."""

import re
from pathlib import Path
from typing import Annotated, Literal

import typer

from framework.cli.arguments import output_path
from framework.cli.output import libraries_aside, say
from framework.errors import UserError

Sources = Annotated[
    list[str],
    typer.Argument(metavar="RUN_DIR... [key=value ...]", help="A run, or a checkpoint. Several are averaged."),
]
Out = Annotated[
    Path | None,
    typer.Option(metavar="DIR", parser=output_path, help="A new folder. By default one in RUN_DIR/exports/."),
]
Precision = Annotated[Literal["fp32", "bf16", "fp16"] | None, typer.Option(help="By default the run's own.")]
Average = Annotated[int | None, typer.Option(min=1, metavar="N", help="Average the run's N newest checkpoints.")]
ShardSize = Annotated[str, typer.Option(metavar="SIZE", help="The most that one file of weights holds.")]
Merge = Annotated[bool, typer.Option("--merge", help="Fold a LoRA adapter into its base model.")]


def export(
    arguments: Sources,
    out: Out = None,
    precision: Precision = None,
    average: Average = None,
    shard_size: ShardSize = "5GB",
    merge: Merge = False,
) -> None:
    """Turn checkpoints into a Hugging Face folder."""
    shard_bytes = _bytes(shard_size)
    paths = [Path(word) for word in arguments if "=" not in word or Path(word).exists()]
    if not paths:
        raise UserError("Name the run or the checkpoint to export")
    if len(paths) > 1 and not paths[-1].exists():
        raise UserError(f"{paths[-1]} does not exist. If it is the folder to write, put --out before it.")
    overrides = [word for word in arguments if Path(word) not in paths]

    from framework.tools.exporting import choose_checkpoints, export_checkpoints

    checkpoints = choose_checkpoints(paths, average)
    with libraries_aside():
        made = export_checkpoints(
            checkpoints, overrides, out, precision=precision, shard_bytes=shard_bytes, merge=merge
        )
    say(made)


def _bytes(text: str) -> int:
    match = re.fullmatch(r"(\d+\.?\d*) ?([KMG])(I?)B", text.upper())
    if not match or not float(match[1]):
        raise UserError(f"--shard-size is '{text}': write a size such as 500MB, 5GB or 2GiB")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** ("KMG".index(match[2]) + 1))
