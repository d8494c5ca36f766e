"""From checkpoints to a Hugging Face folder, in one process and one shard at a time."""

import copy
import json
import logging
import math
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save
from transformers.utils import cached_file

from framework import hub
from framework.checkpoint.legacy import warn_if_scrambled
from framework.checkpoint.manifest import Checkpoint
from framework.checkpoint.reading import Reader
from framework.checkpoint.tensors import write_tensors
from framework.errors import UserError
from framework.files import entries, exists, read_bytes, write_folder
from framework.folder import read_note
from framework.model.lora import adapter_key, adapter_settings, base_fingerprint
from framework.model.structure import block_of, blocks_of, fill, skeleton_of
from framework.redaction import is_secret
from framework.retry import retry_loading

log = logging.getLogger(__name__)

SHARD_BYTES = 5 * 10**9
ORIGIN = "training.json"
"""Says which checkpoints an export came from."""
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
GENERATION_CONFIG = "generation_config.json"
_PROCESSOR_FILES = (
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    *("audio_tokenizer_config.json", "chat_template.json"),
)


def describe_model(folder: Path, skeleton: Any, tokenizer: PreTrainedTokenizerBase | None) -> None:
    """Write all of a Hugging Face folder but the weights, so that exports need nothing from outside the run."""

    def fill(draft: Path) -> None:
        if tokenizer is not None:
            tokenizer.save_pretrained(draft)
        if not isinstance(skeleton, PreTrainedModel):
            return
        config = copy.deepcopy(skeleton.config)
        config.architectures = [type(skeleton).__name__]
        if skeleton.is_remote_code():
            custom_object_save(skeleton, draft, config=config)
        config.save_pretrained(draft)
        if skeleton.can_generate():
            # `save_pretrained` refuses what many published models have, such as a temperature without sampling.
            generation = skeleton.generation_config
            generation.to_json_file(draft / GENERATION_CONFIG, use_diff=True, keys_to_pop=["compile_config"])
        if adapter := adapter_settings(skeleton):
            adapter.save_pretrained(draft)
        if config.sub_configs:
            _copy_processor(skeleton.name_or_path, draft)

    write_folder(folder, fill, replace=True)


def is_described(folder: Path) -> bool:
    """Whether what `describe_model` wrote is there, and no file of it is cut short."""
    try:
        for path in entries(folder):
            if path.suffix == ".json":
                json.loads(read_bytes(path))
    except ValueError:
        log.warning("%s is damaged, and is written again", path)
        return False
    return exists(folder)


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
    skeleton: nn.Module | None,
    dtype: torch.dtype,
    *,
    merge: bool = False,
    shard_bytes: int = SHARD_BYTES,
) -> None:
    """Export the mean of the checkpoints' weights. `merge` folds adapters into their base model."""
    weights, last = _Weights(checkpoints, dtype, skeleton), checkpoints[-1]
    for checkpoint in checkpoints:
        warn_if_scrambled(checkpoint)

    def fill(draft: Path) -> None:
        shutil.copytree(last.run.model, draft, dirs_exist_ok=True)
        if (draft / ADAPTER_CONFIG).exists():
            _write_adapter(draft, weights, trim=not merge)
            if merge:
                _merge_adapter(draft, dtype, shard_bytes, last)
            else:  # With a config beside it, transformers would look for the base model's weights in this folder.
                (draft / "config.json").unlink()
        elif saves_itself(skeleton):
            _filled(skeleton, weights).save_pretrained(str(draft))
        else:
            _write_shards(draft, weights, skeleton, shard_bytes)
            if isinstance(skeleton, PreTrainedModel):
                config = json.loads((draft / "config.json").read_text()) | {"dtype": str(dtype).removeprefix("torch.")}
                # Release 1 kept whatever `model.config` held, a hub token too.
                config = {key: value for key, value in config.items() if not is_secret(key, value)}
                (draft / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        origin = {**last.manifest["state"]["progress"], "checkpoints": [c.manifest["checksum"] for c in checkpoints]}
        (draft / ORIGIN).write_text(json.dumps(origin, indent=2) + "\n")

    write_folder(destination, fill, replace=True)


def saves_itself(skeleton: nn.Module | None) -> bool:
    """Whether an export runs a user's own `save_pretrained`."""
    return hasattr(skeleton, "save_pretrained") and not isinstance(skeleton, PreTrainedModel)


def origin_of(folder: Path) -> dict[str, Any]:
    """Empty if `folder` is not an export of ours."""
    return read_note(folder / ORIGIN)


class _Weights:
    def __init__(self, checkpoints: Sequence[Checkpoint], dtype: torch.dtype, skeleton: nn.Module | None) -> None:
        self._readers, self._dtype = [Reader(checkpoint) for checkpoint in checkpoints], dtype
        self._buffers = dict(skeleton.named_buffers()) if skeleton is not None else {}
        shapes = [{name: entry["shape"] for name, entry in reader.weights.items()} for reader in self._readers]
        if any(other != shapes[0] for other in shapes):
            raise UserError("Cannot average checkpoints of different models")
        self.bytes = {name: math.prod(shape) * dtype.itemsize for name, shape in shapes[0].items()}

    def __getitem__(self, name: str) -> Tensor:
        values = self._readers[-1].weight(name)
        if not values.is_floating_point():
            return values
        stored, values = values.dtype, values.float() if len(self._readers) > 1 else values
        for reader in self._readers[:-1]:
            values += reader.weight(name)
        return values.div_(len(self._readers)).to(stored if name in self._buffers else self._dtype)


def _write_shards(folder: Path, weights: _Weights, skeleton: nn.Module | None, shard_bytes: int) -> None:
    shards = list(_shards(weights.bytes, [name for name, _ in blocks_of(skeleton)] if skeleton else [], shard_bytes))
    places: dict[str, str] = {}
    total = 0
    for number, names in enumerate(shards, 1):
        tensors = {name: weights[name] for name in names}
        if isinstance(skeleton, PreTrainedModel):  # Some families are stored under other names, experts among them.
            tensors = revert_weight_conversion(skeleton, tensors)
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors" if len(shards) > 1 else "model.safetensors"
        write_tensors(folder / file, tensors)
        places |= dict.fromkeys(tensors, file)
        total += sum(tensor.nbytes for tensor in tensors.values())
        del tensors
    if len(shards) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")


def _shards(sizes: dict[str, int], blocks: list[str], limit: int) -> Iterator[list[str]]:
    """A block stays in one shard, since converting one of its weights may need another."""
    parts: dict[str, list[str]] = {}
    for name in sizes:
        parts.setdefault(block_of(name, blocks) or name, []).append(name)
    shard: list[str] = []
    for names in parts.values():
        if shard and sum(sizes[name] for name in shard + names) > limit:
            yield shard
            shard = []
        shard += names
    yield shard


def _filled(skeleton: Any, weights: _Weights) -> Any:
    module = skeleton_of(skeleton)
    for name, parameter in module.named_parameters():
        fill(parameter, weights[name])
    for name, buffer in module.named_buffers():
        if name in weights.bytes:
            buffer.copy_(weights[name])
    return module


def _write_adapter(folder: Path, weights: _Weights, *, trim: bool) -> None:
    """`trim` leaves out the rows that pad a grown embedding, which peft would find no place for."""
    config = json.loads((folder / "config.json").read_text())
    rows = config.get("adapter_vocab_size") if trim else None
    tensors = {adapter_key(name): weights[name][: None if ".lora_" in name else rows] for name in weights.bytes}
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
