"""What a run has of each source, as plain data. A checkpoint stores it, so that the tokens can be made again."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

from framework.system.redaction import redact


@dataclass(frozen=True)
class File:
    """A file, or a Lance or hub dataset."""

    url: str
    format: str
    size: int
    stamp: str
    """A version marker that changes when the content does."""
    member: tuple[int, int] | None = None
    """For one of a hub dataset's files, its index and their number."""

    @cached_property
    def name(self) -> str:
        return redact(self.url) + (f", file {self.member[0] + 1}" if self.member else "")

    @property
    def stored(self) -> Self:
        """Without a URL's query, which may be a credential."""
        return replace(self, url=redact(self.url))


class Slice(NamedTuple):
    """A range of a file's bytes. Each document belongs to exactly one of any slices that tile its file."""

    file: File
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def span(self) -> tuple[int, int] | None:
        return None if self.size == self.file.size else (self.start, self.stop)


Part = tuple[Slice, ...]
"""The text of one shard."""


class Cut(NamedTuple):
    """The end of a portion, which a run reads in full before it begins the next."""

    share: float
    """How much of the lot lies before it."""
    context: int = 0
    """The later context for which the portion was drawn. 0 stands for the run's first."""


@dataclass(frozen=True)
class Lot:
    """The text that one start has added to a source."""

    manifest: str
    """The key of the list of its shards in the token store."""
    checksum: str
    held_out: str | None
    """The checksum of the documents that were set aside by their hash."""
    token_files: str | None
    """A hash of all of its large token files, of which `checksum` covers only samples."""
    tokens: int
    documents: int
    words: float
    files: tuple[File, ...] = ()
    slices: tuple[tuple[tuple[int, int, int], ...], ...] = ()
    """The slices of each part, with their files as indices of `files`."""
    cuts: tuple[Cut, ...] = ()
    validation: str = ""
    """The key of the validation sources' documents when the lot was made. A resume may name others."""
    copies: tuple[int, ...] = ()
    """The hashes of those that were left out of it."""
    is_gone: bool = False
    """Whether its tokens can be neither read nor made again."""

    @property
    def content(self) -> tuple[str | None, ...]:
        return self.checksum, self.held_out, self.token_files

    @property
    def taken(self) -> float:
        """The share of the lot that the run has. The rest is kept for a larger `max_tokens`."""
        return self.cuts[-1].share if self.cuts else 0.0

    @property
    def portions(self) -> list[tuple[float, Cut]]:
        """The share at which each starts, and its end."""
        return list(zip([0.0, *(cut.share for cut in self.cuts)], self.cuts, strict=False))

    @property
    def parts(self) -> list[Part]:
        return [tuple(Slice(self.files[index], *span) for index, *span in part) for part in self.slices]

    def made_of(self, parts: Sequence[Part]) -> Self:
        indices: dict[File, int] = {}
        slices = tuple(
            tuple((indices.setdefault(file, len(indices)), start, stop) for file, start, stop in part) for part in parts
        )
        return replace(self, files=tuple(file.stored for file in indices), slices=slices)


@dataclass(frozen=True)
class Stock:
    path: str
    lots: tuple[Lot, ...]
    inputs: str | None = None
    """A hash of the list of the source's files."""
    settings: str = ""
    """A hash of the settings that decide the tokens."""
    by_hash: bool = True
    """Whether documents are held out by their hash. Not so in a source of which that would take far too much."""
    is_whole: bool = True
    """Whether the run has all of the files' text."""
    commit: str | None = None
    request: str = ""
    """A hash of the config that it was prepared for."""

    @property
    def tokens(self) -> int:
        return round(sum(lot.taken * lot.tokens for lot in self.lots))
