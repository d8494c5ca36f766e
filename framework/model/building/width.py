"""The same architecture at another width: more heads of the same size, and an MLP in proportion."""

import math
import re
from collections.abc import Iterator
from typing import Any

from transformers import PreTrainedConfig

from framework.model.building.overrides import override
from framework.system.errors import UserError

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
