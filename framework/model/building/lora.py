"""Low-rank adapters, through peft."""

import re
from pathlib import Path
from typing import Any

import xxhash
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from framework.config import Config
from framework.config.schema import Lora
from framework.model.structure import CONTEXT_KEYS, token_tables
from framework.system import hub
from framework.system.errors import UserError, first_line
from framework.system.files import entries

ADAPTER = "default"
_FUSED = "gate_up_proj"
_STORED_NAMES = {_FUSED: ("w1", "w3"), "down_proj": ("w2",)}
"""The names of the experts' weights in Mixtral's files, which peft takes as targets too."""
_ONLY_FOR_TRAINING = re.compile(
    r".*(drop\w*|jitter\w*|_token_id|loss_coef\w*|loss_weight)|output_router_logits|initializer_range|use_cache|text_config"
)
_SAMPLES, _SAMPLE_BYTES = 64, 4096


def add_adapters(model: PreTrainedModel, config: Lora, train_embeddings: bool, *, is_whole: bool = True) -> None:
    """Freeze `model` and adapt it in place, so that it stays a transformers model. A miniature may lack a target."""
    import peft

    if not (base := model.name_or_path):
        raise UserError("model.lora saves only the adapters, so your model must come from from_pretrained")
    embeddings, experts = token_tables(model), _targeted_experts(model, config)
    # The gate and the up projection each get the whole rank, as peft arranges it for the families that it knows.
    fused = [rf".*\.{_FUSED}"] if any(name.endswith(_FUSED) for name in experts) else []
    settings = peft.LoraConfig(
        r=config.r,
        lora_alpha=config.alpha,
        lora_dropout=config.dropout,
        target_modules=config.targets if isinstance(config.targets, str) else list(config.targets),
        target_parameters=list(experts) or None,
        rank_pattern=dict.fromkeys(fused, 2 * config.r),
        alpha_pattern=dict.fromkeys(fused, 2 * config.alpha),
        exclude_modules=(_never_called(model) + _routers(model) or None) if config.targets == "all-linear" else None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        task_type="CAUSAL_LM",
        base_model_name_or_path=str(Path(base).resolve()) if Path(base).is_dir() else base,
        revision=hub.model_commit(base),
    )
    try:
        peft.inject_adapter_in_model(settings, model, ADAPTER)
    except ValueError as error:
        if config.dropout and "lora_dropout" in str(error):
            raise UserError(
                "model.lora.dropout cannot reach stacked experts. Set it to 0, or name other targets."
            ) from None
        raise UserError(f"model.lora.targets: {first_line(error)}") from None
    if is_whole:
        _check_targets(model, config)
    if config.merge:
        check_mergeable(model)
    if train_embeddings:
        if embeddings != token_tables(model):
            raise UserError("model.lora.targets: with new tokens the embedding and head train in full. Leave them out.")
        for module in embeddings:
            module.requires_grad_(True)


def check_mergeable(model: PreTrainedModel) -> None:
    """Refuse a weight that has several adapters, as in Zamba's shared layers. A tied head is untied for a merge."""
    owners, tables = dict[nn.Parameter, str](), token_tables(model)
    for name, module in model.named_modules():
        weight = getattr(getattr(module, "base_layer", None), "weight", None)
        if weight is not None and module not in tables and owners.setdefault(weight, name) != name:
            raise UserError(
                f"{owners[weight]} and {name} share a weight, so their adapters cannot be merged. Export the adapter, "
                "or leave them out of model.lora.targets."
            )


def _targeted_experts(model: PreTrainedModel, config: Lora) -> list[str]:
    """The stacked matrices of the routed experts that the targets name. They are bare parameters, and no layers."""

    def is_named(name: str) -> bool:
        if not isinstance(config.targets, str):
            return any(f".{name}".endswith(f".{target}") for target in config.targets)
        return config.targets == "all-linear" or bool(re.fullmatch(config.targets, name))

    found = []
    for name, parameter in model.named_parameters():
        if parameter.ndim == 3 and name.rpartition(".")[0].endswith("experts"):
            parts = list(map(is_named, _projections(name)))
            if any(parts) and not all(parts):
                raise UserError(f"model.lora.targets: gate_proj and up_proj are one weight in {name}. Name both.")
            found += [name] if all(parts) or is_named(name) else []
    return found


def _projections(name: str) -> list[str]:
    return [name.replace(_FUSED, part) for part in ("gate_proj", "up_proj")] if name.endswith(_FUSED) else [name]


def beyond_an_adapter(config: Config, described: Any) -> str | None:
    """A setting that changes what the base computes, for which an adapter has no place. `described` is its config."""
    text = described.get_text_config()
    reads_context = bool(re.search("dynamic|longrope|yarn", str(getattr(text, "rope_parameters", ""))))
    overrides = config.model.overrides | (config.model.overrides.get("text_config") or {})
    keys = {f"model.overrides.{name}": name for name in overrides if not _ONLY_FOR_TRAINING.fullmatch(name)}
    for index, stage in enumerate(config.train.stages):
        keys |= {f"train.stages.{index}.overrides.{name}": name for name in stage.overrides}
        if reads_context and (stage.seq_len or 0) > text.max_position_embeddings:
            keys[f"train.stages.{index}.seq_len"] = "seq_len"
    return next((key for key, name in keys.items() if reads_context or name not in CONTEXT_KEYS), None)


def _never_called(model: PreTrainedModel) -> list[str]:
    """The modules whose weights Mamba's layers or their kernels read directly, which would pass by an adapter."""
    mixers = [(name, m) for name, m in model.named_modules() if hasattr(m, "A_log") and hasattr(m, "in_proj")]
    return [f"{name}.{child}" for name, m in mixers for child, _ in m.named_children() if child != "in_proj"]


def _routers(model: PreTrainedModel) -> list[str]:
    """The routers that are linear layers. They return their choice of experts too, so peft cannot wrap them."""
    return [name for name, m in model.named_modules() if isinstance(m, nn.Linear) and "Router" in type(m).__name__]


def _check_targets(model: PreTrainedModel, config: Lora) -> None:
    """Refuse each target that has no effect. peft is content if any one matches."""
    adapted = []
    for name, module in ((name, module) for name, module in model.named_modules() if hasattr(module, "lora_A")):
        name, leaf = name.replace(".base_layer", ""), getattr(module, "parameter_name", "weight")
        adapted += [name] if leaf == "weight" else [f"{name}.{leaf}", *_projections(f"{name}.{leaf}")]
        adapted += [f"{name}.{stored}" for stored in _STORED_NAMES.get(leaf, ())]
    for target in () if isinstance(config.targets, str) else config.targets:
        if not any(f".{name}".endswith(f".{target}") for name in adapted):
            raise UserError(f"model.lora.targets: the model has no layer named '{target}'")
    for name in sorted(set(adapted) & set(_never_called(model))):
        raise UserError(f"model.lora.targets: an adapter on {name} would be passed by. In Mamba, adapt in_proj.")


def adapter_settings(model: Any) -> Any:
    """The peft config that `add_adapters` left on a model, or None."""
    return getattr(model, "peft_config", {}).get(ADAPTER) if isinstance(model, PreTrainedModel) else None


def adapter_key(name: str) -> str:
    """A parameter's name in peft's adapter file."""
    return "base_model.model." + name.replace(f".{ADAPTER}.", ".").removesuffix(f".{ADAPTER}")


def base_fingerprint(base: str) -> str:
    """What identifies frozen weights that no checkpoint holds: a hub id, or a hash of samples of a folder's files."""
    if not Path(base).is_dir():
        return base
    digest = xxhash.xxh3_64()
    for path in (path for path in entries(Path(base)) if path.name.endswith(".safetensors")):
        with path.open("rb") as file:
            size = path.stat().st_size
            for sample in range(_SAMPLES):
                file.seek(size * sample // _SAMPLES)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
