"""Text to train a tokenizer on, spread over the training sources and their files."""

from collections.abc import Iterator
from dataclasses import asdict
from itertools import islice

from framework.config.data import DataConfig, Source
from framework.data.chat import messages_of
from framework.data.encoder import digest
from framework.data.examples import columns_of
from framework.data.listing import File
from framework.data.parts import holds_tokens, source_files
from framework.data.readers import Broken, Reading, Text, records, texts
from framework.errors import UserError

_BLOCK = 1 << 16
_LEAST_OF_A_FILE = 1 << 12


class Sample:
    """At most `size` characters. The same files give the same text, wherever they lie."""

    def __init__(self, data: DataConfig, size: int) -> None:
        listed = [(source, source_files(source)) for source in data.sources]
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
        """Each takes an equal share of what is left, the smallest first, so that what they do not use passes on."""
        left = self._size
        ordered = sorted(self._sources, key=lambda pair: sum(file.size for file in pair[1]) or float("inf"))
        for index, (source, files) in enumerate(ordered):
            for block in _of_source(source, files, left // (len(ordered) - index)):
                left -= len(block)
                yield block


def _of_source(source: Source, files: list[File], size: int) -> Iterator[str]:
    if source.limit:
        yield from _blocks(
            islice((text for file in files for text in plain_texts(file, Reading(source))), source.limit), size
        )
        return
    if sum(file.size for file in files) > size:
        files = files[:: max(1, len(files) * min(_LEAST_OF_A_FILE, min(file.size for file in files)) // max(size, 1))]
    for index, file in enumerate(sorted(files, key=lambda file: file.size)):
        for block in _blocks(plain_texts(file, Reading(source)), size // (len(files) - index)):
            size -= len(block)
            yield block


def plain_texts(file: File, reading: Reading) -> Iterator[Text]:
    """The documents of a file, or the text of its examples."""
    source = reading.source
    if not source.has_examples:
        yield from texts(file, None, reading)
        return
    for record in records(file, None, reading):
        try:
            if source.messages:
                turns = messages_of(record[source.messages], source.messages, legacy=source.legacy)
                yield "\n".join(f"{turn['role']}: {turn['content']}" for turn in turns)
            else:
                values = columns_of(record, source)
                yield "".join(literal + values[column] for literal, column in source.template_parts)
        except Broken as cause:
            reading.problem(cause)


def _blocks(documents: Iterator[Text], size: int) -> Iterator[str]:
    for document in documents:
        for text in [document] if isinstance(document, str) else document:
            yield from (text[start : min(start + _BLOCK, size)] for start in range(0, min(len(text), size), _BLOCK))
            if (size := size - len(text)) <= 0:
                return
