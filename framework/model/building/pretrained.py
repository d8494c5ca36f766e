"""Loading a pretrained model, or some of its weights."""

import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM, GenerationConfig, PreTrainedConfig, PreTrainedModel

from framework.config.schema import ModelConfig
from framework.model import compat
from framework.model.building.architecture import causal_part
from framework.model.building.source_tensors import IN_A_WRAPPER, quantization_of
from framework.system import hub
from framework.system.errors import UserError, first_line
from framework.system.retry import io_failure, retry_loading
from framework.system.seeds import seed_everything

log = logging.getLogger(__name__)


def load_pretrained(
    settings: ModelConfig,
    architecture: PreTrainedConfig,
    dtype: torch.dtype,
    attention: str | None,
    unread: Iterable[str],
    seed: int,
    may_lack: Callable[[str], bool] = lambda name: False,
) -> PreTrainedModel:
    """Load `model.pretrained`. The `unread` parameters stay on the meta device, and their bytes are not read."""
    name, devices = str(settings.pretrained), dict.fromkeys(unread, "meta")
    is_unwrapped = type(causal_part(architecture)) is not type(architecture)

    def load() -> tuple[PreTrainedModel, dict[str, Any]]:
        seed_everything(seed, "model")
        config = causal_part(architecture)
        if quantization := quantization_of(architecture):  # Or a GPU that has their type would train the codes.
            config.quantization_config = quantization
        return AutoModelForCausalLM.from_pretrained(
            name,
            revision=hub.model_commit(name),
            config=config,
            key_mapping=IN_A_WRAPPER if is_unwrapped else None,
            dtype=dtype,
            device_map={"": "cpu", **devices} if devices else None,
            attn_implementation=attention,
            trust_remote_code=settings.trust_remote_code,
            use_safetensors=True,
            use_kernels=False,  # Code from the hub would replace layers, and only where the hub can be reached.
            output_loading_info=True,
        )

    try:
        with compat.without_dispatch():
            model, report = retry_loading(load, name)
            # A missing weight is drawn, and one that is stored under two names is tied only if the two are equal.
            needed = {*report["missing_keys"], *_untied(model)} & devices.keys()
            if needed:
                devices = {key: "meta" for key in devices if key not in needed}
                model, report = retry_loading(load, name)
    except (OSError, SafetensorError) as error:
        mistake = UserError(f"model.pretrained: cannot load safetensors weights: {first_line(error)}")
        raise io_failure(error) or mistake from None
    # transformers forgets a tie if the files hold different values for its two weights.
    if apart := sorted(model.get_expanded_tied_weights_keys(all_submodels=True).keys() - model.all_tied_weights_keys):
        raise UserError(
            f"model.pretrained: the config ties {apart[0]} to another weight, but the files hold different values for "
            "the two. Set model.overrides.tie_word_embeddings=false."
        )
    missing = sorted(report["missing_keys"])
    if settings.overrides and not settings.lora:
        missing = [name for name in missing if not (may_lack(name) and _starts_as_embedding(model, name))]
    if missing:
        lacking = [key for key in missing if not may_lack(key)] or missing
        problem = f"model.pretrained lacks {len(lacking)} of the model's weights, such as {lacking[0]}"
        if not may_lack(lacking[0]):
            advice = "Save its language model on its own with save_pretrained" if is_unwrapped else "Complete its files"
            raise UserError(f"{problem}. {advice}, or use model.config for fresh weights.")
        if settings.lora:
            raise UserError(f"{problem}, and model.lora would leave them random. Set it to null.")
        log.info("%s. Those that model.overrides adds start at random.", problem)
    return model


def _starts_as_embedding(model: Any, name: str) -> bool:
    """Whether the weight is a head that an override has untied. It is then given the embedding's values."""
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    if head is None or head.weight is not model.get_parameter_or_buffer(name):
        return False
    if not (head.weight.is_meta or embedding.weight.is_meta):
        head.weight.data.copy_(embedding.weight.data)
    return True


def _untied(model: PreTrainedModel) -> list[str]:
    pairs, tensor = model.all_tied_weights_keys.items(), model.get_parameter_or_buffer
    return [name for pair in pairs if tensor(pair[0]) is not tensor(pair[1]) for name in pair]


def generation_config_of(model: PreTrainedModel, name: str) -> GenerationConfig:
    """A pretrained model's generation config. transformers makes up a default if it fails to read the file."""
    found = model.generation_config
    if getattr(found, "_from_model_config", False):
        with suppress(OSError):  # There is no such file.
            found = retry_loading(lambda: GenerationConfig.from_pretrained(name, revision=hub.model_commit(name)), name)
    return GenerationConfig.from_dict(found.to_dict())
