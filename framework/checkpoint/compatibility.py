"""What may change between a checkpoint and the job that resumes from it."""

import logging
import re
from typing import Any

from torch import nn

from framework.checkpoint.config_changes import changes_under, config_changes, differences
from framework.checkpoint.manifest import Checkpoint
from framework.checkpoint.refusal import Cause, Remedy, refuse
from framework.checkpoint.resume_point import ResumePoint
from framework.checkpoint.stage_starts import PinnedStarts
from framework.config import Config
from framework.data.loaders.batch_schedule import BatchSchedule
from framework.errors import UserError
from framework.model.tokenizer import added_tokens
from framework.redaction import is_secret, is_secret_name, without_secrets
from framework.storage.files import exists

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
    fixed = {key: remedy for key, remedy in _FIXED_KEYS.items() if not (point.is_branch and key in _FREE_IN_A_BRANCH)}
    old, pinned = checkpoint.config, PinnedStarts.of(point, config)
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


def deliberate_changes(point: ResumePoint, config: Config) -> list[str]:
    changes = config_changes(point.continued.config, config) if point.continued else {}
    return changes_under(changes, _DELIBERATE + _FREE_IN_A_BRANCH)


def identity_causes(point: ResumePoint, config: Config, identity: dict[str, Any], meta_model: nn.Module) -> list[Cause]:
    """Compare the tokenizer, the model and the order of samples with the checkpoint's."""
    if not (checkpoint := point.continued):
        if point.checkpoint:
            _check_parents_tokenizer(point.checkpoint, config, identity["tokenizer"])
        return []
    saved = {key: entry["shape"] for key, entry in checkpoint.manifest["tensors"].items()}
    needed = {name: each for name, each in meta_model.named_parameters() if each.requires_grad or not config.model.lora}
    fits = all(saved.get(f"weight/{name}") == list(each.shape) for name, each in needed.items())
    if fits and config.model.freeze != checkpoint.config.model.freeze:  # That is a cause of its own.
        identity = identity | {"model": {k: v for k, v in identity["model"].items() if k != "parameter shapes"}}
    texts = [
        text
        for part, facts in identity.items()
        for text in identity_changes(checkpoint, part, facts, branch=point.is_branch)
    ]
    hinted = (f"{text}. A stage's overrides can change that." if re.match(_STAGED, text) else text for text in texts)
    return [Cause(text, Remedy.WEIGHTS if fits else Remedy.NEW_RUN) for text in hinted]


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
    for index, start in list(enumerate(schedule.timeline.starts[1:]))[known:]:
        if start < checkpoint.step:
            text = f"train.stages.{index} would follow step {start}, which is over"
            causes.append(Cause(text, Remedy.STAGE, f"train.stages.{index}.start={checkpoint.step}"))
    if point.is_own:
        causes += corpus_causes(checkpoint, identity["corpus"])
        causes += _token_file_causes(checkpoint, identity["token files"], identity["corpus"])
    return causes


def identity_changes(checkpoint: Checkpoint, part: str, identity: dict[str, Any], *, branch: bool = False) -> list[str]:
    """`part` is the model or the tokenizer. A key that only one side has comes from another release of a library."""
    old = checkpoint.manifest["identity"][part]
    shared = (old.keys() & identity.keys()) - ({"first weights", "hub id"} if branch else set())
    # Release 1 stored credentials with the rest. A fingerprint looks like one, and must still be compared.
    shared -= {key for key in shared if is_secret_name(key) and is_secret(key, old[key])}
    was, now = (
        {key: without_secrets(item) if isinstance(item, dict) else item for key, item in side.items() if key in shared}
        for side in (old, identity)
    )
    changes = dict(differences(was, now, f"the {part}'s "))
    if changes.pop(f"the {part}'s parameter shapes", None) and not changes:  # A digest, which tells nobody anything.
        return [f"the {part}'s parameters have other names or shapes"]
    return list(changes.values())


def corpus_causes(checkpoint: Checkpoint, identity: dict[str, str]) -> list[Cause]:
    """Sources may be added, moved and renamed, but each that the run has read must still be there as it was."""
    problems = [
        f"the corpus: source '{name}' "
        + ("has other content, or another share held out" if name in identity else "is gone (give it weight 0 instead)")
        for name, content in checkpoint.manifest["identity"]["corpus"].items()
        if content not in identity.values()
    ]
    return [Cause(text, Remedy.BRANCH) for text in problems]


def _token_file_causes(checkpoint: Checkpoint, contents: dict[str, str], corpus: dict[str, str]) -> list[Cause]:
    """A source's identity has only samples of a large token file. `contents` has a hash of all of it, by identity."""
    saved = checkpoint.manifest["identity"].get("token files")
    names = {identity: name for name, identity in corpus.items()}
    if saved is None and contents:
        log.warning(
            "Release 1 kept only samples of the token files of %s, so a change up to now would not show. "
            "From here on all of their tokens are checked.",
            ", ".join(names[identity] for identity in contents),
        )
    changed = [identity for identity, content in contents.items() if (saved or {}).get(identity, content) != content]
    return [Cause(f"the corpus: source '{names[identity]}' has other content", Remedy.BRANCH) for identity in changed]


def _check_parents_tokenizer(parent: Checkpoint, config: Config, identity: dict[str, Any]) -> None:
    """Weights that are taken alone are of no use under other ids."""
    was = parent.manifest["identity"]["tokenizer"].get("fingerprint")
    if was is None or identity.get("fingerprint", was) == was:
        return
    adds_tokens = added_tokens(config) != added_tokens(parent.config)
    if config.tokenizer.train and not (adds_tokens and exists(parent.run.model / "tokenizer.json")):
        raise UserError(
            f"run.init_from: the tokenizer of {parent.path} is not in {parent.run.model}, and tokenizer.train gives "
            "other ids. Copy the parent's model/ folder there, or name that folder in tokenizer.pretrained."
        )
    if not config.tokenizer.train:
        log.warning("The tokenizer is not that of %s, so its weights may stand for other tokens", parent.path)


def _warn_of_repeated_data(parent: Checkpoint, config: Config, corpus: dict[str, str]) -> None:
    """A run that takes only the weights starts its data anew."""
    shared = [name for name, identity in corpus.items() if identity in parent.manifest["identity"]["corpus"].values()]
    if shared and config.run.seed == parent.config.run.seed:
        log.warning(
            f"This run repeats its parent's data: it reads {', '.join(shared)} from sample 0, in the same order as the "
            f"parent did for {parent.step:,} steps. Change run.seed, or leave out run.init_weights_only to read on."
        )
