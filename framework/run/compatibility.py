"""Whether a job may start from its checkpoint, by the configs, the model and the data, and the advice if it may not."""

import json
import logging
import re
import shlex
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from framework.checkpoint.manifest import Checkpoint, Identity
from framework.config import Config
from framework.config.changes import config_changes, differences, meaning_of, result_changes
from framework.config.data import DataConfig
from framework.config.schema import RunConfig
from framework.config.values import Change
from framework.data.encoder import tokenizer_fingerprint
from framework.data.schedule import BatchSchedule
from framework.model.building.architecture import has_tokenizer, stated_value
from framework.model.building.overrides import ROPE_KEYS
from framework.model.building.pretrained import moved_tokens
from framework.model.structure import persistent_buffers, token_tables
from framework.model.tokenizer import added_tokens, load_tokenizer
from framework.run.resume_point import ResumePoint, known_start, stages_begun
from framework.system.errors import UserError
from framework.system.files import exists
from framework.system.redaction import redact, without_secrets
from framework.system.remote import locate

log = logging.getLogger(__name__)

_REMEDIES = (Change.STAGE, Change.BRANCH, Change.WEIGHTS, None)
"""The ways to make a change, from the one that keeps the most of the run, to a new run."""


class Cause(NamedTuple):
    text: str
    remedy: Change | None
    override: str | None = None
    """An override that removes this cause, and leaves the run in its folder."""


def refuse(point: ResumePoint, config: Config, causes: Sequence[Cause]) -> None:
    if causes:
        assert point.checkpoint is not None
        if point.is_own and point.checkpoint.is_imported:
            heading = f"{point.checkpoint.path} was imported with another config:"
            advice = "Run `pretrain import` again, with this one."
        else:
            heading = f"Cannot resume from {point.checkpoint.path}, because these changed:"
            advice = _advice(point, config, causes)
        raise UserError("\n  ".join([heading, *(each.text for each in causes)]) + "\n" + advice)


def _advice(point: ResumePoint, config: Config, causes: Sequence[Cause]) -> str:
    checkpoint, remedy = point.checkpoint, max((cause.remedy for cause in causes), key=_REMEDIES.index)
    assert checkpoint is not None
    if remedy != Change.STAGE and all(cause.override for cause in causes):
        overrides = list(dict.fromkeys(str(cause.override) for cause in causes))
        return f"To go on as the run has trained, add these overrides:\n  {shlex.join(overrides)}"
    suffix = next(f"-{number}" for number in count(2) if not exists(Path(f"{config.run.dir}-{number}")))
    folder = overrides_for_sibling(config, suffix) if point.is_own else []
    parent = [f"run.init_from={checkpoint.path}"] if point.is_own else []
    schedule = ["schedule={name: linear}"] if config.schedule.name == "cooldown" else []
    weights_only = ["run.init_weights_only=false"] if config.run.init_weights_only else []
    if remedy is None:
        orphan = ["run.init_from=null", *weights_only] if config.run.init_from else []
        return _offer("start a new run, which these weights do not fit", [*folder, *orphan, *schedule])
    if remedy == Change.WEIGHTS:
        return _offer("take only the weights", [*folder, *parent, "run.init_weights_only=true", *schedule])
    needs_stage = any(cause.remedy == Change.STAGE and not cause.override for cause in causes)
    overrides = _as_a_stage(point, config) if needs_stage else [cause.override for cause in causes if cause.override]
    total = point.plan.total_steps
    if checkpoint.step == total and config.train.duration == checkpoint.config.train.duration:
        overrides.append(f"train.duration={2 * checkpoint.step}")
    if remedy == Change.BRANCH:
        return _offer(f"branch at step {checkpoint.step}", [*folder, *parent, *weights_only, *overrides])
    advice = _offer(f"make the change a stage that follows step {checkpoint.step}", overrides)
    return advice + ("\nTo take only the weights instead, set run.init_weights_only=true." if point.is_branch else "")


def overrides_for_sibling(config: Config, suffix: str) -> list[str]:
    """The overrides that give another run of this config places of its own."""
    places = {"run.dir": config.run.dir, "checkpoint.mirror": config.checkpoint.mirror}
    return [f"{key}={place}{suffix}" for key, place in places.items() if place]


def _offer(purpose: str, overrides: list[str]) -> str:
    return f"Undo that. Or, to {purpose}, add these overrides:\n  {shlex.join(overrides)}"


def _as_a_stage(point: ResumePoint, config: Config) -> list[str]:
    """Keep the checkpoint's past, and take from the next step on what the config wants by then."""
    assert point.checkpoint is not None
    old, step = point.checkpoint.config, point.checkpoint.step
    past, passed = (stages_begun(each, point.past(config), step) for each in (old, config))
    was, wanted = old.by_stage()[past], config.by_stage()[passed]
    stage: dict[str, Any] = {}
    if wanted.train.global_batch_size != was.train.global_batch_size:
        stage["global_batch_size"] = wanted.train.global_batch_size
    if wanted.data.seq_len != was.data.seq_len:
        stage["seq_len"] = wanted.data.seq_len
    for new in config.train.stages[:passed]:
        if new.overrides and new not in old.train.stages[:past]:
            stage["overrides"] = stage.get("overrides", {}) | new.overrides
    before, after = (
        [each.model_dump(mode="json", exclude_defaults=True) for each in stages]
        for stages in (old.train.stages[:past], config.train.stages[passed:])
    )
    overrides = [f"train.stages={json.dumps([*before, *([{'start': step, **stage}] if stage else []), *after])}"]
    if old.train.global_batch_size != config.train.global_batch_size:
        overrides.append(f"train.global_batch_size={old.train.global_batch_size}")
    return overrides + ([f"data.seq_len={old.data.seq_len}"] if old.data.seq_len != config.data.seq_len else [])


_MEANING_OF_WEIGHTS = re.compile(
    r"(text_config\.)?(model_type|\w*heads?|\w*head_dim|tie_word_embeddings)|lora\.(r|alpha)|base weights"
)
"""With another value of these, weights of the same shapes compute something else."""


def adds_tokens(parent: Checkpoint, config: Config, tokenizer: Any) -> bool:
    """Whether the tokenizer is the parent's, with tokens that the config adds."""
    was, now = added_tokens(parent.config), added_tokens(config)
    return set(was) < set(now) and _keeps_ids(parent, tokenizer)


def _keeps_ids(parent: Checkpoint, tokenizer: Any) -> bool:
    """A checkpoint that was copied into another run lies beside a tokenizer that is not its own."""
    if not has_tokenizer(parent.run.model):
        return False
    own = load_tokenizer(str(parent.run.model), parent.config.model.trust_remote_code)
    is_own = tokenizer_fingerprint(own) == parent.manifest.identity.tokenizer.get("fingerprint")
    return is_own and not moved_tokens(own, tokenizer)


def grown_tables(parent: Checkpoint, meta_model: Any) -> set[str]:
    """The parameters with a row for each token, of which the parent's checkpoint has only the first rows, or none."""
    tables = token_tables(meta_model) if hasattr(meta_model, "get_input_embeddings") else []
    parameters = {parameter for table in tables for parameter in table.parameters(recurse=False)}
    grown = set()
    for name, parameter in meta_model.named_parameters():
        saved = parent.manifest.tensors.get(f"weight/{name}", {}).get("shape")
        if saved is None:
            is_grown = parameter in parameters and parameter.requires_grad and bool(parent.config.model.lora)
        else:
            is_grown = (parameter in parameters or not tables) and saved[1:] == [*parameter.shape[1:]]
            is_grown = is_grown and saved[:1] < [*parameter.shape[:1]]
        grown |= {name} if is_grown else set()
    return grown


def misfits(checkpoint: Checkpoint, config: Config, meta_model: nn.Module, grown: set[str]) -> Iterator[str]:
    """A clause for each weight that only the checkpoint or only the model has, or that has another shape in each."""
    saved = {key[7:]: entry["shape"] for key, entry in checkpoint.manifest.tensors.items() if key.startswith("weight/")}
    tensors = dict(meta_model.named_parameters()) | persistent_buffers(meta_model)
    needed = {name: [*each.shape] for name, each in tensors.items() if each.requires_grad or not config.model.lora}
    for name in saved | needed:
        if saved.get(name) != needed.get(name) and name not in grown:
            yield f"{name} is {saved.get(name, 'missing')} there, and {needed.get(name, 'missing')} here"


def check_weights_alone(
    parent: Checkpoint, config: Config, identity: Identity, meta_model: nn.Module, tokenizer: Any
) -> None:
    """Refuse a parent whose weights would mean something else in this run, under `run.init_weights_only`."""
    _check_tokenizer(parent, config, identity.tokenizer, tokenizer)
    grown = grown_tables(parent, meta_model) if adds_tokens(parent, config, tokenizer) else set()
    was, now = parent.manifest.identity.model, identity.model
    was, now = ({key: value for key, value in side.items() if key in was and key in now} for side in (was, now))
    changes = dict(differences(was, now))
    faults = [text for key, text in changes.items() if _MEANING_OF_WEIGHTS.fullmatch(key)]
    if faults := faults + list(misfits(parent, config, meta_model, grown)):
        raise UserError(
            f"run.init_from: {parent.path} is of another model: {faults[0]}. Give this run the parent's model section."
        )
    staged = [
        value
        for keys, value in (parent.manifest.stage.model if parent.manifest.stage else ())
        if keys[-1] == "rope_parameters"
    ]
    is_chosen = any("rope_parameters" in key for key in changes) or any(
        stated_value(config.model, key) != stated_value(parent.config.model, key) for key in ROPE_KEYS
    )
    if staged and not is_chosen:
        raise UserError(
            f"run.init_from: the parent's stages had set rope_parameters to {staged[0]}, and this config has those of "
            "its first stage. Set them in model.overrides."
        )


def _check_tokenizer(parent: Checkpoint, config: Config, identity: dict[str, Any], tokenizer: Any) -> None:
    """Weights that are taken alone are of no use under other ids."""
    was = parent.manifest.identity.tokenizer.get("fingerprint")
    if (
        was is None
        or identity.get("fingerprint", was) == was
        or config.tokenizer.replace
        or _keeps_ids(parent, tokenizer)
    ):
        return
    if config.tokenizer.train:
        raise UserError(
            f"run.init_from: the tokenizer of {parent.path} is not in {parent.run.model}, and tokenizer.train gives "
            "other ids. Copy the parent's model/ folder there, or name that folder in tokenizer.pretrained."
        )
    raise UserError(
        f"run.init_from: the tokenizer is not that of {parent.path}, so its weights would stand for other tokens. Name "
        f"{parent.run.model} in tokenizer.pretrained, or set tokenizer.replace=true."
    )


_STAGED = r"the model's (text_config\.)?(rope_|max_position_embeddings)"


def check_resumable_config(point: ResumePoint, config: Config) -> None:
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


def check_source_weights(data: DataConfig, point: ResumePoint) -> None:
    """Refuse a weight for only some sources, unless the run has begun that way."""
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


def check_resumable_model(
    point: ResumePoint, config: Config, identity: Identity, meta_model: nn.Module, tokenizer: Any
) -> None:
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


def check_resumable_data(point: ResumePoint, config: Config, identity: Identity, schedule: BatchSchedule) -> None:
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
            yield Cause(
                f"{source} has other content, other text held out or left out, or a lower max_tokens", Change.BRANCH
            )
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
    had, sources = parent.manifest.identity.corpus.values(), config.data.training_sources
    sampled = {each.path for each in parent.config.data.sources if each.max_tokens}
    resampled = {name for name, each in sources.items() if each.max_tokens and redact(each.path) in sampled}
    shared = [name for name, identity in corpus.items() if identity in had or name in resampled]
    if shared and config.run.seed == parent.config.run.seed:
        log.warning(
            f"This run repeats its parent's data: it reads {', '.join(shared)} from sample 0, in the same order as the "
            f"parent did for {parent.step:,} steps. Change run.seed, or leave out run.init_weights_only to read on."
        )
