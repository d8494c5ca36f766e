"""The checkpoints of DeepSpeed's ZeRO, in which each rank has saved flat partitions of the weights and the moments."""

import math
import re
from collections.abc import Iterator
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any

from torch import Tensor

from framework.importing.foreign import (
    MOMENTS,
    ForeignCheckpoint,
    ForeignTensor,
    StoredTensor,
    adams_updates,
    joined,
    open_pickle,
    plain_name,
)
from framework.system.errors import UserError
from framework.system.files import entries, read_bytes
from framework.system.logs import counted

_OPTIMIZER_FILE = re.compile(r"(?:bf16_)?zero_pp_rank_(\d+)_mp_rank_(\d+)_optim_states\.pt")
_SETTINGS = {"train_batch_size": "train.global_batch_size", "gradient_clipping": "optimizer.max_grad_norm"}

Partitions = list[list[StoredTensor]]
"""Each rank's flat tensors, of the weights or of one moment. Stage 3 may split a group into several."""
Groups = list[dict[str, tuple[int, ...]]]
Named = tuple[str, ForeignTensor]


def zero_folder(folder: Path) -> Path | None:
    """Where the ranks' files are. DeepSpeed names that folder in `latest`, unless it was told not to."""
    latest = folder / "latest"
    tagged = [folder / read_bytes(latest).decode(errors="replace").strip()] if latest.is_file() else []
    places = (folder, *tagged, folder / "pytorch_model")
    return next((at for at in places if any(path.name.endswith("_states.pt") for path in entries(at))), None)


def open_zero_checkpoint(folder: Path) -> ForeignCheckpoint:
    files = _optimizer_files(folder)
    states = [open_pickle(file)["optimizer_state_dict"] for file in files]
    is_stage3 = "fp32_flat_groups" in states[0]
    model = open_pickle(_model_file(folder, 0 if is_stage3 else None))
    _check_layout(folder, states[0], len(files))
    optimizers = [state["optimizer_state_dict" if is_stage3 else "base_optimizer_state"] for state in states]
    updates = adams_updates(optimizers[0], files[0])
    ranks = [
        {"weight": state["fp32_flat_groups" if is_stage3 else "single_partition_of_fp32_groups"]}
        | {kind: [optimizer["state"][key][kind] for key in sorted(optimizer["state"])] for kind in MOMENTS}
        for state, optimizer in zip(states, optimizers, strict=True)
    ]
    groups = [{plain_name(name): tuple(shape) for name, shape in group.items()} for group in model["param_shapes"]]
    tensors: dict[str, dict[str, ForeignTensor]] = {}
    for kind in ranks[0]:
        flats, paddings = [rank[kind] for rank in ranks], states[0].get("param_alignment_paddings")
        tensors[kind] = dict(_stage3(flats, groups) if is_stage3 else _stage12(flats, groups, paddings))
    whole = {plain_name(name): each for name, each in model["module"].items() if isinstance(each, StoredTensor)}
    untrained = {name: ForeignTensor.of(each) for name, each in whole.items() if each.numel}
    untrained.update(_frozen_fragments(folder, model, len(files)) if is_stage3 else ())
    for alias in model.get("shared_params") or ():  # The 16-bit copy of a tied weight.
        untrained.pop(plain_name(alias), None)
    tensors["weight"] = untrained | tensors["weight"]
    stated = model["ds_config"] if isinstance(model.get("ds_config"), dict) else {}
    return ForeignCheckpoint(
        f"ZeRO-{3 if is_stage3 else '1 or 2'} on {counted(len(files), 'rank')}",
        model["global_steps"],
        updates,
        tensors,
        [([name for key in each["params"] for name in groups[key]], each) for each in optimizers[0]["param_groups"]],
        {ours: stated[key] for key, ours in _SETTINGS.items() if isinstance(stated.get(key), int | float)},
    )


def _optimizer_files(folder: Path) -> list[Path]:
    found = {path: match for path in entries(folder) if (match := _OPTIMIZER_FILE.fullmatch(path.name))}
    if not found:
        raise UserError(f"{folder} has no zero_pp_rank_*_optim_states.pt. Only ZeRO's stages 1 to 3 can be imported.")
    if any(int(match[2]) for match in found.values()):
        raise UserError(
            f"{folder} is of a model that was split by tensor or pipeline parallelism, which cannot be imported"
        )
    return sorted(found, key=lambda path: int(found[path][1]))


def _model_file(folder: Path, rank: int | None) -> Path:
    """The file of the model's states. Only at stage 3 does each rank write one."""
    return folder / f"{'' if rank is None else f'zero_pp_rank_{rank}_'}mp_rank_00_model_states.pt"


def _check_layout(folder: Path, state: dict[str, Any], files: int) -> None:
    counts = set(count) if isinstance(count := state["partition_count"], list) else {count}
    if len(counts) > 1 or "ds_zero_partition_groups" in state:
        raise UserError(f"{folder} is of a model that was split by expert parallelism, which cannot be imported")
    if counts != {files}:
        raise UserError(
            f"{max(counts)} ranks wrote {folder}, but it has the optimizer's files of {files}. If each node saved to "
            "its own disk, copy all of their files into one folder."
        )
    if isinstance(state.get("base_optimizer_state"), list):
        raise UserError(f"{folder} was saved with elastic_checkpoint. Load it, and save it again without that option.")


def _stage12(ranks: Partitions, groups: Groups, paddings: list[list[int]] | None) -> Iterator[Named]:
    """At stages 1 and 2 a group's parameters lie end to end, and each rank has one stretch of that."""
    for index, group in enumerate(groups):
        parts, start = [flats[index] for flats in ranks], 0
        for (name, shape), padding in zip(group.items(), paddings[index] if paddings else repeat(0), strict=False):
            yield name, ForeignTensor(shape, parts[0].dtype, partial(joined, parts, start, start + math.prod(shape)))
            start += math.prod(shape) + padding


def _stage3(ranks: Partitions, groups: Groups) -> Iterator[Named]:
    """At stage 3 each rank has an equal share of each parameter, and its shares lie end to end."""
    start = 0
    for name, shape in (item for group in groups for item in group.items()):
        yield name, ForeignTensor(shape, ranks[0][0].dtype, partial(_shares, ranks, start, math.prod(shape)))
        start += -(-math.prod(shape) // len(ranks))


def _shares(ranks: Partitions, start: int, numel: int) -> Iterator[Tensor]:
    """One parameter's values, from each rank's share. The last ranks' shares end in padding."""
    share = -(-numel // len(ranks))
    for rank, parts in enumerate(ranks):
        yield from joined(parts, start, start + max(0, min(share, numel - rank * share)))


def _frozen_fragments(folder: Path, model: dict[str, Any], ranks: int) -> Iterator[Named]:
    if shapes := model.get("frozen_param_shapes"):
        fragments = [open_pickle(_model_file(folder, rank))["frozen_param_fragments"] for rank in range(ranks)]
        for name, shape in shapes.items():
            parts = [each[name] for each in fragments]
            read = partial(joined, parts, 0, math.prod(shape))
            yield plain_name(name), ForeignTensor(tuple(shape), parts[0].dtype, read)
