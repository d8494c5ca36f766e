"""A run's `model/` folder, a Hugging Face folder without weights, in a form that transformers 4 reads too."""

import copy
import inspect
import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedModel, PreTrainedTokenizerBase
from transformers.dynamic_module_utils import custom_object_save
from transformers.models.auto.tokenization_auto import (
    MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS,
    TOKENIZER_MAPPING_NAMES,
)
from transformers.utils import cached_file

from framework.checkpoint.tensors import write_tensors
from framework.migration.formats import migrate_model_config
from framework.model.building.lora import adapter_settings
from framework.model.building.overrides import Tree, try_building
from framework.model.building.pretrained import SourceTensors
from framework.system import hub
from framework.system.files import entries, exists, is_valid_json, write_folder
from framework.system.run_folder import read_optional_json

GENERATION_CONFIG = "generation_config.json"
SOURCE = "source"
"""The subfolder for what a pretrained model has beside the weights that train. `SourceTensors` explains its files."""
CARRIED, REST, WIDE = f"{SOURCE}/carried.safetensors", f"{SOURCE}/rest.safetensors", f"{SOURCE}/wide.json"
PROCESSOR_FILES = (
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    *("audio_tokenizer_config.json", "chat_template.json"),
)
_FROM_FILE = "PreTrainedTokenizerFast"
"""The class that takes all its rules from tokenizer.json, under the name that both versions know."""
_CODE = "tokenization_as_saved"


def describe_model(folder: Path, meta_model: Any, tokenizer: PreTrainedTokenizerBase | None) -> None:
    """Write the run's `model/`. With that and `describe_source`, exports need nothing from outside the run."""
    write_folder(folder, lambda draft: write_description(draft, meta_model, tokenizer), replace=True)


def write_description(folder: Path, meta_model: Any, tokenizer: PreTrainedTokenizerBase | None) -> None:
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    if not isinstance(meta_model, PreTrainedModel):
        return
    config = copy.deepcopy(meta_model.config)
    config.architectures = [type(meta_model).__name__]
    if meta_model.is_remote_code():
        custom_object_save(meta_model, folder, config=config)
    config.save_pretrained(folder)
    if meta_model.can_generate():
        # `save_pretrained` refuses what many published models have, such as a temperature without sampling.
        generation = meta_model.generation_config
        generation.to_json_file(folder / GENERATION_CONFIG, use_diff=True, keys_to_pop=["compile_config"])
    if adapter := adapter_settings(meta_model):
        adapter.save_pretrained(folder)
    if config.sub_configs:
        _copy_processor(meta_model.name_or_path, folder)


def describe_source(folder: Path, source: SourceTensors) -> None:
    def fill(draft: Path) -> None:
        for name, keys in {CARRIED: source.carried, REST: source.rest}.items():
            if keys:
                write_tensors(draft / Path(name).name, {key: source.read(key) for key in keys})
        (draft / Path(WIDE).name).write_text(json.dumps(source.wide) + "\n")

    if source.carried or source.rest or source.wide:
        write_folder(folder / SOURCE, fill)


def is_described(folder: Path) -> bool:
    """Whether what `describe_model` wrote is there, and no file of it is cut short."""
    return exists(folder) and all(is_valid_json(path) for path in entries(folder) if path.suffix == ".json")


def _copy_processor(source: str, folder: Path) -> None:
    """Copy the processor's files, which the export of a multimodal model needs to take images and sound."""
    if not source or Path(source).is_file():
        return
    if Path(source).is_dir():
        found = [path for path in entries(Path(source)) if path.name in PROCESSOR_FILES]
    else:
        options = {"revision": hub.model_commit(source), "_raise_exceptions_for_missing_entries": False}
        found = [Path(path) for name in PROCESSOR_FILES if (path := cached_file(source, name, **options))]
    for path in found:
        shutil.copyfile(path, folder / path.name)


def make_portable(folder: Path, dtype: str, absent: Sequence[str] = ()) -> None:
    """Rewrite an export's configs so that transformers 4 reads the same model and tokenizer from them.

    `absent` are keys that count layers which the export does not have.
    """
    config = read_optional_json(folder / "config.json")
    if config.get("model_type"):
        config = json.loads(json.dumps(config), object_hook=_as_float)
        for part in (config, config.get("text_config") or {}):
            part.pop("adapter_vocab_size", None)
            part.update({key: 0 for key in absent if part.get(key)})
        config = _with_older_keys(migrate_model_config(config)) | {"dtype": dtype, "torch_dtype": dtype}
        _write(folder / "config.json", config)
    if settings := read_optional_json(folder / "tokenizer_config.json"):
        _write(folder / "tokenizer_config.json", _tokenizer_settings(settings, config.get("model_type"), folder))


def _write(path: Path, tree: Tree) -> None:
    path.write_text(json.dumps(tree, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _as_float(tree: Tree) -> Any:
    """transformers 5 writes infinity as a mapping, and reads it either way."""
    return float(tree["__float__"]) if tree.keys() == {"__float__"} else tree


def _with_older_keys(config: Tree) -> Tree:
    """Add the keys that transformers 4 reads in place of `rope_parameters` and Qwen3's new name for its experts."""
    inner = {key: value for key, value in config.items() if isinstance(value, dict) and "model_type" in value}
    config = config | {key: _with_older_keys(value) for key, value in inner.items()}
    if config["model_type"] not in CONFIG_MAPPING:
        return config
    kind = CONFIG_MAPPING[config["model_type"]]
    if "num_experts" in inspect.signature(kind).parameters and (stored := kind.attribute_map.get("num_experts")):
        config = {"num_experts" if key == stored else key: value for key, value in config.items()}
    if not config.get("rope_parameters"):
        return config
    expected = getattr(try_building(kind, config), "rope_parameters", None)
    older = _older_rope_keys(config["rope_parameters"], inspect.getsource(inspect.getmodule(kind)))  # type: ignore[arg-type]
    for added in (older, {key: value for key, value in older.items() if key != "rope_scaling"}):
        if expected and _holds(getattr(try_building(kind, config | added), "rope_parameters", None), expected):
            return config | added
    return config


def _holds(found: Any, expected: Any) -> bool:
    if not (isinstance(found, dict) and isinstance(expected, dict)):
        return found == expected
    return all(_holds(found.get(key), expected.get(key)) for key in {*found, *expected} - {"type"})


def _older_rope_keys(rope: Tree, source: str) -> Tree:
    """transformers 4's keys for RoPE. A family with a name of its own for one still has that name in its `source`."""
    whole, local = rope.get("full_attention") or rope, rope.get("sliding_attention") or {}
    theta, share = whole.get("rope_theta"), whole.get("partial_rotary_factor")
    own_names = {"rotary_emb_base": theta, "global_rope_theta": theta, "rotary_pct": share}
    own_names |= dict.fromkeys(("rope_local_base_freq", "local_rope_theta"), local.get("rope_theta"))
    keys = {"rope_theta": theta, "partial_rotary_factor": share} | {k: v for k, v in own_names.items() if k in source}
    if (kind := whole.get("rope_type", "default")) != "default":
        keys["rope_scaling"] = {key: value for key, value in whole.items() if key not in keys} | {"type": kind}
    return {key: value for key, value in keys.items() if value is not None}


def _tokenizer_settings(settings: Tree, model_type: str | None, folder: Path) -> Tree:
    if isinstance(settings.get("extra_special_tokens"), list):  # In transformers 4 it holds a mapping.
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    if settings.get("tokenizer_class") == "TokenizersBackend":
        settings["tokenizer_class"] = _FROM_FILE
    own, usual = settings.get("tokenizer_class"), TOKENIZER_MAPPING_NAMES.get(model_type or "")
    is_overruled = model_type in MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS and usual not in (own, "TokenizersBackend")
    if is_overruled and own and "auto_map" not in settings:
        # For these families AutoTokenizer takes the usual class and its splitting rules, unless there is an auto_map.
        # It runs this code only under trust_remote_code, and otherwise takes `tokenizer_class`, which is the same.
        (folder / f"{_CODE}.py").write_text(f"from transformers import {own}\n\n\nclass AsSaved({own}):\n    pass\n")
        settings["auto_map"] = {"AutoTokenizer": [None, f"{_CODE}.AsSaved"]}
    return settings
