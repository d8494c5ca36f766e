"""Whether a job may resume from its checkpoint: first by the configs, then by the model, and then by the data."""

import json
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import nn

from framework.checkpoint.manifest import Checkpoint, Identity
from framework.config import Config
from framework.config.changes import config_changes, differences, meaning_of, result_changes
from framework.config.data import DataConfig
from framework.config.schema import RunConfig
from framework.config.values import Change
from framework.data.schedule import BatchSchedule
from framework.run.parent import adds_tokens, check_weights_alone, grown_tables, misfits
from framework.run.refusal import Cause, refuse
from framework.run.resume_point import ResumePoint, known_start, stages_begun
from framework.system.errors import UserError
from framework.system.files import exists
from framework.system.redaction import without_secrets
from framework.system.remote import locate

log = logging.getLogger(__name__)

_STAGED = r"the model's (text_config\.)?(rope_|max_position_embeddings)"


def check_config(point: ResumePoint, config: Config) -> None:
    if not (checkpoint := point.continued):
        return
    if (
        point.is_own
        and "dir" not in config.run.model_fields_set
        and (other := result_changes(checkpoint.config, config))
    ):
        raise UserError(
            f"This config names no run.dir, and {config.run.dir} holds a run with other settings: {'; '.join(other)}. "
            f"Give it a run.dir of its own. To change that run, set run.dir={config.run.dir}."
        )
    old, past = checkpoint.config, point.past(config)
    fixed = Change.STAGE, Change.WEIGHTS, *([] if point.is_branch else [Change.BRANCH])
    causes = [Cause(text, meaning_of(key)) for key, text in config_changes(old, config, *fixed).items()]
    changes = config_changes(old, config)
    if point.is_own and _has_other_parent(old.run, config.run):
        causes += [Cause(text, None) for key, text in changes.items() if key.startswith("run.init_")]
    if _name_of(old.optimizer.factory) != _name_of(config.optimizer.factory):
        causes.append(Cause(changes["optimizer.factory"], Change.WEIGHTS))
    was, now = (
        [
            stage.model_dump(mode="json", exclude={"micro_batch_size"}) | {"start": known_start(stage, past)}
            for stage in side.train.stages[: stages_begun(side, past, checkpoint.step)]
        ]
        for side in (old, config)
    )
    for _, text in differences(was, now, "train.stages."):
        causes.append(Cause(f"{text}, before step {checkpoint.step + 1}", Change.STAGE))
    if config.train.duration.unit == "steps":
        causes += _duration_causes(point, int(config.train.duration.amount))
    refuse(point, config, causes)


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
    """A factory's name, without its file, which may move."""
    return (factory or "").rpartition(":")[2]


def _duration_causes(point: ResumePoint, total_steps: int) -> list[Cause]:
    step = point.step
    if point.is_branch and step >= total_steps:
        raise UserError(
            f"train.duration is {total_steps} steps, counted from the parent's start, and run.init_from is at step "
            f"{step} already. Lengthen it, or set run.init_weights_only=true to start at step 1."
        )
    text = f"train.duration is {total_steps} steps, but the run is at step {step} already"
    return [Cause(text, Change.WEIGHTS)] if step > total_steps else []


def check_model(point: ResumePoint, config: Config, identity: Identity, meta_model: nn.Module, tokenizer: Any) -> None:
    """Compare the tokenizer, the model and the order of samples with the checkpoint's."""
    if not (checkpoint := point.continued):
        if point.checkpoint:
            check_weights_alone(point.checkpoint, config, identity, meta_model, tokenizer)
        return
    parts = {part: getattr(identity, part) for part in ("tokenizer", "model", "data_order")}
    has_new_tokens = adds_tokens(checkpoint, config, tokenizer)
    grown = grown_tables(checkpoint, meta_model) if has_new_tokens else set()
    misfit = next(misfits(checkpoint, config, meta_model, grown), None)
    if has_new_tokens and not misfit:
        parts = {part: _without_sizes(facts) for part, facts in parts.items() if part != "tokenizer"}
    remedy, causes = None if misfit else Change.WEIGHTS, []
    for part, facts in parts.items():
        override = _override_as_trained(checkpoint, config, facts) if part == "model" else None
        for text in identity_changes(checkpoint, part, facts, branch=point.is_branch):
            hint = ". A stage's overrides can change that." if re.match(_STAGED, text) and not override else ""
            causes.append(Cause(text + hint, remedy, override))
    if has_new_tokens and not misfit and point.is_own:
        size = checkpoint.manifest.identity.tokenizer["size"]
        causes.append(Cause(f"the tokenizer's size was {size}, and is {len(tokenizer)}", Change.BRANCH))
    refuse(point, config, causes or ([Cause(misfit, None)] if misfit else []))


def _override_as_trained(checkpoint: Checkpoint, config: Config, model: dict[str, Any]) -> str | None:
    """The override that brings back the checkpoint's model, if the same settings now describe another one."""
    saved, changed = checkpoint.manifest.identity.model, config_changes(checkpoint.config, config, Change.COMPARED)
    if (lora := checkpoint.config.model.lora) and changed.keys() == {"model.lora.targets"}:
        return f"model.lora.targets={json.dumps(lora.targets)}"
    differing = [key for key in saved.keys() & model.keys() if saved[key] != model[key] and key != "parameter shapes"]
    if not config.model.overrides or any(key.startswith(("model.", "tokenizer.")) for key in changed):
        return None
    if not differing or any(" " in key for key in differing):  # Such a key is none of transformers'.
        return None
    was, now = ({key: side[key] for key in differing} for side in (saved, model))
    names = {name for key, _ in differences(was, now) for name in key.split(".")}
    kept = {key: value for key, value in config.model.overrides.items() if key not in names}
    return f"model.overrides={json.dumps(kept | was, sort_keys=True)}"


def _without_sizes(facts: dict[str, Any]) -> dict[str, Any]:
    """What new tokens leave as it is."""
    kept = {key: value for key, value in facts.items() if "vocab_size" not in key and key != "parameter shapes"}
    return kept | {key: _without_sizes(kept[key]) for key in kept.keys() & {"text_config"}}


def check_data(point: ResumePoint, config: Config, identity: Identity, schedule: BatchSchedule) -> None:
    if not (checkpoint := point.continued):
        if point.checkpoint:
            _warn_of_repeated_data(point.checkpoint, config, identity.corpus)
        return
    causes = _duration_causes(point, schedule.total_steps)
    known = stages_begun(config, point.past(config), checkpoint.step)
    for index, start in list(enumerate(schedule.timeline.stage_starts[1:]))[known:]:
        if start < checkpoint.step:
            text = f"train.stages.{index} would follow step {start}, which is over"
            causes.append(Cause(text, Change.STAGE, f"train.stages.{index}.start={checkpoint.step}"))
    if point.is_own:
        causes += _corpus_causes(checkpoint.manifest.identity, config.data, identity)
        causes += [
            Cause(text, Change.BRANCH) for text in _validation_changes(checkpoint, config.data, identity.validation)
        ]
    refuse(point, config, causes)


def identity_changes(checkpoint: Checkpoint, part: str, identity: dict[str, Any], *, branch: bool = False) -> list[str]:
    """`part` is the model or the tokenizer. A key that only one side has comes from another release of a library."""
    old = getattr(checkpoint.manifest.identity, part)
    shared = (old.keys() & identity.keys()) - ({"first weights", "hub id"} if branch else set())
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


def _corpus_causes(saved: Identity, data: DataConfig, now: Identity) -> Iterator[Cause]:
    """Sources may be added, moved and renamed, but each that the run has read must still be there as it was."""
    for name, content in saved.corpus.items():
        source = f"the corpus: source '{name}'"
        if content in now.corpus.values():
            if len({each.token_files[content] for each in (saved, now) if content in each.token_files}) > 1:
                yield Cause(f"{source} has other content", Change.BRANCH)
        elif name in saved.outdated:
            if name in now.corpus:
                override = f"data.sources.{[*data.training_sources].index(name)}.name={name}-2"
                yield Cause(
                    f"{source} gives other tokens now. Under a new name it starts again", Change.BRANCH, override
                )
        elif name in now.corpus:
            yield Cause(f"{source} has other content, or another share held out", Change.BRANCH)
        elif not data.is_retired(name):
            yield Cause(f"{source} is gone (give it weight 0 instead)", Change.BRANCH)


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


def _warn_of_repeated_data(parent: Checkpoint, config: Config, corpus: dict[str, str]) -> None:
    """A run that takes only the weights starts its data anew."""
    shared = [name for name, identity in corpus.items() if identity in parent.manifest.identity.corpus.values()]
    if shared and config.run.seed == parent.config.run.seed:
        log.warning(
            f"This run repeats its parent's data: it reads {', '.join(shared)} from sample 0, in the same order as the "
            f"parent did for {parent.step:,} steps. Change run.seed, or leave out run.init_weights_only to read on."
        )
