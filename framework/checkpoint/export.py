"""From checkpoints to a Hugging Face folder."""

import copy
import json
import math
import shutil
from collections.abc import Sequence
from functools import reduce
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.dynamic_module_utils import custom_object_save
from transformers.utils import cached_file

from framework.checkpoint.export_weights import SHARD_BYTES, ExportWeights, WrittenShard
from framework.checkpoint.legacy import warn_if_scrambled
from framework.checkpoint.manifest import Checkpoint
from framework.checkpoint.tensors import write_tensors
from framework.errors import UserError
from framework.model.building.lora import adapter_key, adapter_settings, base_fingerprint
from framework.model.structure import fill, meta_copy
from framework.redaction import is_secret
from framework.storage import hub
from framework.storage.files import entries, exists, is_valid_json, read_bytes, write_folder
from framework.storage.remote import Location
from framework.storage.retry import retry_loading
from framework.storage.run_folder import read_optional_json

PROVENANCE = "training.json"
"""Says which checkpoints an export came from."""
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
GENERATION_CONFIG = "generation_config.json"
_PROCESSOR_FILES = (
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    *("audio_tokenizer_config.json", "chat_template.json"),
)


def describe_model(folder: Path, meta_model: Any, tokenizer: PreTrainedTokenizerBase | None) -> None:
    """Write all of a Hugging Face folder but the weights, so that exports need nothing from outside the run."""

    def fill(draft: Path) -> None:
        if tokenizer is not None:
            tokenizer.save_pretrained(draft)
        if not isinstance(meta_model, PreTrainedModel):
            return
        config = copy.deepcopy(meta_model.config)
        config.architectures = [type(meta_model).__name__]
        if meta_model.is_remote_code():
            custom_object_save(meta_model, draft, config=config)
        config.save_pretrained(draft)
        if meta_model.can_generate():
            # `save_pretrained` refuses what many published models have, such as a temperature without sampling.
            generation = meta_model.generation_config
            generation.to_json_file(draft / GENERATION_CONFIG, use_diff=True, keys_to_pop=["compile_config"])
        if adapter := adapter_settings(meta_model):
            adapter.save_pretrained(draft)
        if config.sub_configs:
            _copy_processor(meta_model.name_or_path, draft)

    write_folder(folder, fill, replace=True)


def is_described(folder: Path) -> bool:
    """Whether what `describe_model` wrote is there, and no file of it is cut short."""
    return exists(folder) and all(is_valid_json(path) for path in entries(folder) if path.suffix == ".json")


def _copy_processor(source: str, folder: Path) -> None:
    """The export of a multimodal model needs these files to take images and sound."""
    if not source or Path(source).is_file():
        return
    if Path(source).is_dir():
        found = [path for path in entries(Path(source)) if path.name in _PROCESSOR_FILES]
    else:
        options = {"revision": hub.model_commit(source), "_raise_exceptions_for_missing_entries": False}
        found = [Path(path) for name in _PROCESSOR_FILES if (path := cached_file(source, name, **options))]
    for path in found:
        shutil.copyfile(path, folder / path.name)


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
    weights, last = ExportWeights(checkpoints, dtype, meta_model), checkpoints[-1]
    for checkpoint in checkpoints:
        warn_if_scrambled(checkpoint)

    def fill(draft: Path) -> None:
        shutil.copytree(last.run.model, draft, dirs_exist_ok=True)
        stage = last.manifest.get("stage", {})
        if stage:
            _describe_stage(draft, stage)
        if (draft / ADAPTER_CONFIG).exists():
            _write_adapter(draft, weights, trim=not merge)
            if merge:
                _merge_adapter(draft, dtype, shard_bytes, last)
            else:  # With a config beside it, transformers would look for the base model's weights in this folder.
                (draft / "config.json").unlink()
        elif saves_itself(meta_model):
            _filled(meta_model, weights).save_pretrained(str(draft))
        else:
            weights.write(draft, shard_bytes, ready)
            if isinstance(meta_model, PreTrainedModel):
                config = json.loads((draft / "config.json").read_text()) | {"dtype": str(dtype).removeprefix("torch.")}
                # Release 1 kept whatever `model.config` held, a hub token too.
                config = {key: value for key, value in config.items() if not is_secret(key, value)}
                (draft / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        checksums = [checkpoint.manifest["checksum"] for checkpoint in checkpoints]
        provenance = last.manifest["state"]["progress"] | {"checkpoints": checksums}
        provenance |= {"stage": stage["index"], "seq_len": stage["seq_len"]} if stage else {}
        (draft / PROVENANCE).write_text(json.dumps(provenance, indent=2) + "\n")

    write_folder(destination, fill, replace=True)


def _describe_stage(folder: Path, stage: dict[str, Any]) -> None:
    """`model/` describes the first stage. A change is the keys that lead to a value, and the new value."""
    files = {"config.json": stage["model"]}
    if read_optional_json(folder / "tokenizer_config.json").get("model_max_length", math.inf) < stage["seq_len"]:
        files["tokenizer_config.json"] = [(["model_max_length"], stage["seq_len"])]
    for name, changes in files.items():
        if changes:
            settings = json.loads(read_bytes(folder / name))
            for (*outer, key), value in changes:
                reduce(dict.__getitem__, outer, settings)[key] = value
            (folder / name).write_text(json.dumps(settings, indent=2) + "\n")


def saves_itself(meta_model: nn.Module | None) -> bool:
    """Whether an export runs a user's own `save_pretrained`."""
    return hasattr(meta_model, "save_pretrained") and not isinstance(meta_model, PreTrainedModel)


def provenance_of(folder: Location) -> dict[str, Any]:
    """Empty if `folder` is not an export of ours."""
    return read_optional_json(folder / PROVENANCE)


def _filled(meta_model: Any, weights: ExportWeights) -> Any:
    module, saved = meta_copy(meta_model), weights.read(list(weights.bytes))
    for name, parameter in module.named_parameters():
        fill(parameter, saved[name])
    for name, buffer in module.named_buffers():
        if name in saved:
            buffer.copy_(saved[name])
    return module


def _write_adapter(folder: Path, weights: ExportWeights, *, trim: bool) -> None:
    """`trim` leaves out the rows that pad a grown embedding, which peft would find no place for."""
    config = json.loads((folder / "config.json").read_text())
    rows = config.get("adapter_vocab_size") if trim else None
    saved = weights.read(list(weights.bytes))
    tensors = {adapter_key(name): values[: None if ".lora_" in name else rows] for name, values in saved.items()}
    write_tensors(folder / ADAPTER_WEIGHTS, tensors)


def _merge_adapter(folder: Path, dtype: torch.dtype, shard_bytes: int, checkpoint: Checkpoint) -> None:
    """Unlike other exports, this holds the whole model in memory."""
    import peft

    name = base_of_adapter(folder)
    if base_fingerprint(name) != checkpoint.manifest["identity"]["model"]["base weights"]:
        raise UserError(
            f"Cannot merge: {name} no longer holds the weights that the adapter was trained on. Restore it."
        )
    trust = {"trust_remote_code": checkpoint.config.model.trust_remote_code}
    config = AutoConfig.from_pretrained(folder, **trust)  # Ours, since it has model.overrides.
    vars(config).pop("adapter_vocab_size", None)
    text = config.get_text_config()
    options: dict[str, Any] = {**trust, "revision": hub.model_commit(name)}
    published = retry_loading(lambda: AutoConfig.from_pretrained(name, **options), name)
    rows, text.vocab_size = text.vocab_size, published.get_text_config().vocab_size
    config.name_or_path = name
    options |= {"config": config, "dtype": dtype, "use_safetensors": True}
    base = retry_loading(lambda: AutoModelForCausalLM.from_pretrained(name, **options), name)
    base.resize_token_embeddings(rows, mean_resizing=False)
    embedding, head = base.get_input_embeddings(), base.get_output_embeddings()
    adapted = peft.PeftModel.from_pretrained(base, folder)
    if (embedding, head) != (base.get_input_embeddings(), base.get_output_embeddings()):
        # An adapter on one of a tied pair must not be folded into the other.
        head.weight, base.config.get_text_config().tie_word_embeddings = copy.deepcopy(head.weight), False
    merged = adapted.merge_and_unload(safe_merge=True)
    for file in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
        (folder / file).unlink()
    merged.generation_config = GenerationConfig()  # The run's own is put back, whatever transformers thinks of it.
    merged.save_pretrained(folder, max_shard_size=shard_bytes)
    if (generation := checkpoint.run.model / GENERATION_CONFIG).exists():
        shutil.copyfile(generation, folder / GENERATION_CONFIG)


def base_of_adapter(folder: Path) -> str:
    """The model that the adapter in `folder` was trained on. One on the hub is pinned to the commit of that time."""
    settings = json.loads(read_bytes(folder / ADAPTER_CONFIG))
    name = settings["base_model_name_or_path"]
    if commit := settings.get("revision"):
        hub.pin({hub.model_key(name): commit})
    return name
