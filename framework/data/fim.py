"""Fill-in-the-middle (Bavarian et al. 2022), applied to a row after it is cut from the store."""

import json
import logging
import re
from collections import defaultdict
from collections.abc import Container, Sequence
from itertools import chain, pairwise, product
from typing import Any

import numpy as np
from tokenizers import decoders

from framework.config.data import Infilling
from framework.data.encoder import Encoder
from framework.data.order import derive_key
from framework.data.rows import Row, Segment
from framework.system.errors import UserError

log = logging.getLogger(__name__)

# The spellings of StarCoder, Qwen, SantaCoder, Code Llama and DeepSeek. A tokenizer that has none gets the first.
_SPELLINGS = {
    "prefix": ("<fim_prefix>", "<|fim_prefix|>", "<fim-prefix>", "\u2581<PRE>", "<\uff5cfim\u2581begin\uff5c>"),
    "middle": ("<fim_middle>", "<|fim_middle|>", "<fim-middle>", "\u2581<MID>", "<\uff5cfim\u2581end\uff5c>"),
    "suffix": ("<fim_suffix>", "<|fim_suffix|>", "<fim-suffix>", "\u2581<SUF>", "<\uff5cfim\u2581hole\uff5c>"),
    "pad": ("<fim_pad>", "<|fim_pad|>", "<fim-pad>"),
}
_REPLACEMENT_CHAR = "\ufffd"
_EDGE_TOKENS = 8
_MARK = "\u2581"
"""SentencePiece writes a space as this, and reads this as a space."""
_BLANK = rf"\s{_MARK}"
_UP_TO_A_SPACE = rf"(?=.)[{_BLANK}]*+[^{_BLANK}]*+(?:(?! )[{_BLANK}]++[^{_BLANK}]*+)*+"
# Source code has few spaces, so its words recur only if they also end where a name does.
_UP_TO_A_NAMES_END = rf"[{_BLANK}]*+[^{_BLANK}A-Za-z]*+[A-Za-z]++(?=[\n -&(-@\[-`{{-~])|{_UP_TO_A_SPACE}"
_WORDS = [re.compile(pattern, re.DOTALL) for pattern in (_UP_TO_A_NAMES_END, _UP_TO_A_SPACE)]
_KINDS_OF_CHARACTER = "aZ7._='\u4e2d \n"
_REMEMBERED_CHARACTERS = 2**21


def sentinels(vocabulary: Container[str]) -> dict[str, str]:
    """The text of each sentinel token, preferring a spelling that the vocabulary already has."""
    return {role: next((name for name in names if name in vocabulary), names[0]) for role, names in _SPELLINGS.items()}


class Infiller:
    def __init__(self, config: Infilling, encoder: Encoder, seq_len: int) -> None:
        self._config, self._encoder, self._length = config, encoder, seq_len + 1
        names = sentinels(encoder.vocabulary)
        if missing := [name for name in names.values() if name not in encoder.vocabulary]:
            raise UserError(f"data.fim needs {', '.join(missing)} in the tokenizer.")
        self._prefix, self._middle, self._suffix, self.pad = (encoder.vocabulary[name] for name in names.values())
        self._words = WordCache(encoder)
        self._special = set(encoder.special.values())
        # SentencePiece adds a space before a text and drops it when decoding. A line break in front prevents both.
        first, second = encoder.encode(["a", "b"])
        self._anchor = "\n" if encoder.decode(first + second) == "a b" else ""
        self._anchor_ids = encoder.encode([self._anchor])[0]

    def training_row(self, row: Row, seed: int, sample: int, end_token: int) -> Row:
        segment = self._rearrange(row, self._config.rate, derive_key(seed, "fim", sample), end_token)
        return Row([Segment(segment.ids, segment.end_mask)], row.words)

    def middles_row(self, row: Row, index: int, end_token: int) -> Row:
        """Rearrange every document in the row, and make only the middles targets."""
        return Row([self._rearrange(row, 1.0, derive_key("middles", index), end_token)], row.words)

    def _rearrange(self, row: Row, rate: float, key: int, end_token: int) -> Segment:
        """Rearrange each document with probability `rate`. The targets of the result are the middles."""
        (segment,) = row.segments
        ids, result = segment.ids.tolist(), list[int]()
        was_end = segment.ids == end_token if segment.end_mask is None else segment.end_mask
        is_end, is_middle = np.zeros((2, self._length), bool)
        for start, stop in pairwise(sorted({0, len(ids), *(np.flatnonzero(was_end) + 1).tolist()})):
            if not (room := self._length - len(result)):
                break
            chance, order, *cuts = (derive_key(key, start, draw) / 2**64 for draw in range(4))
            body, spm = ids[start : stop - (ids[stop - 1] == end_token)], order < self._config.spm_rate
            infilled = self._infill(body, sorted(cuts), spm, room) if chance < rate else None
            context, middle = (infilled[0], [*infilled[1], end_token]) if infilled else (ids[start:stop][:room], [])
            result += context + middle
            is_end[len(result) - 1] = bool(infilled) or was_end[stop - 1]
            is_middle[len(result) - len(middle) : len(result)] = True
        return Segment(np.fromiter(result, np.int64, len(result)), is_end[: len(result)], is_middle[: len(result)])

    def _infill(self, ids: list[int], cuts: list[float], spm: bool, room: int) -> tuple[list[int], list[int]] | None:
        """The context and the middle, or None if `ids` hold a special token or the middle exceeds `room`."""
        opening = self._encoder.opening if ids[: len(self._encoder.opening)] == self._encoder.opening else []
        ids = ids[len(opening) :]
        if not self._special.isdisjoint(ids) or not (decoded := self._decode_complete_characters(ids)):
            return None
        head, text, tail = decoded
        first, second = (min(int(cut * (len(text) + 1)), len(text)) for cut in cuts)
        prefix, middle, suffix = self.encode([text[:first], text[first:second], text[second:]])
        prefix, suffix = head + prefix, suffix + tail

        # Truncate the end of the suffix first, then the start of the prefix, and never the middle.
        spare = room - len(opening) - len(middle) - 4
        if spare < 0:
            return None
        suffix = suffix[: max(spare - len(prefix), 0)]
        prefix = prefix[max(len(prefix) - spare, 0) :]
        if spm:
            context = [self._prefix, self._suffix, *suffix, self._middle, *prefix]
        else:
            context = [self._prefix, *prefix, self._suffix, *suffix, self._middle]
        return opening + context, middle

    def _decode_complete_characters(self, ids: list[int]) -> tuple[list[int], str, list[int]] | None:
        """Leading ids, text and trailing ids. The ids at either edge hold only part of a character."""
        start, stop = 0, len(ids)
        for _ in range(_EDGE_TOKENS):
            text = self._words.decode(self._anchor_ids + ids[start:stop]).removeprefix(self._anchor)
            if not text.startswith(_REPLACEMENT_CHAR) and not text.endswith(_REPLACEMENT_CHAR):
                return (ids[:start], text, ids[stop:]) if text else None
            start, stop = start + text.startswith(_REPLACEMENT_CHAR), stop - text.endswith(_REPLACEMENT_CHAR)
        return None

    def encode(self, texts: list[str]) -> list[list[int]]:
        skip = len(self._anchor_ids)
        anchored = self._words.encode([self._anchor + text for text in texts])
        return [
            ids[skip:] if ids[:skip] == self._anchor_ids else self._encoder.encode([text])[0]
            for text, ids in zip(texts, anchored, strict=True)
        ]


class WordCache:
    """Encodes and decodes by looking words and tokens up, which gives the same results several times as fast."""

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
