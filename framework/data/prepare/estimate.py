"""How many tokens each source holds, without tokenizing it."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from framework.config.data import DataConfig, Source
from framework.data.catalog import inputs_of, manifest_path
from framework.data.encoder import Encoder
from framework.data.lance import open_dataset, token_column
from framework.data.listing import File
from framework.data.parts import holds_tokens, source_files
from framework.data.readers import Broken, Reading, hub
from framework.data.readers.tables import row_groups
from framework.data.sample import plain_texts
from framework.data.store import read_json
from framework.data.token_files import describe
from framework.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

BYTES_PER_TOKEN = 4.0
"""Assumed where there is no tokenizer to ask."""
_READ_BYTES = 16 << 20
_TOKENIZED = 256
"""So many characters are tokenized of each of so many texts."""


class Estimate(NamedTuple):
    tokens: int
    exact: bool


def estimate_tokens(data: DataConfig, tokenizer: "PreTrainedTokenizerBase | None" = None) -> dict[str, Estimate]:
    """For each training source, with what is held out of it. Finding a source's store takes the tokenizer."""
    encoder = None if tokenizer is None else Encoder(tokenizer)
    return {name: _estimate(source, data, encoder) for name, source in data.training_sources.items()}


def _estimate(source: Source, data: DataConfig, encoder: Encoder | None) -> Estimate:
    files = source_files(source)
    manifest = read_json(manifest_path(source, data, encoder)) if encoder else None
    if manifest and manifest["inputs"] == inputs_of(files):
        return Estimate(sum(shard["tokens"] for shard in manifest["shards"]), True)
    try:
        if not holds_tokens(files):
            return Estimate(round(_of_text(files, source, encoder)), False)
        counts = [_of_tokens(file, source, encoder) for file in files]
    except Broken as cause:
        raise UserError(f"{source.path}: {cause}.") from None
    return Estimate(sum(count.tokens for count in counts), all(count.exact for count in counts) and not source.limit)


def _of_tokens(file: File, source: Source, encoder: Encoder | None) -> Estimate:
    if file.format != "lance tokens":
        return Estimate(describe(file, encoder.size if encoder else 0, source.dtype).tokens, True)
    dataset = open_dataset(file.url)
    column, nested = token_column(dataset.schema, source) or ("", False)
    if not nested:
        return Estimate(dataset.count_rows(), True)
    rows = dataset.head(1024, columns=[column]).column(0).combine_chunks()
    return Estimate(len(rows.flatten()) * dataset.count_rows() // max(len(rows), 1), False)


def _of_text(files: list[File], source: Source, encoder: Encoder | None) -> float:
    """Read the start of the source, and scale what it holds by the size of the rest."""
    consumed: list[int] = []
    reading = Reading(source, consumed.append)
    size = documents = 0
    blocks: list[str] = []
    scale = 1.0
    for index, block, opens in _blocks(files, reading):
        if opens and documents == source.limit:
            break
        size, documents = size + len(block.encode()), documents + opens
        blocks.append(block[len(block) // 2 :][:_TOKENIZED] if len(block) > 2 * _TOKENIZED else block)
        if size > _READ_BYTES:
            scale = _scale(files, index, reading, sum(consumed), size)
            scale = min(scale, source.limit / documents) if source.limit else scale
            break
    texts = blocks[:: max(1, len(blocks) // _TOKENIZED)]
    per_byte = 1 / BYTES_PER_TOKEN
    if encoder and texts:
        per_byte = sum(map(len, encoder.encode(texts))) / len("".join(texts).encode())
    return scale * (size * per_byte + documents)


def _blocks(files: list[File], reading: Reading) -> Iterator[tuple[int, str, bool]]:
    """The index of a file, some of its text, and whether that opens a document."""
    for index, file in enumerate(files):
        for text in plain_texts(file, reading):
            for at, block in enumerate([text] if isinstance(text, str) else text):
                yield from (
                    (index, block[start : start + 4096], not at + start) for start in range(0, len(block), 4096)
                )


def _scale(files: list[File], index: int, reading: Reading, consumed: int, text: int) -> float:
    """How many times larger the source is than what has been read of it, up to a place in `files[index]`."""
    file, source = files[index], reading.source
    if file.format == "hub":
        split = (hub.open_stream(file, source).info.splits or {}).get(source.split or "train")
        if not (split and split.num_examples) and not source.limit:
            raise UserError(f"{source.path} does not state its size. Run `pretrain prepare` to count its tokens.")
        return ((split and split.num_examples) or source.limit or 0) / reading.at
    before = sum(file.size for file in files[:index])
    if file.format == "lance":
        consumed = before + file.size * reading.at // open_dataset(file.url).count_rows()
    elif file.format == "parquet":
        consumed = before + file.size * reading.at // sum(group.num_rows for group in row_groups(file.url, reading))
    elif file.format == "arrow":
        consumed = text
    return sum(file.size for file in files) / consumed
