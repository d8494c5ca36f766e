"""Loading a model's files on every rank, while as few ranks as possible ask the hub, which limits requests."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from framework.distributed.world import World
from framework.system import hub

T = TypeVar("T")


def load_in_turns(world: World, load: Callable[[], T]) -> T:
    """Rank 0 loads, then the first rank of each node, and then the rest. `load` makes no collective call.

    A rank whose cache by then has all that rank 0's has stays offline.
    """
    if not world.run_on_rank0(hub.has_pinned_models):
        return world.run_on_all(load)
    result: Any = world.run_on_all(load if world.is_rank0 else lambda: None)
    files = world.run_on_rank0(hub.cached_model_files)
    turn = 0 if world.is_rank0 else 1 if world.is_first_on_host else 2
    for later in (1, 2):
        loaded = world.run_on_all(partial(hub.offline_if_cached, files, load) if turn == later else lambda: None)
        result = loaded if turn == later else result
    return result
