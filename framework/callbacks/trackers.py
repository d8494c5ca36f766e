"""wandb and TensorBoard through Accelerate, as copies of `metrics.jsonl` that stay one history across resumes."""

import logging
import os
import queue
import sys
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any, Self

from accelerate import PartialState
from accelerate.tracking import TensorBoardTracker, WandBTracker
from accelerate.utils import patch_environment
from dotenv import dotenv_values

from framework.config.schema import Config, Wandb
from framework.system.errors import UserError, first_line
from framework.system.files import exists, fence, write_text
from framework.system.jsonl import Row, finite_values
from framework.system.redaction import is_secret, redact
from framework.system.retry import cause_of
from framework.system.run_folder import RunFolder
from framework.system.threads import in_background

log = logging.getLogger(__name__)

Samples = list[tuple[str, str]]

_CONNECT_SECONDS = 5
"""How long a start waits to hear of a mistake in wandb's settings."""
_SERVER_SECONDS = 15
"""How long wandb waits for its server, at the start and at the end."""
_CLOSE_SECONDS = 45
_LAST_STEP = "last-step"


class Trackers:
    """The trackers that the config asks for, on rank 0. On other ranks this does nothing."""

    def __init__(self, config: Config) -> None:
        self._config, self._resources = config, ExitStack()
        self._trackers: list[_Tracker] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type | None, *_: object) -> None:
        with self._resources:
            for tracker in self._trackers:
                tracker.close(failed=failure is not None)

    def connect(self, *, resuming: bool = False) -> None:
        """Open the trackers. Call this before the model is built, so that a new run's missing key is found early."""
        if self._config.log.tensorboard:
            self._trackers.append(_TensorBoard(self._config.log_dir))
        if (settings := self._config.log.wandb) is not None:
            self._resources.enter_context(patch_environment(**_variables_in(settings.env_file)))
            self._trackers.append(tracker := _Wandb(self._config, settings, resuming))
            if wait([tracker.refusal], _CONNECT_SECONDS).done and (refusal := tracker.refusal.result()):
                raise refusal

    def start(self, step: int, first_unlogged: int, model: Any) -> None:
        self.rewind(first_unlogged)
        for tracker in self._trackers:
            tracker.start(step, model)

    def rewind(self, first: int) -> None:
        for tracker in self._trackers:
            tracker.call(partial(tracker.rewind, first))

    def log(self, row: Row) -> None:
        for tracker in self._trackers:
            tracker.call(partial(tracker.log, row))

    def log_samples(self, step: int, samples: Samples) -> None:
        for tracker in self._trackers:
            tracker.call(partial(tracker.log_samples, step, samples))


class _Tracker:
    """One of Accelerate's trackers, in a thread of its own, so that it can neither end nor delay the job."""

    def __init__(self, name: str) -> None:
        PartialState()  # Accelerate's trackers log through it. A process without a process group has none yet.
        self._name, self._calls = name, queue.SimpleQueue[Callable[[], object] | None]()
        self._tracker: Any = None
        self._job_has_failed = False
        self.call = self._calls.put
        self._done = in_background(self._work)

    def start(self, step: int, model: Any) -> None:
        """Begin to track the training after `step`. Unlike the next four methods, this runs in the training thread."""

    def rewind(self, first: int) -> None:
        """Drop the steps from `first` on, if the tracker can."""

    def log(self, row: Row) -> None:
        self._tracker.log(finite_values(row), step=row["step"])

    def log_samples(self, step: int, samples: Samples) -> None:
        # Indented, since TensorBoard renders text as Markdown.
        texts = {f"samples/{n}": "    " + "".join(sample).replace("\n", "\n    ") for n, sample in enumerate(samples)}
        self._tracker.log(texts, step=step)

    def finish(self) -> None:
        if self._tracker:
            self._tracker.finish()

    def close(self, *, failed: bool) -> None:
        self._job_has_failed = failed
        self._calls.put(None)
        if wait([self._done], _CLOSE_SECONDS).not_done:
            log.warning("%s has not finished after %d s, and may lack the last rows", self._name, _CLOSE_SECONDS)

    def _work(self) -> None:
        """Make the calls in order. After one has failed, the tracker is only finished."""
        works = True
        for work in iter(self._calls.get, None):
            works = works and self._attempt(work)
        self._attempt(self.finish)

    def _attempt(self, work: Callable[[], object]) -> bool:
        try:
            fence()
            work()
        except Exception as error:  # noqa: BLE001 - Whatever it is, it is no reason to stop training.
            log.warning("%s has failed (%s), but metrics.jsonl still gets every row", self._name, cause_of(error))
            return False
        return True


class _TensorBoard(_Tracker):
    def __init__(self, folder: Path) -> None:
        super().__init__("TensorBoard")
        self._folder = folder

    def rewind(self, first: int) -> None:
        self.finish()
        tracker = TensorBoardTracker("tensorboard", self._folder, purge_step=first)
        tracker.start()
        self._tracker = tracker


class _Wandb(_Tracker):
    """One wandb run for all jobs. wandb cannot drop rows, so it is sent only the steps after those that it has."""

    def __init__(self, config: Config, settings: Wandb, resuming: bool) -> None:
        import wandb

        super().__init__("wandb")
        self._wandb, self._config, self._settings, self._resuming = wandb, config, settings, resuming
        self._folder = RunFolder(config.run.dir)
        self._last_sent = -1
        self.refusal: Future[UserError | None] = Future()
        """The mistake in a new run's settings, or None once wandb has connected or failed otherwise."""
        self.call(self._connect)

    def _connect(self) -> None:
        refusal, id_file = None, self._folder.wandb_id
        try:
            if not (run_id := id_file.read_text().strip("\0 \n") if exists(id_file) else ""):
                write_text(id_file, run_id := os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12])
            self._open(run_id, self._settings.mode or os.environ.get("WANDB_MODE"))
        except self._wandb.errors.Error as error:
            if isinstance(error, self._wandb.errors.UsageError) and not self._resuming:
                refusal = UserError(f"log.wandb: {first_line(error)} Set WANDB_API_KEY, or log.wandb.mode=offline.")
                return
            log.warning("wandb cannot connect (%s). It logs offline: upload that with `wandb sync`.", first_line(error))
            self._wandb.teardown()
            self._open(run_id, "offline")
        finally:
            self.refusal.set_result(refusal)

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
            settings=self._wandb.Settings(console="off", quiet=True, x_disable_meta=_argv_has_secret(), **limits),
        )
        tracker.start()
        self._tracker = tracker

    def start(self, step: int, model: Any) -> None:
        self.call(partial(self._catch_up, step))
        if self._settings.watch and self._tracker:
            self._tracker.run.watch(model, log="gradients", log_freq=self._settings.watch)
        elif self._settings.watch:
            log.warning("wandb has not connected yet, so this job logs no histograms of the gradients")

    def _catch_up(self, step: int) -> None:
        """Send the rows up to `step` that neither the server nor an earlier job's offline folder has."""
        self._last_sent = max([self._tracker.run.step - 1, *self._last_offline_steps(step)])
        for row in takewhile(lambda row: row["step"] <= step, self._folder.metrics.after(self._last_sent)):
            self.log(row)

    def _last_offline_steps(self, step: int) -> Iterator[int]:
        """The last step in each earlier offline folder, which a job notes there as it ends.

        A killed job's folder lacks some unknown rows, and `wandb sync` would renumber any that are sent twice. So it is
        set aside, and its rows are sent again. If it has been uploaded already, it counts as complete up to `step`.
        """
        own = Path(self._tracker.run.dir).parent
        files = own.parent.glob(f"offline-run-*/run-{self._tracker.run.id}.wandb")
        for folder in {file.parent for file in files} - {own}:
            if not exists(note := folder / _LAST_STEP) and any(folder.glob("*.synced")):
                write_text(note, str(step))
            if exists(note):
                yield int(note.read_text())
            else:
                log.info("Sending the rows in %s to wandb again, since its job was killed", folder.name)
                os.renames(folder, own.parent / "superseded" / folder.name)

    def log(self, row: Row) -> None:
        if (step := row["step"]) > self._last_sent:
            self._tracker.log(finite_values(row), step=step, commit=True)
            self._last_sent = step

    def log_samples(self, step: int, samples: Samples) -> None:
        if step > self._last_sent:
            rows = [[step, *sample] for sample in samples]
            self._tracker.log_table("samples", ["step", "prompt", "text"], rows, step=step)

    def finish(self) -> None:
        if run := self._tracker and self._tracker.run:
            note, is_offline = Path(run.dir).with_name(_LAST_STEP), run.offline
            if self._settings.watch:
                run.unwatch()
            run.finish(exit_code=int(self._job_has_failed))
            if is_offline:
                write_text(note, str(self._last_sent))
        self._wandb.teardown()  # It would keep this run's settings for the next.


def _variables_in(env_file: Path | None) -> dict[str, str | None]:
    """The `WANDB_` variables of `log.wandb.env_file` that the environment lacks."""
    if env_file and not exists(env_file):
        raise UserError(f"log.wandb.env_file: {env_file} does not exist")
    variables = dotenv_values(env_file) if env_file else {}
    return {name: value for name, value in variables.items() if name.startswith("WANDB_") and name not in os.environ}


def _argv_has_secret() -> bool:
    """Whether the command line, which wandb stores among a run's metadata, holds a credential."""
    for word in sys.argv:
        key, _, value = word.partition("=")
        if redact(word) != word or is_secret(key.rpartition(".")[2], value):
            return True
    return False
