"""The layouts that a plan tries, to propose one."""

from collections.abc import Iterator
from itertools import product
from typing import Any

from framework.config.schema import ParallelConfig
from framework.distributed.parallel_dims import ParallelDims
from framework.engine.hardware import Hardware
from framework.model.parallel_plans import check_layout
from framework.system.errors import UserError


def fsdp_layouts(meta_model: Any, hardware: Hardware, seq_len: int) -> Iterator[ParallelConfig]:
    """The layouts in powers of two that the model and the ranks allow. A copy of the model fills whole nodes."""
    ranks, on_host = hardware.ranks, hardware.ranks_on_host
    sizes = [2**power for power in range(ranks.bit_length()) if ranks % 2**power == 0]

    def allows(**keys: int) -> bool:
        try:
            check_layout(meta_model, ParallelDims.of(ParallelConfig(fsdp=True, **keys), ranks))
        except UserError:
            return False
        return True

    tensors = [size for size in sizes if size <= on_host and allows(tensor=size)]
    rows = [(t, s) for t, s in product(tensors, sizes) if seq_len % s == 0 and allows(tensor=t, sequence=s)]
    experts = [size for size in sizes if allows(expert=size)]
    for (tensor, sequence), expert, replicate in product(rows, experts, sizes):
        each = ranks // replicate
        if (replicate == 1 or each % on_host == 0) and each % tensor == each % expert == 0:
            yield ParallelConfig(fsdp=True, replicate=replicate, tensor=tensor, expert=expert, sequence=sequence)
