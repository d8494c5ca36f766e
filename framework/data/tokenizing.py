"""Tokenize documents on every core, in bounded memory.

The work runs in threads, since the tokenizer releases the GIL. Worker processes would have to be forked, which can
deadlock beside torch.distributed's threads, or spawned, which reruns a user's script if it has no main guard.
"""

import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import TypeVar

import numpy as np

from framework.data.encoder import Encoder, code_points
from framework.data.readers import Text
from framework.data.token_store import EncodedBatch
from framework.system import limits

T = TypeVar("T")

PIECE = 1 << 15
"""A longer document is tokenized in pieces of about this many characters."""
_FORCED = f"stretches of {limits.PIECE_CHARACTERS:,} characters that were cut although they have no break"
_BATCH = 1 << 18
_CONTEXT = 96
_MAX_THREADS = 16
_IS_SPACE = np.array([chr(point).isspace() for point in range(0x3002)])
"""By code point, up to one past the last that is white space."""
_CUTS = [re.compile(pattern) for pattern in (r"(?<=\S) (?=\S)", r"(?<=\n)\S", r"(?<=\w)[^\w\s]", r"\S")]


@dataclass(frozen=True)
class _TextSpan:
    text: str
    is_first: bool
    is_last: bool
    inside_word: bool
    dropped: int = 0
    """The number of bytes after the text that were dropped because the tokenizer adds them back."""
    forced: bool = False
    """Whether the text was split at a point where that may change a token or two."""


def encode_texts(texts: Iterable[Text], encoder: Encoder, *, special: bool) -> Iterator[EncodedBatch]:
    pieces = chain.from_iterable(_pieces(text, encoder, special) for text in texts)
    return encode_in_threads(partial(_encode, encoder, special), pieces, lambda piece: len(piece.text))


def encode_in_threads(
    encode: Callable[[list[T]], EncodedBatch], items: Iterable[T], size: Callable[[T], int]
) -> Iterator[EncodedBatch]:
    """Yield `encode(batch)` in order. `Executor.map` is not used: before Python 3.14 it reads all input at once."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = min(cores, _MAX_THREADS)
    with ThreadPoolExecutor(threads, "tokenize") as pool:
        pending: deque[Future[EncodedBatch]] = deque()
        for batch in _batches(items, size):
            pending.append(pool.submit(encode, batch))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _batches(items: Iterable[T], size: Callable[[T], int]) -> Iterator[list[T]]:
    batch, total = [], 0
    for item in items:
        batch.append(item)
        if (total := total + size(item) + 32) >= _BATCH:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


def _encode(encoder: Encoder, special: bool, pieces: list[_TextSpan]) -> EncodedBatch:
    rows = encoder.encode([piece.text for piece in pieces], special=special)
    for piece, ids in zip(pieces, rows, strict=True):
        if piece.is_first and encoder.opening and ids[: len(encoder.opening)] != encoder.opening:
            ids[:0] = encoder.opening
        if piece.is_last and ids[-1:] != [encoder.eos]:
            ids.append(encoder.eos)
    lengths = [len(ids) for ids in rows]
    flat = np.fromiter(chain.from_iterable(rows), np.int64, sum(lengths))
    size = sum(len(piece.text.encode()) + piece.dropped for piece in pieces)
    notes = encoder.losses(characters := code_points(piece.text for piece in pieces), flat)
    notes[_FORCED] = sum(piece.forced for piece in pieces)
    end_mask = [piece.is_last for piece in pieces]
    return EncodedBatch(flat, lengths, end_mask, _words_in(pieces, characters), size, notes=notes)


def _words_in(pieces: list[_TextSpan], characters: np.ndarray) -> list[int]:
    """The words that begin in each piece, as `str.split` finds them. It would slow tokenizing by 5%."""
    is_space, edges = _IS_SPACE.take(characters, mode="clip"), np.cumsum([0, *(len(piece.text) for piece in pieces)])
    may_begin = np.append(True, is_space)
    may_begin[edges[:-1]] = [not piece.inside_word for piece in pieces]
    return np.diff(np.flatnonzero(may_begin[:-1] > is_space).searchsorted(edges)).tolist()


def _pieces(text: Text, encoder: Encoder, special: bool) -> Iterator[_TextSpan]:
    """Split a document at points that change no token. A stretch past the limit is split even without one."""
    buffer, is_first, inside_word, search = "", True, False, PIECE
    for block in [text] if isinstance(text, str) else text:
        buffer, start = buffer + block, 0
        while len(buffer) - search > PIECE:
            cut = _find_cut(buffer, search, encoder, special)
            if cut or search - start >= limits.PIECE_CHARACTERS:
                end, resume = cut or (search, search)
                yield _TextSpan(buffer[start:end], is_first, False, inside_word, resume - end, forced=not cut)
                is_first, start, inside_word = False, resume, not (buffer[end - 1].isspace() or buffer[end].isspace())
            search += PIECE
        buffer, search = buffer[start:], search - start
    yield _TextSpan(buffer, is_first, True, inside_word)


def _find_cut(text: str, near: int, encoder: Encoder, special: bool) -> tuple[int, int] | None:
    """Where one piece can end and the next start. A space between them is dropped if the tokenizer adds one."""
    for pattern in _CUTS:
        for match in islice(pattern.finditer(text, near, near + PIECE // 2), 3):
            at = match.start()
            before, after = text[at - _CONTEXT : at], text[at : at + _CONTEXT]
            for skip in range(1 + after.startswith(" ")):
                joined, left, right = encoder.encode([before + after, before, after[skip:]], special=special)
                if joined == left + right:
                    return at, at + skip
    return None
