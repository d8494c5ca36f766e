"""From documents to tokens, on every core and in bounded memory.

The work is shared among threads, which the tokenizer lets run at once. Processes would have to be forked, which
can deadlock beside torch.distributed's threads, or spawned, which runs a user's unguarded script again.
"""

import os
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import TypeVar

import numpy as np

from framework import limits
from framework.data.encoder import Encoder
from framework.data.readers import Text
from framework.data.store import Encoded

T = TypeVar("T")

PIECE = 1 << 15
"""A longer document is tokenized in pieces of about this many characters."""
_FORCED = f"stretches of {limits.PIECE_CHARACTERS:,} characters that were cut although they have no break"
_BATCH = 1 << 18
_CONTEXT = 96
_MAX_THREADS = 16
_CUTS = [re.compile(pattern) for pattern in (r"(?<=\S) (?=\S)", r"(?<=\n)\S", r"(?<=\w)[^\w\s]", r"\S")]


@dataclass(frozen=True)
class _Piece:
    text: str
    opens: bool
    closes: bool
    words: int
    dropped: int = 0
    """Bytes that the tokenizer puts back by itself."""
    forced: bool = False
    """Whether it ends at a place where a cut may change a token or two."""


def encode_texts(texts: Iterable[Text], encoder: Encoder, *, special: bool, bounded: bool = True) -> Iterator[Encoded]:
    pieces = chain.from_iterable(_pieces(text, encoder, special, bounded) for text in texts)
    return in_threads(partial(_encode, encoder, special), pieces, lambda piece: len(piece.text))


def in_threads(encode: Callable[[list[T]], Encoded], items: Iterable[T], size: Callable[[T], int]) -> Iterator[Encoded]:
    """`encode` of each batch of the items, in order, reading only a few batches ahead."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = min(cores, _MAX_THREADS)
    with ThreadPoolExecutor(threads, "tokenize") as pool:
        pending: deque[Future[Encoded]] = deque()
        for batch in _batches(items, size):
            pending.append(pool.submit(encode, batch))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _batches(items: Iterable[T], size: Callable[[T], int]) -> Iterator[list[T]]:
    batch, held = [], 0
    for item in items:
        batch.append(item)
        if (held := held + size(item) + 32) >= _BATCH:
            yield batch
            batch, held = [], 0
    if batch:
        yield batch


def _encode(encoder: Encoder, special: bool, pieces: list[_Piece]) -> Encoded:
    rows = encoder.encode([piece.text for piece in pieces], special=special)
    for piece, ids in zip(pieces, rows, strict=True):
        if piece.opens and encoder.opening and ids[: len(encoder.opening)] != encoder.opening:
            ids[:0] = encoder.opening
        if piece.closes and ids[-1:] != [encoder.eos]:
            ids.append(encoder.eos)
    lengths = [len(ids) for ids in rows]
    flat = np.fromiter(chain.from_iterable(rows), np.int64, sum(lengths))
    size = sum(len(piece.text.encode()) + piece.dropped for piece in pieces)
    notes = Counter({"unknown tokens": int((flat == encoder.unknown).sum())})
    notes[_FORCED] = sum(piece.forced for piece in pieces)
    closes, words = [piece.closes for piece in pieces], [piece.words for piece in pieces]
    return Encoded(flat, lengths, closes, words, size, notes=notes)


def _pieces(text: Text, encoder: Encoder, special: bool, bounded: bool) -> Iterator[_Piece]:
    """The document, cut where that leaves its tokens as they are. If `bounded`, a long stretch is cut anyhow."""
    held, opens, inside_word, search = "", True, False, PIECE
    for block in [text] if isinstance(text, str) else text:
        held, start = held + block, 0
        while len(held) - search > PIECE:
            cut = _find_cut(held, search, encoder, special)
            if cut or (bounded and search - start >= limits.PIECE_CHARACTERS):
                end, resume = cut or (search, search)
                words = max(0, len(held[start:end].split()) - inside_word)
                yield _Piece(held[start:end], opens, False, words, resume - end, forced=not cut)
                opens, start, inside_word = False, resume, not (held[end - 1].isspace() or held[end].isspace())
            search += PIECE
        held, search = held[start:], search - start
    yield _Piece(held, opens, True, len(held.split()) - inside_word)


def _find_cut(text: str, near: int, encoder: Encoder, special: bool) -> tuple[int, int] | None:
    """Where one piece can end and the next start. The space between is left out for a tokenizer that adds one."""
    for pattern in _CUTS:
        for match in islice(pattern.finditer(text, near, near + PIECE // 2), 3):
            at = match.start()
            before, after = text[at - _CONTEXT : at], text[at : at + _CONTEXT]
            for skip in range(1 + after.startswith(" ")):
                whole, left, right = encoder.encode([before + after, before, after[skip:]], special=special)
                if whole == left + right:
                    return at, at + skip
    return None
