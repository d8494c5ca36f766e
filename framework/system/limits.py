"""The limits on input, all far above real use. docs/limits.md lists them."""

import re
from collections.abc import Mapping
from typing import Any

CONFIG_BYTES = 2**23
CONFIG_VALUES = 500_000
"""Counted with every YAML alias expanded."""
CONFIG_DEPTH = 32
SOURCES = 10_000
STAGES = 1000
CONFIG_BASES = 32
"""The files in a chain of `extends`."""
SPAN = 10**18
STEPS = 10**12
GLOBAL_BATCH = 2**20
SEQ_LEN = 2**24
TOKENS_A_RANK = 2**28
"""Per step. A rank holds its entire share of the batch in host memory."""
VOCABULARY = 2**22
WIDTH = 2**20
LORA_RANK = 2**14
NEW_TOKENS = 2**20
TRIALS = 10_000
"""The runs that one `sweep` or `ladder` asks for."""
RANKS_A_HOST = 1024
LAYERS = 2000
EXPERTS = 2**14
MODEL_NUMBER = 2**31
PARAMETERS = 10**13
RECORD_CHARACTERS = 100_000_000
"""In one line, row or JSON value. A text file that is one document has no limit."""
RECORD_DEPTH = 100
EXAMPLE_CHARACTERS = 5_000_000
"""A prompt with its completion, or a chat, is tokenized in one piece, which takes about 200 bytes per character."""
PIECE_CHARACTERS = 1_000_000
"""A document is split for tokenizing after this many characters, even if the split may change a token."""

_MODEL_SIZES = {
    r"(num|n)_\w*(layers?|blocks)|(en|de)coder_layers": LAYERS,
    r"(num|n)_\w*experts|moe_num_experts": EXPERTS,
    r"vocab_size": VOCABULARY,
    r"\w*(size|dim|heads?|embd|d_model|positions|position_embeddings|max_seq_len)": MODEL_NUMBER,
}


def check_model_sizes(settings: Mapping[str, Any], prefix: str = "") -> None:
    """Raise ValueError if a transformers config has a size too large to build, even on the meta device."""
    for key, value in settings.items():
        if isinstance(value, Mapping):
            check_model_sizes(value, f"{prefix}{key}.")
        elif isinstance(value, int | float):
            limit = next((limit for name, limit in _MODEL_SIZES.items() if re.fullmatch(name, str(key))), value)
            if value > limit:
                raise ValueError(f"{prefix}{key} is past the limit of {limit:,}")
