"""`pretrain status`."""

import json
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from typing import Annotated

import typer

from framework.cli.arguments import AsJson, run_path
from framework.cli.output import say
from framework.system.errors import UserError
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
