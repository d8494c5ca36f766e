"""The commands that examine a run: status, verify, report and replay."""

import json
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from typing import Annotated

import typer

from framework.cli.arguments import (
    AsJson,
    LocalRank,
    Nproc,
    Overrides,
    Step,
    library_output_to_stderr,
    output_path,
    refuse_bare_words,
    run_path,
    say,
    spawn_ranks,
)
from framework.system.errors import UserError
from framework.system.files import cache_dir
from framework.system.remote import locate
from framework.system.run_folder import RunFolder

RunDir = Annotated[Path, typer.Argument(metavar="RUN_DIR", parser=run_path, help="A run's folder.")]


def status(path: RunDir, as_json: AsJson = False) -> None:
    """Show a run's state and progress."""
    from framework.checkpoint.manifest import checkpoints_in
    from framework.cluster.status import status_of

    folder = RunFolder(path)
    if not path.is_dir() or not (current := status_of(folder)).state:
        raise UserError(f"{path} is not a run's folder: no job has started in it, or been submitted for it")
    stored = folder.status()
    keys = ("step", "total_steps", "loss", "seconds_left", "hosts")
    result = asdict(current) | {key: getattr(stored, key) for key in keys}
    _, row = folder.metrics.last(lambda row: "train/loss" in row)
    if row and (row["step"] >= (result["step"] or 0) or result["loss"] is None):  # status.json lags by some seconds.
        result |= {"step": max(row["step"], result["step"] or 0), "loss": row["train/loss"]}
    result["checkpoint"] = next(map(str, reversed(checkpoints_in(folder.checkpoints))), None)
    if as_json:
        print(json.dumps(result))
        return
    left = result["seconds_left"] if current.state != "finished" else None
    lines = {
        "State": f"{current.state}: {current.reason}" if current.reason else current.state,
        "Job": current.job,
        "Hosts": result["hosts"] and ", ".join(result["hosts"]),
        "Step": result["total_steps"] and f"{result['step']:,} of {result['total_steps']:,}",
        "Loss": None if result["loss"] is None else f"{result['loss']:.4f}",
        "Time left": None if left is None else f"{timedelta(seconds=round(left))} of training",
        "Checkpoint": result["checkpoint"] or ("none on this disk" if folder.mirror_id.exists() else "none yet"),
    }
    for name, text in lines.items():
        if text:
            say(f"{name:<12}{text}")


Verified = Annotated[
    str, typer.Argument(metavar="RUN_DIR", help="A run's folder or mirror, or one checkpoint or export.")
]


def verify(path: Verified) -> None:
    """Check a run's checkpoints, exports and tokens. Nothing is changed."""
    from framework.run.verify import verify_run

    verify_run(locate(path), say)


Runs = Annotated[list[str], typer.Argument(metavar="RUN_DIR...", help="Folders or mirrors. Several runs are overlaid.")]
Out = Annotated[
    Path | None,
    typer.Option(metavar="FILE", parser=output_path, help="By default report.html in the first run's folder."),
]


def report(runs: Runs, out: Out = None) -> None:
    """Write an HTML report on one or more runs. They may still be training."""
    from framework.report.page import write_report

    say(write_report([locate(run) for run in runs], out))


LiveRunDir = Annotated[
    Path, typer.Argument(metavar="RUN_DIR", parser=run_path, help="A run, which may still be training.")
]


def replay(
    run: LiveRunDir,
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
        ["replay", str(run), *(overrides or []), f"--step={step}", *(["--json"] if as_json else [])], nproc, cache_dir()
    )

    with library_output_to_stderr():
        from framework.replay import recompute, render

        result = recompute.replay(run, step, overrides or [])
    if result and as_json:
        print(render.as_json_text(result))
    elif result:
        say(render.as_text(result))
