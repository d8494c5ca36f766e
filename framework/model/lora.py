"""Low-rank adapters, through peft."""

from typing import Any

from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from framework.config.schema import Lora
from framework.errors import UserError, first_line

ADAPTER = "default"


def add_adapters(model: PreTrainedModel, config: Lora, train_embeddings: bool) -> None:
    """Freeze `model` and adapt it in place, so that it stays a transformers model."""
    import peft

    settings = peft.LoraConfig(
        r=config.r,
        lora_alpha=config.alpha,
        lora_dropout=config.dropout,
        target_modules=config.targets if isinstance(config.targets, str) else list(config.targets),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        task_type="CAUSAL_LM",
        base_model_name_or_path=model.name_or_path,
    )
    try:
        peft.inject_adapter_in_model(settings, model, ADAPTER)
    except ValueError as error:
        raise UserError(f"model.lora.targets: {first_line(error)}") from None
    if train_embeddings:
        model.get_input_embeddings().requires_grad_(True)
        model.get_output_embeddings().requires_grad_(True)


def adapter_settings(model: Any) -> Any:
    """The peft config that `add_adapters` left on a model, or None."""
    return model.peft_config[ADAPTER] if isinstance(model, PreTrainedModel) and hasattr(model, "peft_config") else None


def adapter_key(name: str) -> str:
    """A parameter's name in peft's adapter file."""
    return "base_model.model." + name.replace(f".{ADAPTER}.", ".").removesuffix(f".{ADAPTER}")
