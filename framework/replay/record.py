"""What a run's folder says of one step: the config that trained it, the checkpoints before it, and what was logged."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any, Self

from framework.checkpoint.manifest import Checkpoint, checkpoints_in, name_of, step_of
from framework.checkpoint.resume_point import ResumePoint, find_resume_point, newest_intact
from framework.config.loading import parse_config, read_mapping
from framework.errors import UserError
from framework.storage.jsonl import Row
from framework.storage.run_folder import RunFolder

log = logging.getLogger(__name__)

_UNLOGGED_STEPS = 10


@dataclass(frozen=True)
class StepRecord:
    folder: RunFolder
    step: int
    config: dict[str, Any]
    """That of the first checkpoint from the step on, or else the latest job's."""
    resume_point: ResumePoint
    """That checkpoint, or else the newest. It knows the mixtures and the stages that led to the step."""
    earlier: list[Path]
    """The run's own checkpoints before the step, oldest first."""
    rows: list[Row]
    """The rows of metrics after the oldest of those, up to the first that covers the step."""
    skips: list[tuple[int, int]]
    """The skipped ranges, except any that holds the step."""
    spike_loss: float | None
    """The step's loss, if a rollback has removed its row."""
    ranks: int | None
    """How many the job had that took the step."""

    @classmethod
    def read(cls, path: Path, step: int) -> Self:
        folder = RunFolder.existing(path)
        paths = checkpoints_in(folder.checkpoints)
        earlier = [path for path in paths if (step_of(path) or 0) < step]
        if later := paths[len(earlier) :]:
            point = ResumePoint(checkpoint := newest_intact(later[::-1], Checkpoint.open)[0], is_own=True)
            tree = checkpoint.manifest["config"]
        else:
            tree = read_mapping(folder.config)
            point = find_resume_point(parse_config(tree | {"run": tree["run"] | {"dir": str(path)}}))
        events = [event for event in folder.events if event["event"] in ("start", "resume", "rollback")]
        rollbacks = [event for event in events if event["event"] == "rollback"]
        _check_step(folder, step, point, rollbacks)
        skips = [*point.state.skips, *parse_config(tree).train.skip_steps, *(each["skips"] for each in rollbacks)]
        own = [first for first, last in skips if first <= step <= last]
        rows = folder.metrics.after((step_of(earlier[0]) or 0) if earlier else 0)
        if own:  # The rows from there on are of a run that did not take these steps.
            log.info("The run has skipped step %d. The replay takes it, and the skipped steps that lead to it.", step)
            rows = takewhile(lambda row: row["step"] < min(own), rows)
        return cls(
            folder,
            step,
            tree,
            point,
            earlier,
            _through(rows, step),
            sorted({(first, last) for first, last in skips if not first <= step <= last}),
            next((each.get("loss") for each in reversed(rollbacks) if each["spike"] == step), None),
            next((each["ranks"] for each in reversed(events) if "ranks" in each and each["step"] < step), None),
        )

    def parent(self) -> Checkpoint | None:
        """The checkpoint that the run began with. A parent's folder may since have gained newer ones."""
        run = parse_config(self.config).run
        if run.init_from is None or not self.resume_point.is_own:
            return self.resume_point.checkpoint if run.init_from else None
        is_run = not run.init_weights_only and RunFolder(run.init_from).checkpoints.is_dir()
        path = RunFolder(run.init_from).checkpoints / name_of(self.resume_point.state.branch[0]) if is_run else None
        try:
            return Checkpoint.find(path or run.init_from)
        except UserError as error:
            raise UserError(
                f"The run has no checkpoint before step {self.step:,}, and its parent's is gone: {error}"
            ) from None


def _through(rows: Iterable[Row], step: int) -> list[Row]:
    kept: list[Row] = []
    for row in rows:
        kept.append({key: row[key] for key in ("step", "train/loss", "train/grad_norm") if key in row})
        if row["step"] >= step:
            break
    return kept


def _check_step(folder: RunFolder, step: int, point: ResumePoint, rollbacks: list[Row]) -> None:
    """A job that has failed or was killed may have taken some steps after its last row."""
    status, (_, last) = folder.read_status(), folder.metrics.last(lambda row: True)
    reached = max(
        last.get("step", 0), status.get("step", 0), point.state.progress.step, *(each["spike"] for each in rollbacks)
    )
    _, before = folder.metrics.last(lambda row: row["step"] < last.get("step", 0))
    unlogged = (
        0 if status.get("state") in ("stopped", "finished") else max(_UNLOGGED_STEPS, reached - before.get("step", 0))
    )
    if step > min(reached + unlogged, status.get("total_steps", step)):
        raise UserError(f"--step is {step:,}, but the run has reached only step {reached:,}")
    if step <= (branch := point.state.progress.step if point.is_branch else point.state.branch[0]):
        raise UserError(f"--step is {step:,}, but the run left its parent at step {branch:,}. Replay the parent.")
