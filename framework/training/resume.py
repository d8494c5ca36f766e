"""Going back to a checkpoint: at a resume, for a branch, and after a loss spike."""

import logging
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from framework.callbacks.base import Run
from framework.checkpoint.archive import Archive, rollback_target, set_aside
from framework.checkpoint.guards import deliberate_changes
from framework.checkpoint.legacy import can_unscramble, warn_if_scrambled
from framework.checkpoint.manifest import Checkpoint, Damaged, checkpoints_in
from framework.checkpoint.origin import Origin, all_damaged
from framework.checkpoint.reading import Reader
from framework.data.feed import Feed
from framework.engine import Engine
from framework.errors import RunError, UserError
from framework.journal import Row
from framework.state import State, Tally

log = logging.getLogger(__name__)


class Recovery:
    def __init__(self, run: Run, engine: Engine, feed: Feed, archive: Archive) -> None:
        self._run, self._engine, self._feed, self._archive = run, engine, feed, archive

    def start(self, origin: Origin) -> None:
        run = self._run
        if origin.is_own:
            self._load_newest(self._own_checkpoints())
            log.info("Resuming from step %d, in %s", run.step, run.checkpoint)
        elif origin.checkpoint:
            self._load(origin.checkpoint, weights_only=origin.weights_only)
            branch = (run.step, run.state.lr)
            run.state = replace(run.state, branch=branch, rollbacks=0, since_row=Tally(), unlogged={})
            log.info("Starting from %s%s", "the weights of " * origin.weights_only, origin.checkpoint.path)
        for change in deliberate_changes(origin.continued, run.config) if origin.continued else ():
            log.info("Changed from here on: %s", change)
        if run.step > run.total_steps:
            raise UserError(f"train.duration is {run.total_steps} steps, but the run is at step {run.step} already")
        for first, last in run.config.train.skip_steps:
            if (first, last) not in run.state.skips:
                if first <= run.step:
                    log.warning(
                        "train.skip_steps has [%d, %d], but the steps up to %d are taken", first, last, run.step
                    )
                run.state.skips.append((first, last))
        self._rewind()
        run.record("resume" if origin.is_own else "start", ranks=run.world_size, layout=str(self._engine.layout))

    def roll_back(self) -> None:
        """Undo the steps that led to a spike at this one, and pass over their batches."""
        run, rule, abandoned = self._run, self._run.config.stability.rollback, self._run.state
        assert rule is not None
        spike = f"The loss spiked to {run.metrics['train/loss']:.4f} at step {run.step}"
        if abandoned.rollbacks >= rule.limit:
            raise RunError(
                f"{spike}, after {rule.limit} rollbacks. Lower optimizer.lr, or raise stability.rollback.limit."
            )
        paths, last = self._own_checkpoints(), run.step
        kept = paths.index(rollback_target(paths, last - rule.skip_before)) + 1
        self._load_newest(paths[:kept])
        run.world.on_first(lambda: self._archive.forget_after(run.step))
        first = max(last - rule.skip_before, run.step + 1)
        run.state.skips, run.state.rollbacks = [*abandoned.skips, (first, last)], abandoned.rollbacks + 1
        self._rewind()
        log.warning("%s. Going back to step %d, and skipping steps %d to %d.", spike, run.step, first, last)
        run.record("rollback", spike=last, skips=[first, last])

    def _own_checkpoints(self) -> list[Path]:
        return self._run.world.on_first(lambda: checkpoints_in(self._run.folder.checkpoints))

    def _load_newest(self, paths: list[Path]) -> None:
        world, damaged = self._run.world, {}
        for path in reversed(paths):
            try:
                self._load(world.on_first(lambda path=path: Checkpoint.open(path)))  # type: ignore[misc]
                break
            except Damaged as damage:
                damaged[path] = damage
        else:  # They stay where they are, so that the next start cannot take the folder for a new run.
            raise all_damaged(list(damaged.values()))
        self._run.checkpoint = path
        places = world.on_first(lambda: [set_aside(path) for path in damaged])
        for problem, place in zip(damaged.values(), places, strict=True):
            log.warning("%s. It is set aside as %s.", problem, place.name)

    def _load(self, checkpoint: Checkpoint, *, weights_only: bool = False) -> None:
        run, chosen = self._run, self._run.state
        scrambled = can_unscramble(checkpoint, run.config, self._engine.layout)
        with self._engine.as_release_1_saw_it() if scrambled else nullcontext():
            pieces = [
                p
                for p in self._engine.pieces(frozen=not run.config.model.lora)
                if p.kind == "weight" or not weights_only
            ]
        run.world.together(lambda: Reader(checkpoint).load(pieces))
        if scrambled:
            log.warning(
                f"Release 1 scrambled {checkpoint.path} and its exports, because of round_robin_gradients. It is read "
                "back as it was written, so the run is intact and its next checkpoints are right. If you have only "
                "now turned that option on, stop the job, and run without it until the next checkpoint."
            )
        else:
            warn_if_scrambled(checkpoint)
        if not weights_only:
            state = State.from_json(checkpoint.manifest["state"])
            scale = chosen.loss_scale and chosen.loss_scale.going_on_from(state.loss_scale)
            run.state = replace(
                state,
                isolated=chosen.isolated,
                micro_batch=chosen.micro_batch,
                compiled=chosen.compiled,
                loss_scale=scale,
            )
        self._engine.restored(run.state.updates)

    def _rewind(self) -> None:
        """Put the data and the history back to this step."""
        run = self._run
        run.before, run.metrics = run.state.progress, {}
        last = run.step if run.checkpoint else -1
        self._feed.seek(run.step, run.state.data)

        def is_rollback(event: Row) -> bool:
            return event.get("event") == "rollback"

        def forget_later_steps() -> None:
            run.folder.metrics.cut_back(lambda row: row["step"] <= last)
            # A checkpoint's event comes some steps late, but before the next checkpoint's step is over.
            run.folder.events.cut_back(
                lambda event: event["step"] < last and not is_rollback(event),
                lambda event: event["step"] <= last or is_rollback(event),
            )

        run.world.on_first(forget_later_steps)
