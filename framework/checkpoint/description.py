"""A run's `model/` folder, which has all of a Hugging Face folder but the weights that train."""

import copy
import json
import shutil
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.dynamic_module_utils import custom_object_save
from transformers.utils import cached_file

from framework.checkpoint.tensors import write_tensors
from framework.model.building.lora import adapter_settings
from framework.model.building.source_tensors import SourceTensors
from framework.storage import hub
from framework.storage.files import entries, exists, is_valid_json, write_folder

GENERATION_CONFIG = "generation_config.json"
SOURCE = "source"
"""The subfolder for what a pretrained model has beside the weights that train. `SourceTensors` explains its files."""
CARRIED, REST, WIDE = f"{SOURCE}/carried.safetensors", f"{SOURCE}/rest.safetensors", f"{SOURCE}/wide.json"
PROCESSOR_FILES = (
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    *("audio_tokenizer_config.json", "chat_template.json"),
)


def describe_model(folder: Path, meta_model: Any, tokenizer: PreTrainedTokenizerBase | None) -> None:
    """After this and `describe_source`, exports need nothing from outside the run."""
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
    """The export of a multimodal model needs these files to take images and sound."""
    if not source or Path(source).is_file():
        return
    if Path(source).is_dir():
        found = [path for path in entries(Path(source)) if path.name in PROCESSOR_FILES]
    else:
        options = {"revision": hub.model_commit(source), "_raise_exceptions_for_missing_entries": False}
        found = [Path(path) for name in PROCESSOR_FILES if (path := cached_file(source, name, **options))]
    for path in found:
        shutil.copyfile(path, folder / path.name)
