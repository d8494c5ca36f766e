"""Taking a run's steps again from the nearest checkpoint, and comparing them with its log. Its folder is only read."""

import json
import logging
import math
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from framework.callbacks.base import Callback, Run
from framework.callbacks.user import ModelGuard, UserCallback
from framework.checkpoint.manifest import Checkpoint
from framework.checkpoint.state import LossMeter
from framework.config import Config
from framework.config.loading import parse_config
from framework.data.loader import CorpusLoader
from framework.distributed.environment import read_launch
from framework.distributed.world import World
from framework.engine import Engine, adopt_accelerator
from framework.engine.hardware import compute_settings
from framework.replay.record import StepRecord
from framework.replay.suspects import Document, Suspects
from framework.run.compatibility import grown_tables
from framework.run.resume_point import newest_intact
from framework.run.user_state import UserState
from framework.system import hub
from framework.system.errors import UserError
from framework.system.files import cache_dir
from framework.system.jsonl import Row
from framework.system.logs import counted, log_to_console
from framework.system.remote import Location
from framework.training.extensions import UserInputs, user_state_of
from framework.training.restoring import begin_branch, load_checkpoint
from framework.training.step import TrainStep
from framework.training.trainer import Setup
from framework.user_code import importing_once

log = logging.getLogger(__name__)

# How far layouts differ by rounding alone, as shares of the value.
_FP32_TOLERANCES = {"train/loss": 1e-4, "train/grad_norm": 1e-3}
_HALF_TOLERANCES = {"train/loss": 5e-3, "train/grad_norm": 1e-1}


@dataclass(frozen=True)
class Difference:
    step: int
    metric: str
    logged: float
    replayed: float


class Comparison:
    def __init__(self, rows: Sequence[Row], since_row: LossMeter, *, is_fp32: bool) -> None:
        """`since_row` has the losses that the checkpoint's next row was to include."""
        self._rows, self._since_row = {row["step"]: row for row in rows}, replace(since_row)
        self._tolerances = _FP32_TOLERANCES if is_fp32 else _HALF_TOLERANCES
        self.last_compared, self.is_exact = 0, True
        self.first_difference: Difference | None = None

    def add_step(self, step: int, metrics: Mapping[str, float], targets: float) -> None:
        """A row has the mean loss since the row before it."""
        if math.isfinite(loss := metrics.get("train/loss", math.nan)):
            self._since_row.add(loss, targets)
        if row := self._rows.get(step):
            replayed = {"train/grad_norm": metrics.get("train/grad_norm", math.nan), **self._since_row.report("train/")}
            for metric in filter(row.__contains__, self._tolerances):
                self.compare(step, metric, row[metric], replayed.get(metric, math.nan))
            self._since_row = LossMeter()

    def compare(self, step: int, metric: str, logged: float | None, replayed: float) -> None:
        """The log has None for a value that was not finite."""
        self.last_compared = step
        if logged is None and not math.isfinite(replayed):
            return
        logged = math.nan if logged is None else logged
        self.is_exact &= logged == replayed
        if not (self.first_difference or math.isclose(logged, replayed, rel_tol=self._tolerances[metric])):
            self.first_difference = Difference(step, metric, logged, replayed)


_PROGRESS_SECONDS = 30


@dataclass(frozen=True)
class Replay:
    record: StepRecord
    checkpoint: Location | None
    """The run's own checkpoint that it started from."""
    changes: list[str]
    """The changes of the config, which the run made on the way and the replay has from its start."""
    losses: dict[int, float]
    """The loss of each replayed step."""
    comparison: Comparison
    layers: list[dict[str, Any]]
    documents: list[Document]

    @property
    def matches(self) -> bool | None:
        """None if the log has nothing that the step went into, or is of another config."""
        if self.comparison.first_difference:
            return None if self.changes else False
        return True if self.comparison.last_compared >= self.record.step else None


def replay(path: Path, step: int, overrides: Sequence[str]) -> Replay | None:
    """Every rank calls this, and rank 0 gets the result."""
    world = World.join(read_launch(cache_dir()), adopt_accelerator(None))
    log_to_console(world.rank)
    record = world.run_on_rank0(lambda: StepRecord.read(path, step))
    point, config = record.resume_point, _config_for(record, world.size, overrides)
    hub.pin(world.run_on_rank0(lambda: point.pin_hub_commits(config)))
    with ExitStack() as resources:
        resources.enter_context(importing_once())
        resources.enter_context(compute_settings(config.train, world.device, world.local_size))
        scratch = Path(resources.enter_context(tempfile.TemporaryDirectory()))  # For events, and callbacks' files.
        result = _recompute(record, config.changed(run={"dir": scratch}, log={"dir": scratch}), world, resources)
    return result if world.is_rank0 else None


def _config_for(record: StepRecord, ranks: int, overrides: Sequence[str]) -> Config:
    if fixed := next((each for each in overrides if each.startswith(("run.", "log.", "checkpoint.", "eval."))), None):
        raise UserError(f"'{fixed.partition('=')[0]}' has no effect on a replay")
    checkpoint = record.resume_point.checkpoint
    if checkpoint and "train_data" in checkpoint.manifest.identity.corpus and record.resume_point.is_own:
        raise UserError("The run's data was passed in Python. A replay needs a run that its config describes in full.")
    config, fitted = parse_config(record.config, [f"run.dir={json.dumps(str(record.folder.path))}", "eval={}"]), []
    if ranks != record.ranks:
        log.info("The step was taken by another number of ranks, so the replay chooses a layout of its own")
        config, fitted = (
            config.with_auto_micro_batches(),
            [f"parallel={{fsdp: {config.parallel.uses_fsdp and ranks > 1}}}"],
        )
    return parse_config(config.model_dump(mode="json"), [*fitted, *overrides])


def _recompute(record: StepRecord, config: Config, world: World, resources: ExitStack) -> Replay:
    point, step = record.resume_point, record.step
    setup = Setup(config, world, point, UserInputs(), replay_after=step - 1)
    data, engine = setup.data, resources.enter_context(setup.open_engine())
    grown = grown_tables(record.parent, setup.planner.builder.meta_model) if record.parent else set()
    run, _ = setup.build(engine, resources, will_load=bool(record.earlier or record.parent) and not grown)
    assert isinstance(data.loader, CorpusLoader)
    checkpoint = _load_start(record, run, engine, user_state_of(setup.extensions.callbacks, engine), grown)
    callbacks = [*(UserCallback(each, engine) for each in setup.extensions.callbacks), ModelGuard(engine.model)]
    run.state.skips, changes = list(record.skips), record.changes_after(run.step)
    data.loader.seek(point.step, point.state.data)
    last = min(max([step, *(row["step"] for row in record.rows)]), run.total_steps)
    log.info("Replaying %s after step %d, with: %s", counted(last - run.step, "step"), run.step, engine.config)

    has_fast_matmuls = config.model.fp8 or (world.device.type == "cuda" and config.train.tf32)
    is_fp32 = engine.config.precision == "fp32" and not has_fast_matmuls
    comparison = Comparison(record.rows, run.state.since_row, is_fp32=is_fp32)
    suspects, losses = Suspects(run, engine, data.loader, step), {}
    train_step = TrainStep(run, setup.planner, engine, data.loader, suspects.observe, time.perf_counter())
    for loss in _take_steps(run, train_step, callbacks, last):
        losses[run.step] = loss
        comparison.add_step(run.step, run.metrics, run.targets)
    if record.spike_loss is not None:
        comparison.compare(step, "train/loss", record.spike_loss, losses[step])
    return Replay(record, checkpoint, changes, losses, comparison, suspects.layers(), suspects.documents())


def _take_steps(run: Run, train_step: TrainStep, callbacks: Sequence[Callback], last: int) -> Iterator[float]:
    """Yield each step's loss. Callbacks take part, since they may change the weights."""
    for callback in callbacks:
        callback.on_start(run)
    logged_at = time.monotonic()
    while run.step < last:
        train_step()
        yield (loss := run.metrics.get("train/loss", math.nan))
        for callback in callbacks:
            callback.on_step(run)
        if time.monotonic() - logged_at > _PROGRESS_SECONDS:
            logged_at = time.monotonic()
            log.info("Step %d/%d: loss %.4f", run.step, last, loss)


def _load_start(
    record: StepRecord, run: Run, engine: Engine, user_state: UserState, grown: set[str]
) -> Location | None:
    """Load the newest intact checkpoint before the step, or else put the run where it began."""

    def load(path: Path) -> Checkpoint:
        load_checkpoint(checkpoint := run.world.run_on_rank0(lambda: Checkpoint.open(path)), run, engine, user_state)
        return checkpoint

    if not record.earlier:
        log.info("The run has no checkpoint before step %d, so the replay starts where the run did", record.step)
        if record.parent:
            load_checkpoint(
                record.parent, run, engine, user_state, weights_only=run.config.run.init_weights_only, grown=grown
            )
            begin_branch(run)
        return None
    checkpoint, corrupt = newest_intact(record.earlier, load)
    for error in corrupt.values():
        log.warning("%s", error)
    return checkpoint.path
