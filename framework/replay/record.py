"""What a run's folder says of one step: the config that trained it, the checkpoints before it, and what was logged."""

import logging
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any, Self

from framework.checkpoint.manifest import Checkpoint, checkpoints_in, name_of, step_of
from framework.config.loading import parse_config, read_mapping
from framework.config.schema import RunConfig
from framework.run.resume_point import ResumePoint, newest_intact
from framework.system.errors import UserError
from framework.system.files import exists
from framework.system.jsonl import Row
from framework.system.remote import locate
from framework.system.run_folder import RunFolder

log = logging.getLogger(__name__)

_UNLOGGED_STEPS = 10
Range = tuple[int, int]


@dataclass(frozen=True)
class StepRecord:
    folder: RunFolder
    step: int
    config: dict[str, Any]
    """The config of the first checkpoint from the step on, or else the latest job's."""
    resume_point: ResumePoint
    """That checkpoint, or else the newest. It knows the mixtures and the stages that led to the step."""
    earlier: list[Path]
    """The run's own checkpoints that lead to the step, oldest first."""
    parent: Checkpoint | None
    """If there are none, the checkpoint that the run began with."""
    rows: list[Row]
    """The rows of metrics after the oldest of those, up to the first that covers the step."""
    skips: list[Range]
    """The ranges that the run has skipped, except any that holds the step."""
    spike_loss: float | None
    """The step's loss, if a rollback has removed its row."""
    jobs: list[Row]
    """The events with which the run's jobs began, up to the one that had `config`."""

    @classmethod
    def read(cls, path: Path, step: int) -> Self:
        folder, events = RunFolder.existing(path), defaultdict[str, list[Row]](list)
        for event in folder.events:
            events["job" if event["event"] in ("start", "resume") else event["event"]].append(event)
        _check_step(folder, step, events)
        paths, skips = checkpoints_in(folder.checkpoints), _skipped_ranges(events)
        # From the start of a skipped range on, the checkpoints and the rows are of a run without those steps.
        untaken = min((first for first, last in skips if first <= step <= last), default=None)
        earlier = [path for path in paths if step_of(path) < (untaken or step)]
        if events["import"] and not earlier:
            raise UserError(
                f"The run was imported at step {events['import'][0]['step']:,}, and has no checkpoint before step "
                f"{step:,} to replay it from"
            )
        later = [path for path in paths if step_of(path) >= step]
        newest = newest_intact(later[::-1] or paths, Checkpoint.open)[0] if paths else None
        tree = newest.manifest.config if newest and later else read_mapping(folder.config)
        run = parse_config(tree).run
        parent = _parent(run, events["job"], step) if run.init_from and not earlier else None
        rows: Iterable[Row] = folder.metrics.after(step_of(earlier[0]) if earlier else 0)
        if untaken:
            log.info("The run has skipped step %d. The replay takes it, and the skipped steps that lead to it.", step)
            rows = takewhile(lambda row: row["step"] < untaken, rows)
        return cls(
            folder,
            step,
            tree,
            ResumePoint(newest, is_own=True) if newest else ResumePoint(parent, weights_only=run.init_weights_only),
            earlier,
            parent,
            _through(rows, step),
            [(first, last) for first, last in skips if not first <= step <= last],
            next((each.get("loss") for each in reversed(events["rollback"]) if each["spike"] == step), None),
            [job for job in events["job"] if not (newest and later) or job["step"] < newest.step],
        )

    @property
    def ranks(self) -> int | None:
        """How many the job had that took the step."""
        return next((job["ranks"] for job in reversed(self.jobs) if job["step"] < self.step), None)

    def changes_after(self, step: int) -> list[str]:
        """What resumes after that step have changed. A replay from there has these changes too early."""
        return [
            f"after step {job['step']:,}, {each}"
            for job in self.jobs
            if job["step"] > step
            for each in job.get("changes", ())
        ]


def _skipped_ranges(events: dict[str, list[Row]]) -> list[Range]:
    """The config may also name steps that had been taken already, so this goes by what happened."""
    ranges = {(first, last) for first, last in (event["skips"] for event in events["rollback"])}
    steps = {event["step"] for event in events["skip"] if "skipped range" in event["reason"]}
    steps = {step for step in steps if not any(first <= step <= last for first, last in ranges)}
    firsts, lasts = (sorted(step for step in steps if step + side not in steps) for side in (-1, 1))
    return sorted([*ranges, *zip(firsts, lasts, strict=True)])


def _parent(run: RunConfig, jobs: list[Row], step: int) -> Checkpoint:
    """A parent's folder may have gained checkpoints since. The first event may say which one the run began with."""
    assert run.init_from is not None
    start, folder = next((job for job in reversed(jobs) if job["event"] == "start"), {}), locate(run.init_from)
    name = name_of(start.get("parent_step") or start.get("step", 0))
    is_known = exists(folder / "checkpoints") and ("parent_step" in start or not run.init_weights_only)
    try:
        return Checkpoint.find(folder / "checkpoints" / name if is_known else folder)
    except UserError as error:
        raise UserError(f"The run has no checkpoint before step {step:,}, and its parent's is gone: {error}") from None


def _through(rows: Iterable[Row], step: int) -> list[Row]:
    kept: list[Row] = []
    for row in rows:
        kept.append({key: row[key] for key in ("step", "train/loss", "train/grad_norm") if key in row})
        if row["step"] >= step:
            break
    return kept


def _check_step(folder: RunFolder, step: int, events: dict[str, list[Row]]) -> None:
    """A job that has failed or was killed may have taken some steps after its last row."""
    status, (_, last) = folder.status(), folder.metrics.last(lambda row: True)
    _, before = folder.metrics.last(lambda row: row["step"] < last.get("step", 0))
    recorded = (event.get("spike") or event["step"] for kind in events.values() for event in kind)
    reached = max(last.get("step", 0), status.step or 0, *recorded)
    has_ended = status.state in ("stopped", "finished")
    unlogged = 0 if has_ended else max(_UNLOGGED_STEPS, last.get("step", 0) - before.get("step", 0))
    if step > min(reached + unlogged, status.total_steps or step):
        raise UserError(f"--step is {step:,}, but the run has reached only step {reached:,}")
    if step <= (branch := max((job["step"] for job in events["job"] if job["event"] == "start"), default=0)):
        raise UserError(f"--step is {step:,}, but the run left its parent at step {branch:,}. Replay the parent.")
