"""The error of a refused resume: all of its causes, and the overrides with which the job would start."""

import json
import shlex
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from framework.config import Config
from framework.config.values import Change
from framework.run.resume_point import ResumePoint, stages_begun
from framework.system.errors import UserError
from framework.system.files import exists

_REMEDIES = (Change.STAGE, Change.BRANCH, Change.WEIGHTS, None)
"""The ways to make a change, from the one that keeps the most of the run, to a new run."""


class Cause(NamedTuple):
    text: str
    remedy: Change | None
    override: str | None = None
    """An override that removes this cause, and leaves the run in its folder."""


def refuse(point: ResumePoint, config: Config, causes: Sequence[Cause]) -> None:
    if causes:
        assert point.checkpoint is not None
        if point.is_own and point.checkpoint.is_imported:
            heading = f"{point.checkpoint.path} was imported with another config:"
            advice = "Run `pretrain import` again, with this one."
        else:
            heading = f"Cannot resume from {point.checkpoint.path}, because these changed:"
            advice = _advice(point, config, causes)
        raise UserError("\n  ".join([heading, *(each.text for each in causes)]) + "\n" + advice)


def _advice(point: ResumePoint, config: Config, causes: Sequence[Cause]) -> str:
    checkpoint, remedy = point.checkpoint, max((cause.remedy for cause in causes), key=_REMEDIES.index)
    assert checkpoint is not None
    if remedy != Change.STAGE and all(cause.override for cause in causes):
        overrides = list(dict.fromkeys(str(cause.override) for cause in causes))
        return f"To go on as the run has trained, add these overrides:\n  {shlex.join(overrides)}"
    suffix = next(f"-{number}" for number in count(2) if not exists(Path(f"{config.run.dir}-{number}")))
    folder = overrides_for_sibling(config, suffix) if point.is_own else []
    parent = [f"run.init_from={checkpoint.path}"] if point.is_own else []
    schedule = ["schedule={name: linear}"] if config.schedule.name == "cooldown" else []
    weights_only = ["run.init_weights_only=false"] if config.run.init_weights_only else []
    if remedy is None:
        orphan = ["run.init_from=null", *weights_only] if config.run.init_from else []
        return _offer("start a new run, which these weights do not fit", [*folder, *orphan, *schedule])
    if remedy == Change.WEIGHTS:
        return _offer("take only the weights", [*folder, *parent, "run.init_weights_only=true", *schedule])
    needs_stage = any(cause.remedy == Change.STAGE and not cause.override for cause in causes)
    overrides = _as_a_stage(point, config) if needs_stage else [cause.override for cause in causes if cause.override]
    total = point.plan.total_steps
    if checkpoint.step == total and config.train.duration == checkpoint.config.train.duration:
        overrides.append(f"train.duration={2 * checkpoint.step}")
    if remedy == Change.BRANCH:
        return _offer(f"branch at step {checkpoint.step}", [*folder, *parent, *weights_only, *overrides])
    advice = _offer(f"make the change a stage that follows step {checkpoint.step}", overrides)
    return advice + ("\nTo take only the weights instead, set run.init_weights_only=true." if point.is_branch else "")


def overrides_for_sibling(config: Config, suffix: str) -> list[str]:
    """The overrides that give another run of this config places of its own."""
    places = {"run.dir": config.run.dir, "checkpoint.mirror": config.checkpoint.mirror}
    return [f"{key}={place}{suffix}" for key, place in places.items() if place]


def _offer(purpose: str, overrides: list[str]) -> str:
    return f"Undo that. Or, to {purpose}, add these overrides:\n  {shlex.join(overrides)}"


def _as_a_stage(point: ResumePoint, config: Config) -> list[str]:
    """Keep the checkpoint's past, and take from the next step on what the config wants by then."""
    assert point.checkpoint is not None
    old, step = point.checkpoint.config, point.checkpoint.step
    past, passed = (stages_begun(each, point.past(config), step) for each in (old, config))
    was, wanted = old.by_stage()[past], config.by_stage()[passed]
    stage: dict[str, Any] = {}
    if wanted.train.global_batch_size != was.train.global_batch_size:
        stage["global_batch_size"] = wanted.train.global_batch_size
    if wanted.data.seq_len != was.data.seq_len:
        stage["seq_len"] = wanted.data.seq_len
    for new in config.train.stages[:passed]:
        if new.overrides and new not in old.train.stages[:past]:
            stage["overrides"] = stage.get("overrides", {}) | new.overrides
    before, after = (
        [each.model_dump(mode="json", exclude_defaults=True) for each in stages]
        for stages in (old.train.stages[:past], config.train.stages[passed:])
    )
    overrides = [f"train.stages={json.dumps([*before, *([{'start': step, **stage}] if stage else []), *after])}"]
    if old.train.global_batch_size != config.train.global_batch_size:
        overrides.append(f"train.global_batch_size={old.train.global_batch_size}")
    return overrides + ([f"data.seq_len={old.data.seq_len}"] if old.data.seq_len != config.data.seq_len else [])
