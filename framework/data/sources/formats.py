"""The formats that a source's files can have: the suffixes that suggest each, and the source's keys that apply to it.

Unless the source sets `format`, a file's suffix decides, and any other suffix means plain text. The content is read
only to tell formats that share a suffix apart: JSON from JSON Lines in `readers/json_records.py`, the kinds of `.bin`
in `token_files.py`, and Lance's text from its tokens in `prepare/parts.py`.
"""

import re
from pathlib import PurePosixPath
from typing import NamedTuple


class Format(NamedTuple):
    suffixes: tuple[str, ...]
    keys: set[str]

    @property
    def holds_tokens(self) -> bool:
        return "end_token" in self.keys

    @property
    def has_text_columns(self) -> bool:
        return self.keys >= _TABLE


_COMPRESSED = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$")
_TEXT = {"special_tokens", "on_error"}
_TABLE = {*_TEXT, "column"}

FORMATS = {
    "text": Format((), {*_TEXT, "encoding", "document"}),
    "jsonl": Format((".jsonl", ".ndjson"), {*_TABLE, "encoding"}),
    "json": Format((".json",), {*_TABLE, "encoding"}),
    "csv": Format((".csv",), {*_TABLE, "encoding", "delimiter", "quoted"}),
    "tsv": Format((".tsv",), {*_TABLE, "encoding", "delimiter", "quoted"}),
    "parquet": Format((".parquet", ".pq"), _TABLE),
    "arrow": Format((".arrow", ".feather"), {*_TABLE, "split"}),
    "lance": Format((), _TABLE),
    "hub": Format((), {*_TABLE, "config", "revision", "split"}),
    "bin": Format((".bin",), {"end_token", "dtype"}),
    "nanogpt": Format((".npy",), {"end_token", "dtype"}),
    "megatron": Format((), {"end_token"}),
    "llmc": Format((), {"end_token"}),
    "datatrove": Format((".ds",), {"end_token"}),
    "lance tokens": Format((), {"end_token", "column"}),
}


def format_by_suffix(name: str) -> str:
    suffix = PurePosixPath(_COMPRESSED.sub("", name.lower())).suffix
    return next((name for name, known in FORMATS.items() if suffix in known.suffixes), "text")
