"""The transformers config of a run's model, at its width and fitted to its tokenizer."""

import copy
import logging
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from framework.config.schema import ModelConfig
from framework.model.building.overrides import INVALID, ROPE_KEYS, check_keys, override, refuse_quoted_numbers
from framework.system import hub, limits
from framework.system.errors import HUB_ADVICE, UserError, first_line, suggest
from framework.system.files import entries
from framework.system.redaction import without_secrets
from framework.system.retry import retry_loading
from framework.system.run_folder import RunFolder

log = logging.getLogger(__name__)


def read_architecture(config: ModelConfig) -> PreTrainedConfig:
    """The transformers config that the model section names, with its overrides and at its width."""
    key = "model.pretrained" if config.pretrained else "model.config"
    source = config.pretrained or config.config
    if not source:
        raise UserError("The config names no model. Set model.pretrained, model.config or model.factory.")
    try:
        overrides = _without_credentials(config.overrides, "model.overrides")
        if isinstance(source, dict):
            stated = _without_credentials(source, key)
            # The mapping may be valid only with the overrides' sizes.
            sizes = {name: value for name, value in overrides.items() if name in stated and type(value) is int}
            base = _from_mapping(stated := stated | sizes)
        else:
            base, stated = _published(source, key, config.trust_remote_code)
        if overrides:
            base = override(base, stated, overrides)
    except INVALID as error:
        raise UserError(f"{key}: {' '.join(str(error).split())}") from None
    try:
        return at_width(base, config.width) if config.width else base
    except (UserError, *INVALID) as error:
        raise UserError(f"model.width: {' '.join(str(error).split())}") from None


def _without_credentials(settings: dict[str, Any], key: str) -> dict[str, Any]:
    """Drop what looks like a credential, since every key of a transformers config ends up in the exports."""
    kept = without_secrets(settings)
    for name in settings.keys() - kept.keys():
        log.warning("%s.%s looks like a credential, and is left out. Give the hub's token as HF_TOKEN.", key, name)
    return kept


def _from_mapping(settings: dict[str, Any]) -> PreTrainedConfig:
    settings = copy.deepcopy(settings)
    kind = settings.pop("model_type", None)
    if kind is None:
        raise UserError("model.config needs a model_type, such as llama or gpt2")
    if kind not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        hint = suggest(str(kind), MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, "Try llama, gpt2, qwen3 or mamba.")
        raise UserError(f"model.config.model_type: transformers has no causal language model '{kind}'. {hint}")
    cls = CONFIG_MAPPING[kind]
    refuse_quoted_numbers(settings, "model.config")
    check_keys(cls, settings, "model.config")
    return cls(**settings)


def _published(source: str, key: str, trust_remote_code: bool) -> tuple[PreTrainedConfig, dict[str, Any]]:
    """The config in a folder, a file or a hub repository, and the keys that its file states."""
    if Path(source, "adapter_config.json").exists():
        raise UserError(f"{key}: '{source}' holds an adapter. Name its base model, or an export with merged weights.")
    check_source(source, key)
    revision = hub.model_commit(source)

    def load() -> tuple[PreTrainedConfig, dict[str, Any]]:
        stated = PreTrainedConfig.get_config_dict(source, revision=revision)[0]
        limits.check_model_sizes(stated)
        refuse_quoted_numbers({name: value for name, value in stated.items() if name in ROPE_KEYS}, f"{key}'s config")
        return AutoConfig.from_pretrained(source, revision=revision, trust_remote_code=trust_remote_code), stated

    try:
        return retry_loading(load, source)
    except OSError as error:
        raise UserError(f"{key}: cannot load '{source}'. {HUB_ADVICE} ({first_line(error)})") from None
    except ValueError as error:
        if "trust_remote_code" in str(error):
            raise UserError(
                f"{key}: '{source}' brings its own code. To run it, set model.trust_remote_code=true."
            ) from None
        raise UserError(f"{key}: {first_line(error)}") from None


def causal_part(architecture: PreTrainedConfig) -> PreTrainedConfig:
    """A copy of the config to build. That is the language model's, if its wrapper has no causal class of its own."""
    if type(architecture) in MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in vars(architecture).get(
        "auto_map", ()
    ):
        return copy.deepcopy(architecture)
    text = copy.deepcopy(architecture.get_text_config())
    if type(text) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UserError(
            f"model: transformers has no causal language model for {text.model_type}. Name a text-only model of that "
            "family, or a function that builds this one in model.factory."
        )
    text.tie_word_embeddings = getattr(architecture, "tie_word_embeddings", getattr(text, "tie_word_embeddings", False))
    return text


def has_tokenizer(folder: Path) -> bool:
    return any(path.name.startswith("tokenizer") for path in entries(folder))


def check_source(source: str, key: str) -> None:
    """Refuse the paths of a model or a tokenizer on which transformers' own error would mislead."""
    run = RunFolder(Path(source))
    if (source.startswith((".", "/", "~")) or source.count("/") > 1) and not run.path.exists():
        raise UserError(f"{key}: '{source}' does not exist")
    if run.checkpoints.is_dir() and not ((run.path / "config.json").exists() or has_tokenizer(run.path)):
        raise UserError(
            f"{key}: '{source}' is a run's folder. Name {run.final}, or what `pretrain export` makes of it."
        )


def check_heads(architecture: PreTrainedConfig, config: ModelConfig) -> None:
    """Refuse key-value heads that do not divide the heads, unless the attention is latent and shares none."""
    sizes = vars(architecture.get_text_config())
    heads, shared = sizes.get("num_attention_heads"), _stated(config).get("num_key_value_heads")
    shared = None if config.width else shared  # `at_width` has chosen a number that divides.
    if isinstance(heads, int) and isinstance(shared, int) and shared and heads % shared and "kv_lora_rank" not in sizes:
        raise UserError(f"model: num_key_value_heads is {shared}, which must divide num_attention_heads, {heads}")


def _stated(config: ModelConfig) -> dict[str, Any]:
    """The keys of the transformers config that the user wrote."""
    return (config.config if isinstance(config.config, dict) else {}) | config.overrides


def stated_value(config: ModelConfig, name: str) -> Any:
    """What the user wrote for a key of the language model, at the top level or in a wrapper's `text_config`."""
    stated = _stated(config)
    return stated.get(name, (stated.get("text_config") or {}).get(name))


def states_vocabulary(config: ModelConfig) -> bool:
    return not isinstance(config.config, dict) or stated_value(config, "vocab_size") is not None


def rows_needed(architecture: PreTrainedConfig, config: ModelConfig, tokens: int) -> int:
    """The size of the vocabulary. It follows the tokenizer, but a stated or pretrained size never shrinks."""
    unstated = not states_vocabulary(config)
    if unstated and not tokens:
        raise UserError("Without a tokenizer, model.config needs a vocab_size")
    if config.overrides.get("vocab_size", tokens) < tokens:
        raise UserError(
            f"model.overrides.vocab_size is less than the tokenizer's {tokens:,} tokens. Raise it, or remove it."
        )
    return padded(max(tokens, 0 if unstated else architecture.get_text_config().vocab_size), config)


def set_rows(architecture: PreTrainedConfig, rows: int, tokens: int) -> None:
    """Set the size of the vocabulary, also under a second key, such as Gemma 4's for its layers' inputs."""
    text = architecture.get_text_config()
    text.vocab_size = rows
    for key in ("vocab_size_per_layer_input", "decoder_vocab_size", "unpadded_vocab_size"):
        if (getattr(text, key, None) or tokens) < tokens:
            setattr(text, key, rows)


def padded(rows: int, config: ModelConfig) -> int:
    return -(-rows // config.pad_vocab_to) * config.pad_vocab_to


def adopt_special_ids(architecture: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase, config: ModelConfig) -> None:
    """Give the config the tokenizer's special ids, except for those that `model.overrides` sets."""
    text = architecture.get_text_config()
    overrides = config.overrides | (config.overrides.get("text_config") or {})
    kept = {name: overrides[name] for name in ("eos_token_id", "bos_token_id", "pad_token_id") if name in overrides}
    end = tokenizer.eos_token_id
    # An embedding does not train its padding row, so that row must not be the end of text.
    padding = None if tokenizer.pad_token_id == end else tokenizer.pad_token_id
    start = end if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    try:
        text.update({"eos_token_id": end, "bos_token_id": start, "pad_token_id": padding} | kept)
    except StrictDataclassError:
        raise no_padding_error(text.model_type, len(tokenizer)) from None


def no_padding_error(family: str, tokens: int) -> UserError:
    return UserError(
        f"{family} needs a padding token, and the tokenizer has none. Add one with tokenizer.add_tokens, and give its "
        f"id, {tokens}, in model.overrides.pad_token_id."
    )


_WIDTHS = r"hidden_size|d_model|n_embd|emb_dim|embedding_dim"
_SIZES = (
    rf"{_WIDTHS}|\w*(intermediate_size(_mlp)?|ffn_dim|ffn_hidden_size)|[nd]_inner|dff|dim_ff|feed_forward_size"
    r"|attention_hidden_size|lru_width|word_embed_proj_dim|((in|out)put_)?embedding_size|mamba_d_ssm"
    r"|time_step_rank|mamba_dt_rank|moe_latent_size"
)
_SHARED_HEADS = r"(?!index)\w*(key_value_heads|kv_heads|kv_n_heads)|num_query_groups"
_HEADS = r"\w*attention_heads(_per_layer)?|n_heads?|num_heads|linear_num_(\w+_)?heads|mamba_(n|num)_heads|n_mamba_heads"


def width_of(architecture: PreTrainedConfig) -> int:
    text = architecture.get_text_config()
    for name, value in vars(text).items():
        if re.fullmatch(_WIDTHS, name) and isinstance(value, int):
            return value
    raise UserError(f"{type(text).__name__} has no hidden size, so its width is not known")


def width_step(architecture: PreTrainedConfig) -> int:
    """The smallest width at which the numbers of heads are whole. The others are its multiples."""
    width = width_of(architecture)
    return width // math.gcd(width, *_values(architecture.get_text_config(), _HEADS))


def at_width(architecture: PreTrainedConfig, width: int) -> PreTrainedConfig:
    """The architecture at another width: more heads of the same size, and an MLP in proportion."""
    if width % (step := width_step(architecture)):
        raise UserError(f"the heads keep their size, so the width must be a multiple of {step}, and {width} is not")
    sizes = _scaled(architecture.get_text_config(), width / width_of(architecture), width // step)
    return override(architecture, architecture.to_dict(), sizes)


def _values(config: PreTrainedConfig, pattern: str) -> Iterator[int]:
    for name, value in vars(config).items():
        if re.fullmatch(pattern, name):
            yield from (each for each in (value if isinstance(value, list) else [value]) if isinstance(each, int))


def _scaled(config: PreTrainedConfig, ratio: float, heads: int) -> dict[str, Any]:
    """The config's sizes, times `ratio`. `heads` divides every number of query heads in the result."""
    heads = math.gcd(*(round(count * ratio) for count in _values(config, r"\w*attention_heads\w*|n_heads?"))) or heads

    def scale(name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [scale(name, each) for each in value]
        size = max(1, round(value * ratio)) if isinstance(value, int) and value > 0 else value
        if size and re.fullmatch(_SHARED_HEADS, name):
            return next(count for count in range(size, 0, -1) if heads % count == 0)
        return size

    sizes = {}
    for name, value in vars(config).items():
        if isinstance(value, PreTrainedConfig) and name in ("ffn_config", "attn_config"):
            sizes[name] = _scaled(value, ratio, heads)
        elif value is not None and re.fullmatch(f"{_SIZES}|{_HEADS}|{_SHARED_HEADS}", name):
            sizes[name] = scale(name, value)
    return sizes
