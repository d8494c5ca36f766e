"""An export's weights: the mean of some checkpoints', written one shard at a time."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from framework.checkpoint.manifest import Checkpoint
from framework.checkpoint.reader import CheckpointReader
from framework.checkpoint.tensors import write_tensors
from framework.errors import UserError
from framework.model.structure import block_of, blocks_of
from framework.storage.files import exists, rename

SHARD_BYTES = 5 * 10**9
_AVERAGED_BYTES = 2**29
"""Sums take several times the room of their means, so they are formed for this much of an export at a time."""


class WrittenShard(NamedTuple):
    path: Path
    sizes: dict[str, int]
    """The bytes of each of its tensors."""


class ExportWeights:
    def __init__(self, checkpoints: Sequence[Checkpoint], dtype: torch.dtype, meta_model: nn.Module | None) -> None:
        self._readers, self._dtype = [CheckpointReader(checkpoint) for checkpoint in checkpoints], dtype
        self._meta_model = meta_model
        self._buffers = dict(meta_model.named_buffers()) if meta_model is not None else {}
        shapes = [{name: entry["shape"] for name, entry in reader.weights.items()} for reader in self._readers]
        if any(other != shapes[0] for other in shapes):
            raise UserError("Cannot average checkpoints of different models")
        self.bytes = {name: math.prod(shape) * dtype.itemsize for name, shape in shapes[0].items()}

    def read(self, names: Sequence[str]) -> dict[str, Tensor]:
        """Each call goes through the checkpoints' files once."""
        *earlier, last = self._readers
        if earlier and len(names) > 1 and sum(self.bytes[name] for name in names) > _AVERAGED_BYTES:
            return self.read(names[: len(names) // 2]) | self.read(names[len(names) // 2 :])
        weights = last.weights
        dtypes = {name: last.dtype_of(name) for name in names}
        averaged = [name for name in names if dtypes[name].is_floating_point]
        dtypes |= {name: self._dtype for name in averaged if name not in self._buffers}
        summed = dtypes | dict.fromkeys(averaged if earlier else [], torch.float32)
        tensors = last.load_weights({name: torch.empty(weights[name]["shape"], dtype=summed[name]) for name in names})
        for reader in earlier:
            for name, values in reader.load_weights({n: torch.empty_like(tensors[n]) for n in averaged}).items():
                tensors[name].add_(values)
        for name in averaged if earlier else []:
            tensors[name].div_(len(self._readers))
        return {name: tensors[name].to(dtypes[name]) for name in names}

    def shards(self, shard_bytes: int) -> dict[str, list[str]]:
        """The weights of each file. A block stays in one, since converting one of its weights may need another."""
        blocks, parts = dict(blocks_of(self._meta_model)) if self._meta_model else {}, dict[str, list[str]]()
        for name in self.bytes:
            parts.setdefault(block_of(name, blocks) or name, []).append(name)
        split = split_state_dict_into_shards_factory(
            parts,
            get_storage_size=lambda names: sum(self.bytes[name] for name in names),
            filename_pattern="model{suffix}.safetensors",
            max_shard_size=shard_bytes,
        )
        return {
            file: [name for part in each for name in parts[part]] for file, each in split.filename_to_tensors.items()
        }

    def write_shard(self, path: Path, names: list[str]) -> WrittenShard:
        tensors = self.read(names)
        if isinstance(self._meta_model, PreTrainedModel):  # Some families are stored under other names, as experts are.
            tensors = revert_weight_conversion(self._meta_model, tensors)
        write_tensors(path, tensors)
        return WrittenShard(path, {name: tensor.nbytes for name, tensor in tensors.items()})

    def write(self, folder: Path, shard_bytes: int, ready: Sequence[WrittenShard]) -> None:
        """The shards that are `ready` on the same disk are moved into the folder, and the others are written."""
        sizes, found = {}, {shard.path.name: shard for shard in ready if exists(shard.path)}
        for file, names in self.shards(shard_bytes).items():
            if file in found:
                rename(found[file].path, folder / file)
            sizes[file] = (found.get(file) or self.write_shard(folder / file, names)).sizes
        if len(sizes) > 1:
            metadata = {"total_size": sum(sum(each.values()) for each in sizes.values())}
            index = {"metadata": metadata, "weight_map": {name: file for file in sizes for name in sizes[file]}}
            (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")
