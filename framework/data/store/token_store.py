"""The token store: shards that are written once, and a manifest that makes a source of them."""

import json
import logging
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framework import files
from framework.data.arrays import Array, FileArray, chunks, join, overlaps
from framework.data.checksums import DAMAGED, CheckedFolder
from framework.data.encoder import digest
from framework.data.fingerprints import DocumentChecksum, is_sampled, joined, sampled_checksum, stored_checksum
from framework.data.lance import LanceTokens
from framework.errors import UserError
from framework.retry import retry

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
WORD_STRIDE = 256


@dataclass(frozen=True)
class Encoded:
    """Tokenized pieces, end to end. A document is one piece or several."""

    ids: NDArray[Any]
    lengths: Sequence[int]
    closes: Sequence[bool]
    """Whether each piece is the last of its document."""
    words: Sequence[float]
    bytes: int = 0
    targets: NDArray[np.bool_] | None = None
    notes: Counter[str] = field(default_factory=Counter)


@dataclass(frozen=True)
class InPlace:
    """Where another tool's tokens lie."""

    url: str
    offset: int = 0
    column: str | None = None
    """For Lance, as are the two below."""
    version: int | None = None
    nested: bool = False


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
    """Whether the end token shows where documents end. If not, only `ends.bin` does."""
    in_place: InPlace | None = None
    notes: dict[str, int] = field(default_factory=dict)
    """How often each thing worth a report happened, such as a record that was left out."""
    first_problem: str | None = None

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> "Shard":
        return cls(**{**fields, "in_place": fields["in_place"] and InPlace(**fields["in_place"])})

    def file_sizes(self) -> dict[str, int]:
        sizes = {"ends.bin": 8 * self.documents}
        if not self.in_place:
            sizes["tokens.bin"] = self.tokens * np.dtype(self.dtype).itemsize
            sizes["words.bin"] = 8 * (self.tokens // WORD_STRIDE + 2)
        if self.has_targets:
            sizes["targets.bin"] = self.tokens
        return sizes

    def is_whole(self, folder: Path) -> bool:
        """As far as can be told without reading it."""

        def look() -> bool:
            sizes = self.file_sizes().items()
            return (
                all(os.path.getsize(folder / name) == size for name, size in sizes) and not (folder / DAMAGED).exists()
            )

        try:
            return retry(look, f"read {folder}")
        except FileNotFoundError:
            return False

    def arrays(self, folder: Path) -> dict[str, Array]:
        """Unchecked, by name."""
        types = {"tokens": self.dtype, "ends": "<i8", "words": "<f8", "targets": "?"}
        arrays: dict[str, Array] = {}
        for file, size in self.file_sizes().items():
            dtype = types[name := file.removesuffix(".bin")]
            arrays[name] = FileArray(folder / file, dtype, size // np.dtype(dtype).itemsize)
        if (place := self.in_place) and place.column is None:
            arrays["tokens"] = FileArray(place.url, self.dtype, self.tokens, place.offset)
        elif place and place.column:
            ends = arrays["ends"] if place.nested else None
            arrays["tokens"] = LanceTokens(place.url, place.column, place.version, ends, self.tokens)
        return arrays

    def checked(self, folder: Path) -> CheckedFolder:
        arrays = self.arrays(folder)
        return CheckedFolder(
            folder, arrays, partial(self._certify, arrays), self.in_place.url if self.in_place else str(folder)
        )

    def _certify(self, arrays: dict[str, Array]) -> bool:
        """Whether the content gives the shard's own checksum."""
        if self.in_place:
            return sampled_checksum(arrays["tokens"], None if self.marked else arrays["ends"]) == self.checksum
        words = arrays["words"]
        return (
            stored_checksum(arrays["tokens"], arrays["ends"], arrays.get("targets")) == self.checksum
            and words.read(words.length - 1, words.length)[0] == self.words
            and all(
                (np.diff(words.read(max(start - 1, 0), stop)) > -1e-3).all() for start, stop in chunks(words.length)
            )
        )


def write_json(path: Path, /, **fields: Any) -> None:
    retry(lambda: path.parent.mkdir(parents=True, exist_ok=True), f"write {path}")
    files.write_text(path, json.dumps({"format_version": FORMAT_VERSION, **fields}, indent=1, default=asdict))


def read_json(path: Path) -> dict[str, Any] | None:
    """One of the store's JSON files, or None if it has to be made."""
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


def write_shard(folder: Path, key: str, batches: Iterable[Encoded], vocabulary: int) -> Shard:
    dtype = "<u2" if vocabulary <= 1 << 16 else "<u4"
    tokens = documents = size = 0
    words, has_targets = 0.0, False
    notes: Counter[str] = Counter()
    checksum = DocumentChecksum()
    with ExitStack() as stack:
        out = {name: stack.enter_context(open(folder / f"{name}.bin", "wb")) for name in ("tokens", "ends", "words")}
        out["words"].write(bytes(8))
        for batch in batches:
            ids = batch.ids.astype(dtype)
            out["tokens"].write(ids.data)
            if batch.targets is not None:
                if not has_targets:
                    out["targets"], has_targets = stack.enter_context(open(folder / "targets.bin", "wb")), True
                out["targets"].write(batch.targets.data)

            edges = np.cumsum([0, *batch.lengths])
            ends = edges[1:][np.array(batch.closes, bool)]
            out["ends"].write((tokens + ends).astype("<i8").data)
            counted = words + np.cumsum([0, *batch.words])
            marks = np.arange(WORD_STRIDE - tokens % WORD_STRIDE, len(ids) + 1, WORD_STRIDE)
            out["words"].write(np.interp(marks, edges, counted).astype("<f8").data)

            checksum.update(ids, batch.targets, ends)
            documents += len(ends)
            tokens, words, size = tokens + len(ids), float(counted[-1]), size + batch.bytes
            notes += batch.notes
        out["words"].write(np.array([words], "<f8").data)
    return Shard(key, dtype, tokens, documents, str(checksum), words, size, has_targets, notes=dict(notes))


def check_ids(ids: NDArray[Any], start: int, vocabulary: int, url: str) -> None:
    if len(ids) and (ids.max() >= vocabulary or ids.min() < 0):
        at = int(np.flatnonzero((ids.astype(np.int64) >= vocabulary) | (ids < 0))[0])
        raise UserError(
            f"{url}: token {start + at:,} is {ids[at]}, but the tokenizer's ids run from 0 to {vocabulary - 1}. "
            "Set tokenizer.pretrained to the one that wrote this file, and check the source's format."
        )


class Store:
    """One source's tokens as a single sequence, whatever the shards. It holds nothing that grows with them."""

    def __init__(self, root: Path, shards: Sequence[Shard], vocabulary: int, end_token: int) -> None:
        self.root, self.shards, self.vocabulary, self.end_token = root, shards, vocabulary, end_token
        self._token_starts = [0, *accumulate(shard.tokens for shard in shards)]
        self._document_starts = [0, *accumulate(shard.documents for shard in shards)]
        self.tokens, self.documents = self._token_starts[-1], self._document_starts[-1]
        self.in_place = any(shard.in_place for shard in shards)
        self.marked = all(shard.marked for shard in shards)
        self.has_targets = any(shard.has_targets for shard in shards)
        self._folders: dict[int, CheckedFolder] = {}
        self._arrays: dict[tuple[int, str], Array] = {}

    @property
    def checksum(self) -> str:
        total = joined((shard.checksum, 1 if shard.in_place else shard.documents) for shard in self.shards)
        return digest(total, self.tokens, self.end_token)

    def token_file_hash(self) -> str | None:
        """A hash of all of the token files of which `checksum` has only samples, if there are any."""
        sampled = [index for index, shard in enumerate(self.shards) if shard.in_place and is_sampled(shard.tokens)]
        return digest([self._folder(index).content_hash("tokens") for index in sampled]) if sampled else None

    def verify(self) -> None:
        for index, shard in enumerate(self.shards):
            if not shard.is_whole(shard_folder(self.root, shard.key)):
                raise self._folder(index).damage("a file is missing, cut short or known to be wrong", mark=False)
            self._folder(index).verify()

    def read(self, start: int, stop: int) -> NDArray[Any]:
        parts = []
        for index, low, high in overlaps(self._token_starts, start, stop):
            parts.append(self._array(index, "tokens").read(low, high))
            if place := self.shards[index].in_place:
                check_ids(parts[-1], low, self.vocabulary, place.url)
        return join(parts)

    def targets(self, start: int, stop: int) -> NDArray[np.bool_]:
        touched = overlaps(self._token_starts, start, stop)
        return join([self._array(index, "targets").read(low, high) for index, low, high in touched])

    def bounds(self, first: int, last: int) -> NDArray[np.int64]:
        """Where each document from `first` to before `last` starts, and where the final one ends."""
        touched = overlaps(self._document_starts, max(first - 1, 0), last)
        parts = [self._token_starts[index] + self._array(index, "ends").read(low, high) for index, low, high in touched]
        return join(parts if first else [np.zeros(1, np.int64), *parts])

    def closes(self, start: int, ids: NDArray[Any]) -> NDArray[np.bool_]:
        """Which of `ids`, the tokens from `start` on, are the last of a document."""
        closes = ids == self.end_token
        if not self.marked:
            for index, low, high in overlaps(self._token_starts, start, start + len(ids)):
                ends = self._array(index, "ends")
                first = ends.search(low)
                found = ends.read(first, min(first + high - low, ends.length))
                closes[found[found <= high] + (self._token_starts[index] - start - 1)] = True
        return closes

    def words(self, start: int, stop: int) -> float:
        """The words of source text behind a range of tokens: exact for whole shards, interpolated inside them."""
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

    def _folder(self, index: int) -> CheckedFolder:
        if index not in self._folders:
            shard = self.shards[index]
            self._folders.setdefault(index, shard.checked(shard_folder(self.root, shard.key)))
        return self._folders[index]

    def _array(self, index: int, name: str) -> Array:
        if (array := self._arrays.get((index, name))) is None:
            array = self._arrays[index, name] = self._folder(index)[name]
        return array


def shard_folder(root: Path, key: str) -> Path:
    return root / "shards" / key
