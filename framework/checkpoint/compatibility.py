"""What may change between a checkpoint and the job that resumes from it."""

import logging
from collections.abc import Iterator
from typing import Any

from framework.checkpoint.manifest import Checkpoint
from framework.checkpoint.resume_point import ResumePoint
from framework.config import Config
from framework.errors import UserError
from framework.model.tokenizer import added_tokens
from framework.redaction import is_secret, is_secret_name, without_secrets
from framework.storage.files import exists

log = logging.getLogger(__name__)

_FIXED_KEYS = ("run.seed", "train.global_batch_size", "data.seq_len", "data.packing", "data.fim", "optimizer.name")
_FREE_IN_A_BRANCH = ("run.seed", "data.fim")
# Changes to these alter what is learnt, so the log must show them.
_DELIBERATE = (
    *("optimizer", "schedule", "stability", "data.sources", "data.stages", "data.isolate_documents"),
    *("model.config.output_router_logits", "model.overrides.output_router_logits"),
    *("train.duration", "train.skip_steps", "train.z_loss", "train.precision", "model.fp8"),
)


def check_config(point: ResumePoint, config: Config) -> None:
    if point.continued:
        fixed = tuple(key for key in _FIXED_KEYS if not (point.is_branch and key in _FREE_IN_A_BRANCH))
        _refuse(point.continued, _changes(point.continued, config, fixed), point.is_branch)


def deliberate_changes(point: ResumePoint, config: Config) -> list[str]:
    return _changes(point.continued, config, _DELIBERATE + _FREE_IN_A_BRANCH) if point.continued else []


def check_identity(point: ResumePoint, config: Config, identity: dict[str, Any]) -> None:
    """Compare the tokenizer, the model and the order of samples with the checkpoint's."""
    if checkpoint := point.continued:
        for part, facts in identity.items():
            _refuse(checkpoint, identity_changes(checkpoint, part, facts, branch=point.is_branch), point.is_branch)
    elif point.checkpoint:
        _check_parents_tokenizer(point.checkpoint, config, identity["tokenizer"])


def check_data(point: ResumePoint, config: Config, identity: dict[str, dict[str, str]], total_steps: int) -> None:
    if point.checkpoint is None:
        return
    if point.is_own:
        _check_corpus(point.checkpoint, identity["corpus"])
        _check_token_files(point.checkpoint, identity["token files"], identity["corpus"])
    elif point.weights_only:
        _warn_of_repeated_data(point.checkpoint, config, identity["corpus"])
    elif point.checkpoint.step >= total_steps:
        raise UserError(
            f"train.duration is {total_steps} steps, counted from the parent's start, and run.init_from is at step "
            f"{point.checkpoint.step} already. Lengthen it, or set run.init_weights_only=true."
        )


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
    changes = dict(_differences(was, now, f"the {part}'s "))
    if changes.pop(f"the {part}'s parameter shapes", None) and not changes:  # A digest, which tells nobody anything.
        return [f"the {part}'s parameters have other names or shapes"]
    return list(changes.values())


def _check_corpus(checkpoint: Checkpoint, identity: dict[str, str]) -> None:
    """Sources may be added, moved and renamed, but each that the run has read must still be there as it was."""
    problems = [
        f"the corpus: source '{name}' "
        + ("has other content, or another share held out" if name in identity else "is gone (give it weight 0 instead)")
        for name, content in checkpoint.manifest["identity"]["corpus"].items()
        if content not in identity.values()
    ]
    _refuse(checkpoint, problems, branch=False)


def _check_token_files(checkpoint: Checkpoint, contents: dict[str, str], corpus: dict[str, str]) -> None:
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
    _refuse(checkpoint, [f"the corpus: source '{names[identity]}' has other content" for identity in changed], False)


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


def _refuse(checkpoint: Checkpoint, problems: list[str], branch: bool) -> None:
    if problems:
        advice = "Undo that, or choose a new run.dir. To build on this run there, set run.init_from."
        if branch:
            advice = "Undo that, or set run.init_weights_only=true to take only the weights."
        heading = f"Cannot resume from {checkpoint.path}, because these changed:"
        raise UserError("\n  ".join([heading, *problems]) + f"\n{advice}")


def _changes(checkpoint: Checkpoint, config: Config, keys: tuple[str, ...]) -> list[str]:
    old, new = (side.model_dump(mode="json") for side in (checkpoint.config, config))
    return [text for key, text in _differences(old, new) if f"{key}.".startswith(tuple(f"{k}." for k in keys))]


def _differences(old: Any, new: Any, prefix: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(old, list) and isinstance(new, list) and any(isinstance(item, dict) for item in old + new):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from _differences(old.get(key), new.get(key), f"{prefix}{key}.")
    elif old != new:
        yield prefix[:-1], f"{prefix[:-1]} was {_shown(old)}, and is {_shown(new)}"


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        return str(value.get("path") or {key: item for key, item in value.items() if item is not None})
    return "not set" if value is None else str(value)
