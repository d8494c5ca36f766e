"""Weights & Biases and TensorBoard, as copies of `metrics.jsonl` that stay one history across resumes.

Each works in a thread of its own, so that one that fails or hangs neither ends nor holds the job.
"""

import logging
import os
import queue
import sys
import uuid
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import ExitStack
from itertools import takewhile
from typing import Any, Self

from accelerate.tracking import TensorBoardTracker, WandBTracker
from accelerate.utils import patch_environment
from dotenv import dotenv_values

from framework.callbacks.base import Callback, Run
from framework.callbacks.wandb_files import last_offline_step
from framework.config import Config
from framework.config.schema import Wandb
from framework.errors import UserError, first_line
from framework.files import exists, fence, read_bytes, write_text
from framework.folder import RunFolder
from framework.journal import Row
from framework.redaction import is_secret, redact
from framework.retry import cause_of, retry
from framework.threads import in_background

log = logging.getLogger(__name__)

_CONNECT_SECONDS = 5
"""How long a start waits to hear of a mistake in wandb's settings."""
_SERVER_SECONDS = 15
"""How long wandb waits for its server, at the start and at the end."""
_CLOSE_SECONDS = 45


class _Worker:
    """Makes a tracker's calls in order. After one has failed, only the last is still made."""

    def __init__(self, name: str) -> None:
        self._name, self._calls = name, queue.SimpleQueue[Callable[[], object] | None]()
        self._last: Callable[[], object] = lambda: None
        self._done = in_background(self._work)

    def call(self, work: Callable[[], object]) -> None:
        self._calls.put(work)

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
            log.warning(
                "%s has failed (%s). Training goes on, and metrics.jsonl has every row.", self._name, cause_of(error)
            )
            return False
        return True


class Trackers(Callback):
    """Those that the config asks for, on rank 0. On other ranks this does nothing."""

    def __init__(self, config: Config) -> None:
        self._config, self._environment = config, ExitStack()
        self._trackers: list[tuple[_Wandb | _TensorBoard, _Worker]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type | None, *_: object) -> None:
        with self._environment:
            for tracker, worker in self._trackers:
                worker.close(lambda tracker=tracker: tracker.close(failed=failure is not None))  # type: ignore[misc]

    def connect(self, *, resuming: bool = False) -> None:
        """Before the model is built, so that a new run's missing key is found early."""
        if self._config.log.tensorboard:
            self._trackers.append((_TensorBoard(self._config), _Worker("TensorBoard")))
        if (settings := self._config.log.wandb) is None:
            return
        if settings.env_file:
            if not exists(settings.env_file):
                raise UserError(f"log.wandb.env_file: {settings.env_file} does not exist")
            variables = retry(lambda: dotenv_values(settings.env_file), f"read {settings.env_file}").items()
            missing = {name: value for name, value in variables if name.startswith("WANDB_") and name not in os.environ}
            self._environment.enter_context(patch_environment(**missing))
        tracker, worker = _Wandb(self._config, settings, resuming), _Worker("wandb")
        self._trackers.append((tracker, worker))
        worker.call(tracker.connect)
        if wait([tracker.connected], _CONNECT_SECONDS).done:
            tracker.connected.result()

    def on_start(self, run: Run) -> None:
        step, first = run.step, _first_new_step(run)
        self._each(lambda tracker: tracker.start(step, first))
        for tracker, _ in self._trackers:
            if isinstance(tracker, _Wandb):
                tracker.watch(run.model)

    def rewind(self, run: Run) -> None:
        first = _first_new_step(run)
        self._each(lambda tracker: tracker.rewind(first))

    def log(self, row: Row) -> None:
        self._each(lambda tracker: tracker.log(row))

    def log_samples(self, step: int, samples: list[tuple[str, str]]) -> None:
        self._each(lambda tracker: tracker.log_samples(step, samples))

    def _each(self, call: Callable[[Any], object]) -> None:
        for tracker, worker in self._trackers:
            worker.call(lambda tracker=tracker: call(tracker))  # type: ignore[misc]


class _Wandb:
    def __init__(self, config: Config, settings: Wandb, resuming: bool) -> None:
        import wandb

        self._wandb, self._config, self._settings, self._resuming = wandb, config, settings, resuming
        self._folder = RunFolder(config.run.dir)
        self._tracker: Any = None
        self._has = -1
        """The last step that wandb was sent. It keeps the rows of steps that are taken again."""
        self.connected: Future[None] = Future()
        """Raises a mistake in the settings."""

    def connect(self) -> None:
        try:
            self._connect()
        finally:
            if not self.connected.done():
                self.connected.set_result(None)

    def _connect(self) -> None:
        id_file = self._folder.path / "wandb-id"
        if not (run_id := read_bytes(id_file).decode().strip("\0 \n") if exists(id_file) else ""):
            write_text(id_file, run_id := os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12])
        earlier = self._config.log_dir.glob(f"wandb/offline-run-*-{run_id}/*.wandb")
        self._has = max(map(last_offline_step, earlier), default=-1)
        mode = self._settings.mode or os.environ.get("WANDB_MODE")
        try:
            self._open(run_id, mode)
        except self._wandb.errors.Error as error:
            if isinstance(error, self._wandb.errors.UsageError) and not self._resuming:
                advice = "Set WANDB_API_KEY, or log.wandb.mode=offline."
                self.connected.set_exception(UserError(f"log.wandb: {first_line(error)} {advice}"))
                return
            log.warning("wandb cannot connect (%s). It logs offline: upload that with `wandb sync`.", first_line(error))
            self._wandb.teardown()
            self._open(run_id, "offline")

    def _open(self, run_id: str, mode: str | None) -> None:
        limits = {"init_timeout": _SERVER_SECONDS, "finish_timeout": _SERVER_SECONDS}
        tracker = WandBTracker(
            self._settings.project,
            **self._settings.model_dump(include={"entity", "group", "job_type", "name", "tags"}),
            mode=mode,
            id=run_id,
            resume=None if mode in ("offline", "dryrun") else "allow",
            dir=self._config.log_dir,
            config=self._config.model_dump(mode="json"),
            allow_val_change=True,
            settings=self._wandb.Settings(console="off", quiet=True, x_disable_meta=self._has_secrets, **limits),
        )
        tracker.start()
        self._tracker, self._has = tracker, max(self._has, tracker.run.step - 1)

    @property
    def _has_secrets(self) -> bool:
        """wandb stores the command line among a run's metadata."""
        return any(
            redact(word) != word or is_secret(word.partition("=")[0].rpartition(".")[2], word.partition("=")[2])
            for word in sys.argv
        )

    def start(self, step: int, first: int) -> None:
        for row in takewhile(lambda row: row["step"] <= step, self._folder.metrics.after(self._has)):
            self.log(row)  # What a killed job had not yet sent.

    def watch(self, model: Any) -> None:
        """In the training thread, since it puts hooks on the model."""
        if self._settings.watch and self._tracker:
            self._tracker.run.watch(model, log="gradients", log_freq=self._settings.watch)
        elif self._settings.watch:
            log.warning("wandb has not connected yet, so this job logs no histograms of the gradients")

    def rewind(self, first: int) -> None:
        """wandb cannot forget."""

    def log(self, row: Row) -> None:
        if row["step"] > self._has:
            self._tracker.log(_values(row), step=row["step"], commit=True)
            self._has = row["step"]

    def log_samples(self, step: int, samples: list[tuple[str, str]]) -> None:
        if step > self._has:
            rows = [[step, *sample] for sample in samples]
            self._tracker.log_table("samples", ["step", "prompt", "text"], rows, step=step)

    def close(self, *, failed: bool) -> None:
        if self._tracker:
            if self._settings.watch:
                self._tracker.run.unwatch()
            self._tracker.run.finish(exit_code=int(failed))
        self._wandb.teardown()  # It would keep this run's settings for the next.


class _TensorBoard:
    def __init__(self, config: Config) -> None:
        self._folder = config.log_dir
        self._tracker: Any = None

    def start(self, step: int, first: int) -> None:
        self.rewind(first)

    def rewind(self, first: int) -> None:
        """Make it drop the steps from `first` on."""
        self.close()
        self._tracker = TensorBoardTracker("tensorboard", self._folder, purge_step=first)
        self._tracker.start()

    def log(self, row: Row) -> None:
        self._tracker.log(_values(row), step=row["step"])

    def log_samples(self, step: int, samples: list[tuple[str, str]]) -> None:
        # Indented, since TensorBoard renders text as Markdown.
        texts = {f"samples/{n}": "    " + "".join(sample).replace("\n", "\n    ") for n, sample in enumerate(samples)}
        self._tracker.log(texts, step=step)

    def close(self, *, failed: bool = False) -> None:
        tracker, self._tracker = self._tracker, None
        if writer := getattr(tracker, "writer", None):
            writer.close()


def _first_new_step(run: Run) -> int:
    return run.step + 1 if run.checkpoint else 0


def _values(row: Row) -> Row:
    return {name: value for name, value in row.items() if name != "step" and value is not None}
