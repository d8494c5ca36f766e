"""The `scheduler` block of DeepSpeed's JSON. The run's `schedule` sets the learning rate, so a block may only agree."""

import math
from typing import Any

from framework.config import Config
from framework.config.values import Span
from framework.system.errors import UserError

_SCHEDULES = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
_ALWAYS = {"warmup_min_lr": 0, "warmup_min_ratio": 0, "warmup_type": "linear", "last_batch_iteration": -1}
"""These hold of every schedule of ours."""


def check_scheduler(name: str, block: Any, config: Config) -> str:
    """Refuse a block that contradicts the config. It returns a line for the log."""
    parameters = (block.get("params") or {}) if isinstance(block, dict) else None
    if not isinstance(parameters, dict):
        raise UserError(f"{name}: scheduler must be a block with a type and params")
    stated = {key: value for key, value in parameters.items() if value not in ("auto", _ALWAYS.get(key, "auto"))}
    schedule, kind = config.schedule, block.get("type")
    if not stated:
        return f"{name}: its scheduler states no numbers, and gives way to the run's schedule, {schedule.name}"
    if kind not in tuple(_SCHEDULES):
        raise UserError(f"{name} sets the scheduler {kind}, which `schedule` does not have. Remove the block.")
    total = _steps(config.train.duration, None)
    ours = {
        "warmup_max_lr": ("optimizer.lr", config.optimizer.lr),
        "warmup_num_steps": ("schedule.warmup", _steps(schedule.warmup, total)),
        "total_num_steps": ("train.duration", total),
        "cos_min_ratio": ("schedule.min_lr_ratio", schedule.min_lr_ratio),
    }
    for key, value in stated.items():
        if key not in ours:
            reason = "our warmup is linear, from 0 on" if key in _ALWAYS else "`schedule` has nothing like it"
            raise UserError(f"{name} sets scheduler.params.{key} to {value}, but {reason}. Remove it.")
        if value != ours[key][1]:
            raise UserError(
                f"{name} sets scheduler.params.{key} to {value}, but {' is '.join(map(str, ours[key]))}. "
                'Make them agree, or write "auto".'
            )
    floor = {"WarmupDecayLR": 0.0}.get(kind, schedule.min_lr_ratio)
    if (schedule.name, schedule.min_lr_ratio) != (_SCHEDULES[kind], floor):
        same = f"schedule.name={_SCHEDULES[kind]}" + (" schedule.min_lr_ratio=0" if kind == "WarmupDecayLR" else "")
        raise UserError(
            f"{name} sets the scheduler {kind}, but the run's schedule is {schedule.name}, down to "
            f"{schedule.min_lr_ratio:g} of the peak. Set {same}, or remove the block."
        )
    return f"{name}: its scheduler agrees with the run's schedule, which sets the learning rate and warms up linearly"


def _steps(span: Span, total: int | str | None) -> int | str:
    """Only the data can tell how many steps other units are."""
    if span.unit == "%" and isinstance(total, int):
        return math.ceil(round(span.amount * total / 100, 9))
    return int(span.amount) if span.unit == "steps" else str(span)
