"""The token store: immutable shards, and a manifest that lists the shards of each source."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framework.data.arrays import Array, FileArray, InPlace, chunks, join, overlaps
from framework.data.checksums import (
    CheckedFolder,
    combine_checksums,
    is_sampled,
    sampled_checksum,
    stored_checksum,
    write_checksums,
)
from framework.data.encoder import digest
from framework.data.frames import FRAME_TOKENS, Frames, write_frames
from framework.data.stock import Lot
from framework.data.store_files import damaged_keys, is_marked, size_of
from framework.migration import formats
from framework.system.errors import UserError
from framework.system.files import L
from framework.system.remote import Location


@dataclass(frozen=True)
class EncodedBatch:
    """Tokenized pieces of text, concatenated. A document consists of one or more pieces."""

    ids: np.ndarray
    lengths: Sequence[int]
    end_mask: Sequence[bool]
    """Whether each piece is the last of its document."""
    words: Sequence[float]
    bytes: int = 0
    targets: NDArray[np.bool_] | None = None
    notes: Counter[str] = field(default_factory=Counter)


@dataclass(frozen=True)
class Shard:
    key: str
    dtype: str
    tokens: int
    documents: int
    checksum: str
    words: float | None = None
    bytes: int | None = None
    has_targets: bool = False
    marked: bool = True
    """Whether an end token marks the end of each document. If not, only `ends.bin` records the ends."""
    in_place: InPlace | None = None
    notes: dict[str, int] = field(default_factory=dict)
    """Counts of the events that are reported to the user, such as skipped records. The keys are stored as they are."""
    first_problem: str | None = None
    framed: bool = False
    """Whether `tokens.bin` has the checksums and the counts of words too, which in version 1 have their own files."""
    held_out: "Shard | None" = None
    """The documents that were set aside for validation."""
    copies: list[int] = field(default_factory=list)
    """The hashes of the documents that were left out because a validation source has them."""

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> "Shard":
        shard, in_place, held_out = cls(**fields), fields["in_place"], fields.get("held_out")
        return replace(shard, in_place=in_place and InPlace(**in_place), held_out=held_out and cls.parse(held_out))

    @property
    def with_held_out(self) -> list["Shard"]:
        return [self, self.held_out] if self.held_out else [self]

    def is_intact(self, root: Location) -> bool:
        """Check the file sizes and the mark of damage, without reading the content."""
        folder = shard_folder(root, self.key)
        files = self._files(folder) | ({"tokens": self._frames(folder).file} if self.framed else {})
        sizes_match = all(size_of(folder / f"{name}.bin") == file.nbytes for name, file in files.items())
        return sizes_match and not is_marked(folder) and (not self.held_out or self.held_out.is_intact(root))

    def arrays(self, folder: Location) -> Mapping[str, Array]:
        """The shard's arrays by name, but for frames. Their reads are not verified."""
        own = self._files(folder)
        return {**own, "tokens": self.in_place.array(self.dtype, self.tokens, own["ends"])} if self.in_place else own

    def checked(self, root: Location) -> CheckedFolder:
        folder, url = shard_folder(root, self.key), self.in_place.url if self.in_place else ""
        frames = self._frames(folder) if self.framed else None
        return CheckedFolder(folder, self.arrays(folder), partial(self._is_valid, folder), url, frames)

    def _frames(self, folder: Location) -> Frames:
        return Frames(folder / "tokens.bin", self.dtype, self.tokens, int(self.checksum[-8:], 16))

    def _files(self, folder: Location) -> dict[str, FileArray]:
        shapes = {"ends": ("<i8", self.documents)}
        if not (self.in_place or self.framed):
            shapes |= {"tokens": (self.dtype, self.tokens), "words": ("<f8", self.tokens // FRAME_TOKENS + 2)}
        if self.has_targets:
            shapes["targets"] = ("?", self.tokens)
        return {name: FileArray(folder / f"{name}.bin", *shape) for name, shape in shapes.items()}

    def _is_valid(self, folder: Location) -> bool:
        """Whether the content matches the shard's checksum and word count. Frames are never without checksums."""
        arrays = self.arrays(folder)
        if self.in_place:
            return sampled_checksum(arrays["tokens"], None if self.marked else arrays["ends"]) == self.checksum
        if self.framed:
            return False
        words = arrays["words"]
        counts = (words.read(max(start - 1, 0), stop) for start, stop in chunks(words.length))
        return stored_checksum(arrays) == self.checksum and formats.counts_up_to(counts, self.words)


def write_shard(folder: Path, key: str, batches: Iterable[EncodedBatch], vocabulary: int) -> Shard:
    """A frame's checksum depends on the shard's, so the tokens and the words are first written as plain arrays."""
    dtype = "<u2" if vocabulary <= 1 << 16 else "<u4"
    tokens = documents = size = 0
    words = 0.0
    notes: Counter[str] = Counter()
    with ExitStack() as stack:
        out = {name: stack.enter_context(open(folder / f"{name}.bin", "wb")) for name in ("tokens", "ends", "words")}
        out["words"].write(bytes(8))
        for batch in batches:
            ids = batch.ids.astype(dtype)
            out["tokens"].write(ids.data)
            if batch.targets is not None:
                if "targets" not in out:
                    out["targets"] = stack.enter_context(open(folder / "targets.bin", "wb"))
                out["targets"].write(batch.targets.data)

            edges = np.cumsum([0, *batch.lengths])
            ends = edges[1:][np.array(batch.end_mask, bool)]
            out["ends"].write((tokens + ends).astype("<i8").data)
            counted = words + np.cumsum([0, *batch.words])
            marks = np.arange(FRAME_TOKENS - tokens % FRAME_TOKENS, len(ids) + 1, FRAME_TOKENS)
            out["words"].write(np.interp(marks, edges, counted).astype("<f8").data)

            documents += len(ends)
            tokens, words, size = tokens + len(ids), float(counted[-1]), size + batch.bytes
            notes += batch.notes
        out["words"].write(np.array([words], "<f8").data)
    shard = Shard(key, dtype, tokens, documents, "", words, size, "targets" in out, notes=dict(sorted(notes.items())))
    plain = shard.arrays(folder)
    shard = replace(shard, checksum=stored_checksum(plain), framed=True)
    write_frames(folder / "frames.bin", plain["tokens"], plain["words"], shard._frames(folder).seed)
    (folder / "frames.bin").replace(folder / "tokens.bin")
    (folder / "words.bin").unlink()
    write_checksums(folder, shard.arrays(folder))
    return shard


def check_ids(ids: np.ndarray, start: int, vocabulary: int, url: str) -> None:
    if len(ids) and (ids.max() >= vocabulary or ids.min() < 0):
        at = int(np.flatnonzero((ids.astype(np.int64) >= vocabulary) | (ids < 0))[0])
        raise UserError(
            f"{url}: token {start + at:,} is {ids[at]}, but the tokenizer's ids run from 0 to {vocabulary - 1}. "
            "Set tokenizer.pretrained to the one that wrote this file, and check the source's format."
        )


class TokenStore:
    """One source's shards as a single sequence of tokens. Its memory use does not grow with the number of tokens."""

    def __init__(
        self, root: Location, shards: Sequence[Shard], vocabulary: int, end_token: int, separator: int
    ) -> None:
        self._separator = separator
        self.root, self.shards, self.vocabulary, self.end_token = root, shards, vocabulary, end_token
        self._token_starts = [0, *accumulate(shard.tokens for shard in shards)]
        self._document_starts = [0, *accumulate(shard.documents for shard in shards)]
        self.tokens, self.documents = self._token_starts[-1], self._document_starts[-1]
        self.in_place = any(shard.in_place for shard in shards)
        self.is_remote = not isinstance(root, Path) or any(
            "://" in shard.in_place.url for shard in shards if shard.in_place
        )
        self.marked = all(shard.marked for shard in shards)
        self.has_targets = any(shard.has_targets for shard in shards)
        self._folders: dict[int, CheckedFolder] = {}

    @cached_property
    def checksum(self) -> str:
        total = combine_checksums((shard.checksum, 1 if shard.in_place else shard.documents) for shard in self.shards)
        return digest(total, self.tokens, self.end_token)

    @cached_property
    def held_out(self) -> "TokenStore | None":
        """The documents that were set aside by their hash, if any were."""
        shards = [shard.held_out for shard in self.shards if shard.held_out]
        return TokenStore(self.root, shards, self.vocabulary, self.end_token, self._separator) if shards else None

    def token_file_hash(self) -> str | None:
        """A full hash of the token files that `checksum` only samples, or None if there are none."""
        sampled = [index for index, shard in enumerate(self.shards) if shard.in_place and is_sampled(shard.tokens)]
        return digest([self._folder(index).content_hash("tokens") for index in sampled]) if sampled else None

    @property
    def is_intact(self) -> bool:
        """In a bucket only the marks of damage count, since a look at each file would take a request."""
        if not isinstance(self.root, Path):
            return damaged_keys(self.root).isdisjoint(shard.key for shard in self.shards)
        return all(shard.is_intact(self.root) for shard in self.shards)

    def verify(self) -> None:
        for index, shard in enumerate(self.shards):
            if not shard.is_intact(self.root):
                raise self._folder(index).damage("a file is missing, cut short or marked as damaged", mark=False)
            self._folder(index).verify()
        if self.held_out:
            self.held_out.verify()

    def read(self, start: int, stop: int) -> np.ndarray:
        parts = []
        for index, low, high in overlaps(self._token_starts, start, stop):
            parts.append(self._array(index, "tokens").read(low, high))
            if external := self.shards[index].in_place:
                check_ids(parts[-1], low, self.vocabulary, external.url)
        return join(parts)

    def targets(self, start: int, stop: int) -> NDArray[np.bool_]:
        touched = overlaps(self._token_starts, start, stop)
        return join([self._array(index, "targets").read(low, high) for index, low, high in touched])

    def document_start(self, document: int) -> int:
        return int(self.bounds(document, document)[0])

    def place_of(self, token: int) -> tuple[int, int, tuple[int, int] | None]:
        """A token's shard and its offset there. With an index, also its document's number there and in the store."""
        index, offset, _ = next(overlaps(self._token_starts, token, token + 1))
        if not self.shards[index].documents:
            return index, offset, None
        document = self._array(index, "ends").search(offset)
        return index, offset, (document, self._document_starts[index] + document)

    def bounds(self, first: int, last: int) -> NDArray[np.int64]:
        """The start offset of each document in `range(first, last)`, followed by the end of the last one."""
        touched = overlaps(self._document_starts, max(first - 1, 0), last)
        parts = [self._token_starts[index] + self._array(index, "ends").read(low, high) for index, low, high in touched]
        return join(parts if first else [np.zeros(1, np.int64), *parts])

    def end_mask(self, start: int, ids: np.ndarray) -> NDArray[np.bool_]:
        """A mask of the tokens that end a document. `ids` are the store's tokens from `start` on."""
        end_mask = ids == self._separator
        if not self.marked:
            for index, low, high in overlaps(self._token_starts, start, start + len(ids)):
                ends = self._array(index, "ends")
                first = ends.search(low)
                found = ends.read(first, min(first + high - low, ends.length))
                end_mask[found[found <= high] + (self._token_starts[index] - start - 1)] = True
        return end_mask

    def words(self, start: int, stop: int) -> float:
        """Count the source's words in a range of tokens: exactly for entire shards, by interpolation within one."""
        total = 0.0
        for index, low, high in overlaps(self._token_starts, start, stop):
            shard = self.shards[index]
            if shard.words is None or high - low == shard.tokens:
                total += shard.words or 0.0
            else:
                total = total - self._words_before(index, low) + self._words_before(index, high)
        return total

    def _words_before(self, index: int, token: int) -> float:
        frame, folder = max(token - 1, 0) // FRAME_TOKENS, self._folder(index)
        counts = folder.frames.words(frame) if folder.frames else folder.arrays["words"].read(frame, frame + 2)
        (before, after), start = counts.tolist(), frame * FRAME_TOKENS
        share = (token - start) / min(FRAME_TOKENS, self.shards[index].tokens - start)
        return after if share == 1 else before + share * (after - before)

    def _array(self, index: int, name: str) -> Array:
        return self._folder(index).arrays[name]

    def _folder(self, index: int) -> CheckedFolder:
        return self._folders.get(index) or self._folders.setdefault(index, self.shards[index].checked(self.root))


class GoneStore(TokenStore):
    """A lot whose tokens are gone. It keeps its place in the order, for which its counts are enough."""

    def __init__(self, root: Location, lot: Lot, end_token: int) -> None:
        super().__init__(root, [Shard(lot.manifest, "<u2", lot.tokens, 0, "", lot.words)], 0, end_token, end_token)
        self._words_per_token = lot.words / max(1, lot.tokens)

    def words(self, start: int, stop: int) -> float:
        return self._words_per_token * (stop - start)


def shard_folder(root: L, key: str) -> L:
    return root / "shards" / key  # type: ignore[return-value]
