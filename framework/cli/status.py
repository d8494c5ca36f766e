"""`pretrain status`."""

import json
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from typing import Annotated

import typer

from framework.cli.output import say
from framework.errors import UserError
from framework.folder import RunFolder


def status(
    path: Annotated[Path, typer.Argument(metavar="RUN_DIR", help="A run's folder.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print the same as JSON.")] = False,
) -> None:
    """Tell what state a run is in, and how far it is."""
    from framework.checkpoint.manifest import checkpoints_in
    from framework.cluster.condition import condition_of

    folder = RunFolder(path)
    if not path.is_dir() or not (condition := condition_of(folder)).state:
        raise UserError(f"{path} is not a run's folder: no job has started in it, or been submitted for it")
    said = folder.read_status()
    facts = asdict(condition) | {key: said.get(key) for key in ("step", "total_steps", "loss", "seconds_left", "hosts")}
    if rows := [row for row in folder.metrics.latest() if "train/loss" in row]:  # The status lags by some seconds.
        facts |= {"step": max(rows[-1]["step"], facts["step"] or 0), "loss": rows[-1]["train/loss"]}
    facts["checkpoint"] = next(map(str, reversed(checkpoints_in(folder.checkpoints))), None)
    if as_json:
        print(json.dumps(facts))
        return
    left = facts["seconds_left"] if condition.state != "finished" else None
    lines = {
        "State": f"{condition.state}: {condition.reason}" if condition.reason else condition.state,
        "Job": condition.job,
        "Hosts": facts["hosts"] and ", ".join(facts["hosts"]),
        "Step": facts["total_steps"] and f"{facts['step']:,} of {facts['total_steps']:,}",
        "Loss": None if facts["loss"] is None else f"{facts['loss']:.4f}",
        "Time left": None if left is None else f"{timedelta(seconds=round(left))} of training",
        "Checkpoint": facts["checkpoint"] or "none yet",
    }
    for name, text in lines.items():
        if text:
            say(f"{name:<12}{text}")
