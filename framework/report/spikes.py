"""Finding the steps at which a run's loss jumped, to be replayed."""

import math
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from framework.report.history import History

_WINDOW = 7
"""A row is compared with the median of this many rows before it."""
_SIGMAS = 5
_MOST = 5


class Spike(NamedTuple):
    step: int
    loss: float
    usual: float | None
    """The loss of the rows before it. It is None for a step that was rolled back or was not finite."""


def spikes_of(run: History) -> list[Spike]:
    """The worst few, in the order of their steps."""
    undone = [Spike(event["spike"], event.get("loss", math.nan), None) for event in run.events["rollback"]]
    diverged = [
        Spike(event["step"], math.nan, None)
        for event in run.events["skip"]
        if event["reason"].startswith("the loss is")
    ]
    return sorted({spike.step: spike for spike in [*diverged[:1], *undone[-_MOST:], *_jumps(run)]}.values())


def _jumps(run: History) -> list[Spike]:
    """A row that covers several steps stands for the worst of them."""
    if not (rows := run.series.get("train/loss")):
        return []
    steps, losses = rows.steps.copy(), rows.values.copy()
    if worst := run.series.get("train/max_loss"):
        at = np.searchsorted(rows.steps, worst.steps)
        steps[at], losses[at] = run.series["train/max_loss_step"].values, worst.values
    steps, losses = steps[np.isfinite(losses)], losses[np.isfinite(losses)]
    if len(losses) < 4:
        return []
    # The first rows have fewer before them, and are compared with the row before.
    usual = np.concatenate([losses[:1], losses[:-1]])
    if len(losses) > _WINDOW:
        usual[_WINDOW:] = np.median(sliding_window_view(losses[:-1], _WINDOW), axis=1)
    changes = np.diff(losses)
    noise = 1.48 * np.median(abs(changes - np.median(changes))) / math.sqrt(2)
    rises = np.minimum(losses - usual, np.append(0, changes))  # The rows of a slow recovery are no spikes of their own.
    found = [at for at in np.argsort(-rises)[:_MOST] if rises[at] > _SIGMAS * noise]
    return [Spike(int(steps[at]), float(losses[at]), float(usual[at])) for at in found]
