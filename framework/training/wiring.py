"""Giving the model its weights and an engine, and connecting the callbacks."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from framework.callbacks.base import Callback, Run
from framework.callbacks.display import ProgressBar
from framework.callbacks.evaluation import Evaluation, Samples
from framework.callbacks.metrics import Metrics
from framework.callbacks.model_guard import ModelGuard
from framework.callbacks.profiling import Profiling
from framework.callbacks.saving import Saving
from framework.callbacks.stability import Stability
from framework.callbacks.stopping import Stopping
from framework.callbacks.trackers import Trackers
from framework.checkpoint.archive import Archive, shelve_final
from framework.checkpoint.export import describe_model, is_described
from framework.checkpoint.guards import warn_of_repeated_data
from framework.checkpoint.origin import record_hub_commits
from framework.checkpoint.writing import Writer
from framework.config import dump_config
from framework.engine import Engine, open_engine
from framework.engine.adam import build_optimizer
from framework.engine.devices import DTYPES, peak_flops
from framework.errors import UserError
from framework.files import cache_dir, write_text
from framework.logs import counted
from framework.model import probe, tuning
from framework.model.objective import Objective, attention_of
from framework.model.structure import roles_of
from framework.retry import retry
from framework.state import State
from framework.training.assembly import Assembly, Course
from framework.training.loop import Loop
from framework.training.recovery import Recovery
from framework.training.step import Stepper

log = logging.getLogger(__name__)

# The arithmetic of one rank from which compiling repays itself: some ten minutes on CPU, and two on a GPU.
_COMPILE_FROM_FLOPS = {"cpu": 6e13, "cuda": 3e16}


def wire(parts: Assembly, callbacks: Sequence[Callback]) -> Loop:
    job, config, world, layout = parts.job, parts.config, parts.world, parts.layout
    keep = job.resources.enter_context
    engine = keep(open_engine(world, layout, parts.given.accelerator))
    trackers = keep(Trackers(config))
    world.on_first(lambda: trackers.connect(resuming=parts.origin.is_own))
    log.info(parts.blueprint.summary())
    log.info("%s", layout)

    with job.watchdog.timing("Building the model"):
        _give_model(engine, parts)
        objective, isolated = _probe(engine, parts)
    course = parts.course(isolated)
    if parts.origin.weights_only and parts.origin.checkpoint:
        warn_of_repeated_data(parts.origin.checkpoint, config, course.feed.identity)
    if objective.router_weight and (earlier := parts.origin.state.micro_batch) not in (None, layout.micro_batch):
        log.warning(
            f"Experts are balanced within each micro-batch, which was {earlier} rows and is now {layout.micro_batch}. "
            f"So the balancing loss changes a little. To keep it, set train.micro_batch_size={earlier}."
        )
    rules = parts.origin.state.rules
    state = State(loss_scale=layout.loss_scale, rules=rules, isolated=isolated, micro_batch=layout.micro_batch)
    state.compiled = _compile(engine, parts, course)
    objective = replace(objective, compiled=state.compiled and world.device.type == "cuda")
    run = Run(config, engine.model, parts.tokenizer, course.total_steps, world, state)
    archive = Archive(config, parts.blueprint.skeleton, DTYPES[config.checkpoint.export_precision or layout.precision])
    recovery = Recovery(run, engine, course.feed, archive)
    with job.watchdog.timing("Loading the checkpoint"):
        recovery.start(parts.origin)
        world.on_first(lambda: _write_down(parts, run))
    _describe(run, objective, course)

    writer = Writer(world, job.folder.checkpoints, job.token, config.checkpoint.background)
    identity = parts.identity | {"corpus": course.feed.identity, "token files": course.token_files}
    saving = keep(Saving(writer, archive, engine, course.feed, identity))
    flops = parts.cost.flops_per_token
    peak = world.size * peak_flops(world.device, layout.dtype) / flops if flops else None
    metrics = Metrics(job.folder, trackers, course.feed, peak)
    ours = [
        Stability(),
        Evaluation(engine, objective, course.validation, course.feed.width),
        Samples(engine, objective, parts.prompts, trackers),
        metrics,
        trackers,
        saving,
        keep(ProgressBar(world.is_first)),
        Profiling(),
    ]
    stopping = keep(Stopping(job.folder.stop_file, job.started))
    theirs = [*callbacks, ModelGuard(engine.model)] if callbacks else []
    stepper = Stepper(run, engine, objective, course, job.started)
    return Loop(job, run, stepper, recovery, archive, saving, metrics, trackers, [*ours, *theirs, stopping])


def _give_model(engine: Engine, parts: Assembly) -> None:
    config, layout, world = parts.config, parts.layout, parts.world
    flash = world.device.type == "cuda" and layout.precision != "fp32"
    model = parts.blueprint.build(engine.placement, flash=flash, will_be_overwritten=bool(parts.origin.checkpoint))
    if config.model.gradient_checkpointing:
        tuning.checkpoint_gradients(model)
    model.train()
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UserError("No parameter of the model requires a gradient, so there is nothing to train")
    engine.prepare(model, lambda: build_optimizer(roles_of(model), config.optimizer, layout, world))


def _probe(engine: Engine, parts: Assembly) -> tuple[Objective, bool]:
    config, device, tokens = parts.config, parts.world.device, parts.blueprint.tokens
    width = probe.width_for(parts.cost.seq_len)
    with engine.inference():
        micro, skeleton = probe.trial_batch(tokens, width, device), parts.blueprint.skeleton
        objective = probe.find_objective(engine.model, micro, tokens, config.model.chunked_loss, config.model, skeleton)
        wanted, kept = config.data.isolate_documents, parts.origin.state.isolated
        if parts.given.train_data is not None or not config.data.packing:
            isolated = False
        elif kept is not None and wanted in ("auto", kept):
            isolated = kept
        else:
            isolated = probe.isolates(objective, tokens, width, device, wanted)
    return replace(objective, z_loss=config.train.z_loss, seq_len=parts.cost.seq_len), isolated


def _compile(engine: Engine, parts: Assembly, course: Course) -> bool:
    wanted, world = parts.config.model.compile, parts.world
    if wanted == "auto":
        work = parts.cost.flops_per_token * course.feed.pace.tokens * course.total_steps / world.size
        pays = work > _COMPILE_FROM_FLOPS[world.device.type] and not course.padded
        kept = parts.origin.state.compiled if parts.origin.is_own else None
        wanted = (pays if kept is None else kept) and not engine.in_lockstep
    if not wanted:
        return False
    if lacking := next(filter(None, world.gather(tuning.missing_compiler(world.device))), None):
        log.warning(
            "The model is not compiled, because this machine lacks %s. It trains all the same, only slower.", lacking
        )
        return False
    node = list(dict.fromkeys(world.hosts)).index(world.hosts[world.rank])
    parts.job.resources.enter_context(tuning.compiled_blocks(engine.model, cache_dir() / "compiled" / f"node-{node}"))
    return True


def _write_down(parts: Assembly, run: Run) -> None:
    folder = parts.job.folder
    retry(lambda: shelve_final(folder), f"move {folder.final}")
    record_hub_commits(folder)
    write_text(folder.config, dump_config(parts.config))
    if not (parts.origin.is_own and is_described(folder.model)):
        describe_model(folder.model, parts.blueprint.skeleton, parts.tokenizer)
    folder.update_status(step=run.step, total_steps=run.total_steps)


def _describe(run: Run, objective: Objective, course: Course) -> None:
    pace, steps = course.feed.pace, run.total_steps
    parts = [
        "chunked loss" if objective.chunked else "the model's own loss" if objective.own_loss else "full logits",
        *([f"a balancing loss of weight {objective.router_weight:g}"] if objective.router_weight else []),
        f"{attention_of(run.model)} attention",
        "compiled blocks (the first step takes longer)" if run.state.compiled else "not compiled",
        "documents isolated" if run.state.isolated else "documents not isolated",
    ]
    log.info("Using: %s", ", ".join(parts))
    epochs = f", {steps * pace.epochs:,.2f} epochs" if pace.epochs else ""
    log.info(
        f"Training for {counted(steps, 'step')} of {pace.tokens:,.0f} tokens: {steps * pace.tokens:,.0f} tokens{epochs}"
    )
