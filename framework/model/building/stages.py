"""Changing the RoPE settings and the context of a model that is training, as `train.stages` asks.

Families derive many things from those settings: frequencies, scales of attention, tables of positions. So the model is
laid out anew for each stage, without weights, and whatever differs between the layouts is copied into the live one.
"""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from framework.config.train import TrainStage
from framework.model.building.overrides import INVALID, ROPE_KEYS, Tree, override
from framework.model.mtp import add_mtp, mtp_of
from framework.model.structure import CONTEXT_KEYS, context_of, without_adapters
from framework.system.errors import UserError, first_line
from framework.system.seeds import restoring_generators, seed_everything

Place = tuple[str, ...]
"""A module's name, and the attributes that lead from it to a value."""

_CHANGEABLE = (*ROPE_KEYS, *CONTEXT_KEYS, "original_max_position_embeddings")
_ABSENT = object()


class ModelStages:
    """What each stage changes in the model. Stage 0 is the model as built, and 1 the first of `train.stages`."""

    def __init__(self, meta_model: nn.Module, stages: Sequence[TrainStage]) -> None:
        model = without_adapters(meta_model)
        self._configs: list[PreTrainedConfig] = []
        self._values: list[dict[Place, Any]] = [{}] * (len(stages) + 1)
        if not isinstance(model, PreTrainedModel):
            _check_own_module(model, stages)
        elif any(_changes_model(stage, context_of(model)) for stage in stages):
            self._lay_out(model, stages)

    def _lay_out(self, model: PreTrainedModel, stages: Sequence[TrainStage]) -> None:
        self._configs = [type(model.config).from_dict(model.config.to_dict())]
        first = _on_meta(model, self._configs[0])
        settings = [dict(_settings_of(first))]
        for index, stage in enumerate(stages):
            self._configs.append(_config_after(self._configs[-1], stage, f"train.stages.{index}"))
            if self._configs[-1] is self._configs[-2]:
                settings.append(settings[-1])
                continue
            later = _on_meta(model, self._configs[-1])
            _check_shapes(first, later, f"train.stages.{index}")
            settings.append(dict(_settings_of(later)))
        places = {
            place
            for later in settings[1:]
            for place in settings[0].keys() | later.keys()
            if not _are_equal(settings[0].get(place, _ABSENT), later.get(place, _ABSENT))
        }
        self._values = [{place: each.get(place, _ABSENT) for place in places} for each in settings]

    def differ(self, one: int, other: int) -> bool:
        return bool(self._configs) and self._configs[one] is not self._configs[other]

    def apply(self, model: nn.Module, stage: int) -> None:
        """Put a model into a stage, whichever it was in."""
        device = next((buffer.device for buffer in model.buffers()), None)
        for (name, *path, key), value in self._values[stage].items():
            owner: Any = without_adapters(model).get_submodule(name)
            for attribute in path:
                owner = getattr(owner, attribute)
            if value is _ABSENT:
                vars(owner).pop(key, None)
            else:
                setattr(owner, key, value.to(device, copy=True) if isinstance(value, Tensor) else copy.deepcopy(value))

    def config_changes(self, stage: int) -> list[tuple[Place, Any]]:
        """What an export of this stage must change in the model's `config.json`."""
        return list(_changes(self._configs[0], self._configs[stage], ())) if self._configs else []


def _changes_model(stage: TrainStage, context: int | None) -> bool:
    return bool(stage.overrides or (stage.seq_len and context and stage.seq_len > context))


def _check_own_module(model: nn.Module, stages: Sequence[TrainStage]) -> None:
    for index, stage in enumerate(stages):
        if stage.overrides:
            raise UserError(f"train.stages.{index}.overrides needs a transformers model, not your own module")
        if _changes_model(stage, context := context_of(model)):
            raise UserError(f"train.stages.{index}.seq_len is {stage.seq_len}, but your module's context is {context}")


def _config_after(config: PreTrainedConfig, stage: TrainStage, key: str) -> PreTrainedConfig:
    """The config in a stage. The context grows last, since RoPE's scaling takes the one it finds as the original."""

    def changed(config: PreTrainedConfig, overrides: Tree) -> PreTrainedConfig:
        try:
            return override(config, config.to_dict(), overrides)
        except (UserError, *INVALID) as error:
            raise UserError(f"{key}: {first_line(error).replace('model.overrides', 'overrides')}") from None

    stated = {name: value for name, value in stage.overrides.items() if name != "text_config"}
    stated |= stage.overrides.get("text_config") or {}
    for name in stated.keys() - _CHANGEABLE:
        raise UserError(
            f"{key}.overrides.{name} cannot change during a run. A stage takes RoPE's settings, such as rope_theta "
            "and rope_parameters, and max_position_embeddings."
        )
    context = {name: stated.pop(name) for name in CONTEXT_KEYS if name in stated}
    if stage.seq_len and any(isinstance(size, int) and size < stage.seq_len for size in context.values()):
        raise UserError(f"{key}: its overrides make the model's context shorter than its seq_len")
    config = changed(config, stated) if stated else config
    text = config.get_text_config()
    for name in CONTEXT_KEYS:
        if isinstance(size := getattr(text, name, None), int) and 0 < size < (stage.seq_len or 0):
            context.setdefault(name, stage.seq_len)
            break
    return changed(config, context) if context else config


def _on_meta(like: PreTrainedModel, config: PreTrainedConfig) -> PreTrainedModel:
    with restoring_generators(torch.device("cpu")), init_empty_weights(include_buffers=False):
        seed_everything("buffers")
        model = type(like)(copy.deepcopy(config))
        if mtp_of(like):
            add_mtp(model)
        return model


def _check_shapes(first: nn.Module, later: nn.Module, key: str) -> None:
    old, new = ({name: list(each.shape) for name, each in model.state_dict().items()} for model in (first, later))
    if name := next((name for name in old | new if old.get(name) != new.get(name)), None):
        raise UserError(
            f"{key} would change the shape of {name} from {old.get(name)} to {new.get(name)}. A model with learned "
            "positions needs its longest context from the start: set max_position_embeddings in the model's config."
        )


def _settings_of(model: nn.Module) -> Iterator[tuple[Place, Any]]:
    """The modules' buffers and plain attributes, and the keys of their configs."""
    seen: set[int] = set()

    def walk(place: Place, attributes: dict[str, Any]) -> Iterator[tuple[Place, Any]]:
        for key, value in attributes.items():
            if isinstance(value, PreTrainedConfig) and id(value) not in seen:
                seen.add(id(value))
                yield from walk((*place, key), vars(value))
            elif not key.startswith("_") and _is_plain(value):
                yield (*place, key), value

    for name, module in model.named_modules():
        yield from walk((name,), vars(module) | module._buffers)


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return all(_is_plain(item) and not isinstance(item, Tensor) for item in items)
    return isinstance(value, int | float | str | None) or (isinstance(value, Tensor) and not value.is_meta)


def _are_equal(one: Any, other: Any) -> bool:
    if isinstance(one, Tensor) or isinstance(other, Tensor):
        return isinstance(one, Tensor) and isinstance(other, Tensor) and one.equal(other)
    return bool(one == other)


def _changes(old: PreTrainedConfig, new: PreTrainedConfig, place: Place) -> Iterator[tuple[Place, Any]]:
    was = old.to_dict()
    for key, value in new.to_dict().items():
        if key in new.sub_configs and isinstance(getattr(new, key), PreTrainedConfig):
            yield from _changes(getattr(old, key), getattr(new, key), (*place, key))
        elif value != was.get(key):
            yield (*place, key), value
