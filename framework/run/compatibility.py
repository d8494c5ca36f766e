"""What may change between a checkpoint and the job that resumes from it."""

import logging
import re
from pathlib import Path
from typing import Any

from torch import nn

from framework.checkpoint.manifest import Checkpoint
from framework.config import Config
from framework.config.changes import changes_under, config_changes, differences, result_changes
from framework.config.data import DataConfig
from framework.config.schema import RunConfig
from framework.data.schedule import BatchSchedule
from framework.run.parent import adds_tokens, check_weights_alone, grown_tables, misfits
from framework.run.refusal import Cause, Remedy, refuse
from framework.run.resume_point import ResumePoint
from framework.run.stage_starts import PinnedStarts
from framework.system.errors import UserError
from framework.system.files import exists
from framework.system.redaction import is_secret, is_secret_name, without_secrets
from framework.system.remote import locate

log = logging.getLogger(__name__)

_FIXED_KEYS = {
    **dict.fromkeys(("train.global_batch_size", "data.seq_len"), Remedy.STAGE),
    **dict.fromkeys(("run.seed", "data.fim"), Remedy.BRANCH),
    **dict.fromkeys(("data.packing", "optimizer.name", "optimizer.normuon"), Remedy.WEIGHTS),
    **dict.fromkeys(("model.freeze", "model.base_width", "model.zero_init"), Remedy.WEIGHTS),
}
_FREE_IN_A_BRANCH = tuple(key for key, remedy in _FIXED_KEYS.items() if remedy == Remedy.BRANCH)
_STAGED = r"the model's (text_config\.)?(rope_|max_position_embeddings)"
# Changes to these alter what is learnt, so the log must show them.
_DELIBERATE = (
    *("optimizer", "schedule", "stability", "data.sources", "data.stages", "data.isolate_documents"),
    *("model.config.output_router_logits", "model.overrides.output_router_logits"),
    *("train.duration", "train.skip_steps", "train.z_loss", "train.precision", "model.fp8"),
    *("train.stages", "train.loss", "train.loss_args", "callbacks"),
)


def check_config(point: ResumePoint, config: Config) -> None:
    refuse(point, config, config_causes(point, config))


def config_causes(point: ResumePoint, config: Config) -> list[Cause]:
    """Why the job cannot resume, as far as the two configs tell."""
    if not (checkpoint := point.continued):
        return []
    if (
        point.is_own
        and "dir" not in config.run.model_fields_set
        and (other := result_changes(checkpoint.config, config))
    ):
        raise UserError(
            f"This config names no run.dir, and {config.run.dir} holds a run with other settings: {'; '.join(other)}. "
            f"Give it a run.dir of its own. To change that run, set run.dir={config.run.dir}."
        )
    fixed = {key: remedy for key, remedy in _FIXED_KEYS.items() if not (point.is_branch and key in _FREE_IN_A_BRANCH)}
    old, pinned = checkpoint.config, PinnedStarts.of(point, config)
    if point.is_own and _has_other_parent(old.run, config.run):
        fixed |= dict.fromkeys(("run.init_from", "run.init_weights_only"), Remedy.NEW_RUN)
    if _name_of(old.optimizer.factory) != _name_of(config.optimizer.factory):
        fixed["optimizer.factory"] = Remedy.WEIGHTS
    changes = config_changes(old, config)
    causes = [Cause(text, remedy) for key, remedy in fixed.items() for text in changes_under(changes, (key,))]
    was, now = (
        [
            stage.model_dump(mode="json", exclude={"micro_batch_size"}) | {"start": pinned.start_of(stage)}
            for stage in side.train.stages[: pinned.stages_begun(side, checkpoint.step)]
        ]
        for side in (old, config)
    )
    for _, text in differences(was, now, "train.stages."):
        causes.append(Cause(f"{text}, before step {checkpoint.step + 1}", Remedy.STAGE))
    duration = config.train.duration
    return causes + (_duration_causes(point, int(duration.amount)) if duration.unit == "steps" else [])


def _has_other_parent(old: RunConfig, new: RunConfig) -> bool:
    """A parent that is no longer where it was may have moved."""
    if old.init_from is None or new.init_from is None or old.init_weights_only != new.init_weights_only:
        return (old.init_from, old.init_weights_only) != (new.init_from, new.init_weights_only)
    was, now = (locate(str(each.init_from)) for each in (old, new))
    is_same = was.resolve() == now.resolve() if isinstance(was, Path) and isinstance(now, Path) else was == now
    return not is_same and exists(was)


def check_weights(data: DataConfig, point: ResumePoint) -> None:
    """A run that has begun with a weight for only some sources goes on."""
    weights = {name: source.weight for name, source in data.training_sources.items()}
    had = [source.weight for source in point.continued.config.data.sources] if point.continued else None
    if None in weights.values() and any(weights.values()) and [*weights.values()] != had:
        name = next(name for name, weight in weights.items() if weight is None)
        raise UserError(
            f"data.sources: {name} has no weight, so its number of rows would stand beside the others' weights. Give "
            "every source a weight, or none."
        )


def _name_of(factory: str | None) -> str:
    """Its file may move."""
    return (factory or "").rpartition(":")[2]


def _duration_causes(point: ResumePoint, total_steps: int) -> list[Cause]:
    step = point.state.progress.step
    if point.is_branch and step >= total_steps:
        raise UserError(
            f"train.duration is {total_steps} steps, counted from the parent's start, and run.init_from is at step "
            f"{step} already. Lengthen it, or set run.init_weights_only=true to start at step 1."
        )
    text = f"train.duration is {total_steps} steps, but the run is at step {step} already"
    return [Cause(text, Remedy.WEIGHTS)] if step > total_steps else []


def deliberate_changes(old: Config, config: Config) -> dict[str, str]:
    """The allowed changes that alter what is learnt, by key."""
    changes = config_changes(old, config)
    deliberate = changes_under(changes, _DELIBERATE + _FREE_IN_A_BRANCH)
    return {key: text for key, text in changes.items() if text in deliberate}


def identity_causes(
    point: ResumePoint, config: Config, identity: dict[str, Any], meta_model: nn.Module, tokenizer: Any
) -> list[Cause]:
    """Compare the tokenizer, the model and the order of samples with the checkpoint's."""
    if not (checkpoint := point.continued):
        if point.checkpoint:
            check_weights_alone(point.checkpoint, config, identity, meta_model, tokenizer)
        return []
    has_new_tokens = adds_tokens(checkpoint, config, tokenizer)
    fits = not any(
        misfits(checkpoint, config, meta_model, grown_tables(checkpoint, meta_model) if has_new_tokens else set())
    )
    if has_new_tokens and fits:
        identity = {part: _without_sizes(facts) for part, facts in identity.items() if part != "tokenizer"}
    if fits and config.model.freeze != checkpoint.config.model.freeze:  # That is a cause of its own.
        identity = identity | {"model": {k: v for k, v in identity["model"].items() if k != "parameter shapes"}}
    texts = [
        text
        for part, facts in identity.items()
        for text in identity_changes(checkpoint, part, facts, branch=point.is_branch)
    ]
    hinted = (f"{text}. A stage's overrides can change that." if re.match(_STAGED, text) else text for text in texts)
    causes = [Cause(text, Remedy.WEIGHTS if fits else Remedy.NEW_RUN) for text in hinted]
    if has_new_tokens and fits and point.is_own:
        size = checkpoint.manifest.identity.tokenizer["size"]
        causes.append(Cause(f"the tokenizer's size was {size}, and is {len(tokenizer)}", Remedy.BRANCH))
    return causes


def _without_sizes(facts: dict[str, Any]) -> dict[str, Any]:
    """What new tokens leave as it is."""
    kept = {key: value for key, value in facts.items() if "vocab_size" not in key and key != "parameter shapes"}
    return kept | {key: _without_sizes(kept[key]) for key in kept.keys() & {"text_config"}}


def data_causes(
    point: ResumePoint, config: Config, identity: dict[str, dict[str, str]], schedule: BatchSchedule
) -> list[Cause]:
    """What only the tokenized data can tell."""
    if not (checkpoint := point.continued):
        if point.checkpoint:
            _warn_of_repeated_data(point.checkpoint, config, identity["corpus"])
        return []
    causes = _duration_causes(point, schedule.total_steps)
    known = PinnedStarts.of(point, config).stages_begun(config, checkpoint.step)
    for index, start in list(enumerate(schedule.timeline.stage_starts[1:]))[known:]:
        if start < checkpoint.step:
            text = f"train.stages.{index} would follow step {start}, which is over"
            causes.append(Cause(text, Remedy.STAGE, f"train.stages.{index}.start={checkpoint.step}"))
    if point.is_own:
        causes += corpus_causes(checkpoint, config.data, identity["corpus"])
        causes += [
            Cause(text, Remedy.BRANCH) for text in _validation_changes(checkpoint, config.data, identity["validation"])
        ]
        causes += _token_file_causes(checkpoint, identity["token_files"], identity["corpus"])
    return causes


def identity_changes(checkpoint: Checkpoint, part: str, identity: dict[str, Any], *, branch: bool = False) -> list[str]:
    """`part` is the model or the tokenizer. A key that only one side has comes from another release of a library."""
    old = getattr(checkpoint.manifest.identity, part)
    shared = (old.keys() & identity.keys()) - ({"first weights", "hub id"} if branch else set())
    # Release 1 stored credentials with the rest. A fingerprint looks like one, and must still be compared.
    shared -= {key for key in shared if is_secret_name(key) and is_secret(key, old[key])}
    if "text_config" in shared:
        old = old | {"text_config": {key: old["text_config"].get(key) for key in identity["text_config"]}}
    was, now = (
        {key: without_secrets(item) if isinstance(item, dict) else item for key, item in side.items() if key in shared}
        for side in (old, identity)
    )
    changes = dict(differences(was, now, f"the {part}'s "))
    if changes.pop(f"the {part}'s parameter shapes", None) and not changes:  # A digest, which tells nobody anything.
        return [f"the {part}'s parameters have other names or shapes"]
    return list(changes.values())


def corpus_causes(checkpoint: Checkpoint, data: DataConfig, identity: dict[str, str]) -> list[Cause]:
    """Sources may be added, moved and renamed, but each that the run has read must still be there as it was."""
    problems = [
        f"the corpus: source '{name}' "
        + ("has other content, or another share held out" if name in identity else "is gone (give it weight 0 instead)")
        for name, content in checkpoint.manifest.identity.corpus.items()
        if content not in identity.values() and (name in identity or not data.is_retired(name))
    ]
    return [Cause(text, Remedy.BRANCH) for text in problems]


def _validation_changes(checkpoint: Checkpoint, data: DataConfig, identity: dict[str, str]) -> list[str]:
    """The config may name other validation text, but the text under one name and path stays the same."""
    saved, old = checkpoint.manifest.identity.validation, checkpoint.config.data.validation_sources
    return [
        f"the validation source '{name}' has other content (to score that from here on, give it another name)"
        for name, source in data.validation_sources.items()
        if name in identity.keys() & saved.keys() & old.keys()
        and saved[name] != identity[name]
        and old[name].model_dump(mode="json") == source.model_dump(mode="json")
    ]


def _token_file_causes(checkpoint: Checkpoint, contents: dict[str, str], corpus: dict[str, str]) -> list[Cause]:
    """A source's identity has only samples of a large token file. `contents` has a hash of all of it, by identity."""
    saved = checkpoint.manifest.identity.token_files
    names = {identity: name for name, identity in corpus.items()}
    changed = [identity for identity, content in contents.items() if (saved or {}).get(identity, content) != content]
    return [Cause(f"the corpus: source '{names[identity]}' has other content", Remedy.BRANCH) for identity in changed]


def _warn_of_repeated_data(parent: Checkpoint, config: Config, corpus: dict[str, str]) -> None:
    """A run that takes only the weights starts its data anew."""
    shared = [name for name, identity in corpus.items() if identity in parent.manifest.identity.corpus.values()]
    if shared and config.run.seed == parent.config.run.seed:
        log.warning(
            f"This run repeats its parent's data: it reads {', '.join(shared)} from sample 0, in the same order as the "
            f"parent did for {parent.step:,} steps. Change run.seed, or leave out run.init_weights_only to read on."
        )
