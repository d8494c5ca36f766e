"""A run's metrics, events, config and loss spikes. Nothing is written in its folder, so it may still be training."""

import json
import math
import re
from array import array
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import yaml
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from framework.cluster.status import RunStatus, status_of
from framework.config.loading import read_mapping
from framework.system.errors import Failure
from framework.system.jsonl import Row
from framework.system.redaction import without_secrets
from framework.system.remote import Location
from framework.system.run_folder import RunFolder, Status

_NOT_PLOTTED = re.compile(
    r"step|checkpoint/.*|perf/(?!tokens_per_second$).*|train/(tokens|words|skipped_steps|epoch_loss)"
    r"|(train|eval)/(.*/)?(epoch|(epoch_)?perplexity)|eval/.+/bits_per_byte|tasks/.*_stderr.*"
)
_WINDOW = 7
"""A row is compared with the median of this many rows before it."""
_SIGMAS, _MOST = 5, 5
"""A spike rises by this many standard deviations of the noise, and this many spikes of each kind are listed."""


@dataclass(frozen=True)
class Series:
    steps: NDArray[np.float64]
    values: NDArray[np.float64]
    """NaN where the value was not finite."""

    def downsampled(self, points: int) -> tuple[NDArray[np.float64], ...]:
        """Steps, means, lows and highs of at most `points` buckets. A spike of one row still shows in the highs."""
        starts = np.arange(0, len(self.steps), math.ceil(len(self.steps) / points))
        finite = np.isfinite(self.values)
        counts = np.add.reduceat(finite.astype(float), starts)
        means = np.add.reduceat(np.where(finite, self.values, 0), starts) / np.where(counts, counts, np.nan)
        middles = np.add.reduceat(self.steps, starts) / np.diff(starts, append=len(self.steps))
        return middles, means, np.fmin.reduceat(self.values, starts), np.fmax.reduceat(self.values, starts)


@dataclass(frozen=True)
class History:
    name: str
    path: Path
    series: dict[str, Series]
    latest: Row
    """The newest value of each metric."""
    events: dict[str, list[Row]]
    status_json: Status
    status: RunStatus
    config_text: str
    config: dict[str, Any]
    """Each setting under its dotted key."""
    expert_loads: tuple[int, dict[str, list[int]]] | None
    """The newest checkpoint's step, and how many of its tokens each router sent to each expert."""

    @classmethod
    def read(cls, path: Location, name: str) -> Self:
        folder = RunFolder(path) if isinstance(path, Path) else RunFolder.copy_of(path, with_history=True)
        columns: dict[str, array[float]] = defaultdict(lambda: array("d"))
        latest: Row = {}
        is_left_out = cache(_NOT_PLOTTED.fullmatch)
        for row in folder.metrics:
            latest |= row
            for key, value in row.items():
                if not is_left_out(key) and isinstance(value, int | float | None):
                    columns[key].extend((row["step"], math.nan if value is None else value))
        series = {key: Series(*np.array(column).reshape(-1, 2).T) for key, column in columns.items()}
        events = defaultdict(list)
        for event in folder.events:
            events[event["event"]].append(event)
        text, tree = folder.config.read_text(encoding="utf-8"), read_mapping(folder.config)
        if (stored := without_secrets(tree)) != tree:  # A report is made to be passed on.
            text = yaml.safe_dump(json.loads(json.dumps(stored)), sort_keys=False, allow_unicode=True)
        config = _flat(stored)
        status_json, loads = folder.status(), _expert_loads(path) if "train/expert_imbalance" in latest else None
        if isinstance(path, Path):
            return cls(name, path, series, latest, events, status_json, status_of(folder), text, config, loads)
        status = RunStatus(status_json.state, status_json.reason or "when it was last mirrored")
        return cls(name, Path(config["run.dir"]), series, latest, events, status_json, status, text, config, loads)


def _expert_loads(run: Location) -> tuple[int, dict[str, list[int]]] | None:
    from framework.checkpoint.manifest import Checkpoint  # It imports torch, which other reports do without.

    with suppress(Failure):  # The run may have no checkpoint yet.
        checkpoint = Checkpoint.find(run)
        return checkpoint.step, checkpoint.manifest.state.expert_loads
    return None


def _flat(node: Any, prefix: str = "") -> dict[str, Any]:
    if isinstance(node, list) and any(isinstance(item, dict) for item in node):
        node = dict(enumerate(node))
    if not (isinstance(node, dict) and node):
        return {prefix[:-1]: node}
    return {key: value for name, item in node.items() for key, value in _flat(item, f"{prefix}{name}.").items()}


class Spike(NamedTuple):
    step: int
    loss: float
    usual: float | None
    """The loss of the rows before it. It is None for a step that was rolled back or was not finite."""


def spikes_of(run: History) -> list[Spike]:
    """The worst few spikes of the loss, in the order of their steps."""
    undone = [Spike(event["spike"], event.get("loss", math.nan), None) for event in run.events["rollback"]]
    diverged = [
        Spike(event["step"], math.nan, None)
        for event in run.events["skip"]
        if event["reason"].startswith("the loss is")
    ]
    return sorted({spike.step: spike for spike in [*diverged[:1], *undone[-_MOST:], *_jumps(run)]}.values())


def _jumps(run: History) -> list[Spike]:
    """The spikes in the logged loss. A row that covers several steps stands for the worst of them."""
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
