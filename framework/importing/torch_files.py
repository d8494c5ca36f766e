"""The checkpoints of the Trainer and of Accelerate's `save_state` without DeepSpeed: two whole state dicts.

torch saves the numbers of an optimizer's parameters, and rarely their names. A group lists its parameters in the
model's order, so the shapes of the moments usually tell which is which.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from framework.config.schema import ModelConfig
from framework.importing.foreign import (
    MOMENTS,
    SAME_MODEL,
    ForeignCheckpoint,
    ForeignTensor,
    adams_updates,
    open_pickle,
    open_tensors,
    plain_name,
)
from framework.model.building.pretrained import load_pretrained
from framework.model.structure import block_of, blocks_of
from framework.system.errors import UserError
from framework.system.files import exists
from framework.system.run_folder import read_optional_json

log = logging.getLogger(__name__)


OPTIMIZER_FILES = ("optimizer.pt", "optimizer.bin")
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin", "pytorch_model_fsdp.bin")


def open_torch_checkpoint(file: Path, model: nn.Module, settings: ModelConfig) -> ForeignCheckpoint:
    """Open the checkpoint whose optimizer is in `file`. `model` is the config's, on the meta device."""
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
    found = _name_by_shape(saved, shapes, model)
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


Shape = tuple[int, ...]
Groups = Sequence[Sequence[Shape | None]]
"""The shapes in each group. A parameter that never had a gradient has no moments, and so None."""
Names = tuple[tuple[str, ...], ...]

_MOST_STATES = 10_000
_ADVICE = (
    "Build the optimizer from (name, parameter) pairs, as in AdamW(model.named_parameters()), load its state, and "
    "save it again. It then holds the names."
)


def _name_by_shape(groups: Groups, shapes: Mapping[str, Shape], model: nn.Module) -> Names:
    """The names in each group, or a refusal. `shapes` are of the optimizer's parameters, in the model's order."""
    ways = _assignments(groups, shapes)
    if not ways:
        raise UserError(f"The optimizer's moments do not follow the order of the model's parameters. {_ADVICE}")
    if len(ways) > 1:
        ways = list({split for split in _usual_splits(shapes, model) if _fits(split, groups, shapes)})
    if len(ways) != 1:
        raise UserError(f"The shapes do not tell which parameters are in which of the optimizer's groups. {_ADVICE}")
    return ways[0]


def _assignments(groups: Groups, shapes: Mapping[str, Shape]) -> list[Names]:
    """The ways to assign the parameters to the groups, in order. If there are more than two, it gives only some."""
    ways: dict[tuple[int, ...], list[Names]] = {(0,) * len(groups): [((),) * len(groups)]}
    for name, shape in shapes.items():
        before, ways = ways, {}
        for counts, begun in before.items():
            for index, (group, count) in enumerate(zip(groups, counts, strict=True)):
                if count < len(group) and group[count] in (shape, None):
                    found = ways.setdefault((*counts[:index], count + 1, *counts[index + 1 :]), [])
                    found += [(*way[:index], (*way[index], name), *way[index + 1 :]) for way in begun[: 2 - len(found)]]
        if len(ways) > _MOST_STATES:
            break
    return [way for found in ways.values() for way in found]


def _usual_splits(shapes: Mapping[str, Shape], model: nn.Module) -> Iterator[Names]:
    """The Trainer's two groups, nanoGPT's, and those of transformers' example scripts, in either order."""
    from transformers import Trainer

    decaying = [set(Trainer.get_decay_parameter_names(None, model)), {n for n in shapes if len(shapes[n]) > 1}]
    for norm in ("LayerNorm.weight", "layer_norm.weight"):
        decaying.append({name for name in shapes if "bias" not in name and norm not in name})
    for names in decaying:
        split = tuple(name for name in shapes if name in names), tuple(name for name in shapes if name not in names)
        yield from (split, split[::-1])


def _fits(split: Names, groups: Groups, shapes: Mapping[str, Shape]) -> bool:
    return list(map(len, split)) == list(map(len, groups)) and all(
        shape in (shapes[name], None)
        for names, group in zip(split, groups, strict=True)
        for name, shape in zip(names, group, strict=True)
    )
