"""Encoding and decoding by looking words and tokens up, which gives the same results several times as fast."""

import json
import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, product
from typing import Any

from tokenizers import decoders

from framework.data.encoder import Encoder

log = logging.getLogger(__name__)

_MARK = "\u2581"
"""SentencePiece writes a space as this, and reads this as a space."""
_BLANK = rf"\s{_MARK}"
_UP_TO_A_SPACE = rf"(?=.)[{_BLANK}]*+[^{_BLANK}]*+(?:(?! )[{_BLANK}]++[^{_BLANK}]*+)*+"
# Source code has few spaces, so its words recur only if they also end where a name does.
_UP_TO_A_NAMES_END = rf"[{_BLANK}]*+[^{_BLANK}A-Za-z]*+[A-Za-z]++(?=[\n -&(-@\[-`{{-~])|{_UP_TO_A_SPACE}"
_WORDS = [re.compile(pattern, re.DOTALL) for pattern in (_UP_TO_A_NAMES_END, _UP_TO_A_SPACE)]
_KINDS_OF_CHARACTER = "aZ7._='\u4e2d \n"
_REMEMBERED_CHARACTERS = 2**21


class WordCache:
    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._word = next((word for word in _WORDS if _encodes_words_alone(encoder, word)), None)
        self._ids: dict[str, tuple[int, ...]] = {}
        self._size = 0
        self._bytes = _bytes_of_tokens(encoder)
        if self._word is None:
            log.info("Infilling is slower with this tokenizer, whose tokens may reach across a space")

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """The result of `Encoder.encode`. Several threads may call this."""
        if self._word is None:
            return self._encoder.encode(texts)
        known, words = self._ids, [self._word.findall(text) for text in texts]
        if new := list(set(chain.from_iterable(words)).difference(known)):
            known.update(zip(new, map(tuple, self._encoder.encode(new)), strict=True))
            self._size += sum(map(len, new))
        if self._size > _REMEMBERED_CHARACTERS:
            self._ids, self._size = {}, 0
        return [list(chain.from_iterable(map(known.__getitem__, of_text))) for of_text in words]

    def decode(self, ids: Sequence[int]) -> str:
        """The result of `Encoder.decode`."""
        if self._bytes is None:
            return self._encoder.decode(ids)
        return b"".join(map(self._bytes.__getitem__, ids)).decode(errors="replace")


def _bytes_of_tokens(encoder: Encoder) -> dict[int, bytes] | None:
    """For a byte-level tokenizer, whose text is its tokens' bytes. Special and unknown ids have none."""
    backend: Any = getattr(encoder.tokenizer, "backend_tokenizer", None)
    if backend is None or not isinstance(backend.decoder, decoders.ByteLevel):
        return None
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    byte_of, table = {character: byte for byte, character in bytes_to_unicode().items()}, defaultdict(bytes)
    for token, id in encoder.vocabulary.items():
        if token not in encoder.special:
            table[id] = bytes(map(byte_of.__getitem__, token)) if byte_of.keys() >= set(token) else token.encode()
    return table


def _encodes_words_alone(encoder: Encoder, word: re.Pattern[str]) -> bool:
    """Whether the ids of any text are those of its words, one after the other."""
    backend: Any = getattr(encoder.tokenizer, "backend_tokenizer", None)
    if backend is None or backend.pre_tokenizer is None or not _keeps_words_apart(backend.normalizer):
        return False
    for token in backend.get_added_tokens_decoder().values():
        is_found = not token.special or encoder.is_unsplittable(token.content)
        if is_found and (len(word.findall(token.content)) > 1 or token.rstrip or token.single_word):
            return False

    def pieces(text: str) -> list[str]:
        return [piece for piece, _ in backend.pre_tokenizer.pre_tokenize_str(text)]

    sample = "".join(map("".join, product(_KINDS_OF_CHARACTER, repeat=4)))
    whole, by_word = pieces(sample), [piece for part in word.findall(sample) for piece in pieces(part)]
    if whole == by_word:
        return True
    # SentencePiece's BPE takes a text in one piece, and its vocabulary shows whether a merge can join two words.
    model = backend.model
    if (
        type(model).__name__ != "BPE"
        or model.continuing_subword_prefix
        or model.end_of_word_suffix
        or model.ignore_merges
    ):
        return False
    tokens = backend.get_vocab(with_added_tokens=False)
    is_one_piece = whole == ["".join(by_word)] and all(piece.startswith(_MARK) for piece in by_word[1:])
    return is_one_piece and _MARK in tokens and not any(_MARK in token.lstrip(_MARK) for token in tokens)


def _keeps_words_apart(normalizer: Any) -> bool:
    state = json.loads(normalizer.__getstate__()) if normalizer else {"normalizers": []}
    return all(step["type"] == "NFC" for step in state.get("normalizers", [state]))
