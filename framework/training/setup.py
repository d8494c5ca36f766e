"""Putting a job's loop together: the engine, the checkpoint that it starts from, the callbacks and the logs."""

import logging
from collections.abc import Sequence
from contextlib import closing
from functools import partial

import torch

from framework.callbacks.base import Callback, Run
from framework.callbacks.evaluation import Evaluation, Samples
from framework.callbacks.model_guard import ModelGuard
from framework.callbacks.profiling import Profiling
from framework.callbacks.progress_bar import ProgressBar
from framework.callbacks.stability import Stability
from framework.callbacks.stopping import Stopping
from framework.callbacks.tasks import Tasks
from framework.callbacks.trackers import Trackers
from framework.callbacks.user import UserCallback, refuse_idle_methods
from framework.engine import open_engine
from framework.engine.hardware import peak_flops
from framework.model.loss.model_with_loss import LossConfig
from framework.model.structure import attention_of
from framework.training.assembly import assemble
from framework.training.checkpointer import Checkpointer
from framework.training.data_plan import DataPlan
from framework.training.extensions import user_state_of
from framework.training.hooks import Hooks
from framework.training.job import Job
from framework.training.layer_metrics import logging_layers
from framework.training.loop import Loop
from framework.training.metrics import Metrics
from framework.training.milestones import log_unreached_milestones
from framework.training.mirroring import Mirroring
from framework.training.preparation import Prepared
from framework.training.resume import resume
from framework.training.spec import RunSpec
from framework.training.speedups import CompilationReport, Speedups
from framework.training.stages import log_stages
from framework.training.step import TrainStep

log = logging.getLogger(__name__)


def build_loop(job: Job, prepared: Prepared, given: Sequence[Callback]) -> Loop:
    """The callbacks of the config come before those that are `given` in Python."""
    spec, world, enter = prepared.spec, job.world, job.resources.enter_context
    for callback in (callbacks := [*prepared.extensions.callbacks, *given]):
        refuse_idle_methods(callback)
    mirroring = enter(closing(Mirroring(job, spec.resume_point))) if spec.config.checkpoint.mirror else None
    engine = enter(open_engine(world, spec.engine, spec.inputs.accelerator))
    trackers = enter(Trackers(spec.config))  # They need the engine's Accelerator.
    world.run_on_rank0(lambda: trackers.connect(resuming=spec.resume_point.is_own))
    log.info(spec.builder.summary())
    with job.watchdog.timing("Building the model"):
        will_load = spec.resume_point.checkpoint is not None and not spec.grown
        spec, data, run, speedups = assemble(prepared, engine, job.resources, will_load=will_load)
    _log_engine(spec)
    user_state = user_state_of(callbacks, engine)
    checkpointer = enter(closing(Checkpointer(job, spec, data, engine, run, user_state, mirroring)))
    with job.watchdog.timing("Loading the checkpoint"):
        resume(run, spec, checkpointer, data.loader)
        checkpointer.describe_run()
    _log_choices(run, spec, data, engine.module.loss_config, speedups)

    timeline, peak = data.schedule.timeline, world.size * peak_flops(world.device, spec.engine.dtype)

    def peak_tokens_per_second(step: int) -> float | None:
        flops = spec.stage(timeline.stage_of(step)).cost.flops_per_token
        return peak / flops if flops else None

    in_order = [
        *([CompilationReport(speedups.compilation)] if speedups.compilation else []),
        Stability(),
        Evaluation(engine, data.validation_at),
        *([Tasks(engine, prepared.extensions.harness, data.schedule)] if spec.config.eval.tasks else []),
        Samples(engine, spec.encoded_prompts(), trackers, data.schedule),
        enter(closing(ProgressBar(world.is_rank0))),
        Profiling(),
        *(UserCallback(callback, engine) for callback in callbacks),
        *([ModelGuard(engine.model)] if callbacks else []),
        enter(Stopping(job.folder.stop_file, job.started)),
    ]
    train_step = TrainStep(run, spec, engine, data, partial(logging_layers, run, engine, timeline), job.started)
    metrics = Metrics(run, trackers, data.loader, train_step.stragglers, peak_tokens_per_second)
    return Loop(job, run, data, train_step, checkpointer, metrics, Hooks(run, in_order, checkpointer, metrics))


def _log_engine(spec: RunSpec) -> None:
    log.info("%s", spec.engine)
    if spec.engine.precision == "bf16" and spec.engine.working_dtype == torch.float32:
        log.info("The model computes with fp32 weights under autocast, as in release 1, which began this run")
    if not all(stage.engine.fits for stage in spec.stages_to_come):
        log.warning("By the estimate, a micro-batch does not fit in memory. `pretrain plan` shows what would.")


def _log_choices(run: Run, spec: RunSpec, data: DataPlan, loss: LossConfig, speedups: Speedups) -> None:
    log_unreached_milestones(run.config.checkpoint, data.schedule.timeline, run.total_steps)
    if loss.router_weight and (earlier := spec.resume_point.state.micro_batch) not in (None, run.state.micro_batch):
        log.warning(
            f"Experts are balanced within each micro-batch, which was {earlier} rows and is now "
            f"{run.state.micro_batch}. So the balancing loss changes a little. To keep it, set "
            f"train.micro_batch_size={earlier}."
        )
    compiled = f"not compiled ({why})" if (why := speedups.not_compiled) else "compilation (the first step is slow)"
    choices = [
        "chunked loss" if loss.chunked else "the model's own loss" if loss.own_loss else "full logits",
        *([f"the loss {run.config.train.loss}"] if loss.user_loss else []),
        *([f"a balancing loss of weight {loss.router_weight:g}"] if loss.router_weight else []),
        f"{attention_of(run.model)} attention",
        compiled,
        *(["CUDA graphs"] if speedups.graphs else []),
        "documents isolated" if run.state.isolated else "documents not isolated",
        *(["variable-length attention"] if run.state.isolated and loss.varlen else []),
    ]
    log.info("Using: %s", ", ".join(choices))
    log_stages(spec, data.loader)
