"""The collectives that the engines use: whether their results are right, and their bandwidth."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from framework.distributed.world import World
from framework.engine.hardware import Stopwatch

_VALUES = {"cpu": 2**20, "cuda": 2**26}
_REPEATS = 3


def try_collectives(world: World) -> tuple[dict[str, float], str | None]:
    """The bytes that a rank sends each second in each of them, and a message if this rank got a wrong result."""
    ranks, device = world.size, world.device
    if ranks == 1:
        return {}, None
    places = torch.arange(ranks, device=device, dtype=torch.float32)[:, None]
    pattern = (torch.arange(-(-_VALUES[device.type] // ranks), device=device) % 7).float()

    def sent_by(rank: Tensor | int, to: Tensor | int) -> Tensor:
        """Small whole numbers, whose sums are exact in any order."""
        return pattern + rank + 2 * to

    own, summed = sent_by(world.rank, places), ranks * sent_by(0, places) + ranks * (ranks - 1) // 2

    def all_reduce(result: Tensor) -> None:
        dist.all_reduce(result.copy_(own))

    trials: dict[str, tuple[Callable[[Tensor], object], Tensor, int]] = {
        "all_reduce": (all_reduce, summed, 2),
        "all_gather": (lambda result: dist.all_gather(list(result), own[0]), sent_by(places, 0), 1),
        "reduce_scatter": (lambda result: dist.reduce_scatter(result, list(own)), summed[world.rank], 1),
        "all_to_all": (lambda result: dist.all_to_all_single(result, own), sent_by(places, world.rank), 1),
    }
    rates, wrong = {}, []
    for name, (run, expected, passes) in trials.items():
        times = []
        for _ in range(_REPEATS):
            result = torch.full_like(expected, -1)
            dist.all_reduce(torch.zeros(1, device=device))  # The ranks start together.
            with Stopwatch(device) as watch:
                run(result)
            times.append(watch.seconds)
            wrong += [] if torch.equal(result, expected) else [name]
        rates[name] = passes * own.nbytes * (ranks - 1) / ranks / max(world.all_gather(min(times)))
    return rates, f"The result of {', '.join(dict.fromkeys(wrong))} is wrong." if wrong else None
