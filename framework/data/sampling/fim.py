"""Fill-in-the-middle (Bavarian et al. 2022), applied to a row after it is cut from the store."""

from collections.abc import Container
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from framework.config.data import Infilling
from framework.data.encoder import Encoder
from framework.data.order import derive
from framework.data.rows import Passage, Row
from framework.errors import UserError

# As StarCoder, Qwen, SantaCoder, Code Llama and DeepSeek spell them. The first is added where a tokenizer has none.
_SPELLINGS = {
    "prefix": ("<fim_prefix>", "<|fim_prefix|>", "<fim-prefix>", "\u2581<PRE>", "<\uff5cfim\u2581begin\uff5c>"),
    "middle": ("<fim_middle>", "<|fim_middle|>", "<fim-middle>", "\u2581<MID>", "<\uff5cfim\u2581end\uff5c>"),
    "suffix": ("<fim_suffix>", "<|fim_suffix|>", "<fim-suffix>", "\u2581<SUF>", "<\uff5cfim\u2581hole\uff5c>"),
    "pad": ("<fim_pad>", "<|fim_pad|>", "<fim-pad>"),
}
_BROKEN = "\ufffd"
_EDGE_TOKENS = 8


def sentinels(vocabulary: Container[str]) -> dict[str, str]:
    """The spelling of each sentinel: the vocabulary's own where it has one."""
    return {role: next((name for name in names if name in vocabulary), names[0]) for role, names in _SPELLINGS.items()}


@dataclass(frozen=True)
class _Piece:
    ids: list[int]
    closes: bool
    middle: int = 0
    """How many of the last tokens are a middle and its end token."""


class Infiller:
    def __init__(self, config: Infilling, encoder: Encoder, seq_len: int) -> None:
        self._config, self._encoder, self._length = config, encoder, seq_len + 1
        names = sentinels(encoder.vocabulary)
        if missing := [name for name in names.values() if name not in encoder.vocabulary]:
            raise UserError(f"data.fim needs {', '.join(missing)} in the tokenizer.")
        self._prefix, self._middle, self._suffix, self.pad = (encoder.vocabulary[name] for name in names.values())
        self._special = set(encoder.special.values())
        # SentencePiece puts a space before a text and drops it on decoding. Behind an anchor it does neither.
        first, second = encoder.encode(["a", "b"])
        self._anchor = "\n" if encoder.decode(first + second) == "a b" else ""
        self._anchor_ids = encoder.encode([self._anchor])[0]

    def training_row(self, row: Row, seed: int, sample: int, end_token: int) -> Row:
        pieces = self._rearrange(row, self._config.rate, derive(seed, "fim", sample), end_token)
        return _joined(pieces, row.words, None)

    def middles_row(self, row: Row, index: int, end_token: int) -> Row:
        """Every piece rearranged, and only the middles as targets."""
        pieces = self._rearrange(row, 1.0, derive("middles", index), end_token)
        targets = [at >= len(piece.ids) - piece.middle for piece in pieces for at in range(len(piece.ids))]
        return _joined(pieces, row.words, targets)

    def _rearrange(self, row: Row, rate: float, key: int, end_token: int) -> list[_Piece]:
        (passage,) = row.passages
        ids = passage.ids.tolist()
        closes = passage.ids == end_token if passage.closes is None else passage.closes
        edges = sorted({0, len(ids), *(np.flatnonzero(closes) + 1).tolist()})
        pieces, room = [], self._length
        for start, stop in pairwise(edges):
            chance, order, *cuts = (derive(key, start, draw) / 2**64 for draw in range(4))
            piece = None
            if chance < rate:
                body = ids[start : stop - (ids[stop - 1] == end_token)]
                piece = self._infill(body, sorted(cuts), order < self._config.spm_rate, room, end_token)
            pieces.append(piece or _Piece(ids[start:stop][:room], bool(closes[stop - 1])))
            if not (room := room - len(pieces[-1].ids)):
                break
        return pieces

    def _infill(self, ids: list[int], cuts: list[float], spm: bool, room: int, end_token: int) -> _Piece | None:
        """The piece rearranged within `room` tokens, or None if it is not plain text or its middle does not fit."""
        opening = self._encoder.opening if ids[: len(self._encoder.opening)] == self._encoder.opening else []
        ids = ids[len(opening) :]
        if not self._special.isdisjoint(ids) or not (whole := self._whole_characters(ids)):
            return None
        head, text, tail = whole
        first, second = (min(int(cut * (len(text) + 1)), len(text)) for cut in cuts)
        prefix, middle, suffix = self.encode([text[:first], text[first:second], text[second:]])
        prefix, suffix = head + prefix, suffix + tail

        # What does not fit comes off the far end of the suffix, then of the prefix, and never off the middle.
        spare = room - len(opening) - len(middle) - 4
        if spare < 0:
            return None
        suffix = suffix[: max(spare - len(prefix), 0)]
        prefix = prefix[max(len(prefix) - spare, 0) :]
        if spm:
            context = [self._prefix, self._suffix, *suffix, self._middle, *prefix]
        else:
            context = [self._prefix, *prefix, self._suffix, *suffix, self._middle]
        return _Piece([*opening, *context, *middle, end_token], True, len(middle) + 1)

    def _whole_characters(self, ids: list[int]) -> tuple[list[int], str, list[int]] | None:
        """The text of `ids`, between the tokens at either edge that hold part of a character."""
        start, stop = 0, len(ids)
        for _ in range(_EDGE_TOKENS):
            text = self._encoder.decode(self._anchor_ids + ids[start:stop]).removeprefix(self._anchor)
            if not text.startswith(_BROKEN) and not text.endswith(_BROKEN):
                return (ids[:start], text, ids[stop:]) if text else None
            start, stop = start + text.startswith(_BROKEN), stop - text.endswith(_BROKEN)
        return None

    def encode(self, texts: list[str]) -> list[list[int]]:
        skip = len(self._anchor_ids)
        anchored = self._encoder.encode([self._anchor + text for text in texts])
        return [
            ids[skip:] if ids[:skip] == self._anchor_ids else self._encoder.encode([text])[0]
            for text, ids in zip(texts, anchored, strict=True)
        ]


def _joined(pieces: list[_Piece], words: float, targets: list[bool] | None) -> Row:
    ids = np.array([id for piece in pieces for id in piece.ids])
    closes = np.zeros(len(ids), bool)
    closes[np.cumsum([len(piece.ids) for piece in pieces]) - 1] = [piece.closes for piece in pieces]
    return Row([Passage(ids, closes, None if targets is None else np.array(targets))], words)
