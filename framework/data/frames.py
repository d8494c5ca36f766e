"""A shard's file of tokens. Each frame has its checksum and its count of words, so a row takes one read."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_intdigest

from framework.data.arrays import Array, FileArray, MissingError, chunks, remembered
from framework.system.errors import RunError
from framework.system.remote import Location

FRAME_TOKENS = 256
_FRAMES_AT_ONCE = 8192


def _layout(dtype: str | np.dtype) -> np.dtype:
    return np.dtype([("words", "<f8", 2), ("ids", dtype, FRAME_TOKENS), ("checksum", "<u4")])


def _checksums(frames: np.ndarray, seed: int) -> list[int]:
    """The seed counts up, so that a frame from another place or another shard does not pass."""
    content, size = memoryview(frames.view(np.uint8).data), frames.itemsize
    starts = enumerate(range(0, len(content), size), seed)
    return [xxh3_64_intdigest(content[at : at + size - 4], number) & 0xFFFFFFFF for number, at in starts]


def write_frames(path: Path, tokens: Array, words: Array, seed: int) -> None:
    """`words` has the running count at the start of each frame, and at the end."""
    with open(path, "wb") as out:
        for first, last in chunks(-(-tokens.length // FRAME_TOKENS), _FRAMES_AT_ONCE):
            frames, counts = np.zeros(last - first, _layout(tokens.dtype)), words.read(first, last + 1)
            ids = tokens.read(first * FRAME_TOKENS, min(last * FRAME_TOKENS, tokens.length))
            frames["ids"] = np.pad(ids, (0, -len(ids) % FRAME_TOKENS)).reshape(-1, FRAME_TOKENS)
            frames["words"] = np.stack([counts[:-1], counts[1:]], 1)
            frames["checksum"] = _checksums(frames, seed + first)
            out.write(frames.tobytes())


class Frames(Array):
    """The tokens of a file of frames, verified as they are read."""

    def __init__(self, path: Location, dtype: str, length: int, seed: int) -> None:
        self.dtype, self.length, self.seed = np.dtype(dtype), length, seed
        self.file = FileArray(path, _layout(dtype), -(-length // FRAME_TOKENS))
        self.damage: Callable[[str], RunError] = RunError
        """Makes the error for a fault."""

    def read(self, start: int, stop: int) -> np.ndarray:
        first, skipped = divmod(start, FRAME_TOKENS)
        frames = remembered(self, first, -(-stop // FRAME_TOKENS), self._verified)
        return frames["ids"].reshape(-1)[skipped : skipped + stop - start]

    def words(self, frame: int) -> np.ndarray:
        """The running count of words at the frame's start and at its end."""
        return remembered(self, frame, frame + 1, self._verified)["words"][0]

    def first_fault(self) -> str | None:
        found = (self._read(*span) for span in chunks(self.file.length, _FRAMES_AT_ONCE))
        return next((each for each in found if isinstance(each, str)), None)

    def _verified(self, first: int, last: int) -> np.ndarray:
        if isinstance(frames := self._read(first, last), str):
            raise self.damage(frames)
        return frames

    def _read(self, first: int, last: int) -> np.ndarray | str:
        """The frames, or what is wrong with them."""
        try:
            frames = self.file.read(first, last)
        except MissingError:
            return "tokens.bin is missing or cut short"
        if (found := _checksums(frames, self.seed + first)) != frames["checksum"].tolist():
            return f"frame {first + int((frames['checksum'] != found).argmax()):,} of its tokens differs"
        return frames
