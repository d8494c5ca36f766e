"""A setting is honoured, or refused by name before the first step.

A setting that the run's checkpoint has too is the run's own, and goes on as it has. So does one of a branch's parent.
"""

from typing import Any

from framework.checkpoint.manifest import step_of
from framework.config import Config, load_config
from framework.config.changes import LOGGED, config_changes, result_changes
from framework.config.values import Change
from framework.data.schedule import BatchSchedule, start_key
from framework.model.building.builder import ModelBuilder
from framework.model.building.lora import beyond_an_adapter
from framework.model.generation import encode_prompt
from framework.model.structure import context_of
from framework.optim.schedules import LRSchedule
from framework.run.compatibility import check_source_weights
from framework.run.resume_point import ResumePoint
from framework.run.retention import protected_steps
from framework.system.errors import UserError
from framework.system.files import exists
from framework.system.run_folder import RunFolder
from framework.training.milestones import unreached_milestones


def check_settings(config: Config, point: ResumePoint, builder: ModelBuilder, tokenizer: Any) -> None:
    """Refuse the settings that cannot take effect, as far as that shows without data."""
    encoded_prompts(config, builder, tokenizer)
    if config.eval.tasks and tokenizer is None:
        raise UserError("eval.tasks needs a tokenizer. Pass one, or set tokenizer.pretrained.")
    old = point.continued and point.continued.config
    check_source_weights(config.data, point)
    if builder.moved_tokens and not (config.tokenizer.replace or point.checkpoint):
        raise UserError(
            f"The tokenizer is not that of {builder.meta_model.name_or_path}: {builder.moved_tokens:,} of its tokens "
            "are missing or have other ids. To keep the model's own, set tokenizer={}. To have it learn their rows "
            "anew, set tokenizer.replace=true. For fresh weights, use model.config."
        )
    if (
        config.model.lora
        and not config.model.lora.merge
        and (key := beyond_an_adapter(config, builder.meta_model.config))
    ):
        raise UserError(
            f"An adapter has no place for {key}, so its export would be another model than the one that trains. Set "
            "model.lora.merge=true."
        )
    uses_rate = "lr" in config.optimizer.model_fields_set or config.schedule.min_lr_ratio
    if old and config.schedule.name == "cooldown" and uses_rate and config.optimizer.lr != old.optimizer.lr:
        raise UserError(
            f"optimizer.lr is {config.optimizer.lr:g}, but a cooldown starts from the rate that its parent had "
            f"reached. Leave it at {old.optimizer.lr:g}, and choose the last rate with schedule.min_lr_ratio."
        )


def encoded_prompts(config: Config, builder: ModelBuilder, tokenizer: Any) -> dict[str, list[int]]:
    if config.eval.prompts and tokenizer is None:
        raise UserError("eval.prompts needs a tokenizer. Pass one, or set tokenizer.pretrained.")
    return {prompt: encode_prompt(prompt, tokenizer, context_of(builder.meta_model)) for prompt in config.eval.prompts}


def check_steps(config: Config, point: ResumePoint, schedule: BatchSchedule) -> None:
    """Refuse what the config asks for at a step that this job will not take."""
    total, done, old = schedule.total_steps, point.step, point.continued and point.continued.config

    def new(key: str) -> list[Any]:
        section, name = key.split(".")
        had, has = (getattr(getattr(each, section), name) if each else () for each in (old, config))
        return [item for item in has or () if item not in (had or ())]

    late = [
        f"{section}.stages has one that would follow step {start:,}"
        for section in ("train", "data")
        for stage in new(f"{section}.stages")
        if (start := schedule.starts[start_key(section, stage.start)]) >= total
    ]
    late += [f"train.skip_steps has {list(span)}" for span in new("train.skip_steps") if span[0] > total]
    late += [
        f"{key} has {step:,}" for key in ("checkpoint.keep_steps", "log.profile") for step in new(key) if step > total
    ]
    missed = unreached_milestones(config.checkpoint, schedule.timeline, total)
    if config.checkpoint.milestones != "babylm":
        late += [f"checkpoint.milestones has {span}" for span in new("checkpoint.milestones") if span in missed]
    if late:
        raise UserError(f"{late[0]}, but the run ends at step {total:,}. Remove that, or lengthen train.duration.")

    there = {*map(step_of, point.own), *protected_steps(RunFolder(config.run.dir))}
    skips = (span for span in new("train.skip_steps") if span not in point.state.skips)
    early = [f"train.skip_steps has {list(span)}" for span in skips if span[0] <= done]
    early += [
        f"checkpoint.keep_steps has {step:,}" for step in new("checkpoint.keep_steps") if done >= step not in there
    ]
    if config.checkpoint.milestones != "babylm" and done:
        coming = unreached_milestones(config.checkpoint, schedule.timeline, done)
        early += [f"checkpoint.milestones has {span}" for span in new("checkpoint.milestones") if span not in coming]
    if early:
        raise UserError(
            f"{early[0]}, but the steps up to {done:,} are taken. Remove that, or branch from an earlier one."
        )

    if not (point.is_own and old and old.schedule == config.schedule):
        branch = (done, point.state.lr) if point.is_branch else point.state.branch
        LRSchedule.check(config.schedule, config.optimizer.lr, schedule.timeline, total, branch)


def refuse_idle_changes(config: Config, point: ResumePoint) -> None:
    """For a run that has taken its last step, on which no other setting can have an effect."""
    folder = RunFolder(config.run.dir)
    paths = tuple(f"data.sources.{at}.path" for at in range(len(config.data.sources)))
    if point.is_own and point.checkpoint:
        old, changes = point.checkpoint.config, config_changes(point.checkpoint.config, config, *LOGGED)
        changes = {key: text for key, text in changes.items() if key not in (*paths, "train.duration")}
        texts = list(changes.values())
    elif exists(folder.config):
        texts = result_changes(old := load_config(folder.config), config, paths)
    else:
        raise UserError(f"{folder.final} has no checkpoint or config beside it to compare. Choose another run.dir.")
    if exists(folder.final):
        texts += config_changes(
            load_config(folder.config) if exists(folder.config) else old, config, Change.EXPORT
        ).values()
    if texts:
        raise UserError(
            f"{folder.path} has finished already, and would not get these changes: {'; '.join(texts)}. To train with "
            "them, choose another run.dir. For another export, run `pretrain export`."
        )
