"""An export's weights: the mean of some checkpoints', written one shard at a time."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from framework.checkpoint.manifest import Checkpoint
from framework.checkpoint.reader import CheckpointReader
from framework.checkpoint.tensors import write_tensors
from framework.export.description import CARRIED, WIDE
from framework.model.structure import block_of, blocks_of
from framework.system.errors import UserError
from framework.system.files import exists, read_bytes, rename
from framework.system.retry import retry_loading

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
        file = self._description / CARRIED
        return retry_loading(lambda: load_file(file), str(file)) if exists(file) else {}

    def _dtype_of(self, name: str, model: nn.Module | None) -> torch.dtype:
        """A weight stays in fp32 if its source or its family has it so, as with a router's bias."""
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
        """Each call goes through the checkpoints' files once."""
        *earlier, last = self.readers
        if (
            (earlier or self.dtype == torch.float16)
            and len(names) > 1
            and sum(self.bytes[name] for name in names) > _AVERAGED_BYTES
        ):
            return self.read(names[: len(names) // 2]) | self.read(names[len(names) // 2 :])
        weights = last.weights
        dtypes = {name: last.dtype_of(name) for name in names}
        averaged = [name for name in names if dtypes[name].is_floating_point]
        dtypes |= {name: self._dtype_of(name, self.meta_model) for name in averaged if name not in self._buffers}
        summed = dtypes | dict.fromkeys(averaged if earlier or self.dtype == torch.float16 else [], torch.float32)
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
        if isinstance(self.meta_model, PreTrainedModel):  # Some families are stored under other names, as experts are.
            tensors = revert_weight_conversion(self.meta_model, tensors)
        tensors = {name: tensor for name, tensor in self.carried().items() if name in names} | tensors
        checksum = write_tensors(path, tensors)
        return WrittenShard(path, {name: tensor.nbytes for name, tensor in tensors.items()}, checksum)

    def write(self, folder: Path, shard_bytes: int, ready: Sequence[WrittenShard]) -> list[WrittenShard]:
        """The shards that are `ready` on the same disk are moved into the folder, and the others are written."""
        written, found = [], {shard.path.name: shard for shard in ready if exists(shard.path)}
        for file, names in self.shards(shard_bytes).items():
            if file in found:
                rename(found[file].path, folder / file)
            written.append(found.get(file) or self.write_shard(folder / file, names))
        if len(written) > 1:
            metadata = {"total_size": sum(sum(shard.sizes.values()) for shard in written)}
            index = {
                "metadata": metadata,
                "weight_map": {name: each.path.name for each in written for name in each.sizes},
            }
            (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")
        return written
