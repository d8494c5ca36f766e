"""The state of users' callbacks and optimizers in a checkpoint: JSON in the manifest, and tensors beside the weights.

Ranks that have the same state share one copy of it. `WeightShards` are saved by region, as the weights are.
"""

import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import torch
import xxhash
from torch import Tensor

from framework.checkpoint.manifest import Checkpoint
from framework.checkpoint.reader import CheckpointReader
from framework.checkpoint.tensors import DTYPE_NAMES, DTYPES_BY_NAME, bytes_of
from framework.distributed.regions import Region
from framework.engine import Engine
from framework.engine.base import TensorShard, WeightShards
from framework.system.errors import UserError
from framework.system.state_json import from_json, to_json

log = logging.getLogger(__name__)


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> None: ...


@dataclass(frozen=True)
class _Described:
    """One rank's state of one owner."""

    entry: dict[str, Any]
    """The `tree` of JSON values, and a description of each of the tensors that it has `stored`."""
    stored: list[Tensor | WeightShards]
    digest: str


class UserState:
    """The states of a job's callbacks and optimizer. `collect` and `load` are collective calls."""

    def __init__(self, owners: Mapping[str, Stateful], engine: Engine) -> None:
        self._owners, self._world, self._weights = owners, engine.world, engine.weights
        sharding = engine.config.sharding
        self._layout = {"stage": sharding.stage, "fsdp": sharding.dims.fsdp, **sharding.dims.splits}

    def collect(self) -> tuple[dict[str, Any], list[TensorShard]]:
        """The manifest's `user_state`, and this rank's shard of each of its tensors."""
        saved, shards, world = {}, [], self._world
        for owner, stateful in self._owners.items():
            state = stateful.state_dict()  # It may make collective calls.
            own = world.run_on_all(partial(_describe, owner, state, hashed=world.size > 1))
            digests = world.all_gather(own.digest)
            writers = [digests.index(digest) for digest in digests]
            entries = world.all_gather(own.entry if writers[world.rank] == world.rank else None)
            states = {str(rank): each for rank, each in enumerate(entries) if each}
            saved[owner] = {"ranks": writers, "states": states} | ({"layout": self._layout} if any(writers) else {})
            for rank, entry in states.items():
                if _sharded_in(entry) != _sharded_in(own.entry):
                    raise UserError(f"{owner}: what run.weights() gave must be in the state of every rank, or of none")
                shards += _whole_shards(owner, rank, entry, own.stored if int(rank) == world.rank else None)
            shards += _weight_shards(owner, own.stored)
        return saved, shards

    def refuse_dropping(self, checkpoint: Checkpoint) -> None:
        """Refuse a resume that lacks an owner, since its checkpoints would replace the last that have that state."""
        for owner in sorted(checkpoint.manifest.user_state.keys() - self._owners.keys()):
            raise UserError(
                f"The run has a state of the callback {owner}, which this job lacks. Pass it to the Trainer again. To "
                "go on without it, branch with run.init_from."
            )

    def load(self, checkpoint: Checkpoint) -> None:
        saved, world = checkpoint.manifest.user_state, self._world
        for owner in saved.keys() - self._owners.keys():
            log.warning("The checkpoint has a state of %s, which this job does not have. It is left behind.", owner)
        for owner, stateful in self._owners.items():
            if owner not in saved:
                log.info("The checkpoint has no state of %s, which therefore starts anew", owner)
                continue
            writers = saved[owner]["ranks"]
            is_moved = len(writers) != world.size or saved[owner].get("layout", self._layout) != self._layout
            if is_moved and any(writers) and not getattr(stateful, "takes_rank0_state", False):
                raise UserError(
                    f"The state of {owner} differed among the {len(writers)} ranks of another layout. Resume on that "
                    "one. If rank 0's will do for all, give the callback `takes_rank0_state = True`. Keep parts of the "
                    "weights in run.weights().clone(), which follows any layout."
                )
            rank = str(0 if is_moved else writers[world.rank])
            state = world.run_on_all(partial(self._read, checkpoint, owner, rank, saved[owner]["states"][rank]))
            stateful.load_state_dict(state)

    def _read(self, checkpoint: Checkpoint, owner: str, rank: str, entry: dict[str, Any]) -> Any:
        stored, weights = list[Tensor | WeightShards](), self._weights()
        for each in entry["stored"]:
            if "weights" in each:
                dtypes = {name: DTYPES_BY_NAME[dtype] for name, dtype in each["weights"].items()}
                stored.append(weights.like({n: torch.empty_like(weights[n], dtype=dtypes[n]) for n in dtypes}))
            else:
                device = "cpu" if each["on_host"] else self._world.device
                stored.append(torch.empty(each["shape"], dtype=DTYPES_BY_NAME[each["dtype"]], device=device))
        CheckpointReader(checkpoint).load([*_whole_shards(owner, rank, entry, stored), *_weight_shards(owner, stored)])
        return from_json(entry["tree"], stored)


def _describe(owner: str, state: Any, *, hashed: bool) -> _Described:
    stored: list[Any] = []

    def set_aside(value: Any) -> int | None:
        if not isinstance(value, Tensor | WeightShards):
            return None
        stored.append(value)
        return len(stored) - 1

    def dtype_of(tensor: Tensor) -> str:
        if tensor.dtype not in DTYPE_NAMES or type(tensor.detach()) is not Tensor or tensor.layout != torch.strided:
            raise UserError(
                f"{owner}: its state_dict holds a {type(tensor).__name__} of {tensor.dtype}, which cannot be saved. "
                "Use plain, dense tensors, and run.weights() for the model's own."
            )
        return DTYPE_NAMES[tensor.dtype]

    tree = to_json(state, owner, set_aside)
    described = [
        {"weights": {name: dtype_of(values) for name, values in each.items()}}
        if isinstance(each, WeightShards)
        else {"shape": list(each.shape), "dtype": dtype_of(each), "on_host": each.is_cpu}
        for each in stored
    ]
    entry = {"tree": tree, "stored": described}
    digest = xxhash.xxh3_64(json.dumps(entry).encode())
    for each in stored:
        if hashed and isinstance(each, Tensor):
            digest.update(bytes_of(each))
    return _Described(entry, stored, digest.hexdigest())


def _sharded_in(entry: dict[str, Any]) -> list[Any]:
    return [each for each in entry["stored"] if "weights" in each]


def _whole_shards(owner: str, rank: str, entry: dict[str, Any], stored: list[Any] | None) -> list[TensorShard]:
    """The plain tensors of a rank's state. Without its `stored` values, the shards are empty."""
    shards = []
    for number, each in enumerate(entry["stored"]):
        if "weights" not in each:
            dtype = DTYPES_BY_NAME[each["dtype"]]
            values = stored[number].detach().reshape(-1) if stored else torch.empty(0, dtype=dtype)
            name = f"{owner}.rank{rank}.{number}"
            shards.append(TensorShard("state", name, tuple(each["shape"]), values, Region.flat(0, len(values))))
    return shards


def _weight_shards(owner: str, stored: list[Any]) -> list[TensorShard]:
    sharded = [each for each in stored if isinstance(each, WeightShards)]
    return [
        replace(shard, kind="state", name=f"{owner}.shards{number}.{shard.name}")
        for number, each in enumerate(sharded)
        for shard in each.as_shards()
    ]
