"""Writing another trainer's tensors as one of our checkpoints, with a few megabytes of them in memory at a time."""

import logging
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from framework.checkpoint.manifest import Manifest, rank_file_name, write_manifest
from framework.checkpoint.tensors import in_file_order, index_of_rank, merge_indexes, write_slices
from framework.distributed.regions import Region
from framework.engine import TensorShard
from framework.importing.foreign import CHUNK_VALUES, MOMENTS, SAME_MODEL, ForeignCheckpoint, ForeignTensor
from framework.model.building.pretrained import is_derived
from framework.model.structure import parameter_names, persistent_buffers
from framework.system.errors import UserError
from framework.system.files import write_folder
from framework.system.logs import counted

log = logging.getLogger(__name__)

_FILE_BYTES = 2**32


def tensors_for(model: nn.Module, foreign: ForeignCheckpoint) -> dict[str, ForeignTensor]:
    """What a checkpoint of the model holds, by our keys. A tied weight may have been saved under any of its names."""
    aliases = {names[0]: (parameter, names) for parameter, names in parameter_names(model).items()}
    aliases |= {name: (buffer, [name]) for name, buffer in persistent_buffers(model).items()}  # type: ignore[misc]
    tensors, without_moments = {}, []
    for name, (own, names) in aliases.items():
        for kind in ("weight", *MOMENTS) if own.requires_grad else ("weight",):
            saved = [foreign.tensors[kind][alias] for alias in names if alias in foreign.tensors[kind]]
            if not saved and kind == "weight":
                raise UserError(f"The checkpoint lacks {name}. {SAME_MODEL}")
            if len(saved) > 1 and kind != "weight":
                raise UserError(f"The config ties {' to '.join(names)}, but the checkpoint trained them apart")
            without_moments += [name] if not saved and kind == MOMENTS[0] else []
            found = saved[0] if saved else ForeignTensor(tuple(own.shape), torch.float32, partial(_zeros, own.numel()))
            if found.shape != own.shape:
                raise UserError(f"{name} is {list(own.shape)}, but {list(found.shape)} in the checkpoint. {SAME_MODEL}")
            tensors[f"{kind}/{name}"] = found._replace(dtype=torch.float32) if own.requires_grad else found
    known = {alias for _, names in aliases.values() for alias in names}
    if trained := sorted(foreign.tensors[MOMENTS[0]].keys() - known):
        raise UserError(f"The checkpoint trained {trained[0]}, which the model does not have. {SAME_MODEL}")
    unknown = foreign.tensors["weight"].keys() - known - dict(model.named_buffers()).keys()
    if left := [name for name in sorted(unknown) if not is_derived(name)]:
        raise UserError(
            f"The checkpoint has {counted(len(left), 'tensor')} that the model lacks, such as {left[0]}. {SAME_MODEL}"
        )
    if without_moments:
        count = counted(len(without_moments), "weight")
        log.warning("%s, such as %s, did not train before, so their moments start at zero", count, without_moments[0])
    return tensors


def _zeros(numel: int) -> Iterator[Tensor]:
    return (torch.zeros(min(CHUNK_VALUES, numel - at)) for at in range(0, numel, CHUNK_VALUES))


def write_checkpoint(path: Path, tensors: Mapping[str, ForeignTensor], header: Manifest) -> None:
    shards = in_file_order(_described(key, tensor) for key, tensor in tensors.items())
    files: list[dict[str, Tensor]] = []
    room = 0
    for shard in filter(lambda shard: len(shard.values), shards):
        if shard.values.nbytes > room:
            files.append({})
            room = _FILE_BYTES
        files[-1][shard.key], room = shard.values, room - shard.values.nbytes

    def read(key: str) -> Iterator[Tensor]:
        return (chunk.to(tensors[key].dtype) for chunk in tensors[key].chunks())

    def fill(draft: Path) -> None:
        entries = [write_slices(draft / rank_file_name(at), file, read) for at, file in enumerate(files)]
        indexes = merge_indexes(shards, [index_of_rank(shards, file) for file in files])
        write_manifest(draft, replace(header, files=entries, **indexes))

    write_folder(path, fill)


def _described(key: str, tensor: ForeignTensor) -> TensorShard:
    kind, _, name = key.partition("/")
    values = torch.empty(math.prod(tensor.shape), dtype=tensor.dtype, device="meta")
    return TensorShard(kind, name, tensor.shape, values, Region.flat(0, len(values)))
