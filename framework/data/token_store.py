"""The token store: immutable shards, and a manifest that lists the shards of each source."""

import json
import logging
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framework.data.arrays import Array, FileArray, InPlace, chunks, join, overlaps
from framework.data.checksums import (
    DAMAGED,
    CheckedFolder,
    combine_checksums,
    is_sampled,
    sampled_checksum,
    stored_checksum,
)
from framework.data.encoder import digest
from framework.migration import formats
from framework.system import files
from framework.system.errors import UserError

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
WORD_STRIDE = 256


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

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> "Shard":
        return cls(**{**fields, "in_place": fields["in_place"] and InPlace(**fields["in_place"])})

    def is_intact(self, root: Path) -> bool:
        """Check the file sizes and the `DAMAGED` marker, without reading the content."""
        folder = shard_folder(root, self.key)
        try:
            sizes_match = all(os.path.getsize(file.url) == file.nbytes for file in self._files(folder).values())
        except FileNotFoundError:
            return False
        return sizes_match and not files.exists(folder / DAMAGED)

    def arrays(self, folder: Path) -> Mapping[str, Array]:
        """The shard's arrays by name. Their reads are not verified."""
        own = self._files(folder)
        return {**own, "tokens": self.in_place.array(self.dtype, self.tokens, own["ends"])} if self.in_place else own

    def checked(self, root: Path) -> CheckedFolder:
        folder, url = shard_folder(root, self.key), self.in_place.url if self.in_place else ""
        return CheckedFolder(folder, self.arrays(folder), partial(self._is_valid, folder), url)

    def _files(self, folder: Path) -> dict[str, FileArray]:
        shapes = {"ends": ("<i8", self.documents)}
        if not self.in_place:
            shapes |= {"tokens": (self.dtype, self.tokens), "words": ("<f8", self.tokens // WORD_STRIDE + 2)}
        if self.has_targets:
            shapes["targets"] = ("?", self.tokens)
        return {name: FileArray(folder / f"{name}.bin", *shape) for name, shape in shapes.items()}

    def _is_valid(self, folder: Path) -> bool:
        """Whether the content matches the shard's checksum and word count."""
        arrays = self.arrays(folder)
        if self.in_place:
            return sampled_checksum(arrays["tokens"], None if self.marked else arrays["ends"]) == self.checksum
        words = arrays["words"]
        counts = (words.read(max(start - 1, 0), stop) for start, stop in chunks(words.length))
        return stored_checksum(arrays) == self.checksum and formats.counts_up_to(counts, self.words)


def write_json(path: Path, /, **fields: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    files.write_text(path, json.dumps({"format_version": FORMAT_VERSION, **fields}, indent=1, default=asdict))


def read_json(path: Path) -> dict[str, Any] | None:
    """Read one of the store's JSON files. Return None if it is missing or damaged."""
    try:
        fields = json.loads(files.read_bytes(path))
        version = fields.pop("format_version")
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, AttributeError, TypeError):
        log.warning("%s is damaged, and counts as missing", path)
        return None
    if version != FORMAT_VERSION:
        raise UserError(
            f"{path} belongs to a token store of format version {version}, and this release reads version "
            f"{FORMAT_VERSION}. Upgrade pretrain-framework, or set data.cache_dir to another folder."
        )
    return fields


def write_shard(folder: Path, key: str, batches: Iterable[EncodedBatch], vocabulary: int) -> Shard:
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
            marks = np.arange(WORD_STRIDE - tokens % WORD_STRIDE, len(ids) + 1, WORD_STRIDE)
            out["words"].write(np.interp(marks, edges, counted).astype("<f8").data)

            documents += len(ends)
            tokens, words, size = tokens + len(ids), float(counted[-1]), size + batch.bytes
            notes += batch.notes
        out["words"].write(np.array([words], "<f8").data)
    shard = Shard(key, dtype, tokens, documents, "", words, size, "targets" in out, notes=dict(notes))
    return replace(shard, checksum=stored_checksum(shard.arrays(folder)))


def check_ids(ids: np.ndarray, start: int, vocabulary: int, url: str) -> None:
    if len(ids) and (ids.max() >= vocabulary or ids.min() < 0):
        at = int(np.flatnonzero((ids.astype(np.int64) >= vocabulary) | (ids < 0))[0])
        raise UserError(
            f"{url}: token {start + at:,} is {ids[at]}, but the tokenizer's ids run from 0 to {vocabulary - 1}. "
            "Set tokenizer.pretrained to the one that wrote this file, and check the source's format."
        )


class TokenStore:
    """One source's shards as a single sequence of tokens. Its memory use does not grow with the number of tokens."""

    def __init__(self, root: Path, shards: Sequence[Shard], vocabulary: int, end_token: int, separator: int) -> None:
        self._separator = separator
        self.root, self.shards, self.vocabulary, self.end_token = root, shards, vocabulary, end_token
        self._token_starts = [0, *accumulate(shard.tokens for shard in shards)]
        self._document_starts = [0, *accumulate(shard.documents for shard in shards)]
        self.tokens, self.documents = self._token_starts[-1], self._document_starts[-1]
        self.in_place = any(shard.in_place for shard in shards)
        self.marked = all(shard.marked for shard in shards)
        self.has_targets = any(shard.has_targets for shard in shards)
        self._folders: dict[int, CheckedFolder] = {}

    @property
    def checksum(self) -> str:
        total = combine_checksums((shard.checksum, 1 if shard.in_place else shard.documents) for shard in self.shards)
        return digest(total, self.tokens, self.end_token)

    def token_file_hash(self) -> str | None:
        """A full hash of the token files that `checksum` only samples, or None if there are none."""
        sampled = [index for index, shard in enumerate(self.shards) if shard.in_place and is_sampled(shard.tokens)]
        return digest([self._folder(index).content_hash("tokens") for index in sampled]) if sampled else None

    @property
    def is_intact(self) -> bool:
        return all(shard.is_intact(self.root) for shard in self.shards)

    def verify(self) -> None:
        for index, shard in enumerate(self.shards):
            if not shard.is_intact(self.root):
                raise self._folder(index).damage("a file is missing, cut short or marked as damaged", mark=False)
            self._folder(index).verify()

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
                continue
            first = low // WORD_STRIDE
            counts = self._array(index, "words").read(first, high // WORD_STRIDE + 2)
            for sign, token in ((-1, low), (1, high)):
                mark, into = divmod(token, WORD_STRIDE)
                before, after = counts[mark - first : mark - first + 2].tolist()
                share = into and into / min(WORD_STRIDE, shard.tokens - mark * WORD_STRIDE)
                total += sign * (before + share * (after - before))
        return total

    def _array(self, index: int, name: str) -> Array:
        return self._folder(index).arrays[name]

    def _folder(self, index: int) -> CheckedFolder:
        return self._folders.get(index) or self._folders.setdefault(index, self.shards[index].checked(self.root))


def shard_folder(root: Path, key: str) -> Path:
    return root / "shards" / key
