"""Decide by its content whether a document is trained on, held out, or left out."""

import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import xxhash

from framework.data.origins import Document
from framework.data.passages import PassageIndex
from framework.data.sft import Example

COPIES = "copies of validation documents left out"
CONTAMINATED = "contaminated documents left out"
_LONG = 1 << 20
"""A longer document is never held out in full. A reader gives one in blocks of this many characters."""
_BATCH, _OVERLAP = 1 << 16, 4096


def text_of(content: str | Example) -> str:
    return content if isinstance(content, str) else "".join(content.parts)


def content_hash(content: Any) -> int:
    """Never change this: it decides what stored runs hold out."""
    blocks = [text_of(content)] if isinstance(content, str | Example) else content
    hashed, pending, has_begun = xxhash.xxh3_64(), "", False
    for block in blocks:  # White space at either end of the document does not count.
        block = block if has_begun else block.lstrip()
        if kept := block.rstrip():
            hashed.update((pending + kept).encode())
            pending, has_begun = "", True
        pending += block[len(kept) :]
    return hashed.intdigest()


class Exclusions:
    """The hashes of the validation sources' documents, and the passages of the benchmarks, which have `names`."""

    def __init__(self, arrays: Mapping[str, np.ndarray], names: Sequence[str] = ()) -> None:
        self.copies, self.names = set(arrays["copies"].tolist()) if "copies" in arrays else set(), names
        self.passages = PassageIndex(arrays) if "starts" in arrays else None


class Sieve:
    """`contaminated` is called with each such document, and the name of the benchmark."""

    def __init__(
        self,
        exclusions: Exclusions,
        fraction: float,
        notes: Counter[str],
        contaminated: Callable[[Document, str], None],
    ) -> None:
        self._exclusions, self._threshold = exclusions, fraction * 2**64
        self._notes, self._contaminated = notes, contaminated
        self.copies: set[int] = set()
        """The hashes of the validation documents of which it has met copies."""

    def sift(self, documents: Iterable[Document]) -> Iterator[tuple[Document, bool]]:
        """Yield the documents that stay, and whether each is held out."""
        batch, size = list[Document](), 0
        for document in documents:
            if is_short := isinstance(document.content, str | Example):
                batch.append(document)
                size += len(text_of(document.content))
            if size >= _BATCH or not is_short:
                yield from self._sift_batch(batch)
                batch, size = [], 0
            if not is_short:
                yield from self._sift_blocks(document)
        yield from self._sift_batch(batch)

    def _sift_batch(self, batch: list[Document]) -> Iterator[tuple[Document, bool]]:
        texts = [text_of(document.content) for document in batch]
        short = [text if len(text) <= _LONG else "" for text in texts]
        owners = self._exclusions.passages.matches(short) if self._exclusions.passages else {}
        for index, (document, text) in enumerate(zip(batch, texts, strict=True)):
            hashed = content_hash(text) if self._threshold or self._exclusions.copies else 0
            blocks = (text[at : at + _LONG] for at in range(0, len(text), _LONG))
            if self._stays(document, hashed, owners.get(index) if short[index] else self._owner_of(blocks)):
                yield document, hashed < self._threshold and bool(short[index])

    def _sift_blocks(self, document: Document) -> Iterator[tuple[Document, bool]]:
        """A document that comes in blocks waits in a file until all of it is known."""
        if not (self._exclusions.copies or self._exclusions.passages):
            yield document, False
            return
        with tempfile.TemporaryFile("w+", encoding="utf-8", newline="") as spool:
            spool.writelines(document.content)

            def blocks() -> Iterator[str]:
                spool.seek(0)
                return iter(partial(spool.read, _LONG), "")

            if self._stays(document, content_hash(blocks()), self._owner_of(blocks())):
                yield document._replace(content=blocks()), False

    def _owner_of(self, blocks: Iterable[str]) -> int | None:
        """The benchmark with which a long document shares a passage."""
        if not (passages := self._exclusions.passages):
            return None
        before = ""
        for block in blocks:
            if found := passages.matches([before + block]):
                return found[0]
            before = block[-_OVERLAP:]
        return None

    def _stays(self, document: Document, hashed: int, owner: int | None) -> bool:
        if owner is not None:
            self._notes[CONTAMINATED] += 1
            self._contaminated(document, self._exclusions.names[owner])
        elif hashed in self._exclusions.copies:
            self._notes[COPIES] += 1
            self.copies.add(hashed)
        return owner is None and hashed not in self._exclusions.copies
