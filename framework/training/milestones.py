"""The milestone exports that are due at a step."""

import logging

from framework.callbacks.base import Run
from framework.checkpoint.manifest import name_of
from framework.config import Config
from framework.config.schema import CheckpointConfig
from framework.config.values import Span
from framework.progress import Timeline, times_reached

log = logging.getLogger(__name__)

_BABYLM_MILLIONS = (*range(1, 10), *range(10, 100, 10), *range(100, 1001, 100))
BABYLM = tuple(Span(millions * 10**6, "words") for millions in _BABYLM_MILLIONS)
_BABYLM_EPOCHS = Span(10, "epochs")
_WORD_TOLERANCE = 0.01
"""A corpus of "10M words" has a few less. Its last epoch still earns the milestone that it was made for."""


def milestones_of(config: CheckpointConfig) -> tuple[Span, ...]:
    return BABYLM if config.milestones == "babylm" else tuple(config.milestones or ())


def unreached_milestones(config: CheckpointConfig, timeline: Timeline, total: int) -> list[Span]:
    return [span for span in milestones_of(config) if timeline.steps(_least(span), "checkpoint.milestones") > total]


def log_unreached_milestones(config: CheckpointConfig, timeline: Timeline, total: int) -> None:
    """BabyLM's list is longer than most runs, and a branch may be shorter than the parent whose list it has."""
    spans, key, missed = milestones_of(config), "checkpoint.milestones", unreached_milestones(config, timeline, total)
    if config.milestones != "babylm":
        for span in missed:
            log.info("%s: the run ends before %s", key, span)
        return
    if reached := [export_name(span) for span in spans if span not in missed]:
        log.info("BabyLM milestones: %d, up to %s", len(reached), reached[-1])
    else:
        log.warning("%s: the run ends before the first, at 1M words", key)
    if timeline.rates[0].epochs and total > timeline.steps(_BABYLM_EPOCHS, key):
        log.warning(
            "train.duration is %.1f epochs, and BabyLM allows %s", timeline.planned(total).epochs, _BABYLM_EPOCHS
        )


def _least(span: Span) -> Span:
    """What a run's last step must reach to earn a milestone."""
    return Span(span.amount * (1 - _WORD_TOLERANCE), "words") if span.unit == "words" else span


def exports_due(run: Run, timeline: Timeline) -> list[str]:
    """The last step stands in for a milestone that the run was planned to reach, and misses for its skipped steps."""
    config, now = run.config.checkpoint, run.state.progress
    names = [name_of(run.step)] if run.crossed(config.export_every) else []
    for span in milestones_of(config):
        reached = times_reached(_least(span) if run.at_end else span, now, run.total_steps)
        reached = reached or (run.at_end and timeline.steps(_least(span), "checkpoint.milestones") <= run.total_steps)
        if reached and not times_reached(span, run.before, run.total_steps):
            names.append(export_name(span))
    return list(dict.fromkeys(names))


def export_name(span: Span) -> str:
    if span.unit == "steps":
        return name_of(int(span.amount))
    # BabyLM's evaluation scripts expect `chck_1000M`, not `chck_1B`.
    scales = {"M": 10**6, "K": 10**3} if span.unit == "words" else {"T": 10**12, "B": 10**9, "M": 10**6, "K": 10**3}
    letter = next((letter for letter, scale in scales.items() if span.amount % scale == 0), "")
    amount = f"{span.amount / scales.get(letter, 1):.12g}{letter}"
    return f"chck_{amount}" if span.unit == "words" else f"chck_{amount}_{span.unit}"


def saves_on_the_way(config: Config, steps: int | None) -> bool:
    """Whether the config has a run of that many steps save before its end."""
    saving = config.checkpoint
    if saving.milestones or saving.export_every or saving.keep_steps or config.stability.rollback:
        return True
    every = saving.every
    return every is not None and (every.unit != "steps" or steps is None or every.amount < steps)
