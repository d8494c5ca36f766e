"""Weights & Biases and TensorBoard, as copies of `metrics.jsonl` that stay one history across resumes.

Each works in a thread of its own, so that one that fails or hangs neither ends nor delays the job.
"""

import logging
import os
import queue
import struct
import sys
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any, Self

from accelerate.tracking import TensorBoardTracker, WandBTracker
from accelerate.utils import patch_environment
from dotenv import dotenv_values

from framework.config.schema import Config, Wandb
from framework.system.errors import UserError, first_line
from framework.system.files import exists, fence, read_bytes, write_text
from framework.system.jsonl import Row, finite_values
from framework.system.redaction import is_secret, redact
from framework.system.retry import cause_of, retry
from framework.system.run_folder import RunFolder
from framework.system.threads import in_background

log = logging.getLogger(__name__)


class TensorBoardLog:
    def __init__(self, config: Config) -> None:
        self._folder = config.log_dir
        self._tracker: Any = None

    def rewind(self, first: int) -> None:
        """Make it drop the steps from `first` on."""
        self.close()
        self._tracker = TensorBoardTracker("tensorboard", self._folder, purge_step=first)
        self._tracker.start()

    def log(self, row: Row) -> None:
        self._tracker.log(finite_values(row), step=row["step"])

    def log_samples(self, step: int, samples: list[tuple[str, str]]) -> None:
        # Indented, since TensorBoard renders text as Markdown.
        texts = {f"samples/{n}": "    " + "".join(sample).replace("\n", "\n    ") for n, sample in enumerate(samples)}
        self._tracker.log(texts, step=step)

    def close(self, *, failed: bool = False) -> None:
        tracker, self._tracker = self._tracker, None
        if writer := getattr(tracker, "writer", None):
            writer.close()


_BLOCK_BYTES = 32768


def last_offline_step(file: Path) -> int:
    """The last logged step, or -1. The file may be large, so a growing part of its end is read."""
    blocks, count = file.stat().st_size // _BLOCK_BYTES + 1, 1
    while True:
        records = offline_records(file, max(0, blocks - count))
        step = max((record.history.step.num for record in records if record.HasField("history")), default=-1)
        if step >= 0 or count >= blocks:
            return step
        count *= 4


def offline_records(file: Path, first_block: int = 0) -> Iterator[Any]:
    """The complete records of an offline run. Its file is a LevelDB log after a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    header = struct.Struct("<IHB")
    full, first, last = 1, 2, 4
    with file.open("rb") as log_file:
        log_file.seek(first_block * _BLOCK_BYTES)
        at, parts = 0 if first_block else 7, None
        while block := log_file.read(_BLOCK_BYTES):
            while at + header.size <= len(block):
                _, length, kind = header.unpack_from(block, at)
                at += header.size + length
                if at > len(block):
                    return
                parts = b"" if kind in (full, first) else parts
                if parts is not None:  # Otherwise the record began before the first block.
                    parts += block[at - length : at]
                    if kind in (full, last):
                        yield Record.FromString(parts)
            at = 0


_SERVER_SECONDS = 15
"""How long wandb waits for its server, at the start and at the end."""


class WandbLog:
    def __init__(self, config: Config, settings: Wandb, resuming: bool) -> None:
        import wandb

        self._wandb, self._config, self._settings, self._resuming = wandb, config, settings, resuming
        self._folder = RunFolder(config.run.dir)
        self._tracker: Any = None
        self._last_sent = -1
        """The last step that wandb was sent. It keeps the rows of steps that are taken again."""
        self.connected: Future[None] = Future()
        """Its result raises any mistake in the settings."""

    def connect(self) -> None:
        try:
            self._connect()
        finally:
            if not self.connected.done():
                self.connected.set_result(None)

    def _connect(self) -> None:
        id_file = self._folder.wandb_id
        if not (run_id := read_bytes(id_file).decode().strip("\0 \n") if exists(id_file) else ""):
            write_text(id_file, run_id := os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12])
        earlier = self._config.log_dir.glob(f"wandb/offline-run-*-{run_id}/*.wandb")
        self._last_sent = max(map(last_offline_step, earlier), default=-1)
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
            resume="allow",  # Also offline, where `wandb sync` would otherwise replace the earlier jobs' rows.
            dir=self._config.log_dir,
            config=self._config.model_dump(mode="json"),
            allow_val_change=True,
            settings=self._wandb.Settings(console="off", quiet=True, x_disable_meta=self._argv_is_secret, **limits),
        )
        tracker.start()
        self._tracker, self._last_sent = tracker, max(self._last_sent, tracker.run.step - 1)

    @property
    def _argv_is_secret(self) -> bool:
        """wandb stores the command line among a run's metadata."""
        return any(
            redact(word) != word or is_secret(word.partition("=")[0].rpartition(".")[2], word.partition("=")[2])
            for word in sys.argv
        )

    def catch_up(self, step: int) -> None:
        """Send the rows up to `step` that a killed job had not yet sent."""
        for row in takewhile(lambda row: row["step"] <= step, self._folder.metrics.after(self._last_sent)):
            self.log(row)

    def watch(self, model: Any) -> None:
        """Call this in the training thread, since it puts hooks on the model."""
        if self._settings.watch and self._tracker:
            self._tracker.run.watch(model, log="gradients", log_freq=self._settings.watch)
        elif self._settings.watch:
            log.warning("wandb has not connected yet, so this job logs no histograms of the gradients")

    def rewind(self, first: int) -> None:
        """wandb cannot drop the steps that it has been sent."""

    def log(self, row: Row) -> None:
        if (step := row["step"]) > self._last_sent:
            self._tracker.log(finite_values(row), step=step, commit=True)
            self._last_sent = step

    def log_samples(self, step: int, samples: list[tuple[str, str]]) -> None:
        if step > self._last_sent:
            rows = [[step, *sample] for sample in samples]
            self._tracker.log_table("samples", ["step", "prompt", "text"], rows, step=step)

    def close(self, *, failed: bool) -> None:
        if self._tracker:
            if self._settings.watch:
                self._tracker.run.unwatch()
            self._tracker.run.finish(exit_code=int(failed))
        self._wandb.teardown()  # It would keep this run's settings for the next.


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
