"""Exporting a LoRA run: its adapter, or the base model with adapters merged into it."""

import copy
import json
from pathlib import Path
from typing import Any

import torch
from tokenizers import AddedToken
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

from framework.checkpoint.tensors import write_tensors
from framework.export.description import GENERATION_CONFIG
from framework.export.weights import ExportWeights
from framework.model.building.lora import adapter_key, check_mergeable
from framework.model.building.source_tensors import quantization_of, unquantized
from framework.model.building.vocabulary import resize
from framework.model.tokenizer import load_tokenizer, vocabulary_size
from framework.system import hub
from framework.system.files import read_bytes
from framework.system.retry import retry_loading

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def base_of_adapter(folder: Path) -> str:
    """The model that the adapter in `folder` was trained on. One on the hub is pinned to the commit of that time."""
    settings = json.loads(read_bytes(folder / ADAPTER_CONFIG))
    name = settings["base_model_name_or_path"]
    if commit := settings.get("revision"):
        hub.pin({hub.model_key(name): commit})
    return name


def write_adapter(folder: Path, weights: ExportWeights) -> None:
    """peft grows the base model to the size of the tokenizer, so each row that pads a grown embedding gets a token."""
    config = json.loads((folder / "config.json").read_text())
    rows = config.get("text_config", config).get("vocab_size")
    if config.get("adapter_vocab_size", rows) < rows and (folder / "tokenizer_config.json").exists():
        tokenizer = load_tokenizer(str(folder))
        fillers = (f"<|unused_{row}|>" for row in range(vocabulary_size(tokenizer), rows))
        tokenizer.add_tokens([AddedToken(name, special=True, normalized=False) for name in fillers])
        tokenizer.save_pretrained(folder)
    (folder / "config.json").unlink()  # transformers would look for the base model's weights beside it.
    saved = weights.read(list(weights.bytes))
    write_tensors(folder / ADAPTER_WEIGHTS, {adapter_key(name): values for name, values in saved.items()})


def write_merged(folder: Path, weights: ExportWeights, shard_bytes: int, *, trust_remote_code: bool) -> None:
    """Each checkpoint's adapter adds its share of the update, since a mean of factors is no mean of their products.

    Unlike other exports, this holds the whole model in memory.
    """
    import peft

    count, exact = len(weights.readers), weights.in_fp32()
    model = _base_model(folder, weights.dtype if count == 1 else torch.float32, trust_remote_code)
    trained_in_full = exact.read([name for name in weights.bytes if ".lora_" not in name])
    for reader in weights.readers:
        factors = {name: reader.weight(name) for name in weights.bytes if name not in trained_in_full}
        factors |= {name: values / count for name, values in factors.items() if "_B." in name.partition(".lora")[2]}
        write_tensors(folder / ADAPTER_WEIGHTS, {adapter_key(name): values for name, values in factors.items()})
        with torch.no_grad():
            for name in trained_in_full.keys() if reader is weights.readers[0] else ():
                model.get_parameter(name).copy_(trained_in_full[name])
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        adapted = peft.PeftModel.from_pretrained(model, folder, torch_device="cpu")
        if (embedding, head) != (model.get_input_embeddings(), model.get_output_embeddings()):
            # An adapter on one of a tied pair must not be folded into the other.
            head.weight, model.config.get_text_config().tie_word_embeddings = copy.deepcopy(head.weight), False
        check_mergeable(model)
        model = adapted.merge_and_unload(safe_merge=True)
        vars(model).pop("peft_config", None)
    for file in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
        (folder / file).unlink()
    for name, parameter in model.named_parameters():
        parameter.data = weights.rounded(name, parameter.data, model)
    generation = (folder / GENERATION_CONFIG).read_bytes() if (folder / GENERATION_CONFIG).exists() else None
    model.generation_config = GenerationConfig()  # The run's own is put back, whatever transformers thinks of it.
    model.save_pretrained(folder, max_shard_size=shard_bytes, state_dict=model.state_dict() | weights.carried())
    if generation:
        (folder / GENERATION_CONFIG).write_bytes(generation)


def _base_model(folder: Path, dtype: torch.dtype, trust_remote_code: bool) -> Any:
    """With the run's own config, which has model.overrides, and with the run's number of rows."""
    name = base_of_adapter(folder)
    options: dict[str, Any] = {"trust_remote_code": trust_remote_code, "revision": hub.model_commit(name)}
    config = unquantized(AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code))
    published = retry_loading(lambda: AutoConfig.from_pretrained(name, **options), name)
    text, rows = config.get_text_config(), config.get_text_config().vocab_size
    text.update({key: size for key, size in vars(published.get_text_config()).items() if "vocab_size" in key})
    config.update({"name_or_path": name} | ({"quantization_config": q} if (q := quantization_of(published)) else {}))
    options |= {"config": config, "dtype": dtype, "use_safetensors": True}
    base = retry_loading(lambda: AutoModelForCausalLM.from_pretrained(name, **options), name)
    if rows != base.config.get_text_config().vocab_size:
        resize(base, rows)
    return base
