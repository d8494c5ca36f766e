"""Low-rank adapters, through peft."""

from pathlib import Path
from typing import Any

import xxhash
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from framework.config.schema import Lora
from framework.errors import UserError, first_line
from framework.storage import hub
from framework.storage.files import entries
from framework.storage.retry import retry

ADAPTER = "default"
_SAMPLES, _SAMPLE_BYTES = 64, 4096


def add_adapters(model: PreTrainedModel, config: Lora, train_embeddings: bool) -> None:
    """Freeze `model` and adapt it in place, so that it stays a transformers model."""
    import peft

    if not (base := model.name_or_path):
        raise UserError("model.lora saves only the adapters, so your model must come from from_pretrained")
    embeddings = [model.get_input_embeddings(), model.get_output_embeddings()]
    settings = peft.LoraConfig(
        r=config.r,
        lora_alpha=config.alpha,
        lora_dropout=config.dropout,
        target_modules=config.targets if isinstance(config.targets, str) else list(config.targets),
        exclude_modules=_never_called(model) if config.targets == "all-linear" else None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        task_type="CAUSAL_LM",
        base_model_name_or_path=str(Path(base).resolve()) if Path(base).is_dir() else base,
        revision=hub.model_commit(base),
    )
    try:
        peft.inject_adapter_in_model(settings, model, ADAPTER)
    except ValueError as error:
        raise UserError(f"model.lora.targets: {first_line(error)}") from None
    _check_targets(model, config)
    if train_embeddings:
        if embeddings != [model.get_input_embeddings(), model.get_output_embeddings()]:
            raise UserError("model.lora.targets: with new tokens the embedding and head train in full. Leave them out.")
        for module in embeddings:
            module.requires_grad_(True)


def _never_called(model: PreTrainedModel) -> list[str] | None:
    """Mamba's layers, or their kernels, read these modules' weights directly, and would pass by an adapter."""
    mixers = [(name, m) for name, m in model.named_modules() if hasattr(m, "A_log") and hasattr(m, "in_proj")]
    return [f"{name}.{child}" for name, m in mixers for child, _ in m.named_children() if child != "in_proj"] or None


def _check_targets(model: PreTrainedModel, config: Lora) -> None:
    """peft is content if any one target matches."""
    adapted = [name for name, module in model.named_modules() if hasattr(module, "lora_A")]
    for target in () if isinstance(config.targets, str) else config.targets:
        if not any(f".{name}".endswith(f".{target}") for name in adapted):
            raise UserError(f"model.lora.targets: the model has no layer named '{target}'")
    for name in sorted(set(adapted) & set(_never_called(model) or ())):
        raise UserError(f"model.lora.targets: an adapter on {name} would be passed by. In Mamba, adapt in_proj.")


def adapter_settings(model: Any) -> Any:
    """The peft config that `add_adapters` left on a model, or None."""
    return getattr(model, "peft_config", {}).get(ADAPTER) if isinstance(model, PreTrainedModel) else None


def adapter_key(name: str) -> str:
    """A parameter's name in peft's adapter file."""
    return "base_model.model." + name.replace(f".{ADAPTER}.", ".").removesuffix(f".{ADAPTER}")


def base_fingerprint(base: str) -> str:
    """Stands for the frozen weights, which no checkpoint holds: a hub id, or a hash of samples of a folder's."""
    return retry(lambda: _sampled(Path(base)), f"read {base}") if Path(base).is_dir() else base


def _sampled(folder: Path) -> str:
    digest = xxhash.xxh3_64()
    for path in (path for path in entries(folder) if path.name.endswith(".safetensors")):
        with path.open("rb") as file:
            size = path.stat().st_size
            for sample in range(_SAMPLES):
                file.seek(size * sample // _SAMPLES)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
