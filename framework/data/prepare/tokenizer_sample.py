"""Sample text to train a tokenizer on, spread over the training sources and their files."""

from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import asdict
from itertools import islice

from framework.config.data import DataConfig, Source
from framework.data.encoder import digest
from framework.data.prepare.chat import parse_messages
from framework.data.prepare.parts import holds_tokens, source_files
from framework.data.prepare.sft import template_values
from framework.data.sources.listing import File
from framework.data.sources.readers import Reading, Record, Text, records, texts
from framework.errors import UserError

_BLOCK = 1 << 16
_MIN_PER_FILE = 1 << 12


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
        self.key = digest(size, chosen, [asdict(file) for _, files in listed for file in files])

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
    if sum(file.size for file in files) > size:
        files = files[:: max(1, len(files) * min(_MIN_PER_FILE, min(file.size for file in files)) // max(size, 1))]
    for index, file in enumerate(sorted(files, key=lambda file: file.size)):
        for block in _blocks(plain_texts(file, Reading(source)), size // (len(files) - index)):
            size -= len(block)
            yield block


def plain_texts(file: File, reading: Reading) -> Iterator[Text]:
    """Yield a file's documents, or its examples as plain text."""
    source = reading.source

    def example_text(record: Record) -> str:
        if source.messages:
            turns = parse_messages(record[source.messages], source.messages, legacy=source.legacy)
            return "\n".join(f"{turn['role']}: {turn['content']}" for turn in turns)
        values = template_values(record, source)
        return "".join(literal + values[column] for literal, column in source.template_parts)

    return records(file, None, reading, example_text) if source.has_examples else texts(file, None, reading)


def _blocks(documents: Iterator[Text], size: int) -> Iterator[str]:
    for document in documents:
        for text in [document] if isinstance(document, str) else document:
            yield from (text[start : min(start + _BLOCK, size)] for start in range(0, min(len(text), size), _BLOCK))
            if (size := size - len(text)) <= 0:
                return
