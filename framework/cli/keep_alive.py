"""The hidden command with which a Slurm job keeps itself going. Stored job scripts call it."""

import shlex
import sys

import typer

from framework.cli.arguments import ConfigArguments, config_from
from framework.folder import RunFolder


def keep_alive(arguments: ConfigArguments = None, launcher: str = "srun", nproc: int = 1, retries: int = 0) -> None:
    """Start `pretrain run` on each node of this Slurm job, and requeue the job while the run should go on."""
    from framework.checkpoint.manifest import checkpoints_in, step_of
    from framework.cluster import keeper

    folder = RunFolder(config_from(arguments).run.dir)
    command = [*shlex.split(launcher), sys.executable, "-m", "framework", "run", *(arguments or []), f"--nproc={nproc}"]

    def saved_step() -> int:
        return max((step_of(path) or 0 for path in checkpoints_in(folder.checkpoints)), default=0)

    raise typer.Exit(keeper.keep_alive(command, folder, retries, saved_step))
