"""A job's checkpoints: when one is due, saving it, loading one, and what happens to the older ones."""

import json
import logging
import time
from collections.abc import Sequence
from concurrent.futures import Future, wait
from dataclasses import replace
from pathlib import Path
from typing import Any

from framework.callbacks.base import Run
from framework.checkpoint.manifest import Checkpoint, checkpoints_in, name_of, step_of
from framework.checkpoint.writer import CheckpointWriter, SavedCheckpoint
from framework.config import dump_config
from framework.engine import Engine
from framework.export.deletion import protect_by
from framework.export.description import SOURCE, describe_model, describe_source, is_described
from framework.run.resume_point import newest_intact, quarantine, record_hub_commits
from framework.run.retention import Retention, keep_earlier_final, rollback_target
from framework.run.user_state import UserState
from framework.system.errors import UserError
from framework.system.files import exists, write_text
from framework.system.remote import Location
from framework.system.retry import retry
from framework.system.run_folder import StopCause
from framework.system.threads import in_background
from framework.training.data_plan import DataPlan
from framework.training.header import manifest_header
from framework.training.job import Job
from framework.training.loading import load_checkpoint, saved_shards
from framework.training.milestones import exports_due, saves_on_the_way
from framework.training.mirroring import Mirroring
from framework.training.spec import RunSpec

log = logging.getLogger(__name__)


class Checkpointer:
    """Every rank calls the same methods in the same order. A save is `snapshot`, `commit` and, later, `finish_save`."""

    def __init__(
        self,
        job: Job,
        spec: RunSpec,
        data: DataPlan,
        engine: Engine,
        run: Run,
        user_state: UserState,
        mirroring: Mirroring | None,
    ) -> None:
        self._mirroring = mirroring
        self._spec, self._loader, self._engine, self._run, self._world = spec, data.loader, engine, run, job.world
        self._identity, self._lease_id = spec.identity() | data.identity(), job.lease_id
        self._user_state, self._saved_user_state = user_state, dict[str, Any]()
        background = run.config.checkpoint.background
        self._writer = CheckpointWriter(job.world, job.folder.checkpoints, job.lease_id, background)
        self._retention = Retention(run.config, spec.builder.meta_model, spec.export_dtype)
        self._exports: list[str] = []
        self._writing: Future[SavedCheckpoint] | None = None
        self._rotating: Future[None] | None = None
        self._stall = self._waited = 0.0
        self._is_provisional = False
        """Whether the loaded checkpoint is of an unfinished step."""

    def close(self) -> None:
        """A job that fails still lets the save in flight finish."""
        futures: list[Any] = [self._writing, self._rotating]
        wait(filter(None, futures))
        self._writer.wait_for_room()

    def load(self, checkpoint: Checkpoint, *, weights_only: bool = False) -> Checkpoint:
        grown = self._spec.grown if checkpoint is self._spec.resume_point.checkpoint else set()
        load_checkpoint(checkpoint, self._run, self._engine, self._user_state, weights_only=weights_only, grown=grown)
        return checkpoint

    def resume(self) -> Checkpoint:
        """Load the run's newest checkpoint. The resume point's manifest was intact, but its tensors may not be."""
        point = self._spec.resume_point
        if point.checkpoint and point.checkpoint.config.callbacks == self._run.config.callbacks:
            self._user_state.refuse_dropping(point.checkpoint)
        return self._load_newest_of(point.own)

    def roll_back(self, before: int) -> None:
        """Load the newest checkpoint before a step, and delete the later ones once this job can take their steps."""
        history = self._run.state.history

        def candidates() -> list[Location]:
            paths: list[Any] = checkpoints_in(self._run.folder.checkpoints)
            has_target = any(
                history.changed_at <= step_of(path) < max(before, history.changed_at + 1) for path in paths
            )
            if self._mirroring and not has_target:  # The disk is new.
                paths = self._mirroring.mirror.candidates(paths, history)
            target = step_of(rollback_target(paths, before, history.changed_at)) if paths else 0
            return [path for path in paths if history.changed_at <= step_of(path) <= target]

        self._load_newest_of(self._world.run_on_rank0(candidates))
        for index in range(self._loader.schedule.timeline.stage_of(self._run.step + 1), self._spec.first_stage):
            try:
                self._spec.stage(index)
            except UserError as error:
                raise UserError(f"A spike asks for a rollback to step {self._run.step}, where {error}") from None
        self._world.run_on_rank0(lambda: self._retention.delete_after(self._run.step))

    def _load_newest_of(self, paths: Sequence[Location]) -> Checkpoint:
        def load(path: Location) -> Checkpoint:
            return self.load(self._world.run_on_rank0(lambda: Checkpoint.open(path)))

        loaded, corrupt = newest_intact(paths, load)
        self._run.checkpoint, self._is_provisional = loaded.path, self._run.state.unfinished is not None
        places = self._world.run_on_rank0(lambda: [quarantine(path) for path in corrupt])
        for error, place in zip(corrupt.values(), places, strict=True):
            log.warning("%s. It is set aside as %s.", error, place)
        return loaded

    def describe_run(self) -> None:
        """Write the files that are read together with checkpoints: the config, the hub's commits and `model/`."""
        run, spec, folder = self._run, self._spec, self._run.folder

        def write() -> None:
            folder.update_status(step=run.step, total_steps=run.total_steps, loss=None)
            retry(lambda: keep_earlier_final(folder), f"move {folder.final}")
            record_hub_commits(folder)
            if parent := spec.resume_point.parent_record(run.config):
                write_text(folder.parent, json.dumps(parent) + "\n")
            write_text(folder.config, dump_config(spec.config))
            if not (spec.resume_point.is_own and is_described(folder.model)):
                describe_model(folder.model, spec.builder.meta_model, spec.tokenizer)
            if not exists(folder.model / SOURCE) and (source := spec.builder.source_tensors()):
                describe_source(folder.model, source)

        self._world.run_on_rank0(write)

    def start(self) -> None:
        """Prepare for the first save, ask for one that a rollback can return to, and finish a killed job's exports."""
        config = self._run.config
        if config.checkpoint.background and saves_on_the_way(config, self._run.total_steps):
            self._writer.reserve(saved_shards(self._engine, config))
        if config.stability.rollback and self._run.checkpoint is None:
            self._run.request_save()
        if self._world.is_rank0 and not self._is_provisional:
            self._queue_rotation()

    def check_user_state(self) -> None:
        """A state that cannot be saved must show at the start, and not cost the steps up to the first save."""
        self._user_state.collect()

    def request_save_if_due(self) -> bool:
        """Every rank gets the same answer."""
        run, config = self._run, self._run.config.checkpoint
        self._exports = exports_due(run, self._loader.schedule.timeline)
        is_due = bool(self._exports) or run.at_end or run.crossed(config.every) or run.step in config.keep_steps
        if is_due or self._is_provisional:
            run.request_save()
        return is_due or self._is_provisional

    def save_unfinished(self) -> None:
        """Save a step whose hooks are not all through. The next job goes on with those, and then saves it again."""
        self.finish_save()
        self._exports = []
        self.snapshot()
        self.commit()
        self.finish_save()
        self._world.run_on_rank0(lambda: protect_by(self._run.config, [Path(name_of(self._run.step))]))

    @property
    def is_writing(self) -> bool:
        """This is true of this rank. The others may be a moment ahead or behind."""
        return self._writing is not None and not self._writing.done()

    def snapshot(self) -> None:
        """Copy the tensors. This is the only part of a background save for which training waits."""
        if self._has_saved_this_step:
            return
        start = time.perf_counter()
        self._saved_user_state, users = self._user_state.collect()
        self._writer.snapshot(self._run.step, [*saved_shards(self._engine, self._run.config), *users])
        self._stall, self._waited = time.perf_counter() - start + self._waited, 0.0
        self._run.log({"checkpoint/stall_seconds": self._stall})

    def commit(self) -> None:
        """Start writing the snapshot, with the run's state as it is now."""
        if self._has_saved_this_step:
            return
        run = self._run
        run.state.data = self._loader.state()
        header = manifest_header(self._spec, self._loader.schedule, self._identity, run.state)
        header = replace(
            header,
            exports=self._exports,
            exported_through=self._retention.exported_through,
            user_state=self._saved_user_state,
        )
        if self._world.is_rank0:
            run.folder.metrics.sync()
        self._writing, self._is_provisional = self._writer.commit(header), False

    def finish_save(self) -> bool:
        """Wait for the save in flight, and say whether there was one. Its failure is raised on every rank."""
        run, writing, self._writing = self._run, self._writing, None
        if writing is None:
            return False
        start = time.perf_counter()
        saved = writing.result()
        self._waited = time.perf_counter() - start
        run.checkpoint = saved.path
        run.log({"checkpoint/write_seconds": saved.seconds, "checkpoint/bytes": saved.bytes})
        if self._mirroring and (uploaded := self._mirroring.updater.latest):
            run.log({"checkpoint/mirrored_step": uploaded.step, "checkpoint/upload_seconds": uploaded.seconds})
        seconds = {"stall_seconds": self._stall, "write_seconds": saved.seconds}
        run.record("checkpoint", step=saved.step, bytes=saved.bytes, **seconds)
        times = f"{saved.seconds:.2f} s, of which training waited {self._stall:.2f} s"
        log.info(f"Saved {saved.path}: {saved.bytes / 1e6:,.1f} MB in {times}")
        return True

    def rotate(self) -> None:
        """Export the milestones that are due, delete old checkpoints and tell the mirror, in a thread of rank 0."""
        self._world.run_on_rank0(self._queue_rotation)

    def finish_rotation(self) -> None:
        self._world.run_on_rank0(lambda: self._rotating and self._rotating.result())

    def export_final(self) -> None:
        assert self._run.checkpoint is not None
        self._retention.export_final(self._run.checkpoint, self._world, self._lease_id)

    def finish_mirroring(self) -> None:
        """Wait until the mirror is up to date, or else fail."""
        newest, stop = self._run.checkpoint, self._run.stopped
        in_a_hurry = stop is not None and stop.cause not in (StopCause.STEP, StopCause.CALLBACK)
        if self._mirroring and newest:
            self._mirroring.catch_up(newest, in_a_hurry=in_a_hurry)
            self._world.run_on_rank0(lambda: self._retention.export_and_rotate(self._run.state.changed_at))

    @property
    def _has_saved_this_step(self) -> bool:
        newest = self._run.checkpoint
        return newest is not None and step_of(newest) == self._run.step and not self._is_provisional

    def _queue_rotation(self) -> None:
        """Queue behind an export that is still running, without waiting for it."""
        earlier, newest, mirroring = self._rotating, self._run.checkpoint, self._mirroring
        changed_at = self._run.state.changed_at
        if earlier and earlier.done():
            earlier.result()

        def rotate() -> None:
            if earlier:
                earlier.result()
            self._retention.export_and_rotate(changed_at, lambda: mirroring.updater.in_use if mirroring else ())
            if mirroring and newest:
                mirroring.request(newest)

        self._rotating = in_background(rotate)
        if not self._retention.may_overlap_training:
            self._rotating.result()
