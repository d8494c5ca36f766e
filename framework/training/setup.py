"""Setting a job up, in the order in which it happens: first all that needs no weights, then the model and the loop."""

import logging
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from framework.callbacks.base import Callback, Run
from framework.callbacks.evaluation import Evaluation, Samples
from framework.callbacks.model_guard import ModelGuard
from framework.callbacks.profiling import Profiling
from framework.callbacks.progress_bar import ProgressBar
from framework.callbacks.stability import Stability
from framework.callbacks.stopping import Stopping
from framework.checkpoint.compatibility import check_config, check_data, check_identity
from framework.checkpoint.resume_point import ResumePoint, find_resume_point
from framework.checkpoint.state import State
from framework.config import Config
from framework.data.isolation import choose_isolation
from framework.distributed.downloads import load_in_turns
from framework.engine import Engine, open_engine
from framework.engine.devices import peak_flops
from framework.engine.hardware import Hardware
from framework.engine.split_check import check_split
from framework.errors import UserError, first_line
from framework.logs import counted
from framework.model.activation_checkpoint import checkpoint_activations
from framework.model.loss.model_call import ModelCall
from framework.model.loss.model_with_loss import LossConfig, ModelWithLoss
from framework.model.probes.isolation import obstacle_to_isolation
from framework.model.probes.loss import find_training_loss
from framework.model.probes.sequence import check_split_rows
from framework.model.probes.trial import Trial
from framework.model.structure import attention_of, parameter_roles
from framework.optim.build import build_optimizer
from framework.storage import hub
from framework.trackers.group import Trackers
from framework.training.checkpointer import Checkpointer
from framework.training.data_plan import DataPlan
from framework.training.inputs import UserInputs
from framework.training.job import Job
from framework.training.loop import Loop
from framework.training.metrics import Metrics
from framework.training.milestones import log_unreached_milestones
from framework.training.resume import resume
from framework.training.spec import RunSpec
from framework.training.speedups import Speedups, speed_up
from framework.training.step import TrainStep
from framework.training.stragglers import Stragglers

log = logging.getLogger(__name__)


def agree_on_resume_point(job: Job) -> ResumePoint:
    """Rank 0 reads the folder and asks the hub, and the other ranks take its answers."""
    resume_point = job.world.run_on_rank0(lambda: find_resume_point(job.config))
    check_config(resume_point, job.config)
    hub.pin(job.world.run_on_rank0(lambda: resume_point.pin_hub_commits(job.config)))
    return resume_point


def prepare_job(job: Job, resume_point: ResumePoint, inputs: UserInputs) -> tuple[RunSpec, DataPlan]:
    """Find every mistake that can be found without weights. Tokenizing may take hours, so it comes last."""
    world, saved = job.world, resume_point.state.isolated

    def get_tokenizer(config: Config) -> Any:
        load = partial(inputs.get_tokenizer, config, resume_point.model_folder)
        return world.run_rank0_first(load) if config.tokenizer.train else load_in_turns(world, load)

    hardware, in_turns = Hardware.of_job(world), partial(load_in_turns, world)
    spec = RunSpec.of(job.config, resume_point, hardware, get_tokenizer, inputs, world.rank, in_turns)
    check_identity(resume_point, spec.config, spec.identity())
    spec.encoded_prompts()
    # The data is opened with the checkpoint's isolation, to be compared. `build_loop` reopens it if that changes.
    data = DataPlan.prepare(spec, world, _isolates(spec) if saved is None else saved)
    check_data(resume_point, spec.config, data.identity(), data.total_steps)
    return spec, data


def build_loop(job: Job, spec: RunSpec, data: DataPlan, callbacks: Sequence[Callback]) -> Loop:
    config, world, earlier, enter = spec.config, job.world, spec.resume_point.state, job.resources.enter_context
    engine = enter(open_engine(world, spec.engine, spec.inputs.accelerator))
    trackers = enter(Trackers(config))
    world.run_on_rank0(lambda: trackers.connect(resuming=spec.resume_point.is_own))
    _log_model(spec)

    with job.watchdog.timing("Building the model"):
        check_split(spec.builder.meta_model, config.model.lora, spec.engine.dims, world)
        _build_model(spec, engine)
        trial = Trial(spec.builder.tokens, spec.cost.seq_len, world.device)
        _check_working_weights(engine, trial)
        with engine.inference():
            loss = find_training_loss(engine.module, trial, config.model, spec.builder.meta_model)
            isolated = _isolates(spec, partial(obstacle_to_isolation, loss, trial))
            check_split_rows(engine.module, loss, trial, world)
    if isolated != data.isolated:
        data = DataPlan.open(spec, world, data.sources, isolated)
    speedups = enter(speed_up(engine, spec, data, loss))
    engine.module.configure(replace(loss, z_loss=config.train.z_loss, compiled=speedups.compiled_loss))

    state = State(
        loss_scale=spec.engine.loss_scale,
        rules=earlier.rules,
        isolated=isolated,
        micro_batch=spec.engine.micro_batch,
        compiled=speedups.compiled is not None,
    )
    run = Run(config, engine.model, spec.tokenizer, data.total_steps, world, state)
    checkpointer = enter(closing(Checkpointer(job, spec, data, engine, run)))
    with job.watchdog.timing("Loading the checkpoint"):
        resume(run, spec, checkpointer, data.loader)
        checkpointer.describe_run()
    _log_choices(run, spec, data, loss, speedups)

    flops = spec.cost.flops_per_token
    peak_tokens_per_second = world.size * peak_flops(world.device, spec.engine.dtype) / flops if flops else None
    in_order = [
        Stability(),
        Evaluation(engine, data.validation, data.loader.width),
        Samples(engine, spec.encoded_prompts(), trackers),
        enter(closing(ProgressBar(world.is_rank0))),
        Profiling(),
        *([*callbacks, ModelGuard(engine.model)] if callbacks else []),
        enter(Stopping(job.folder.stop_file, job.started)),
    ]
    stragglers = Stragglers(world)
    metrics = Metrics(run, trackers, data.loader, stragglers, peak_tokens_per_second)
    train_step = TrainStep(run, engine, data, stragglers, job.started)
    return Loop(job, run, data.loader, train_step, checkpointer, metrics, in_order)


def _isolates(spec: RunSpec, probe: Callable[[bool], str | None] | None = None) -> bool:
    """A user's own dataset is never packed."""
    return spec.train_items is None and choose_isolation(spec.config.data, spec.resume_point.state.isolated, probe)


def _build_model(spec: RunSpec, engine: Engine) -> None:
    config, world, chosen = spec.config, engine.world, spec.engine
    attention = spec.builder.choose_attention(world.device.type, chosen.dtype)
    model = spec.builder.build(engine.placement, attention, will_be_overwritten=bool(spec.resume_point.checkpoint))
    if config.model.gradient_checkpointing:
        checkpoint_activations(model, selective=config.model.gradient_checkpointing == "selective")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UserError("No parameter of the model requires a gradient, so there is nothing to train")
    engine.prepare(
        engine.resources.enter_context(closing(ModelWithLoss(model, chosen.dims, world.device.type).train())),
        lambda: build_optimizer(
            parameter_roles(model), config.optimizer, world, chosen.dims, chosen.dtype, chosen.sharding
        ),
    )
    if spec.inputs.model is not None and not chosen.sharding.is_partitioned:
        engine.resources.callback(engine.hand_back)


def _check_working_weights(engine: Engine, trial: Trial) -> None:
    """Some code runs only on fp32 weights, such as a norm whose input a buffer has raised to fp32."""
    if engine.config.working_dtype != torch.bfloat16:
        return
    try:
        with engine.inference():
            ModelCall.of(engine.model)(trial.batch())
    except RuntimeError as error:
        if not engine.use_fp32_weights():
            raise
        log.warning(
            "The model computes with fp32 weights under autocast, since it fails in bf16: %s", first_line(error)
        )


def _log_model(spec: RunSpec) -> None:
    log.info(spec.builder.summary())
    log.info("%s", spec.engine)
    if spec.engine.precision == "bf16" and spec.engine.working_dtype == torch.float32:
        log.info("The model computes with fp32 weights under autocast, as in release 1, which began this run")
    if not spec.engine.fits:
        log.warning("By the estimate, a micro-batch does not fit in memory. `pretrain plan` shows what would.")


def _log_choices(run: Run, spec: RunSpec, data: DataPlan, loss: LossConfig, speedups: Speedups) -> None:
    rates, steps = data.loader.rates, run.total_steps
    log_unreached_milestones(run.config.checkpoint, rates, steps)
    if loss.router_weight and (earlier := spec.resume_point.state.micro_batch) not in (None, run.state.micro_batch):
        log.warning(
            f"Experts are balanced within each micro-batch, which was {earlier} rows and is now "
            f"{run.state.micro_batch}. So the balancing loss changes a little. To keep it, set "
            f"train.micro_batch_size={earlier}."
        )
    choices = [
        "chunked loss" if loss.chunked else "the model's own loss" if loss.own_loss else "full logits",
        *([f"a balancing loss of weight {loss.router_weight:g}"] if loss.router_weight else []),
        f"{attention_of(run.model)} attention",
        f"compiled {speedups.compiled} (the first step takes longer)" if speedups.compiled else "not compiled",
        *(["CUDA graphs"] if speedups.graphs else []),
        "documents isolated" if run.state.isolated else "documents not isolated",
        *(["variable-length attention"] if run.state.isolated and loss.varlen else []),
    ]
    log.info("Using: %s", ", ".join(choices))
    epochs = f", {steps * rates.epochs:,.2f} epochs" if rates.epochs else ""
    total = f"{steps * rates.tokens:,.0f} tokens{epochs}"
    log.info(f"Training for {counted(steps, 'step')} of {rates.tokens:,.0f} tokens: {total}")
