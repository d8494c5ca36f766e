"""Weights & Biases and TensorBoard, as copies of `metrics.jsonl` that stay one history across resumes.

Each works in a thread of its own, so that one that fails or hangs neither ends nor delays the job.
"""

import logging
import os
import queue
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import ExitStack
from functools import partial
from typing import Any, Self

from accelerate.utils import patch_environment
from dotenv import dotenv_values

from framework.config import Config
from framework.errors import UserError
from framework.storage.files import exists, fence
from framework.storage.jsonl import Row
from framework.storage.retry import cause_of, retry
from framework.threads import in_background
from framework.trackers.tensorboard import TensorBoardLog
from framework.trackers.wandb import WandbLog

log = logging.getLogger(__name__)

Tracker = TensorBoardLog | WandbLog
"""Each has `rewind`, `log`, `log_samples` and `close`."""
_CONNECT_SECONDS = 5
"""How long a start waits to hear of a mistake in wandb's settings."""
_CLOSE_SECONDS = 45


class _Worker:
    """It makes a tracker's calls in order. After one has failed, only the last is still made."""

    def __init__(self, name: str) -> None:
        self._name, self._calls = name, queue.SimpleQueue[Callable[[], object] | None]()
        self._last: Callable[[], object] = lambda: None
        self.call = self._calls.put
        self._done = in_background(self._work)

    def close(self, last: Callable[[], object]) -> None:
        self._last = last
        self._calls.put(None)
        if wait([self._done], _CLOSE_SECONDS).not_done:
            log.warning("%s has not finished after %d s, and may lack the last rows", self._name, _CLOSE_SECONDS)

    def _work(self) -> None:
        works = True
        for work in iter(self._calls.get, None):
            works = works and self._attempt(work)
        self._attempt(self._last)

    def _attempt(self, work: Callable[[], object]) -> bool:
        try:
            retry(fence, "check the lease")
            work()
        except Exception as error:  # noqa: BLE001 - Whatever it is, it is no reason to stop training.
            log.warning("%s has failed (%s), but metrics.jsonl still gets every row", self._name, cause_of(error))
            return False
        return True


class Trackers:
    """The trackers that the config asks for, on rank 0. On other ranks this does nothing."""

    def __init__(self, config: Config) -> None:
        self._config, self._environment = config, ExitStack()
        self._trackers: list[tuple[Tracker, _Worker]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type | None, *_: object) -> None:
        with self._environment:
            for tracker, worker in self._trackers:
                worker.close(partial(tracker.close, failed=failure is not None))

    def connect(self, *, resuming: bool = False) -> None:
        """Call this before the model is built, so that a new run's missing key is found early."""
        if self._config.log.tensorboard:
            self._trackers.append((TensorBoardLog(self._config), _Worker("TensorBoard")))
        if (settings := self._config.log.wandb) is None:
            return
        if settings.env_file:
            if not exists(settings.env_file):
                raise UserError(f"log.wandb.env_file: {settings.env_file} does not exist")
            variables = retry(lambda: dotenv_values(settings.env_file), f"read {settings.env_file}").items()
            missing = {name: value for name, value in variables if name.startswith("WANDB_") and name not in os.environ}
            self._environment.enter_context(patch_environment(**missing))
        tracker, worker = WandbLog(self._config, settings, resuming), _Worker("wandb")
        self._trackers.append((tracker, worker))
        worker.call(tracker.connect)
        if wait([tracker.connected], _CONNECT_SECONDS).done:
            tracker.connected.result()

    def start(self, step: int, first_unlogged: int, model: Any) -> None:
        self.rewind(first_unlogged)
        for tracker, worker in self._trackers:
            if isinstance(tracker, WandbLog):
                worker.call(partial(tracker.catch_up, step))
                tracker.watch(model)

    def rewind(self, first: int) -> None:
        self._each(lambda tracker: tracker.rewind(first))

    def log(self, row: Row) -> None:
        self._each(lambda tracker: tracker.log(row))

    def log_samples(self, step: int, samples: list[tuple[str, str]]) -> None:
        self._each(lambda tracker: tracker.log_samples(step, samples))

    def _each(self, call: Callable[[Tracker], object]) -> None:
        for tracker, worker in self._trackers:
            worker.call(partial(call, tracker))
