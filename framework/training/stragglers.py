"""Which rank holds the others up."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from framework.distributed.world import World


class Stragglers:
    """It adds up the seconds of each rank's own work. They ride on an all-reduce that every step makes anyway."""

    def __init__(self, world: World) -> None:
        self._world, self._own, self._seconds = world, 0.0, np.zeros(world.size)

    def add(self, seconds: float) -> None:
        self._own += seconds

    @contextmanager
    def counting(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.add(time.perf_counter() - start)

    def to_send(self) -> list[float]:
        """This rank's seconds since the last call, at its own place among zeros."""
        sent = [0.0] * self._world.size
        sent[self._world.rank], self._own = self._own, 0.0
        return sent

    def receive(self, sums: Sequence[float]) -> None:
        self._seconds += sums

    def report(self, steps: int) -> dict[str, float]:
        """The metrics of the steps since the last report."""
        seconds, self._seconds = self._seconds, np.zeros_like(self._seconds)
        if len(seconds) == 1:
            return {}
        lag = (seconds.max() - np.quantile(seconds, 0.5, method="lower")) / steps
        return {"perf/slowest_rank": int(seconds.argmax()), "perf/slowest_rank_lag_seconds": float(lag)}
