"""The checkpoints of the Trainer and of Accelerate's `save_state` without DeepSpeed: two whole state dicts."""

import logging
from collections.abc import Iterator, Mapping
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from framework.config.schema import ModelConfig
from framework.importing.foreign import MOMENTS, SAME_MODEL, ForeignCheckpoint, ForeignTensor, adams_updates, plain_name
from framework.importing.parameter_order import name_parameters
from framework.importing.stored import open_pickle, open_tensors
from framework.model.building.pretrained import load_pretrained
from framework.model.structure import block_of, blocks_of
from framework.system.errors import UserError
from framework.system.files import exists
from framework.system.run_folder import read_optional_json

log = logging.getLogger(__name__)

OPTIMIZER_FILES = ("optimizer.pt", "optimizer.bin")
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin", "pytorch_model_fsdp.bin")


def open_torch_checkpoint(file: Path, model: nn.Module, settings: ModelConfig) -> ForeignCheckpoint:
    """`file` is the optimizer's, and `model` is the config's, on the meta device."""
    optimizer = open_pickle(file)
    if not {"state", "param_groups"} <= optimizer.keys():
        raise UserError(f"{file} is not the state dict of a torch optimizer")
    updates, names = adams_updates(optimizer, file), _names(optimizer, model)
    states = {name: optimizer["state"].get(key) for key, name in names.items()}
    tensors = {kind: {name: ForeignTensor.of(each[kind]) for name, each in states.items() if each} for kind in MOMENTS}
    return ForeignCheckpoint(
        "Accelerate",
        updates,
        updates,
        {"weight": _weights(file.parent, model, settings), **tensors},
        [([names[key] for key in group["params"] if key in names], group) for group in optimizer["param_groups"]],
        {},
    )


def _names(optimizer: Mapping[str, Any], model: nn.Module) -> dict[Any, str]:
    """The name of each of the optimizer's parameters, by its key in the state."""
    groups, state = [group["params"] for group in optimizer["param_groups"]], optimizer["state"]
    named = [name for group in optimizer["param_groups"] for name in group.get("param_names", group["params"])]
    if all(isinstance(name, str) for name in named):
        return dict(zip((key for keys in groups for key in keys), map(plain_name, named), strict=True))
    shapes = {name: tuple(each.shape) for name, each in model.named_parameters() if each.requires_grad}
    if len(named) == len(everything := dict(model.named_parameters())):
        shapes = {name: tuple(each.shape) for name, each in everything.items()}
    elif len(named) != len(shapes):
        groups = [[key for key in keys if state.get(key)] for keys in groups]
    if (count := sum(map(len, groups))) != len(shapes):
        raise UserError(
            f"The optimizer has moments for {count:,} parameters, but the config's model trains {len(shapes):,}. "
            "Give it the same architecture, tied weights and model.freeze."
        )
    saved = [[state[key]["exp_avg"].shape if state.get(key) else None for key in keys] for keys in groups]
    if foreign := {shape for group in saved for shape in group if shape} - {*shapes.values()}:
        raise UserError(f"No parameter has the shape {list(min(foreign))}, as a moment does. {SAME_MODEL}")
    if len(shapes) < len(everything):
        log.warning("The optimizer names no parameters, so check that model.freeze matches what the old run froze")
    found = name_parameters(saved, shapes, model)
    return {key: name for keys, names in zip(groups, found, strict=True) for key, name in zip(keys, names, strict=True)}


def _weights(folder: Path, model: nn.Module, settings: ModelConfig) -> dict[str, ForeignTensor]:
    stored = {plain_name(name): each for file in _weight_files(folder) for name, each in open_tensors(file).items()}
    weights = {name: ForeignTensor.of(each) for name, each in stored.items()}
    own = dict(model.named_parameters())
    if not isinstance(model, PreTrainedModel) or own.keys() <= weights.keys():
        return weights
    published = revert_weight_conversion(model, dict(own))
    if any(name not in stored or stored[name].shape != each.shape for name, each in published.items()):
        return weights
    blocks = dict(blocks_of(model))
    settings = settings.model_copy(update={"pretrained": str(folder), "config": None})

    @lru_cache(maxsize=1)
    def load(block: str | None) -> nn.Module:
        """`save_pretrained` stores some families under other names and shapes, which only transformers can undo."""
        unread = [name for name, _ in model.named_parameters(remove_duplicate=False) if block_of(name, blocks) != block]
        return load_pretrained(settings, model.config, torch.float32, None, unread, seed=0)

    def chunks(name: str) -> Iterator[Tensor]:
        yield load(block_of(name, blocks)).get_parameter(name).detach().flatten()

    converted = {name: each for name, each in own.items() if name not in published or published[name] is not each}
    kept = {name: each for name, each in weights.items() if name not in published or name in own}
    return kept | {
        name: ForeignTensor(tuple(each.shape), torch.float32, partial(chunks, name)) for name, each in converted.items()
    }


def _weight_files(folder: Path) -> list[Path]:
    for name in _WEIGHT_FILES:
        if exists(index := folder / f"{name}.index.json"):
            if not (places := read_optional_json(index).get("weight_map")):
                raise UserError(f"{index} does not list the files of the weights. Copy it again.")
            return [folder / file for file in dict.fromkeys(places.values())]
        if exists(folder / name):
            return [folder / name]
    raise UserError(f"{folder} has an optimizer but no weights, such as {_WEIGHT_FILES[0]}")
