"""`pretrain replay`."""

from pathlib import Path
from typing import Annotated

import typer

from framework.cli.arguments import AsJson, Overrides, Step, refuse_bare_words, run_path
from framework.cli.output import library_output_to_stderr, say
from framework.cli.ranks import LocalRank, Nproc, spawn_ranks
from framework.system.files import cache_dir
from framework.system.run_folder import RunFolder

RunDir = Annotated[Path, typer.Argument(metavar="RUN_DIR", parser=run_path, help="A run, which may still be training.")]


def replay(
    run: RunDir,
    overrides: Overrides = None,
    *,
    step: Step,
    nproc: Nproc = None,
    as_json: AsJson = False,
    local_rank: LocalRank = None,
) -> None:
    """Recompute a step, and rank its layers and documents. It is compared with the log."""
    del local_rank
    refuse_bare_words(overrides, "Name one run, and the step with --step.")
    RunFolder.existing(run)
    spawn_ranks(
        ["replay", str(run), *(overrides or []), f"--step={step}", *(["--json"] if as_json else [])],
        nproc,
        cache_dir(),
    )

    with library_output_to_stderr():
        from framework.replay import recompute, render

        result = recompute.replay(run, step, overrides or [])
    if result and as_json:
        print(render.as_json_text(result))
    elif result:
        say(render.as_text(result))
