"""A run's metrics, events and config, read from its folder. Nothing is written, so the run may still be training."""

import json
import math
import re
from array import array
from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Self

import numpy as np
import yaml
from numpy.typing import NDArray

from framework.cluster.status import RunStatus, status_of
from framework.config.loading import read_mapping
from framework.system.jsonl import Row
from framework.system.redaction import without_secrets
from framework.system.remote import Location
from framework.system.run_folder import RunFolder

_NOT_PLOTTED = re.compile(
    r"step|checkpoint/.*|perf/(?!tokens_per_second$).*|train/(tokens|words|skipped_steps|epoch_loss)"
    r"|(train|eval)/(.*/)?(epoch|(epoch_)?perplexity)|eval/.+/bits_per_byte|tasks/.*_stderr.*"
)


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
    status_json: Row
    status: RunStatus
    config_text: str
    config: dict[str, Any]
    """Each setting under its dotted key."""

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
        if (stored := without_secrets(tree)) != tree:  # Release 1 stored secrets in config.yaml.
            text = yaml.safe_dump(json.loads(json.dumps(stored)), sort_keys=False, allow_unicode=True)
        config = _flat(stored)
        status_json = folder.read_status()
        if isinstance(path, Path):
            return cls(name, path, series, latest, events, status_json, status_of(folder), text, config)
        status = RunStatus(status_json.get("state"), status_json.get("reason") or "when it was last mirrored")
        return cls(name, Path(config["run.dir"]), series, latest, events, status_json, status, text, config)


def _flat(node: Any, prefix: str = "") -> dict[str, Any]:
    if isinstance(node, list) and any(isinstance(item, dict) for item in node):
        node = dict(enumerate(node))
    if not (isinstance(node, dict) and node):
        return {prefix[:-1]: node}
    return {key: value for name, item in node.items() for key, value in _flat(item, f"{prefix}{name}.").items()}
