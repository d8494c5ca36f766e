"""Weights & Biases and TensorBoard, as copies of `metrics.jsonl` that stay one history across resumes."""

import logging
import os
import uuid
from contextlib import ExitStack
from typing import Any, Self

from accelerate.tracking import TensorBoardTracker, WandBTracker
from accelerate.utils import patch_environment
from dotenv import dotenv_values

from framework.callbacks.base import Callback, Run
from framework.callbacks.wandb_files import offline_steps
from framework.config import Config
from framework.errors import UserError, first_line
from framework.files import write_text
from framework.folder import Row, RunFolder

log = logging.getLogger(__name__)


class Trackers(Callback):
    """Those that the config asks for, on rank 0. On other ranks this does nothing."""

    def __init__(self, config: Config) -> None:
        self._config, self._folder = config, RunFolder(config.run.dir)
        self._open = ExitStack()
        self._wandb: Any = None
        self._wandb_has = -1
        """The last step that wandb was sent. It keeps the rows of steps that are taken again."""
        self._tensorboard: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type | None, *_: object) -> None:
        with self._open:
            if self._wandb:
                self._wandb.run.finish(exit_code=int(failure is not None))
            if self._tensorboard:
                self._tensorboard.writer.close()

    def connect(self) -> None:
        """Before the model is built, so that a missing key is found early."""
        if (settings := self._config.log.wandb) is None:
            return
        import wandb

        if settings.env_file:
            if not settings.env_file.is_file():
                raise UserError(f"log.wandb.env_file: {settings.env_file} does not exist")
            variables = dotenv_values(settings.env_file).items()
            missing = {name: value for name, value in variables if name.startswith("WANDB_") and name not in os.environ}
            self._open.enter_context(patch_environment(**missing))
        self._open.callback(wandb.teardown)  # It would keep this run's settings for the next.
        id_file = self._folder.path / "wandb-id"
        if not id_file.exists():
            write_text(id_file, os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12])
        run_id = id_file.read_text().strip()
        offline = (settings.mode or os.environ.get("WANDB_MODE")) in ("offline", "dryrun")
        earlier = self._config.log_dir.glob(f"wandb/offline-run-*-{run_id}/*.wandb")
        sent = max((step for file in earlier for step in offline_steps(file)), default=-1)
        tracker = _started(
            WandBTracker,
            settings.project,
            **settings.model_dump(include={"entity", "group", "job_type", "name", "tags", "mode"}),
            id=run_id,
            resume=None if offline else "allow",
            dir=self._config.log_dir,
            config=self._config.model_dump(mode="json"),
            allow_val_change=True,
            settings=wandb.Settings(console="off", quiet=True),
        )
        self._wandb, self._wandb_has = tracker, max(sent, tracker.run.step - 1)

    def on_start(self, run: Run) -> None:
        if self._wandb and self._config.log.wandb:
            for row in self._folder.metrics:  # What a killed job had not yet sent.
                self._log_to_wandb(row)
            if every := self._config.log.wandb.watch:
                self._wandb.run.watch(run.model, log="gradients", log_freq=every)
                self._open.callback(self._wandb.run.unwatch)
        self.rewind(run)

    def rewind(self, run: Run) -> None:
        """Make TensorBoard drop the steps after this one."""
        if self._config.log.tensorboard and run.world.is_first:
            if self._tensorboard:
                self._tensorboard.writer.close()
            first = run.step + 1 if run.checkpoint else 0
            self._tensorboard = _started(TensorBoardTracker, "tensorboard", self._config.log_dir, purge_step=first)

    def log(self, row: Row) -> None:
        if self._wandb:
            self._log_to_wandb(row)
        if self._tensorboard:
            self._tensorboard.log(_values(row), step=row["step"])

    def _log_to_wandb(self, row: Row) -> None:
        if row["step"] > self._wandb_has:
            self._wandb.log(_values(row), step=row["step"], commit=True)
            self._wandb_has = row["step"]

    def log_samples(self, step: int, samples: list[tuple[str, str]]) -> None:
        if self._wandb and step > self._wandb_has:
            self._wandb.log_table(
                "samples", ["step", "prompt", "text"], [[step, *sample] for sample in samples], step=step
            )
        if self._tensorboard:  # Indented, since TensorBoard renders text as Markdown.
            texts = {
                f"samples/{n}": "    " + "".join(sample).replace("\n", "\n    ") for n, sample in enumerate(samples)
            }
            self._tensorboard.log(texts, step=step)


def _values(row: Row) -> Row:
    return {name: value for name, value in row.items() if name != "step" and value is not None}


def _started(kind: Any, *arguments: Any, **settings: Any) -> Any:
    from wandb.errors import Error

    tracker = kind(*arguments, **settings)
    try:
        tracker.start()
    except Error as error:
        raise UserError(f"log.wandb: {first_line(error)} Set WANDB_API_KEY, or log.wandb.mode=offline.") from None
    return tracker
