"""The hidden command that supervises a Slurm job. Stored job scripts call it, so its name and flags must stay."""

import shlex
import sys

import typer

from framework.cli.arguments import ConfigArguments, config_from
from framework.system.run_folder import RunFolder


def keep_alive(arguments: ConfigArguments = None, launcher: str = "srun", nproc: int = 1, retries: int = 0) -> None:
    """Start `pretrain run` on each node of this Slurm job, and requeue the job if the run should resume."""
    from framework.checkpoint.manifest import checkpoints_in, step_of
    from framework.cluster import requeue

    folder = RunFolder(config_from(arguments).run.dir)
    command = [*shlex.split(launcher), sys.executable, "-m", "framework", "run", *(arguments or []), f"--nproc={nproc}"]

    def saved_step() -> int:
        return max((step_of(path) for path in checkpoints_in(folder.checkpoints)), default=0)

    raise typer.Exit(requeue.keep_alive(command, folder, retries, saved_step))
