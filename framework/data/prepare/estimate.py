"""Estimate how many tokens a source holds, without tokenizing all of it."""

from collections.abc import Iterator
from typing import NamedTuple

from framework.config.data import DataConfig, Source
from framework.data.encoder import Encoder, HFTokenizer
from framework.data.prepare.parts import holds_tokens, source_files
from framework.data.prepare.tokenizer_sample import plain_texts
from framework.data.sources.listing import File
from framework.data.sources.readers import BadRecordError, Reading, hub
from framework.data.sources.token_files import read_layout
from framework.data.store.catalog import CatalogEntry, hash_inputs
from framework.errors import UserError

BYTES_PER_TOKEN = 4.0
"""The ratio that is assumed when there is no tokenizer."""
_READ_BYTES = 16 << 20
_TOKENIZED = 256
"""The estimate tokenizes about this many texts, and about this many characters of each."""


class Estimate(NamedTuple):
    tokens: int
    exact: bool


def estimate_tokens(source: Source, data: DataConfig, tokenizer: "HFTokenizer | None" = None) -> Estimate:
    """The estimate includes the held-out part. With a tokenizer, a prepared store is used."""
    encoder = None if tokenizer is None else Encoder(tokenizer)
    files = source_files(source)
    if encoder and (store := CatalogEntry(source, data, encoder).find_store(hash_inputs(files, source))):
        return Estimate(store.tokens, True)
    try:
        if not holds_tokens(files):
            return Estimate(round(_estimate_text(files, source, encoder)), False)
        layouts = [read_layout(file, source, encoder.size if encoder else 0) for file in files]
    except BadRecordError as cause:
        raise UserError(f"{source.path}: {cause}.") from None
    is_exact = not source.limit and not any(layout.location.nested for layout in layouts)
    return Estimate(sum(layout.tokens for layout in layouts), is_exact)


def _estimate_text(files: list[File], source: Source, encoder: Encoder | None) -> float:
    """Read the start of the source, and extrapolate to its full size."""
    consumed: list[int] = []
    reading = Reading(source, consumed.append)
    size = documents = 0
    blocks: list[str] = []
    scale = 1.0
    for block, starts_document in _blocks(files, reading):
        if starts_document and documents == source.limit:
            break
        size, documents = size + len(block.encode()), documents + starts_document
        blocks.append(block[len(block) // 2 :][:_TOKENIZED] if len(block) > 2 * _TOKENIZED else block)
        if size > _READ_BYTES:
            scale = _scale(files, reading, sum(consumed), size)
            scale = min(scale, source.limit / documents) if source.limit else scale
            break
    texts = blocks[:: max(1, len(blocks) // _TOKENIZED)]
    per_byte = 1 / BYTES_PER_TOKEN
    if encoder and texts:
        per_byte = sum(map(len, encoder.encode(texts))) / len("".join(texts).encode())
    return scale * (size * per_byte + documents)


def _blocks(files: list[File], reading: Reading) -> Iterator[tuple[str, bool]]:
    """Yield each block of text, and whether it starts a document."""
    for file in files:
        for text in plain_texts(file, reading):
            for number, block in enumerate([text] if isinstance(text, str) else text):
                for start in range(0, len(block), 4096):
                    yield block[start : start + 4096], number == start == 0


def _scale(files: list[File], reading: Reading, consumed: int, text: int) -> float:
    """The ratio of the source's size to the part that has been read."""
    file, source = reading.file, reading.source
    if file.format == "hub":
        split = (hub.open_stream(file, source).info.splits or {}).get(source.split or "train")
        if not (split and split.num_examples) and not source.limit:
            raise UserError(f"{source.path} does not state its size. Run `pretrain prepare` to count its tokens.")
        return ((split and split.num_examples) or source.limit or 0) / reading.position
    if reading.rows:
        consumed = sum(file.size for file in files[: files.index(file)]) + file.size * reading.position // reading.rows
    elif file.format == "arrow":
        consumed = text
    return sum(file.size for file in files) / consumed
