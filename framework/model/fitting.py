"""Choosing a micro-batch, and what a step must give up for it to fit in memory."""

from bisect import bisect_left
from dataclasses import replace

from framework.config.schema import Recomputation
from framework.model.memory import MemoryModel
from framework.model.parallel.cutting import SMALL_BUBBLE, suits_schedule
from framework.model.parallel.layout import Layout
from framework.plan import Saving


def micro_batches(rows: int, layout: Layout) -> list[int]:
    """The sizes that `auto` chooses from, the smallest first. A pipeline needs many micro-batches to stay busy."""
    sizes = [size for size in range(1, rows + 1) if rows % size == 0 and suits_schedule(layout, rows // size)]
    return [size for size in sizes if layout.bubble(rows // size) <= SMALL_BUBBLE] or sizes[:1]


def fit_in(
    capacity: float, memory: MemoryModel, sizes: list[int], wanted: Recomputation, saved: int | None
) -> tuple[int, Saving]:
    """As few blocks are recomputed as the smallest size needs. The size is then the `saved` one or else the largest
    that fits, and the weights stay gathered if there is room left.

    Blocks are lean only if that spares FLOPs, or the traffic that a sharded model has for each micro-batch.
    """
    dims, blocks = memory.sharding.dims, len(memory.cost.blocks)
    shares = [count / max(blocks, 1) for count in range(blocks + 1)]
    if wanted != "auto":
        shares = [1.0 if wanted == "selective" else float(wanted)]
    # Ranks that call different blocks of a user's module would hang, if one had the block gathered and one not.
    gathers = dims.fsdp and dims.pipeline == 1 and bool(memory.layout.facts.stack)

    def fits(size: int, saving: Saving) -> bool:
        return memory.of_step(size, saving).total <= capacity

    def best(*, lean: bool) -> tuple[int, Saving]:
        savings = [Saving(share, lean) for share in shares]
        saving = savings[bisect_left(savings, True, hi=len(savings) - 1, key=lambda each: fits(sizes[0], each))]
        fitting = [size for size in sizes if fits(size, saving)] or sizes[:1]
        size, staying = saved if saved in fitting else fitting[-1], replace(saving, stays_gathered=True)
        return size, staying if gathers and fits(size, staying) else saving

    def cost(choice: tuple[int, Saving]) -> tuple[float, ...]:
        size, saving = choice
        traffic = (-size, not saving.stays_gathered) if gathers or memory.sharding.stage > 1 else ()
        return saving.recomputed, not fits(size, saving), size != saved, *traffic

    plain = best(lean=False)
    return min(plain, best(lean=True), key=cost) if memory.is_fused and wanted == "auto" else plain
