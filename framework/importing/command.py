"""Making step N of a run from another trainer's checkpoint. This takes one process, and builds no weights."""

import logging
from dataclasses import replace
from pathlib import Path

from framework.checkpoint.manifest import MANIFEST, Manifest, checkpoints_in, name_of
from framework.checkpoint.state import State
from framework.checkpoint.writer import delete_checkpoint, publish_checkpoint
from framework.config import Config, dump_config
from framework.config.schema import ParallelConfig
from framework.data.schedule import BatchSchedule
from framework.engine.hardware import Hardware
from framework.export.description import describe_model
from framework.export.folder import ADAPTER_CONFIG
from framework.importing.comparison import (
    accept,
    check_tokenizer,
    model_differences,
    optimizer_differences,
    rate_differences,
)
from framework.importing.conversion import tensors_for, write_checkpoint
from framework.importing.foreign import ForeignCheckpoint
from framework.importing.torch_files import OPTIMIZER_FILES, open_torch_checkpoint
from framework.importing.zero_files import open_zero_checkpoint, zero_folder
from framework.optim.schedules import LRSchedule
from framework.plan import Plan
from framework.progress import StepRates
from framework.run.resume_point import ResumePoint, find_start, record_hub_commits
from framework.system.errors import UserError
from framework.system.files import entries, exists, remove, temp_path, write_text
from framework.system.run_folder import RunFolder, read_optional_json
from framework.training.data import RunData, identity_of
from framework.training.extensions import UserInputs
from framework.training.job import Job, open_job
from framework.training.planner import Planner
from framework.training.saver import manifest_of

log = logging.getLogger(__name__)

_LEFT_BEHIND = """These do not carry over:
  The order of the data. The run reads on as if it had taken the first steps itself, so some text comes again.
  The counts of tokens, words and epochs, which are those that this config would have had by now.
  The random generators, the scheduler and fp16's loss scale, which the config and the step decide here.
  The metrics and the milestones of the earlier steps."""


def import_checkpoint(folder: Path, config: Config) -> Path:
    """Make a step of the run from another trainer's checkpoint, and return the new checkpoint's path."""
    _check_config(config)
    source = _find_files(folder)
    with open_job(config, None) as job:
        planner = _planner_of(job)
        check_tokenizer(folder, planner)
        model = planner.builder.meta_model
        foreign = (
            open_zero_checkpoint(source) if source.is_dir() else open_torch_checkpoint(source, model, config.model)
        )
        foreign = _with_trainers_state(foreign, folder)
        tensors = tensors_for(model, foreign)
        job.begin()
        log.info(f"Importing step {foreign.step:,} from {folder} ({foreign.kind})")
        header = _header(job, planner, foreign, folder)
        path = job.folder.checkpoints / name_of(foreign.step)
        write_checkpoint(draft := temp_path(path), tensors, header)  # Until this has worked, an earlier import stays.
        job.folder.update_status(total_steps=header.plan.total_steps)
        describe_model(job.folder.model, model, planner.tokenizer)
        record_hub_commits(job.folder)
        write_text(job.folder.config, dump_config(config))
        publish_checkpoint(draft, path)
        _forget_earlier_import(job.folder, path)
        job.folder.record("import", foreign.step, source=str(folder.absolute()))
        job.folder.update_status(
            state="stopped", reason="it was imported, and has not trained since", step=foreign.step
        )
        log.info(_LEFT_BEHIND)
        return path


def _check_config(config: Config) -> None:
    if config.optimizer.name != "adamw" or config.optimizer.factory:
        raise UserError("The checkpoint's moments are Adam's: set optimizer.name=adamw, and no optimizer.factory")
    if config.model.lora:
        raise UserError("model.lora: an adapter cannot be imported. Merge it, and name the result in model.pretrained.")
    if config.run.init_from:
        raise UserError("An imported run has no parent. Set run.init_from=null, and branch from the run afterwards.")


def _find_files(folder: Path) -> Path:
    """The folder of ZeRO's files, or else the optimizer's file."""
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. Name a checkpoint's, such as output/checkpoint-500.")
    if exists(folder / ADAPTER_CONFIG):
        raise UserError(f"{folder} holds an adapter. Merge it, and name the result in model.pretrained.")
    if found := zero_folder(folder) or next(filter(exists, (folder / name for name in OPTIMIZER_FILES)), None):
        return found
    inner = [path for path in entries(folder) if path.name.startswith(("checkpoint-", "checkpoint_", "global_step"))]
    if inner:
        advice = (
            f"Name one of the checkpoints in it, such as {max(inner, key=lambda path: (len(path.name), path.name))}."
        )
    elif exists(folder / MANIFEST) or exists(folder / "checkpoints"):
        advice = "If it is one of this trainer's, name it in run.init_from."
    elif exists(folder / "ckpt.pt"):
        advice = "nanoGPT's ckpt.pt cannot be imported."
    elif exists(folder / "optimizer_0"):
        advice = "FSDP has saved it in shards. Save it again with fsdp_state_dict_type FULL_STATE_DICT."
    else:
        advice = "To start from weights alone, name their folder in model.pretrained."
    raise UserError(f"{folder} has no optimizer: neither {' nor '.join(OPTIMIZER_FILES)}, nor ZeRO's files. {advice}")


def _forget_earlier_import(folder: RunFolder, new: Path) -> None:
    """A run that has not saved since its import may be imported again, with a config that has been corrected."""
    for file in (folder.events, folder.metrics):
        remove(file.path)
    for path in set(checkpoints_in(folder.checkpoints)) - {new}:
        delete_checkpoint(path, "this import replaces it")


def _with_trainers_state(foreign: ForeignCheckpoint, folder: Path) -> ForeignCheckpoint:
    if not {"global_step", "max_steps"} <= (state := read_optional_json(folder / "trainer_state.json")).keys():
        return foreign
    settings = foreign.settings | {"train.duration": state["max_steps"]}
    return replace(foreign, kind=f"the Trainer, on {foreign.kind}", step=state["global_step"], settings=settings)


def _planner_of(job: Job) -> Planner:
    """The layout is left out, since a checkpoint does not depend on it, and this one process could not take it."""
    config, world = job.config, job.world
    if world.size > 1:
        raise UserError(f"{world.launch.launcher} started this on several ranks. Start it once.")
    point = find_start(config, world)
    if exists(job.folder.final) or (point.checkpoint and not point.checkpoint.is_imported):
        raise UserError(f"run.dir: {job.folder.path} has trained already, and is left as it is. Choose another folder.")
    if point.is_mirrored:
        raise UserError(
            f"{config.checkpoint.mirror} has an imported checkpoint already. Name another checkpoint.mirror."
        )
    fitted = config.with_auto_micro_batches().changed(train={"deepspeed": None}, parallel=dict(ParallelConfig()))
    tokenizer = UserInputs(train_data=None if config.data.sources else []).get_tokenizer(config, None)
    return Planner.ahead_of_job(fitted, tokenizer, Hardware.of_job(world), ResumePoint(), saved=())


def _header(job: Job, planner: Planner, foreign: ForeignCheckpoint, folder: Path) -> Manifest:
    """The manifest that the run would have written at that step. It logs how the config differs from the old run."""
    config, step = planner.config, foreign.step
    identity, mixtures = identity_of(config, planner.tokenizer, planner.builder, planner.point.order), None
    if config.data.sources:
        data = RunData.open(planner, job.world)
        schedule, identity, mixtures = data.schedule, data.add_to(identity), data.loader.state()
    else:  # The user passes a dataset in Python.
        schedule = BatchSchedule.of(config, lambda rows, seq_len, _: StepRates(rows * seq_len, None, None))
    if step > (total := schedule.total_steps):
        raise UserError(f"The checkpoint is of step {step:,}, but train.duration ends at step {total:,}. Lengthen it.")
    lr = LRSchedule.of(config.schedule, config.optimizer.lr, schedule.timeline, total, (0, 0.0))
    differences = [*model_differences(folder, planner), *optimizer_differences(foreign, planner, total)]
    accept(job.config, [*differences, *rate_differences(foreign, planner, lr(step), lr(min(step + 1, total)))])
    shape = f"{schedule.at(step).train.global_batch_size:,} sequences of {schedule.at(step).data.seq_len:,} tokens"
    known = "context" if "train.global_batch_size" in foreign.settings else "global batch or the context"
    log.info(f"The checkpoint does not record the {known}. Check that a step had {shape}, or else import it again.")
    state = State(schedule.timeline.planned(step), lr(step), foreign.updates, data=mixtures)
    # What `auto` chooses is left to the first job.
    plan = Plan(precision=planner.engine_config.precision, total_steps=total, starts=schedule.starts)
    header = manifest_of(planner, plan, schedule, identity, state)
    return replace(header, config=job.config.model_dump(mode="json"), imported=True)
