"""Changing keys of a transformers config, so that each takes effect and nothing else changes.

transformers stores any key without a word. Its version 5 also writes out what version 4 derived, such as RoPE's
parameters and the type of each layer, and what is written then outranks the keys that it came from.
"""

import copy
import difflib
import importlib.util
import inspect
import logging
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers import PreTrainedConfig

from framework.config.values import NUMBER
from framework.system.errors import UserError

log = logging.getLogger(__name__)

Tree = dict[str, Any]
INVALID = (ValueError, TypeError, KeyError, StrictDataclassError)

# What other code bases call these.
_SIZE_NAMES = {
    "num_hidden_layers": ("num_layers", "n_layers", "n_layer", "layers", "depth"),
    "num_attention_heads": ("num_heads", "n_heads", "n_head", "heads"),
    "hidden_size": ("d_model", "n_embd", "dim", "hidden_dim"),
}
_OURS = {
    **dict.fromkeys(("dtype", "torch_dtype"), "train.precision and checkpoint.export_precision decide it"),
    **dict.fromkeys(("attn_implementation", "_attn_implementation"), "model.attention decides it"),
    **dict.fromkeys(("model_type", "architectures", "auto_map"), "the model that is named decides it"),
}
# The keys that version 4 had where version 5 has `rope_parameters`.
_ROPE_NUMBERS = (
    *("rope_theta", "partial_rotary_factor", "rope_local_base_freq", "rotary_pct", "rotary_emb_base"),
    *("global_rope_theta", "local_rope_theta"),
)
_ROPE_MAPPINGS = ("rope_scaling", "rope_parameters")
ROPE_KEYS = (*_ROPE_MAPPINGS, *_ROPE_NUMBERS)
_SCALING = re.compile(r"(rope_)?type|original_max_position_embeddings|(?!partial).*factor|beta_.*|mscale.*|truncate")
_SCALING_PROBE = {"rope_type": "linear", "factor": 1.5}


def override(config: PreTrainedConfig, stated: Tree, overrides: Tree) -> PreTrainedConfig:
    """Make `config` anew from the keys `stated` that gave it, and the overrides, so that derived sizes follow."""
    refuse_quoted_numbers(overrides, "model.overrides")
    overrides = _placed(config, overrides, "model.overrides")
    result = type(config).from_dict(_changed(config, stated, overrides))
    result.name_or_path = config.name_or_path
    _check_effect(result, overrides, "model.overrides")
    return result


def check_keys(kind: type[PreTrainedConfig], settings: Tree, key: str) -> None:
    """Refuse a misspelt key, for which a default would train a 7B model. Other unknown keys get a warning."""
    for name, value in settings.items():
        if isinstance(value, dict) and issubclass(inner := kind.sub_configs.get(name, type(None)), PreTrainedConfig):
            check_keys(inner, value, f"{key}.{name}")
        elif not _is_known(kind, name, {}):
            _refuse_misspelling(kind, name, key)
            log.warning("%s.%s is not a key of %s, so the model may not use it", key, name, kind.__name__)


def refuse_quoted_numbers(settings: Tree, key: str) -> None:
    """Refuse a number in quotes. transformers checks neither RoPE's keys nor those that a config does not declare."""
    for name, value in settings.items():
        if isinstance(value, dict) and not re.search("label|map", name):
            refuse_quoted_numbers(value, f"{key}.{name}")
        elif (
            isinstance(value, str) and re.fullmatch(NUMBER, value.strip()) and not re.search("version|name|hash", name)
        ):
            raise UserError(f"{key}.{name} is the text '{value}', where a number is expected. Remove its quotes.")


def _placed(config: PreTrainedConfig, overrides: Tree, key: str) -> Tree:
    """The overrides under the config's own names. A key of the language model may stand at a wrapper's top level."""
    placed: Tree = {}
    text = next((name for name in config.sub_configs if getattr(config, name, None) is config.get_text_config()), None)
    for name, value in overrides.items():
        if name in _OURS:
            raise UserError(f"{key}.{name} would have no effect, since {_OURS[name]}. Remove it.")
        if isinstance(inner := getattr(config, name, None), PreTrainedConfig) and isinstance(value, dict):
            placed[name] = placed.get(name, {}) | _placed(inner, value, f"{key}.{name}")
            continue
        is_known = _is_known(type(config), name, vars(config))
        if text and _is_known(type(inner := getattr(config, text)), name, vars(inner)):
            placed[text] = _placed(inner, {name: value}, key) | placed.get(text, {})
            is_known = name in vars(config) and name not in _ROPE_MAPPINGS
        elif not is_known:
            _refuse_misspelling(type(config.get_text_config()), name, key)
            raise UserError(f"{key}.{name} would have no effect: {type(config).__name__} has no such key. Remove it.")
        if is_known:
            placed[name if name in _ROPE_MAPPINGS else config.attribute_map.get(name, name)] = value
    return placed


def _changed(config: PreTrainedConfig, stated: Tree, overrides: Tree) -> Tree:
    stated = {config.attribute_map.get(name, name): value for name, value in copy.deepcopy(stated).items()}
    tree = dict(stated)
    for name, value in overrides.items():
        present = getattr(config, name, None)
        if isinstance(present, PreTrainedConfig) and isinstance(value, dict):
            inner = stated[name] if isinstance(stated.get(name), dict) else present.to_dict()
            tree[name] = _changed(present, inner, value)
        elif isinstance(present, dict) and isinstance(value, dict):
            tree[name] = _merged(present, value)
        else:
            tree[name] = value
    if rope := _rope_keys(config, overrides):
        tree = _without_rope(config, tree) | {"rope_parameters": _changed_rope(config, stated, rope)}
    lists = _layer_lists(config, stated, tree, overrides)
    return {name: value for name, value in (tree | lists).items() if name not in lists or value is not None}


def _merged(old: Tree, new: Tree) -> Tree:
    inner = {name for name, value in new.items() if isinstance(value, dict) and isinstance(old.get(name), dict)}
    return copy.deepcopy(old | new) | {name: _merged(old[name], new[name]) for name in inner}


def _layer_lists(config: PreTrainedConfig, stated: Tree, tree: Tree, overrides: Tree) -> Tree:
    """The lists with an item for each layer: None for one that the config derives, and any other one shortened."""
    depth, count = getattr(config, "num_hidden_layers", None), config.attribute_map.get("num_hidden_layers")
    lists: Tree = {}
    for name, value in stated.items():
        if isinstance(value, list) and len(value) == depth and name not in overrides and re.search("layer|block", name):
            derived = try_building(type(config), {key: item for key, item in stated.items() if key != name})
            if getattr(derived, name, None) == getattr(config, name, value):
                lists[name] = None
            else:
                lists[name] = value[: tree.get(count or "num_hidden_layers")]
    return lists


def _rope_keys(config: PreTrainedConfig, overrides: Tree) -> Tree:
    keys = ROPE_KEYS if getattr(config, "rope_parameters", None) else ()
    return {name: overrides[name] for name in keys if name in overrides}


def _without_rope(config: PreTrainedConfig, tree: Tree) -> Tree:
    declared = inspect.signature(type(config)).parameters.keys() - set(_ROPE_MAPPINGS)
    undeclared = set(ROPE_KEYS) - declared
    return {name: value for name, value in tree.items() if name not in undeclared}


def _changed_rope(config: PreTrainedConfig, stated: Tree, overrides: Tree) -> Tree:
    """RoPE's new parameters. Some families have a set for each type of layer, so a trial shows where a key lands."""
    rope = copy.deepcopy(config.rope_parameters)
    is_nested = any(isinstance(value, dict) for value in rope.values())

    def places(name: str, values: tuple[Any, Any]) -> list[tuple[Tree, str]]:
        built = (try_building(type(config), _without_rope(config, stated) | {name: value}) for value in values)
        one, other = (_sets(getattr(trial, "rope_parameters", None) or {}) for trial in built)
        sets = _sets(rope)
        return [
            (sets[kind], key)
            for kind in sets
            for key, value in other.get(kind, {}).items()
            if one.get(kind, {}).get(key) != value
        ]

    def set_number(name: str, value: Any) -> None:
        found = places(name, (0.5, 1.0) if "factor" in name or "pct" in name else (1e4, 2e4))
        if not (found := found or ([(rope, name)] if name in rope else [])):  # Version 4 had another name for it.
            raise UserError(
                f"model.overrides.{name} would have no effect on {type(config).__name__}. Set rope_parameters."
            )
        for parameters, key in found:
            parameters[key] = value

    for name, value in overrides.items():
        if name in _ROPE_NUMBERS:
            set_number(name, value)
        elif not isinstance(value, dict | None):
            raise UserError(f"model.overrides.{name} must be a mapping, such as {{rope_type: linear, factor: 2}}")
        elif is_nested and value and value.keys() <= rope.keys():
            for kind, changes in value.items():
                _rescale(rope[kind], changes)
        elif is_nested:
            found = places("rope_scaling", (None, _SCALING_PROBE))
            scaled = [parameters for parameters, key in found if key == "factor"]
            if not scaled:
                raise UserError(f"model.overrides.{name} must name the type of layer: one of {', '.join(rope)}")
            for parameters in scaled:
                _rescale(parameters, value)
        else:
            _rescale(rope, value)
    return rope


def _sets(rope: Tree) -> dict[str, Tree]:
    return {kind: value for kind, value in rope.items() if isinstance(value, dict)} or {"": rope}


def _rescale(parameters: Tree, changes: Tree | None) -> None:
    """Change RoPE's scaling. Another type of it drops the old one's numbers, but keeps the base frequency."""
    changes = dict(changes or {"rope_type": "default"})
    kind = changes.pop("rope_type", None) or changes.pop("type", None) or parameters.get("rope_type")
    if kind != parameters.get("rope_type"):
        for key in [key for key in parameters if _SCALING.fullmatch(key)]:
            del parameters[key]
    if kind == "default" and (idle := [key for key in changes if _SCALING.fullmatch(key)]):
        raise UserError(f"model.overrides: RoPE's {idle[0]} would have no effect without a rope_type, such as yarn")
    parameters |= {"rope_type": kind, **changes}


def _check_effect(config: PreTrainedConfig, overrides: Tree, key: str) -> None:
    rope = _rope_keys(config, overrides)
    for name, value in overrides.items():
        found = getattr(config, name, None)
        if isinstance(found, PreTrainedConfig) and isinstance(value, dict):
            _check_effect(found, value, f"{key}.{name}")
        elif name not in rope and not _holds(found, value):
            raise UserError(
                f"{key}.{name} would have no effect: given the config's other keys, {type(config).__name__} makes it "
                f"{found!r:.60}."
            )
    if overrides.get("use_sliding_window") and getattr(config, "sliding_window", True) is None:
        raise UserError(f"{key}.use_sliding_window would have no effect, since sliding_window is null. Set that too.")


def _holds(found: Any, wanted: Any) -> bool:
    if isinstance(wanted, dict):
        mapping = {str(name): item for name, item in found.items()} if isinstance(found, Mapping) else None
        return mapping is not None and all(_holds(mapping.get(name), item) for name, item in wanted.items())
    if isinstance(found, list | tuple):  # A config may write one value out for each layer.
        return list(found) == wanted or (bool(found) and all(item == wanted for item in found))
    return found == wanted


def _is_known(kind: type[PreTrainedConfig], name: str, present: Mapping[str, Any]) -> bool:
    if name in ROPE_KEYS and "rope_parameters" in _declared(kind):
        return True
    if name in _ROPE_MAPPINGS:  # Every config has a property of this name.
        return name in present
    return (
        name in present
        or name in {*_declared(kind), *kind.attribute_map.values()}
        or re.search(rf"config(\.|, *[\"']){re.escape(name)}\b", _model_source(kind.__module__)) is not None
    )


def _declared(kind: type[PreTrainedConfig]) -> set[str]:
    return {*inspect.signature(kind).parameters, *dir(kind), *kind.attribute_map}


@cache
def _model_source(config_module: str) -> str:
    """A family's modeling code, which may read a key that its config does not declare, as Qwen2 does `head_dim`."""
    spec = importlib.util.find_spec(config_module)
    files = Path(spec.origin).parent.glob("modeling*.py") if spec and spec.origin else ()
    return "".join(file.read_text(encoding="utf-8", errors="replace") for file in files)


def _refuse_misspelling(kind: type[PreTrainedConfig], name: str, key: str) -> None:
    known = _declared(kind) | {"rope_theta"}
    usual = [ours for ours, others in _SIZE_NAMES.items() if name in others and ours in known]
    if nearest := usual or difflib.get_close_matches(name, known - {name}, n=1, cutoff=0.8):
        raise UserError(f"{key}: unknown key '{name}'. Did you mean '{nearest[0]}'?")


def try_building(kind: type[PreTrainedConfig], tree: Tree) -> PreTrainedConfig | None:
    """The config with these keys, or None if transformers refuses them."""
    try:
        with quietly():
            return kind.from_dict(copy.deepcopy(tree))
    except INVALID:
        return None


@contextmanager
def quietly() -> Iterator[None]:
    """Silence transformers' warnings, for a trial whose faults are not the user's."""
    logger = logging.getLogger("transformers")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            yield
    finally:
        logger.setLevel(level)
