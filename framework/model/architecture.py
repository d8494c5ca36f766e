"""The transformers config of a run's model, fitted to its tokenizer."""

import difflib
import inspect
import logging
from pathlib import Path
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig, PreTrainedTokenizerBase
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from framework.config.schema import ModelConfig
from framework.errors import HUB_ADVICE, UserError, first_line, suggest
from framework.folder import RunFolder

log = logging.getLogger(__name__)

# What other code bases call these.
_SIZE_NAMES = {
    "num_hidden_layers": ("num_layers", "n_layers", "n_layer", "layers", "depth"),
    "num_attention_heads": ("num_heads", "n_heads", "n_head", "heads"),
    "hidden_size": ("d_model", "n_embd", "dim", "hidden_dim"),
}


def read_architecture(config: ModelConfig) -> PreTrainedConfig:
    key = "model.pretrained" if config.pretrained else "model.config"
    source = config.pretrained or config.config
    if not source:
        raise UserError("The config names no model. Set model.pretrained, model.config or model.factory.")
    try:
        if isinstance(source, dict):
            return _from_mapping(_stated(config))
        published = _published(source, key, config.trust_remote_code)
        if not config.overrides:
            return published
        _check_keys(type(published), config.overrides, "model.overrides", published.to_dict())
        renamed = {published.attribute_map.get(name, name): value for name, value in config.overrides.items()}
        # Made anew from the file's own keys, so that derived sizes, such as a head's, follow the overrides.
        stated = {**PreTrainedConfig.get_config_dict(source)[0], **renamed}
        return type(published).from_dict(stated, name_or_path=source)
    except (ValueError, TypeError, StrictDataclassError) as error:
        raise UserError(f"{key}: {' '.join(str(error).split())}") from None


def _from_mapping(settings: dict[str, Any]) -> PreTrainedConfig:
    kind = settings.pop("model_type", None)
    if kind is None:
        raise UserError("model.config needs a model_type, such as llama or gpt2")
    if kind not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        hint = suggest(str(kind), MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
        hint = hint if hint.startswith("Did") else "Try llama, gpt2, qwen3 or mamba."
        raise UserError(f"model.config.model_type: transformers has no causal language model '{kind}'. {hint}")
    cls = CONFIG_MAPPING[kind]
    _check_keys(cls, settings, "model.config", {})
    return cls(**settings)


def _published(source: str, key: str, trust_remote_code: bool) -> PreTrainedConfig:
    if Path(source, "adapter_config.json").exists():
        raise UserError(f"{key}: '{source}' holds an adapter. Name its base model, or an export with merged weights.")
    check_source(source, key)
    try:
        return AutoConfig.from_pretrained(source, trust_remote_code=trust_remote_code)
    except OSError as error:
        raise UserError(f"{key}: cannot load '{source}'. {HUB_ADVICE} ({first_line(error)})") from None
    except ValueError as error:
        if "trust_remote_code" in str(error):
            raise UserError(
                f"{key}: '{source}' brings its own code. To run it, set model.trust_remote_code=true."
            ) from None
        raise UserError(f"{key}: {first_line(error)}") from None


def has_tokenizer(folder: Path) -> bool:
    return any(folder.glob("tokenizer*"))


def check_source(source: str, key: str) -> None:
    """Refuse the paths of a model or a tokenizer on which transformers' own error would mislead."""
    run = RunFolder(Path(source))
    if source.startswith((".", "/", "~")) and not run.path.exists():
        raise UserError(f"{key}: '{source}' does not exist")
    if run.checkpoints.is_dir() and not ((run.path / "config.json").exists() or has_tokenizer(run.path)):
        raise UserError(
            f"{key}: '{source}' is a run's folder. Name {run.final}, or what `pretrain export` makes of it."
        )


def check_heads(architecture: PreTrainedConfig, config: ModelConfig) -> None:
    """transformers builds such a model, and fails in its first forward pass. Latent attention shares no heads."""
    sizes = vars(architecture.get_text_config())
    heads, shared = sizes.get("num_attention_heads"), _stated(config).get("num_key_value_heads")
    if isinstance(heads, int) and isinstance(shared, int) and shared and heads % shared and "kv_lora_rank" not in sizes:
        raise UserError(f"model: num_key_value_heads is {shared}, which must divide num_attention_heads, {heads}")


def _check_keys(cls: type, settings: dict[str, Any], key: str, present: dict[str, Any]) -> None:
    """transformers stores any key without a word, so a misspelt size would train the default 7B model."""
    known = {*inspect.signature(cls).parameters, *dir(cls), *cls.attribute_map, *present, "rope_theta"}  # type: ignore[attr-defined]
    for name in settings.keys() - known:
        usual = [ours for ours, others in _SIZE_NAMES.items() if name in others and ours in known]
        if nearest := usual or difflib.get_close_matches(name, known, n=1, cutoff=0.8):
            raise UserError(f"{key}: unknown key '{name}'. Did you mean '{nearest[0]}'?")
        log.warning("%s.%s is not a key of %s, so the model may not use it", key, name, cls.__name__)


def _stated(config: ModelConfig) -> dict[str, Any]:
    """The keys of the transformers config that the user wrote."""
    return (config.config if isinstance(config.config, dict) else {}) | config.overrides


def states_vocabulary(config: ModelConfig) -> bool:
    return not isinstance(config.config, dict) or "vocab_size" in _stated(config)


def rows_needed(architecture: PreTrainedConfig, config: ModelConfig, tokens: int) -> int:
    """The vocabulary follows the tokenizer, but a stated or pretrained size never shrinks."""
    unstated = not states_vocabulary(config)
    if unstated and not tokens:
        raise UserError("Without a tokenizer, model.config needs a vocab_size")
    return padded(max(tokens, 0 if unstated else architecture.get_text_config().vocab_size), config)


def padded(rows: int, config: ModelConfig) -> int:
    return -(-rows // config.pad_vocab_to) * config.pad_vocab_to


def vocabulary_size(tokenizer: PreTrainedTokenizerBase | None) -> int:
    """One more than the highest id, which is more than `len` where ids have gaps."""
    return 0 if tokenizer is None else max(tokenizer.get_vocab().values()) + 1


def adopt_special_ids(architecture: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> None:
    text = architecture.get_text_config()
    end = tokenizer.eos_token_id
    text.eos_token_id = end
    text.bos_token_id = end if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    # An embedding does not train its padding row, so that row must not be the end of text.
    text.pad_token_id = None if tokenizer.pad_token_id == end else tokenizer.pad_token_id


def context_of(model: object) -> int | None:
    """The most positions that the model takes, if it says."""
    config = getattr(model, "config", None)
    if isinstance(config, PreTrainedConfig):
        config = config.get_text_config()
    limits = (getattr(config, name, None) for name in ("max_position_embeddings", "max_seq_len", "block_size"))
    return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)
