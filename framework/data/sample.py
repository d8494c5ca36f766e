"""Samples of the sources' text, to train a tokenizer on and to estimate how many tokens a source holds."""

from collections.abc import Iterator
from contextlib import nullcontext, suppress
from itertools import islice
from typing import NamedTuple

from framework.config.data import DataConfig, Source
from framework.data.catalog import hash_inputs
from framework.data.chat import parse_messages
from framework.data.encoder import Encoder, HFTokenizer, digest
from framework.data.listing import members_of, open_stream
from framework.data.parts import holds_tokens, source_files
from framework.data.readers import Text, records, texts
from framework.data.reading import BadRecordError, FileSpan, Reading, Record
from framework.data.sampling import Sampler
from framework.data.sft import template_values
from framework.data.stock import File
from framework.data.token_files import read_layout
from framework.system.errors import UserError
from framework.system.retry import retry

_BLOCK = 1 << 16
_MIN_PER_FILE = 1 << 12
BYTES_PER_TOKEN = 4.0
"""The ratio that is assumed when there is no tokenizer."""
_READ_BYTES = 16 << 20
_TOKENIZED = 256
"""The estimate tokenizes about this many texts, and about this many characters of each."""


class Sample:
    """At most `size` characters of training text. The same files give the same text, wherever they are stored."""

    def __init__(self, data: DataConfig, size: int) -> None:
        listed = []
        for name, source in data.training_sources.items():
            with suppress(UserError) if data.is_retired(name) else nullcontext():
                listed.append((source, source_files(source)))
        self._sources = [(source, files) for source, files in listed if not holds_tokens(files)]
        self._size = size
        if not listed:
            raise UserError("tokenizer.train has nothing to learn from: set data.sources.")
        if len(self._sources) < len(listed):
            raise UserError(
                "tokenizer.train cannot match token files: set tokenizer.pretrained to the one that wrote them."
            )
        chosen = [source.model_dump(exclude={"name", "weight"}, exclude_defaults=True) for source, _ in listed]
        self.key = digest(size, chosen, [hash_inputs(files, source) for source, files in listed])

    def __iter__(self) -> Iterator[str]:
        """Give each source an equal share of what is left, smallest first, so that unused shares go to the rest."""
        left = self._size
        ordered = sorted(self._sources, key=lambda pair: sum(file.size for file in pair[1]) or float("inf"))
        for index, (source, files) in enumerate(ordered):
            for block in _sample_source(source, files, left // (len(ordered) - index)):
                left -= len(block)
                yield block


def _sample_source(source: Source, files: list[File], size: int) -> Iterator[str]:
    if source.limit:
        documents = (text for file in files for text in plain_texts(file, Reading(source)))
        yield from _blocks(islice(documents, source.limit), size)
        return
    if source.max_tokens:  # A run that reads little of a corpus must not visit all of its files for the tokenizer.
        size = size if source.max_tokens == "auto" else min(size, round(BYTES_PER_TOKEN * source.max_tokens))
        yield from _blocks(_sampled_texts(source, files, size), size)
        return
    if sum(file.size for file in files) > size:
        files = files[:: max(1, len(files) * min(_MIN_PER_FILE, min(file.size for file in files)) // max(size, 1))]
    for index, file in enumerate(sorted(files, key=lambda file: file.size)):
        for block in _blocks(plain_texts(file, Reading(source)), size // (len(files) - index)):
            size -= len(block)
            yield block


def _sampler(source: Source, files: list[File]) -> Sampler:
    return Sampler(members_of(files, source, sized=True), source, seed=0)


def _sampled_texts(source: Source, files: list[File], size: int) -> Iterator[Text]:
    sampler = _sampler(source, files)
    while parts := sampler.draw(size):
        for each in (each for part in parts for each in part):
            yield from plain_texts(each.file, Reading(source), each.span)


def plain_texts(file: File, reading: Reading, span: FileSpan = None) -> Iterator[Text]:
    """Yield a file's documents, or its examples as plain text."""
    source = reading.source

    def example_text(record: Record) -> str:
        if source.messages:
            turns = parse_messages(record, source.messages)
            return "\n".join(f"{turn['role']}: {turn['content']}" for turn in turns)
        values = template_values(record, source)
        return "".join(literal + values[column] for literal, column in source.template_parts)

    return records(file, span, reading, example_text) if source.has_examples else texts(file, span, reading)


def _blocks(documents: Iterator[Text], size: int) -> Iterator[str]:
    for document in documents:
        for text in [document] if isinstance(document, str) else document:
            yield from (text[start : min(start + _BLOCK, size)] for start in range(0, min(len(text), size), _BLOCK))
            if (size := size - len(text)) <= 0:
                return


class Estimate(NamedTuple):
    tokens: int
    exact: bool
    in_place: bool = False


def estimate_tokens(source: Source, tokenizer: "HFTokenizer | None" = None) -> Estimate:
    """A source's tokens, with those that are held out, whatever its `max_tokens`."""
    encoder, files = None if tokenizer is None else Encoder(tokenizer), source_files(source)
    try:
        return retry(lambda: _estimate(files, source, encoder), f"read {source.path}")
    except BadRecordError as cause:
        raise UserError(f"{source.path}: {cause}.") from None


def _estimate(files: list[File], source: Source, encoder: Encoder | None) -> Estimate:
    if not holds_tokens(files):
        return Estimate(round(_estimate_text(files, source, encoder)), False)
    layouts = [read_layout(file, source, encoder.size if encoder else 0) for file in files]
    is_exact = not source.limit and not any(layout.location.nested for layout in layouts)
    return Estimate(sum(layout.tokens for layout in layouts), is_exact, in_place=True)


def _estimate_text(files: list[File], source: Source, encoder: Encoder | None) -> float:
    """Read the start of the source, and extrapolate to its full size."""
    if source.filters and not source.limit:
        return _estimate_filtered(files, source, encoder)
    consumed: list[int] = []
    reading = Reading(source, consumed.append)
    size = documents = 0
    blocks: list[str] = []
    scale = 1.0
    for block, starts_document in _marked_blocks(files, reading):
        if starts_document and documents == source.limit:
            break
        size, documents = size + len(block.encode()), documents + starts_document
        blocks.append(block)
        if size > _READ_BYTES:
            scale = _scale(files, reading, sum(consumed), size)
            scale = min(scale, source.limit / documents) if source.limit else scale
            break
    return scale * (size * _tokens_per_byte(blocks, encoder) + documents)


def _estimate_filtered(files: list[File], source: Source, encoder: Encoder | None) -> float:
    """What filters keep of a source's start says little about the rest."""
    sampler = _sampler(source, files)
    slices = [each for part in sampler.draw(_READ_BYTES) for each in part]
    texts = [str(text) for each in slices for text in plain_texts(each.file, Reading(source), each.span)]
    scale = sampler.total / max(1, sum(each.size for each in slices))
    return scale * (len("".join(texts).encode()) * _tokens_per_byte(texts, encoder) + len(texts))


def _tokens_per_byte(blocks: list[str], encoder: Encoder | None) -> float:
    chosen = blocks[:: max(1, len(blocks) // _TOKENIZED)]
    texts = [text[len(text) // 2 :][:_TOKENIZED] if len(text) > 2 * _TOKENIZED else text for text in chosen]
    if not (encoder and texts):
        return 1 / BYTES_PER_TOKEN
    return sum(map(len, encoder.encode(texts))) / len("".join(texts).encode())


def _marked_blocks(files: list[File], reading: Reading) -> Iterator[tuple[str, bool]]:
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
        split = (open_stream(file, source).info.splits or {}).get(source.split or "train")
        if not (split and split.num_examples) and not source.limit:
            raise UserError(f"{source.path} does not state its size. Run `pretrain prepare` to count its tokens.")
        return ((split and split.num_examples) or source.limit or 0) / reading.position
    if reading.rows:
        consumed = sum(file.size for file in files[: files.index(file)]) + file.size * reading.position // reading.rows
    elif file.format == "arrow":
        consumed = text
    return sum(file.size for file in files) / consumed
