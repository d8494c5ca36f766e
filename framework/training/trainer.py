"""The start of a run, from top to bottom: find the checkpoint, probe, plan, build and train."""

import logging
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from framework.callbacks.base import Callback, Run
from framework.callbacks.evaluation import Evaluation, Samples, Tasks
from framework.callbacks.monitoring import GarbageCollection, Profiling, ProgressBar, Stability
from framework.callbacks.stopping import Stopping
from framework.callbacks.trackers import Trackers
from framework.callbacks.user import ModelGuard, UserCallback, refuse_idle_methods
from framework.checkpoint.state import State
from framework.config import Config
from framework.config.loading import parse_config
from framework.data import usage
from framework.data.store_files import cache_root
from framework.distributed.world import World, load_in_turns
from framework.engine import Engine, open_engine
from framework.engine.config import with_launchers_layout
from framework.engine.hardware import Hardware, peak_flops
from framework.export.check import check_exports
from framework.export.provenance import provenance_of
from framework.model.building.builder import ModelBuilder
from framework.model.compile import missing_compiler
from framework.model.probes import probe_miniature
from framework.model.structure import has_fp32_weights
from framework.run.compatibility import (
    check_resumable_config,
    check_resumable_data,
    check_resumable_model,
    grown_tables,
)
from framework.run.mirroring import Mirroring
from framework.run.resume_point import ResumePoint, find_start
from framework.system.remote import Location
from framework.training.building import (
    CompilationReport,
    build_model,
    log_plan,
    probe_and_install_kernels,
    speed_up,
    zero_weights,
)
from framework.training.data import RunData, identity_of
from framework.training.extensions import Extensions, UserInputs, user_state_of
from framework.training.finished import deliver_result, is_finished
from framework.training.job import Job, open_job
from framework.training.layer_metrics import logging_layers
from framework.training.loop import Loop
from framework.training.metrics import Metrics
from framework.training.planner import Planner
from framework.training.saver import Saver
from framework.training.start_checks import check_settings, check_steps, encoded_prompts
from framework.training.step import TrainStep

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    """How a call of `train` ended."""

    step: int
    final: Path | None
    """The folder of the trained model, if the run has finished."""
    reason: str | None
    """Why it stopped, if it has not."""

    @property
    def finished(self) -> bool:
        return self.final is not None


class Trainer:
    """Trains the run that `config` describes. Whatever is not passed is built from the config."""

    def __init__(
        self,
        config: Config,
        *,
        model: nn.Module | None = None,
        tokenizer: Any = None,
        train_data: Any = None,
        eval_data: Any = None,
        callbacks: Iterable[Callback] = (),
        accelerator: Any = None,
    ) -> None:
        if not isinstance(config, Config):
            raise TypeError(f"config is a {type(config).__name__}: pass what load_config returns")
        self._inputs = UserInputs(model, tokenizer, train_data, eval_data, accelerator)
        parse_config(config.model_dump(mode="json"))  # This validates a config that was made with `model_copy`.
        self.config = with_launchers_layout(config)
        self._callbacks = list(callbacks)
        for callback in self._callbacks:
            if not isinstance(callback, Callback):
                raise TypeError(f"callbacks holds {callback!r}, which is not an instance of framework.Callback")

    def train(self) -> Outcome:
        """Resume from the newest checkpoint, if there is one, and train until the run has finished or is stopped."""
        with open_job(self.config, self._inputs.accelerator) as job, ExitStack() as starting:
            starting.enter_context(_guard_token_cache(job))
            point = find_start(self.config, job.world)
            final_step = job.world.run_on_rank0(lambda: provenance_of(job.folder.final).get("step", 0))
            if not final_step:  # The folder of a finished run is left alone, unless the config extends it.
                job.begin()
            setup = Setup(self.config, job.world, point, self._inputs)
            if is_finished(job, setup.planner, setup.data.schedule.total_steps, final_step):
                deliver_result(job, setup.planner, final_step)
                return Outcome(final_step, job.folder.final, None)
            if not job.has_begun:
                job.begin()
            came_in_fp32 = self._inputs.model is not None and has_fp32_weights(self._inputs.model)
            loop = build_and_restore(job, setup, self._callbacks)
            job.resources.enter_context(_guard_token_cache(job, setup.data.cache_entries))
            starting.close()
            with loop.train_step.stages.explaining_memory():
                loop.train()
            # Gathering partitioned weights into the user's model needs every rank, and so cannot follow a failure.
            engine = loop.train_step.engine
            if (engine.config.zero and came_in_fp32) or (engine.config.dims.fsdp and self._inputs.model is not None):
                engine.hand_back()
            if stop := loop.run.stopped:
                return Outcome(loop.run.step, None, stop.reason)
            return Outcome(loop.run.step, job.folder.final, None)


class Setup:
    """A job's parts, each made from those before it. Each method is a collective call. A replay uses this too."""

    def __init__(
        self, config: Config, world: World, point: ResumePoint, inputs: UserInputs, replay_after: int | None = None
    ) -> None:
        """Probe the model, open the data, and plan. Tokenizing may take hours, so it follows every check that can."""
        is_replay, self.world = replay_after is not None, world
        check_resumable_config(point, config)

        load = partial(inputs.get_tokenizer, config, point.model_folder)
        tokenizer = world.run_rank0_first(load) if config.tokenizer.train else load_in_turns(world, load)
        describe = partial(ModelBuilder, config, tokenizer, inputs.model, saved=point.saved_keys)
        builder = describe() if config.model.factory else load_in_turns(world, describe)  # On the meta device.
        identity = identity_of(config, tokenizer, builder, point.order)
        check_resumable_model(point, config, identity, builder.meta_model, tokenizer)

        facts = world.run_on_rank0(lambda: probe_miniature(builder.meta_model, config))
        hardware = Hardware.of_job(world)
        self.planner = Planner(config, tokenizer, builder, facts, hardware, point, inputs, world.rank, replay_after)
        if not is_replay:
            check_settings(config, point, builder, tokenizer)
        if not is_replay and not (point.is_own and point.checkpoint and not point.checkpoint.is_imported):
            world.run_on_rank0(lambda: check_exports(config, builder, tokenizer))
        self.extensions = Extensions.load(config, builder.meta_model, self.planner.engine_config.sharding, world)

        may_grow = replay_after is None or replay_after >= point.step
        self.data = RunData.open(self.planner, world, may_grow=may_grow)  # This tokenizes what the cache lacks.
        self.identity = self.data.add_to(identity)
        check_resumable_data(point, config, replace(self.identity, corpus=self.data.as_saved), self.data.schedule)
        if not is_replay:
            world.run_on_rank0(lambda: check_steps(config, point, self.data.schedule))
        self.plan = self.planner.plan(self.data.schedule, lambda: world.first_of(missing_compiler(world.device.type)))

    def open_engine(self) -> AbstractContextManager[Engine]:
        return open_engine(self.world, self.planner.engine_for(self.plan), self.planner.inputs.accelerator)

    def build(
        self, engine: Engine, resources: ExitStack, *, will_load: bool, has_callbacks: bool = True
    ) -> tuple[Run, list[Callback]]:
        """The run before any checkpoint is loaded into it, and the callbacks that report on the build."""
        planner, extensions = self.planner, self.extensions
        build_model(engine, planner, extensions.optimizer, will_load=will_load)
        self.plan = plan = probe_and_install_kernels(
            engine, planner, self.plan, extensions.loss, len(self.identity.corpus)
        )
        compilation = resources.enter_context(speed_up(engine, planner, plan, has_callbacks=has_callbacks))
        if planner.builder.zeroed and not will_load:
            zero_weights(engine, planner.builder.zeroed)
        steps, state = self.data.schedule.total_steps, State(loss_scale=engine.config.loss_scale)
        run = Run(planner.config, engine.model, planner.tokenizer, steps, plan, self.world, state, engine.weights)
        return run, [CompilationReport(compilation)] if compilation else []


def build_and_restore(job: Job, setup: Setup, given: Sequence[Callback]) -> Loop:
    """Open the mirror, the engine and the trackers, build and restore the model, and put the loop together."""
    planner, data, world, enter = setup.planner, setup.data, job.world, job.resources.enter_context
    config, point, builder = planner.config, planner.point, planner.builder
    for callback in (callbacks := [*setup.extensions.callbacks, *given]):
        refuse_idle_methods(callback)
    mirroring = enter(closing(Mirroring(config, world, job.lease_id, point))) if config.checkpoint.mirror else None
    engine = enter(setup.open_engine())
    trackers = enter(Trackers(config))  # They need the engine's Accelerator.
    world.run_on_rank0(lambda: trackers.connect(resuming=point.is_own))
    log.info(builder.summary())
    with job.watchdog.timing("Building the model"):
        has_all_weights = point.checkpoint and (point.is_own or not grown_tables(point.checkpoint, builder.meta_model))
        run, reports = setup.build(
            engine, job.resources, will_load=bool(has_all_weights), has_callbacks=bool(callbacks)
        )
    user_state = user_state_of(callbacks, engine)
    saver = enter(closing(Saver(job, planner, setup.identity, data.loader, engine, run, user_state, mirroring)))
    with job.watchdog.timing("Loading the checkpoint"):
        saver.restore()
    log_plan(run.plan, planner, engine, data.loader)
    in_order = [
        *reports,
        Stability(),
        *([enter(GarbageCollection())] if world.size > 1 else []),
        Evaluation(engine, data.validation_at),
        *([Tasks(engine, setup.extensions.harness, data.schedule)] if config.eval.tasks else []),
        Samples(engine, encoded_prompts(config, builder, planner.tokenizer), trackers, data.schedule),
        enter(closing(ProgressBar(world.is_rank0))),
        Profiling(),
        *(UserCallback(callback, engine) for callback in callbacks),
        *([ModelGuard(engine.model)] if callbacks else []),
        enter(Stopping(job.folder.stop_file, job.started)),
    ]
    observer = partial(logging_layers, run, engine, data.schedule.timeline)
    train_step = TrainStep(run, planner, engine, data.loader, observer, job.started)
    peak = world.size * peak_flops(world.device, engine.config.dtype)
    return Loop(job, run, train_step, saver, Metrics(run, trackers, data.loader, train_step.stragglers, peak), in_order)


def _guard_token_cache(job: Job, paths: list[Location] | None = None) -> AbstractContextManager[None]:
    """Keep `pretrain cache --prune` from these entries, or from all while the job has yet to find out its own."""
    data = job.config.data
    reads_cache = bool(data.sources or data.validation_sources)
    return usage.reading(cache_root(data), paths) if reads_cache and job.world.is_rank0 else nullcontext()
