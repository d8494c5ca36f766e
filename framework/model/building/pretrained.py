"""Loading a pretrained model, or some of its weights."""

import logging
from collections.abc import Iterable
from contextlib import suppress
from typing import Any
from unittest.mock import patch

import torch
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM, GenerationConfig, PreTrainedConfig, PreTrainedModel

from framework.config.schema import ModelConfig
from framework.errors import UserError, first_line
from framework.logs import counted
from framework.model.building.architecture import causal_part
from framework.seeds import seed_everything
from framework.storage import hub
from framework.storage.retry import io_failure, retried_lookups, retry_loading

log = logging.getLogger(__name__)

_IN_A_WRAPPER = {
    r"^(?:model\.)?(?:language_model|text_model)\.lm_head\.": "lm_head.",
    r"^(?:model\.)?(?:language_model|text_model)\.(?:model\.)?": "model.",
}
"""Where multimodal checkpoints keep their language model, and where a causal class of its own has those weights."""


def load_pretrained(
    settings: ModelConfig,
    architecture: PreTrainedConfig,
    dtype: torch.dtype,
    attention: str | None,
    unread: Iterable[str],
    seed: int,
) -> PreTrainedModel:
    """The parameters that `unread` names stay on the meta device, and their bytes are not read."""
    name, devices = str(settings.pretrained), dict.fromkeys(unread, "meta")
    is_unwrapped = type(causal_part(architecture)) is not type(architecture)

    def load() -> tuple[PreTrainedModel, dict[str, Any]]:
        seed_everything(seed, "model")
        return AutoModelForCausalLM.from_pretrained(
            name,
            revision=hub.model_commit(name),
            config=causal_part(architecture),
            key_mapping=_IN_A_WRAPPER if is_unwrapped else None,
            dtype=dtype,
            device_map={"": "cpu", **devices} if devices else None,
            attn_implementation=attention,
            trust_remote_code=settings.trust_remote_code,
            use_safetensors=True,
            use_kernels=False,  # Code from the hub would replace layers, and only where the hub can be reached.
            output_loading_info=True,
        )

    try:
        # Accelerate would add hooks that move each layer's inputs to its device.
        with retried_lookups(name), patch("transformers.modeling_utils.accelerate_dispatch"):
            model, report = retry_loading(load, name)
            # A missing weight is drawn, and one that is stored under two names is tied only if the two are equal.
            needed = {*report["missing_keys"], *_untied(model)} & devices.keys()
            if needed:
                devices = {key: "meta" for key in devices if key not in needed}
                model, report = retry_loading(load, name)
    except (OSError, SafetensorError) as error:
        mistake = UserError(f"model.pretrained: cannot load safetensors weights: {first_line(error)}")
        raise io_failure(error) or mistake from None
    if unexpected := sorted(report["unexpected_keys"]):
        what = f"{counted(len(unexpected), 'tensor')} of model.pretrained, such as {unexpected[0]}"
        log.warning("%s, have no place in the model, and are left out of its exports", what)
    if missing := sorted(report["missing_keys"]):
        problem = f"model.pretrained lacks {len(missing)} of the model's weights, such as {missing[0]}"
        if settings.lora:
            raise UserError(f"{problem}, and model.lora would leave them random. Set it to null.")
        if is_unwrapped:
            raise UserError(
                f"{problem}. Save its language model on its own with save_pretrained, and name that folder."
            )
        log.warning("%s. They start at random.", problem)
    return model


def _untied(model: PreTrainedModel) -> list[str]:
    pairs, tensor = model.all_tied_weights_keys.items(), model.get_parameter_or_buffer
    return [name for pair in pairs if tensor(pair[0]) is not tensor(pair[1]) for name in pair]


def generation_config_of(model: PreTrainedModel, name: str) -> GenerationConfig:
    """transformers makes up a default one if it fails to read the file, for whatever reason."""
    found = model.generation_config
    if getattr(found, "_from_model_config", False):
        with suppress(OSError):  # There is no such file.
            found = retry_loading(lambda: GenerationConfig.from_pretrained(name, revision=hub.model_commit(name)), name)
    return GenerationConfig.from_dict(found.to_dict())
