"""Weights & Biases, in which all jobs of a run add to one history."""

import logging
import os
import sys
import uuid
from concurrent.futures import Future
from itertools import takewhile
from typing import Any

from accelerate.tracking import WandBTracker

from framework.config.schema import Config, Wandb
from framework.errors import UserError, first_line
from framework.redaction import is_secret, redact
from framework.storage.files import exists, read_bytes, write_text
from framework.storage.jsonl import Row, finite_values
from framework.storage.run_folder import RunFolder
from framework.trackers.wandb_files import last_offline_step

log = logging.getLogger(__name__)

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
