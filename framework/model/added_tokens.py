"""Adding tokens to a tokenizer, so that they cut no word and all text still decodes to itself."""

import copy
import json
import re
from collections.abc import Sequence
from tempfile import TemporaryDirectory
from typing import Any

from tokenizers import AddedToken, Regex, decoders, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from framework.system.errors import UserError

_BYTE_LETTERS = set(pre_tokenizers.ByteLevel.alphabet())
"""A byte-level vocabulary writes each byte as one of these, and its decoder reads an added token in that way too."""


def with_tokens(tokenizer: Any, names: Sequence[str], had: Sequence[dict[str, Any]]) -> Any:
    """Add tokens, in place where the tokenizer's class allows. `had` are those of a begun run, whose flags stay."""
    earlier = {each["content"]: each for each in had}
    new = [name for name in names if name not in earlier]
    vocabulary = tokenizer.get_vocab()
    is_byte_level = '"ByteLevel"' in _decoder_of(tokenizer)
    garbled = [name for name in names if is_byte_level and not name.isascii() and _BYTE_LETTERS.issuperset(name)]
    for name in (name for name in garbled if name in vocabulary and name in new):
        raise UserError(
            f"tokenizer.add_tokens: '{name}' would share its id with a byte of other characters. Remove it."
        )
    if garbled := [name for name in garbled if name not in vocabulary]:
        tokenizer = _decoding_as_text(tokenizer, garbled)
    in_words = _inside_words(new, vocabulary)
    before = {name: _survivors(tokenizer, name) for name in new}

    def token(name: str, *, normalized: bool) -> AddedToken:
        flags = earlier.get(name, {"single_word": name in in_words, "normalized": normalized})
        return AddedToken(name, single_word=flags["single_word"], normalized=flags["normalized"])

    # A tokenizer that puts a space before each stretch of text does so after a token too, unless that is normalized.
    for normalized in (False, True):
        tokens = [token(name, normalized=normalized) for name in names]
        if trial := copy.deepcopy(tokenizer) if new else None:
            trial.add_tokens(tokens)
        if not (broken := [name for name in new if not before[name] <= _survivors(trial, name)]):
            tokenizer.add_tokens(tokens)
            return tokenizer
    raise UserError(
        f"tokenizer.add_tokens: with '{broken[0]}' added, text would no longer decode to itself. Remove it."
    )


def _decoder_of(tokenizer: Any) -> str:
    decoder = getattr(getattr(tokenizer, "backend_tokenizer", None), "decoder", None)
    return json.dumps(json.loads(decoder.__getstate__())) if decoder else ""


def _decoding_as_text(tokenizer: Any, names: Sequence[str]) -> Any:
    """Have the decoder spell these tokens in bytes first. A family's class would drop that step at the next load."""
    if type(tokenizer) is not PreTrainedTokenizerFast:
        with TemporaryDirectory() as folder:
            tokenizer.save_pretrained(folder)
            tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    in_bytes, backend = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False), tokenizer.backend_tokenizer
    steps = [
        decoders.Replace(Regex(rf"\A{re.escape(name)}\z"), in_bytes.pre_tokenize_str(name)[0][0]) for name in names
    ]
    backend.decoder = decoders.Sequence([*steps, backend.decoder])
    return tokenizer


def _inside_words(names: Sequence[str], vocabulary: dict[str, int]) -> set[str]:
    """The names that would cut a word that is a token, as `Hom` would cut `Home`."""
    words = "\n".join(vocabulary).replace("Ġ", " ").replace("Ċ", " ")
    in_a_word = (name for name in names if name.isalnum() and name in words and not _is_unspaced(name))
    return {name for name in in_a_word if re.search(rf"{name}[^\W_]|[^\W_]{name}", words)}


def _is_unspaced(name: str) -> bool:
    """Whether the token is in a script such as Thai or Chinese, where a word has no spaces around it."""
    return max(name) >= "\u0e00" and not "\u1e00" <= max(name) <= "\u1fff"


def _survivors(tokenizer: Any, name: str) -> set[str]:
    """Which of a few texts that hold the token decode to themselves."""
    texts = (f"{name}e", f"a {name} e", f"a{name}e", f"a {name}.")
    options = {"clean_up_tokenization_spaces": False}
    return {
        text for text in texts if tokenizer.decode(tokenizer.encode(text, add_special_tokens=False), **options) == text
    }
