"""Whether a run can take over its parent's weights. Of the model and the tokenizer, it may only add tokens."""

import re
from collections.abc import Iterator
from typing import Any

from torch import nn

from framework.checkpoint.manifest import Checkpoint, Identity
from framework.config import Config
from framework.config.changes import differences
from framework.data.encoder import tokenizer_fingerprint
from framework.model.building.architecture import has_tokenizer, stated_value
from framework.model.building.overrides import ROPE_KEYS
from framework.model.building.vocabulary import moved_tokens
from framework.model.structure import persistent_buffers, token_tables
from framework.model.tokenizer import added_tokens, load_tokenizer
from framework.system.errors import UserError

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
