"""From checkpoints to a Hugging Face folder: their weights or their mean, an adapter, or a merged model."""

import copy
import json
import math
import shutil
from collections.abc import Sequence
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors.torch import load_file
from tokenizers import AddedToken
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from framework.checkpoint.manifest import Checkpoint, LaterStage
from framework.checkpoint.reader import CheckpointReader
from framework.checkpoint.tensors import write_tensors
from framework.export.description import CARRIED, GENERATION_CONFIG, REST, SOURCE, WIDE, is_described, make_portable
from framework.export.provenance import provenance_for, spare_users_files, write_provenance
from framework.model.building.lora import adapter_key, base_fingerprint, check_mergeable
from framework.model.building.pretrained import quantization_of, resize, unquantized
from framework.model.mtp import DEPTH_KEYS, PREFIX, StoredMtp, are_carried, mtp_of
from framework.model.structure import block_of, blocks_of, fill, meta_copy
from framework.model.tokenizer import load_tokenizer, vocabulary_size
from framework.system import hub
from framework.system.errors import RunError, UserError
from framework.system.files import exists, read_bytes, rename, write_folder
from framework.system.retry import retry_loading
from framework.system.run_folder import read_optional_json

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
REST_OF_SOURCE = "rest-of-source"
"""An export's subfolder for the tensors of a wrapper that did not train. Loaders would have no place for them."""
SHARD_BYTES = 5 * 10**9
_AVERAGED_BYTES = 2**29
"""Sums take several times the room of their means, so they are formed for this much of an export at a time."""


class WrittenShard(NamedTuple):
    path: Path
    sizes: dict[str, int]
    """The bytes of each of its tensors."""
    checksum: str


class ExportWeights:
    def __init__(
        self, readers: Sequence[Any], dtype: torch.dtype, meta_model: nn.Module | None, description: Path
    ) -> None:
        """Each reader is a `CheckpointReader`, or has its methods for weights. `description` is the run's `model/`."""
        self.readers, self.dtype, self.meta_model, self._description = readers, dtype, meta_model, description
        self._buffers = dict(meta_model.named_buffers()) if meta_model is not None else {}
        self._wide = set(json.loads(read_bytes(description / WIDE))) if exists(description / WIDE) else set()
        self._mtp = StoredMtp(meta_model) if mtp_of(meta_model) else None
        shapes = [{name: entry["shape"] for name, entry in reader.weights.items()} for reader in readers]
        if any(other != shapes[0] for other in shapes):
            raise UserError("Cannot average checkpoints of different models")
        self.bytes = {name: math.prod(shape) * dtype.itemsize for name, shape in shapes[0].items()}

    @classmethod
    def of(cls, checkpoints: Sequence[Checkpoint], dtype: torch.dtype, meta_model: nn.Module | None) -> Self:
        return cls(list(map(CheckpointReader, checkpoints)), dtype, meta_model, checkpoints[-1].run.model)

    def in_fp32(self) -> Self:
        return type(self)(self.readers, torch.float32, self.meta_model, self._description)

    def carried(self) -> dict[str, Tensor]:
        """The source's tensors that did not train, as views of their file."""
        tensors = self._beside_model()
        trained = self._mtp.among(tensors) if self._mtp else ()
        return {key: values for key, values in tensors.items() if key not in trained}

    def _beside_model(self) -> dict[str, Tensor]:
        file = self._description / CARRIED
        return retry_loading(lambda: load_file(file), str(file)) if exists(file) else {}

    def _dtype_of(self, name: str, model: nn.Module | None) -> torch.dtype:
        """A weight's type in the export. It stays fp32 if its source or its family has it so, as a router's bias."""
        parts = list(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
        parts += (getattr(model, "_keep_in_fp32_modules", None) or ()) if self.dtype == torch.float16 else ()
        return torch.float32 if name in self._wide or any(part in name for part in parts) else self.dtype

    def rounded(self, name: str, values: Tensor, model: nn.Module | None) -> Tensor:
        if not values.is_floating_point() or name in self._buffers:
            return values
        result = values.to(self._dtype_of(name, model))
        if result.dtype == torch.float16 and (result.isinf() & values.isfinite()).any():
            raise UserError(f"{name} has values that are too large for fp16. Export in bf16 or fp32.")
        return result

    def read(self, names: Sequence[str]) -> dict[str, Tensor]:
        """The named weights, averaged and rounded. Each call goes through the checkpoints' files once."""
        *earlier, last = self.readers
        needs_fp32 = bool(earlier) or self.dtype == torch.float16  # For a sum, or to see an overflow.
        if needs_fp32 and len(names) > 1 and sum(self.bytes[name] for name in names) > _AVERAGED_BYTES:
            return self.read(names[: len(names) // 2]) | self.read(names[len(names) // 2 :])
        weights = last.weights
        dtypes = {name: last.dtype_of(name) for name in names}
        averaged = [name for name in names if dtypes[name].is_floating_point]
        dtypes |= {name: self._dtype_of(name, self.meta_model) for name in averaged if name not in self._buffers}
        summed = dtypes | dict.fromkeys(averaged if needs_fp32 else [], torch.float32)
        tensors = last.load_weights({name: torch.empty(weights[name]["shape"], dtype=summed[name]) for name in names})
        for reader in earlier:
            for name, values in reader.load_weights({n: torch.empty_like(tensors[n]) for n in averaged}).items():
                tensors[name].add_(values)
        for name in averaged if earlier else []:
            tensors[name].div_(len(self.readers))
        return {name: self.rounded(name, tensors.pop(name), self.meta_model).to(dtypes[name]) for name in names}

    def shards(self, shard_bytes: int) -> dict[str, list[str]]:
        """The weights of each file. A block stays in one, since converting one of its weights may need another."""
        blocks, parts = dict(blocks_of(self.meta_model)) if self.meta_model else {}, dict[str, list[str]]()
        sizes = self.bytes | {name: tensor.nbytes for name, tensor in self.carried().items()}
        for name in sizes:
            parts.setdefault(block_of(name, blocks) or name, []).append(name)
        split = split_state_dict_into_shards_factory(
            parts,
            get_storage_size=lambda names: sum(sizes[name] for name in names),
            filename_pattern="model{suffix}.safetensors",
            max_shard_size=shard_bytes,
        )
        return {
            file: [name for part in each for name in parts[part]] for file, each in split.filename_to_tensors.items()
        }

    def write_shard(self, path: Path, names: list[str]) -> WrittenShard:
        tensors = self.read([name for name in names if name in self.bytes])
        if isinstance(self.meta_model, PreTrainedModel):
            tensors = self._as_stored(self.meta_model, tensors)
        carried = {name: tensor for name, tensor in self.carried().items() if name in names}
        for key, name in self._mtp.copies(list(carried)) if self._mtp else ():
            carried[key] = self.read([name])[name]
        tensors = carried | tensors
        checksum = write_tensors(path, tensors)
        return WrittenShard(path, {name: tensor.nbytes for name, tensor in tensors.items()}, checksum)

    def _as_stored(self, model: PreTrainedModel, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Some families are stored under other names, as experts are."""
        if not (mtp := self._mtp):
            return revert_weight_conversion(model, tensors)
        layers = {mtp.as_more_blocks(name): tensors.pop(name) for name in list(tensors) if name.startswith(PREFIX)}
        layers = mtp.published(revert_weight_conversion(model, layers), self._beside_model())
        return revert_weight_conversion(model, tensors) | layers

    def write(self, folder: Path, shard_bytes: int, ready: Sequence[WrittenShard]) -> list[WrittenShard]:
        """The shards that are `ready` on the same disk are moved into the folder, and the others are written."""
        written, found = [], {shard.path.name: shard for shard in ready if exists(shard.path)}
        for file, names in self.shards(shard_bytes).items():
            if file in found:
                rename(found[file].path, folder / file)
            written.append(found.get(file) or self.write_shard(folder / file, names))
        if len(written) > 1:
            total = sum(sum(shard.sizes.values()) for shard in written)
            places = {name: shard.path.name for shard in written for name in shard.sizes}
            index = {"metadata": {"total_size": total}, "weight_map": places}
            (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")
        return written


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

    def write(draft: Path) -> None:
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

    write_folder(destination, write, replace=True)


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
    has_mtp = mtp_of(weights.meta_model) or are_carried(weights.carried(), read_optional_json(folder / "config.json"))
    make_portable(folder, str(weights.dtype).removeprefix("torch."), absent=() if has_mtp else DEPTH_KEYS)
    return written


def _describe_stage(folder: Path, stage: LaterStage) -> None:
    """Apply a later stage's changes to a copy of `model/`, which describes the first stage."""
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
    """A copy of a user's module, with the export's weights."""
    assert weights.meta_model is not None
    module, saved = meta_copy(weights.meta_model), weights.read(list(weights.bytes))
    for name, parameter in module.named_parameters():
        fill(parameter, saved[name])
    for name, buffer in module.named_buffers():
        if name in saved:
            buffer.copy_(saved[name])
    return module


def base_of_adapter(folder: Path) -> str:
    """The model that the adapter in `folder` was trained on. One on the hub is pinned to the commit of that time."""
    settings = json.loads(read_bytes(folder / ADAPTER_CONFIG))
    name = settings["base_model_name_or_path"]
    if commit := settings.get("revision"):
        hub.pin({hub.model_key(name): commit})
    return name


def write_adapter(folder: Path, weights: ExportWeights) -> None:
    """Write a peft adapter. peft grows the base to the tokenizer's size, so each row of padding gets a token."""
    config = json.loads((folder / "config.json").read_text())
    rows = config.get("text_config", config).get("vocab_size")
    if config.get("adapter_vocab_size", rows) < rows and (folder / "tokenizer_config.json").exists():
        tokenizer = load_tokenizer(str(folder))
        fillers = (f"<|unused_{row}|>" for row in range(vocabulary_size(tokenizer), rows))
        tokenizer.add_tokens([AddedToken(name, special=True, normalized=False) for name in fillers])
        tokenizer.save_pretrained(folder)
    (folder / "config.json").unlink()  # transformers would look for the base model's weights beside it.
    saved = weights.read(list(weights.bytes))
    write_tensors(folder / ADAPTER_WEIGHTS, {adapter_key(name): values for name, values in saved.items()})


def write_merged(folder: Path, weights: ExportWeights, shard_bytes: int, *, trust_remote_code: bool) -> None:
    """Write the base model with the adapters merged into it. Unlike other exports, this holds all of it in memory.

    Each checkpoint's adapter adds its share of the update, since a mean of factors is no mean of their products.
    """
    import peft

    count, exact = len(weights.readers), weights.in_fp32()
    model = _base_model(folder, weights.dtype if count == 1 else torch.float32, trust_remote_code)
    trained_in_full = exact.read([name for name in weights.bytes if ".lora_" not in name])
    for reader in weights.readers:
        factors = {name: reader.weight(name) for name in weights.bytes if name not in trained_in_full}
        factors |= {name: values / count for name, values in factors.items() if "_B." in name.partition(".lora")[2]}
        write_tensors(folder / ADAPTER_WEIGHTS, {adapter_key(name): values for name, values in factors.items()})
        with torch.no_grad():
            for name in trained_in_full.keys() if reader is weights.readers[0] else ():
                model.get_parameter(name).copy_(trained_in_full[name])
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        adapted = peft.PeftModel.from_pretrained(model, folder, torch_device="cpu")
        if (embedding, head) != (model.get_input_embeddings(), model.get_output_embeddings()):
            # An adapter on one of a tied pair must not be folded into the other.
            head.weight, model.config.get_text_config().tie_word_embeddings = copy.deepcopy(head.weight), False
        check_mergeable(model)
        model = adapted.merge_and_unload(safe_merge=True)
        vars(model).pop("peft_config", None)
    for file in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
        (folder / file).unlink()
    for name, parameter in model.named_parameters():
        parameter.data = weights.rounded(name, parameter.data, model)
    generation = (folder / GENERATION_CONFIG).read_bytes() if (folder / GENERATION_CONFIG).exists() else None
    model.generation_config = GenerationConfig()  # The run's own is put back, whatever transformers thinks of it.
    model.save_pretrained(folder, max_shard_size=shard_bytes, state_dict=model.state_dict() | weights.carried())
    if generation:
        (folder / GENERATION_CONFIG).write_bytes(generation)


def _base_model(folder: Path, dtype: torch.dtype, trust_remote_code: bool) -> Any:
    """An adapter's base, with the run's own config, which has model.overrides, and the run's number of rows."""
    name = base_of_adapter(folder)
    options: dict[str, Any] = {"trust_remote_code": trust_remote_code, "revision": hub.model_commit(name)}
    config = unquantized(AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code))
    published = retry_loading(lambda: AutoConfig.from_pretrained(name, **options), name)
    text, rows = config.get_text_config(), config.get_text_config().vocab_size
    text.update({key: size for key, size in vars(published.get_text_config()).items() if "vocab_size" in key})
    config.update({"name_or_path": name} | ({"quantization_config": q} if (q := quantization_of(published)) else {}))
    options |= {"config": config, "dtype": dtype, "use_safetensors": True}
    base = retry_loading(lambda: AutoModelForCausalLM.from_pretrained(name, **options), name)
    if rows != base.config.get_text_config().vocab_size:
        resize(base, rows)
    return base
