"""Find the documents that share a long passage with a benchmark, whatever their case, spacing and punctuation.

Texts are compared by their letters and digits alone, one byte for each. A passage is known by a 64-bit hash.
"""

import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from functools import cache

import numpy as np

PASSAGE, SHORTEST = 56, 32
"""A passage has this many letters, which in English are about 13 words. A shorter text must occur in full."""
_END = 1
"""The byte between two documents."""
_ODD = np.uint64(0x9E3779B97F4A7C15)


@cache
def _bytes_of_characters() -> np.ndarray:
    """0 for what is no letter or digit. Accents are dropped, and the letters beyond ASCII share 127 values."""
    bases = (unicodedata.normalize("NFKD", chr(code))[0].casefold()[0] for code in range(0x10000))
    table = [(ord(base) if base.isascii() else 128 + ord(base) % 127) * base.isalnum() for base in bases]
    return np.array(table, np.uint8)


def _letters(texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """The letters of the texts, with `_END` after each, and the offsets of those ends."""
    texts = [text.casefold() for text in texts]
    joined = " ".join([*texts, ""])
    codes = (
        np.frombuffer(joined.encode(), np.uint8)
        if joined.isascii()
        else np.frombuffer(joined.encode("utf-32-le"), "<u4")
    )
    letters = _bytes_of_characters().take(codes, mode="clip")
    letters[np.cumsum([len(text) + 1 for text in texts], dtype=np.int64) - 1] = _END
    letters = np.frombuffer(letters.tobytes().replace(b"\0", b""), np.uint8)
    return letters, np.flatnonzero(letters == _END)


def _mixed(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return ((first ^ (first >> np.uint64(29))) * _ODD + second) * _ODD


def _starts(letters: np.ndarray) -> np.ndarray:
    """A hash of the `SHORTEST` letters from each offset on."""
    if len(letters) < SHORTEST:
        return np.empty(0, np.uint64)
    words = np.ndarray(len(letters) - 7, "<u8", letters, strides=(1,)) * _ODD
    pairs = _mixed(words[:-8], words[8:])
    return _mixed(pairs[:-16], pairs[16:])


def _passages(starts: np.ndarray, at: np.ndarray, length: np.ndarray | int) -> np.ndarray:
    return _mixed(starts[at], starts.take(at + length - SHORTEST, mode="clip")) + np.asarray(length, np.uint64)


def index_passages(benchmarks: Iterable[Sequence[str]]) -> tuple[dict[str, np.ndarray], list[int]]:
    """The arrays of a `PassageIndex`, and how many texts of each benchmark are long enough to be found."""
    found: list[tuple[np.ndarray, ...]] = []
    counts = []
    for owner, texts in enumerate(benchmarks):
        letters, ends = _letters(texts)
        starts, sizes = _starts(letters), np.diff(ends, prepend=-1) - 1
        lengths = np.repeat(np.minimum(sizes, PASSAGE), sizes + 1)
        room = np.repeat(ends, sizes + 1) - np.arange(len(letters))
        at = np.flatnonzero((lengths >= SHORTEST) & (room >= lengths))
        found.append((starts[at], _passages(starts, at, lengths[at]), lengths[at], np.full(len(at), owner, np.int32)))
        counts.append(int((sizes >= SHORTEST).sum()))
    starts, hashes, lengths, owners = map(np.concatenate, zip(*found, strict=True))
    hashes, firsts = np.unique(hashes, return_index=True)
    return {
        "starts": np.unique(starts),
        "hashes": hashes,
        "owners": owners[firsts],
        "lengths": np.unique(lengths),
    }, counts


class PassageIndex:
    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._arrays = arrays
        bits = min(len(arrays["starts"]).bit_length() + 5, 28)
        self._shift, self._may_start = np.uint64(64 - bits), np.zeros(1 << bits, bool)
        self._may_start[arrays["starts"] >> self._shift] = True  # One look rules out nearly every offset.

    def matches(self, texts: Sequence[str]) -> dict[int, int]:
        """For each text that has one of the passages, by its index, the index of that benchmark."""
        letters, ends = _letters(texts)
        starts, found = _starts(letters), dict[int, int]()
        at = np.flatnonzero(self._may_start.take((starts >> self._shift).view(np.int64)))
        at = at[_places(self._arrays["starts"], starts[at]) >= 0]
        for length in self._arrays["lengths"].tolist() if len(at) else ():
            places = _places(self._arrays["hashes"], _passages(starts, at, length))
            owners = self._arrays["owners"][places[places >= 0]]
            found |= dict(zip(ends.searchsorted(at[places >= 0]).tolist(), owners.tolist(), strict=True))
        return found


def _places(ordered: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Where each value is, or -1."""
    places = ordered.searchsorted(values)
    return np.where(ordered.take(places, mode="clip") == values, places, -1)
