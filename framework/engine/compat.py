"""Changes to DeepSpeed and to FSDP2 for which they have no public hook."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp._fully_shard import _fsdp_param
from torch.distributed.pipelining import schedules

from framework.distributed.group import chunk_bounds
from framework.system.patching import replaced


def disable_shared_memory_op() -> None:
    """DeepSpeed's op for CPU ranks takes over a minute to build, needs a compiler, and can crash across hosts."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def forget_trace(zero: Any) -> None:
    """ZeRO-3 prefetches by a trace of earlier passes. It drops a wrong one only within a step, which is then slow."""
    if not (coordinator := zero.parameter_offload.get_param_coordinator()).is_invalid_trace():
        coordinator._invalidate_trace()


def forget_secondary_group() -> None:
    """Under hierarchical partitioning, `zero.Init` fails an assertion if an earlier one has made the group."""
    from deepspeed.utils import groups

    groups._ZERO_PARAM_INTRA_PARALLEL_GROUP = None


def release_from_zero3(model: nn.Module) -> None:
    """Remove what DeepSpeed's `destroy` leaves in a model, which would gather a weight whenever it is read."""
    for module in model.modules():
        module._parameters = dict(dict.items(module._parameters))
    for parameter in model.parameters():
        for name in [name for name in vars(parameter) if name.startswith("ds_")]:
            delattr(parameter, name)


def lazy_chunks() -> AbstractContextManager[None]:
    """FSDP2 cuts each weight into a chunk for every rank, and looks at two. At 512 ranks that takes seconds."""
    return replaced(_fsdp_param, "_chunk_with_empty", _Chunks)


@dataclass(frozen=True)
class _Chunks:
    tensor: Tensor
    num_chunks: int
    dim: int

    def __getitem__(self, rank: int) -> Tensor:
        return self.tensor.narrow(self.dim, *chunk_bounds(self.tensor.shape[self.dim], self.num_chunks, rank))


@dataclass(frozen=True)
class ShardedWeight:
    """FSDP2's record of a layer's weight."""

    record: Any

    @property
    def layer(self) -> Any:
        return self.record._module_info.module

    @property
    def shard(self) -> Tensor:
        return self.record._sharded_local_tensor.detach()

    @property
    def is_even(self) -> bool:
        return self.record._orig_size[0] % self.record.mesh_info.shard_mesh_size == 0

    @contextmanager
    def gathered_through(self, send: Callable[..., Any], receive: Callable[..., Any]) -> Iterator[None]:
        """FSDP2 takes such an extension only from a tensor subclass, and keeps its first gather's buffers."""

        def forget_buffers() -> None:
            self.record.all_gather_outputs = []
            vars(self.record).pop("_unsharded_param", None)
            self.record._init_extensions()

        shard = self.record._sharded_local_tensor
        try:
            with replaced(shard, "fsdp_pre_all_gather", send), replaced(shard, "fsdp_post_all_gather", receive):
                forget_buffers()
                yield
        finally:
            forget_buffers()


def sharded_weights(units: Iterable[Any]) -> list[ShardedWeight]:
    groups = filter(None, (unit._get_fsdp_state()._fsdp_param_group for unit in units))
    records = (record for group in groups for record in group.fsdp_params)
    return [ShardedWeight(record) for record in records if record._module_info.param_name == "weight"]


def post_messages(messages: list[dist.P2POp]) -> list[Any]:
    """Start them as torch's schedules do. Whether those batch them, and so which communicator they use, varies."""
    return schedules._batch_p2p(messages)


def reduce_unused_weights(unit: Any) -> None:
    """An FSDP2 unit must send zeros for a weight that it did not use, or ranks add up different weights.

    torch 2.13 has a switch for that, whose zeros fail beside gradients that have been accumulated in fp32.
    """
    if group := unit._get_fsdp_state()._fsdp_param_group:
        group.post_backward = partial(_fill_in_gradients, group, group.post_backward)


def _fill_in_gradients(group: Any, reduce: Callable[[], None]) -> None:
    gathered = [each for each in group.fsdp_params if hasattr(each, "_unsharded_param")] if group.reduce_grads else []
    has_sums = any(each.unsharded_accumulated_grad is not None for each in gathered)
    for record in gathered:
        if (weight := record._unsharded_param).requires_grad and record.unsharded_accumulated_grad is None:
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
            if has_sums:
                record.to_accumulated_grad_if_needed()
    reduce()
