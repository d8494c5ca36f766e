"""Comparing the replayed steps with the rows that the run logged."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from framework.checkpoint.state import LossMeter
from framework.system.jsonl import Row

# How far layouts differ by rounding alone, as shares of the value.
_FP32_TOLERANCES = {"train/loss": 1e-4, "train/grad_norm": 1e-3}
_HALF_TOLERANCES = {"train/loss": 5e-3, "train/grad_norm": 1e-1}


@dataclass(frozen=True)
class Difference:
    step: int
    metric: str
    logged: float
    replayed: float


class Comparison:
    def __init__(self, rows: Sequence[Row], since_row: LossMeter, *, is_fp32: bool) -> None:
        """`since_row` has the losses that the checkpoint's next row was to include."""
        self._rows, self._since_row = {row["step"]: row for row in rows}, replace(since_row)
        self._tolerances = _FP32_TOLERANCES if is_fp32 else _HALF_TOLERANCES
        self.last_compared, self.is_exact = 0, True
        self.first_difference: Difference | None = None

    def add_step(self, step: int, metrics: Mapping[str, float], targets: float) -> None:
        """A row has the mean loss since the row before it."""
        if math.isfinite(loss := metrics.get("train/loss", math.nan)):
            self._since_row.add(loss, targets)
        if row := self._rows.get(step):
            replayed = {"train/grad_norm": metrics.get("train/grad_norm", math.nan), **self._since_row.report("train/")}
            for metric in filter(row.__contains__, self._tolerances):
                self.compare(step, metric, row[metric], replayed.get(metric, math.nan))
            self._since_row = LossMeter()

    def compare(self, step: int, metric: str, logged: float | None, replayed: float) -> None:
        """The log has None for a value that was not finite."""
        self.last_compared = step
        if logged is None and not math.isfinite(replayed):
            return
        logged = math.nan if logged is None else logged
        self.is_exact &= logged == replayed
        if not (self.first_difference or math.isclose(logged, replayed, rel_tol=self._tolerances[metric])):
            self.first_difference = Difference(step, metric, logged, replayed)
