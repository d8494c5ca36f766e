"""A job's checkpoints: restoring one, saving when one is due, and what becomes of the older ones."""

import json
import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

from framework.callbacks.base import Run
from framework.checkpoint.manifest import Checkpoint, Identity, LaterStage, Manifest, checkpoints_in, name_of, step_of
from framework.checkpoint.state import State
from framework.checkpoint.writer import CheckpointWriter, SavedCheckpoint
from framework.config import dump_config
from framework.data.loader import BatchLoader
from framework.data.schedule import BatchSchedule
from framework.engine import Engine
from framework.export.description import SOURCE, describe_model, describe_source, is_described
from framework.plan import Plan
from framework.run.compatibility import grown_tables
from framework.run.mirroring import Mirroring
from framework.run.resume_point import newest_intact, quarantine, record_hub_commits
from framework.run.retention import Retention, keep_earlier_final, protect_by, rollback_target
from framework.run.user_state import UserState
from framework.system import hub
from framework.system.errors import DivergenceError, Failure, UserError
from framework.system.files import exists, write_text
from framework.system.remote import Location
from framework.system.run_folder import StopCause
from framework.system.threads import in_background
from framework.training.job import Job
from framework.training.milestones import exports_due, saves_on_the_way
from framework.training.planner import Planner
from framework.training.restoring import begin_branch, load_checkpoint, rewind, saved_shards, take_changes

log = logging.getLogger(__name__)


class Saver:
    """Every rank calls `restore`, then `is_due` and `after_step` at each step, then `finish`, and at last `close`."""

    def __init__(
        self,
        job: Job,
        planner: Planner,
        identity: Identity,
        loader: BatchLoader,
        engine: Engine,
        run: Run,
        user_state: UserState,
        mirroring: Mirroring | None,
    ) -> None:
        self._job, self._world, self._planner, self._identity = job, job.world, planner, identity
        self._loader, self._engine, self._run = loader, engine, run
        self._user_state, self._mirroring = user_state, mirroring
        background = run.config.checkpoint.background
        self._writer = CheckpointWriter(job.world, job.folder.checkpoints, job.lease_id, background)
        self._retention = Retention(run.config, planner.builder.meta_model, planner.export_dtype)
        self._exports: list[str] = []
        self._writing: Future[SavedCheckpoint] | None = None
        self._rotating: Future[None] | None = None
        self._stall = self._waited = 0.0
        self._is_provisional = False
        """Whether the loaded checkpoint is of an unfinished step."""

    def restore(self) -> None:
        """Bring the job to its first step: after the run's newest checkpoint, or its parent's, or else step 1."""
        run, point, loaded = self._run, self._planner.point, self._planner.point.checkpoint
        if loaded and point.is_own:
            if loaded.config.callbacks == run.config.callbacks:
                self._user_state.refuse_dropping(loaded)
            loaded = self._load_newest_of(point.own)
            log.info("Resuming from step %d, in %s", run.step, run.checkpoint)
        elif loaded:
            grown = grown_tables(loaded, self._planner.builder.meta_model)
            load_checkpoint(loaded, run, self._engine, self._user_state, weights_only=point.weights_only, grown=grown)
            begin_branch(run)
            log.info("Starting from %s%s", "the weights of " if point.weights_only else "", loaded.path)
        changes = take_changes(run, loaded, self._loader) if loaded and not point.weights_only else []
        run.state.skips += [span for span in dict.fromkeys(run.config.train.skip_steps) if span not in run.state.skips]
        rewind(run, self._loader)
        facts: dict[str, Any] = {"changes": changes} if changes else {}
        facts |= {"parent_step": loaded.step} if loaded and not point.is_own else {}
        run.record(
            "resume" if point.is_own else "start", ranks=run.world_size, layout=str(self._engine.config), **facts
        )
        self._world.run_on_rank0(self._describe_run)
        if run.config.checkpoint.background and saves_on_the_way(run.config, run.total_steps):
            self._writer.reserve(saved_shards(self._engine, run.config))
        if run.config.stability.rollback and run.checkpoint is None:  # A rollback needs a checkpoint to return to.
            run.request_save()
        if self._world.is_rank0 and not self._is_provisional:  # This finishes a killed job's exports.
            self._queue_rotation()

    def check_user_state(self) -> None:
        """A state that cannot be saved must show at the start, and not cost the steps up to the first save."""
        self._user_state.collect()

    def is_due(self) -> bool:
        """Whether the config asks for a save at this step, which is then requested. Every rank gets the same answer."""
        run, config = self._run, self._run.config.checkpoint
        self._exports = exports_due(run, self._loader.schedule.timeline)
        is_due = bool(self._exports) or run.at_end or run.crossed(config.every) or run.step in config.keep_steps
        if is_due or self._is_provisional:
            run.request_save()
        return is_due or self._is_provisional

    @property
    def is_writing(self) -> bool:
        """Whether this rank is still writing. The others may be a moment ahead or behind."""
        return self._writing is not None and not self._writing.done()

    def after_step(
        self, *, save: bool, any_writing: bool, write_row: Callable[[], None], on_save: Callable[[], None]
    ) -> None:
        """Take in a save that has ended, write the step's row, and start a save if the ranks agreed to `save`."""
        if not (save or (self._writing and not any_writing)):
            write_row()
            return
        with self._job.watchdog.timing("Saving"):
            self._finish_save(on_save)
            if not save or self._has_saved_this_step:
                write_row()
                return
            self._save(write_row)
            if not self._run.config.checkpoint.background:
                self._finish_save(on_save)

    def save_unfinished(self) -> None:
        """Save a step whose hooks are not all through. The next job goes on with those, and then saves it again."""
        self._wait_for_save()
        self._exports = []
        if not self._has_saved_this_step:
            self._save(lambda: None)
        self._wait_for_save()
        self._world.run_on_rank0(lambda: protect_by(self._run.config, [Path(name_of(self._run.step))]))

    def roll_back(self, on_save: Callable[[], None]) -> None:
        """Undo the steps that led to a spike at this one, and skip their batches."""
        self._settle(on_save)
        run = self._run
        rule, abandoned, last = run.config.stability.rollback, run.state, run.step
        assert rule is not None
        loss = run.metrics["train/loss"]
        spike = f"The loss spiked to {loss:.4f} at step {last}"
        if abandoned.rollbacks >= rule.limit:
            raise DivergenceError(
                f"{spike}, after {rule.limit} rollbacks. Lower optimizer.lr, or raise stability.rollback.limit."
            )
        self._load_before(last - rule.skip_before)
        first = max(last - rule.skip_before, run.step + 1)
        run.state.skips, run.state.rollbacks = [*abandoned.skips, (first, last)], abandoned.rollbacks + 1
        run.state.changed_at, run.state.window_start = abandoned.changed_at, abandoned.window_start
        rewind(run, self._loader)
        log.warning("%s. Going back to step %d, and skipping steps %d to %d.", spike, run.step, first, last)
        run.record("rollback", spike=last, loss=loss, skips=[first, last])

    def finish(self, on_save: Callable[[], None]) -> None:
        """Export a finished run, wait for the mirror, and record how the job has ended."""
        self._settle(on_save)
        run, folder = self._run, self._job.folder
        cause, reason = run.stopped or (None, None)
        if run.stopped:
            run.record("stop", reason=reason)
            log.info("Stopped after step %d, because %s. The next start resumes from here.", run.step, reason)
        else:
            assert run.checkpoint is not None
            self._retention.export_final(run.checkpoint, self._world, self._job.lease_id)
            log.info("Finished at step %d. The model is in %s", run.step, folder.final)
        ending: dict[str, Any] = {
            "state": "stopped" if run.stopped else "finished",
            "cause": cause,
            "reason": reason,
            "step": run.step,
        }
        if run.stopped and run.state.since_row.targets:  # The step has no row of its own.
            ending["loss"] = run.state.since_row.report("")["loss"]

        def record_ending() -> None:
            run.world.run_on_rank0(lambda: folder.update_status(**ending))

        if cause in (StopCause.STOP_FILE, StopCause.CALLBACK):  # A requeued job would train on.
            record_ending()
        self._finish_mirroring()  # A job that fails or is killed during this must be requeued.
        record_ending()
        with suppress(Failure):  # Only the status has yet to go up.
            self._finish_mirroring()

    def close(self) -> None:
        """A job that fails still lets the save in flight finish."""
        futures: list[Any] = [self._writing, self._rotating]
        wait(filter(None, futures))
        self._writer.wait_for_room()

    def _load_before(self, before: int) -> None:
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
        for stage in self._run.plan.stages[self._loader.schedule.timeline.stage_of(self._run.step + 1) :]:
            if stage.refusal:
                raise UserError(f"A spike asks for a rollback to step {self._run.step}, where {stage.refusal}")
        self._world.run_on_rank0(lambda: self._retention.delete_after(self._run.step))

    def _load_newest_of(self, paths: Sequence[Location]) -> Checkpoint:
        """A manifest may be intact, and its tensors not."""

        def load(path: Location) -> Checkpoint:
            checkpoint = self._world.run_on_rank0(lambda: Checkpoint.open(path))
            load_checkpoint(checkpoint, self._run, self._engine, self._user_state)
            return checkpoint

        loaded, corrupt = newest_intact(paths, load)
        self._run.checkpoint, self._is_provisional = loaded.path, self._run.state.unfinished is not None
        places = self._world.run_on_rank0(lambda: [quarantine(path) for path in corrupt])
        for error, place in zip(corrupt.values(), places, strict=True):
            log.warning("%s. It is set aside as %s.", error, place)
        return loaded

    def _describe_run(self) -> None:
        """Write the files that are read together with checkpoints: the config, the hub's commits and `model/`."""
        run, folder, point, builder = self._run, self._job.folder, self._planner.point, self._planner.builder
        folder.update_status(step=run.step, total_steps=run.total_steps, loss=None)
        keep_earlier_final(folder)
        record_hub_commits(folder)
        if parent := point.parent_record(run.config):
            write_text(folder.parent, json.dumps(parent) + "\n")
        write_text(folder.config, dump_config(run.config))
        if not (point.is_own and is_described(folder.model)):
            describe_model(folder.model, builder.meta_model, run.tokenizer)
        if not exists(folder.model / SOURCE) and (source := builder.source_tensors()):
            describe_source(folder.model, source)

    def _save(self, write_row: Callable[[], None]) -> None:
        """Training waits only for the copy of the tensors. The step's row has that stall, and is on disk first."""
        run, start = self._run, time.perf_counter()
        user_state, users = self._user_state.collect()
        self._writer.snapshot(run.step, [*saved_shards(self._engine, run.config), *users])
        self._stall, self._waited = time.perf_counter() - start + self._waited, 0.0
        run.log({"checkpoint/stall_seconds": self._stall})
        write_row()
        if self._world.is_rank0:
            run.folder.metrics.sync()
        run.state.data = self._loader.state()
        manifest = replace(
            manifest_of(self._planner, run.plan, self._loader.schedule, self._identity, run.state),
            exports=self._exports,
            exported_through=self._retention.exported_through,
            user_state=user_state,
        )
        self._writing, self._is_provisional = self._writer.commit(manifest), False

    def _wait_for_save(self) -> bool:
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

    def _finish_save(self, on_save: Callable[[], None]) -> None:
        if self._wait_for_save():
            on_save()
            self._world.run_on_rank0(self._queue_rotation)

    def _settle(self, on_save: Callable[[], None]) -> None:
        """Wait for the save and the exports in flight."""
        self._finish_save(on_save)
        self._world.run_on_rank0(lambda: self._rotating and self._rotating.result())

    def _finish_mirroring(self) -> None:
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
        """Export the milestones that are due, delete old checkpoints and tell the mirror, in a thread of rank 0."""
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


def manifest_of(planner: Planner, plan: Plan, schedule: BatchSchedule, identity: Identity, state: State) -> Manifest:
    """What a manifest says of its run, without the index of its tensors."""
    step, stage = state.progress.step, None
    if index := schedule.timeline.stage_of(step):
        stage = LaterStage(index, schedule.at(step).data.seq_len, planner.builder.stages.config_changes(index))
    return Manifest(step, planner.config.model_dump(mode="json"), plan, deepcopy(state), identity, stage, hub.pins())
