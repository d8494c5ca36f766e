"""Having the compiler cut tensor parallelism's matmuls into pieces that run while the others travel."""

import logging
import warnings
from typing import Any

import torch
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files

from framework.distributed.group import Group
from framework.distributed.world import World
from framework.model.parallel.layout import Layout
from framework.system.errors import first_line

log = logging.getLogger(__name__)


def overlap_options(layout: Layout, world: World) -> dict[str, Any]:
    """Inductor's options for it. It needs split tokens, and a node whose GPUs can write to each other's memory."""
    if not (layout.splits_tokens and world.device.type == "cuda"):
        return {}
    reason = world.first_of("its ranks are on several nodes" if world.local_size % layout.dims.tensor else None)
    group = Group.of(layout.dims.weight_mesh("cuda")["tensor"])
    if reason := reason or world.first_of(_fault(group, world.device)):
        log.info("Tensor parallelism waits for each of its collectives, because %s", reason)
        return {}
    log.info("Tensor parallelism overlaps its collectives with its matmuls")
    return {"_micro_pipeline_tp": True, "post_grad_custom_pre_pass": _WithoutDetours()}


class _WithoutDetours(CustomGraphPass):
    """Inductor fuses a collective only with a matmul right beside it. Here they are apart by reshapes that cancel."""

    def __call__(self, graph: torch.fx.Graph) -> None:
        reshape = torch.ops.aten.reshape.default
        for node in graph.find_nodes(op="call_function", target=reshape):
            source = node
            while source.target is reshape:
                source = source.args[0]
            if source.meta["val"].shape == node.meta["val"].shape and not any(u.op == "output" for u in node.users):
                node.replace_all_uses_with(source)
        graph.eliminate_dead_code()

    def uuid(self) -> bytes:
        return get_hash_for_files((__file__,))


def _fault(group: Group, device: torch.device) -> str | None:
    """Compare torch's two fused operators with the plain collectives."""
    generator = torch.Generator().manual_seed(group.rank)
    rows, matrix = (torch.randn(size, 256, generator=generator).to(device, torch.bfloat16) for size in (128, 256))
    try:
        from torch.distributed._symmetric_memory import enable_symm_mem_for_group

        with warnings.catch_warnings(action="ignore"):  # torch calls it needless, but Inductor's pass looks for it.
            enable_symm_mem_for_group(group.name)  # type: ignore[arg-type]
        inner = torch.ops.symm_mem.fused_all_gather_matmul(rows, [matrix], 0, group.name)[1][0]
        found = torch.ops.symm_mem.fused_matmul_reduce_scatter(inner, matrix, "sum", 0, group.name)
    except (ImportError, RuntimeError) as error:
        return f"torch's symmetric memory fails here ({first_line(error)})"
    expected = group.scatter_sum(group.gather(rows) @ matrix @ matrix).float()
    return None if torch.dist(found.float(), expected) <= 0.03 * expected.norm() else "the fused operators differ"
