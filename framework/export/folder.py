"""From checkpoints to a Hugging Face folder."""

import json
import math
import shutil
from collections.abc import Sequence
from functools import reduce
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from framework.checkpoint.manifest import Checkpoint, LaterStage
from framework.export.adapters import ADAPTER_CONFIG, base_of_adapter, write_adapter, write_merged
from framework.export.deletion import spare_users_files
from framework.export.description import REST, SOURCE, is_described, make_portable
from framework.export.provenance import provenance_for, write_provenance
from framework.export.weights import SHARD_BYTES, ExportWeights, WrittenShard
from framework.model.building.lora import base_fingerprint
from framework.model.structure import fill, meta_copy
from framework.system.errors import RunError, UserError
from framework.system.files import read_bytes, write_folder
from framework.system.run_folder import read_optional_json

REST_OF_SOURCE = "rest-of-source"
"""An export's subfolder for the tensors of a wrapper that did not train. Loaders would have no place for them."""


def export(
    checkpoints: Sequence[Checkpoint],
    destination: Path,
    meta_model: nn.Module | None,
    dtype: torch.dtype,
    *,
    merge: bool = False,
    shard_bytes: int = SHARD_BYTES,
    ready: Sequence[WrittenShard] = (),
) -> None:
    """Export the mean of the checkpoints' weights. `merge` folds adapters into their base model.

    `ready` are shards of it that other ranks have written.
    """
    last, description = checkpoints[-1], checkpoints[-1].run.model
    if not is_described(description):
        raise RunError(f"{description} is gone or damaged, and exports need it. The run's next start writes it again.")
    if merge and base_fingerprint(base := base_of_adapter(description)) != last.manifest.identity.model["base weights"]:
        raise UserError(
            f"Cannot merge: {base} no longer holds the weights that the adapter was trained on. Restore it."
        )
    weights = ExportWeights.of(checkpoints, dtype, meta_model)

    def fill(draft: Path) -> None:
        shutil.copytree(description, draft, dirs_exist_ok=True, ignore=shutil.ignore_patterns(SOURCE))
        if stage := last.manifest.stage:
            _describe_stage(draft, stage)
        trust = last.config.model.trust_remote_code
        written = write_weights(draft, weights, shard_bytes, ready, merge=merge, trust_remote_code=trust)
        if (description / REST).exists():
            (draft / REST_OF_SOURCE).mkdir()
            shutil.copyfile(description / REST, draft / REST_OF_SOURCE / "model.safetensors")
        write_provenance(draft, provenance_for(checkpoints), {shard.path.name: shard.checksum for shard in written})
        spare_users_files(destination)

    write_folder(destination, fill, replace=True)


def write_weights(
    folder: Path,
    weights: ExportWeights,
    shard_bytes: int = SHARD_BYTES,
    ready: Sequence[WrittenShard] = (),
    *,
    merge: bool = False,
    trust_remote_code: bool = False,
) -> list[WrittenShard]:
    """Complete a copy of the run's `model/`. It returns the files whose checksums are known by then."""
    written = []
    if merge:
        write_merged(folder, weights, shard_bytes, trust_remote_code=trust_remote_code)
    elif (folder / ADAPTER_CONFIG).exists():
        write_adapter(folder, weights)
    elif saves_itself(weights.meta_model):
        _filled(weights).save_pretrained(str(folder))
        return []
    else:
        written = weights.write(folder, shard_bytes, ready)
    make_portable(folder, str(weights.dtype).removeprefix("torch."))
    return written


def _describe_stage(folder: Path, stage: LaterStage) -> None:
    """`model/` describes the first stage. A change is the keys that lead to a value, and the new value."""
    files = {"config.json": stage.model}
    if read_optional_json(folder / "tokenizer_config.json").get("model_max_length", math.inf) < stage.seq_len:
        files["tokenizer_config.json"] = [(("model_max_length",), stage.seq_len)]
    for name, changes in files.items():
        if changes:
            settings = json.loads(read_bytes(folder / name))
            for (*outer, key), value in changes:
                reduce(dict.__getitem__, outer, settings)[key] = value
            (folder / name).write_text(json.dumps(settings, indent=2) + "\n")


def saves_itself(meta_model: nn.Module | None) -> bool:
    """Whether an export runs a user's own `save_pretrained`."""
    return hasattr(meta_model, "save_pretrained") and not isinstance(meta_model, PreTrainedModel)


def _filled(weights: ExportWeights) -> Any:
    assert weights.meta_model is not None
    module, saved = meta_copy(weights.meta_model), weights.read(list(weights.bytes))
    for name, parameter in module.named_parameters():
        fill(parameter, saved[name])
    for name, buffer in module.named_buffers():
        if name in saved:
            buffer.copy_(saved[name])
    return module
