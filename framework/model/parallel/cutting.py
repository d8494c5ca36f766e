"""Where a pipeline cuts a model, and into how many chunks."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from framework.model.cost import Cost
from framework.model.parallel.layout import Layout
from framework.system.errors import UserError
from framework.system.logs import counted

SMALL_BUBBLE = 0.05
"""A stage that waits for this share of its work gains too little from smaller micro-batches or more chunks."""


def cut_pipeline(layout: Layout, cost: Cost, interleave: Literal["auto"] | int, counts: Sequence[int]) -> Layout:
    """The layout with its cuts. `counts` are the most micro-batches that a step can have in each of `train.stages`."""
    stages, facts = layout.dims.pipeline, layout.facts
    if facts.uncuttable:
        raise UserError(
            f"parallel.pipeline is {stages}, but the model cannot be cut, since {facts.uncuttable}. Set it to 1."
        )
    costs = [block.flops.total for block in cost.blocks if block.name.rpartition(".")[0] == facts.stack]
    ending = cost.head_flops + sum(block.flops.total for block in cost.blocks if block.name.startswith("mtp."))

    def with_chunks(each: int) -> Layout:
        return replace(layout, cuts=balanced_cuts(costs, ending, each * stages))

    if len(costs) < stages * (least := 1 if interleave == "auto" else interleave):
        keys = f"parallel.pipeline is {stages}" + f" and parallel.interleave is {least}" * (least > 1)
        raise UserError(f"{keys}, but the model has only {counted(len(costs), 'block')}. Each chunk needs one.")
    chosen = with_chunks(least)
    if not all(suits_schedule(chosen, count) for count in counts):
        raise UserError(
            f"parallel.interleave is {least}, which needs a step's micro-batches in rounds of one size. "
            f"Give each pipeline a multiple of {stages} of them, or set it to auto."
        )
    for each in (2, 4) if interleave == "auto" else ():  # Chunks of one block could not be balanced.
        is_possible = len(costs) >= 2 * each * stages and all(count % stages == 0 for count in counts)
        if is_possible and chosen.bubble(min(counts)) > SMALL_BUBBLE:
            chosen = with_chunks(each)
    return chosen


def suits_schedule(layout: Layout, micro_batches: int) -> bool:
    """The interleaved schedule takes the micro-batches in equal rounds, each of about one for every stage."""
    return layout.interleave == 1 or micro_batches % max(1, micro_batches // layout.dims.pipeline) == 0


def balanced_cuts(costs: Sequence[float], ending: float, chunks: int) -> tuple[int, ...]:
    """Cut blocks with these costs into chunks that cost about the same. The last one also pays for the `ending`."""
    remaining, cuts = list(costs), list[int]()
    for left in range(chunks, 0, -1):
        share = (sum(remaining) + ending) / left
        sizes = range(1, len(remaining) - left + 2) if left > 1 else [len(remaining)]
        cuts.insert(0, min((abs(sum(remaining[-size:]) + ending - share), size) for size in sizes)[1])
        remaining, ending = remaining[: -cuts[0]], 0
    return tuple(cuts)
