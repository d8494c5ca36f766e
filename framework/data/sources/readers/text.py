"""Plain text, where a document is the file, a line or a paragraph."""

from collections.abc import Iterable, Iterator
from itertools import chain

from framework.data.sources.readers.reading import Reading, is_unicode, too_long_error
from framework.data.sources.readers.streams import decode_error, lines, open_text
from framework.system import limits

Text = str | Iterator[str]
"""A document. A long one is an iterator of blocks, which must be exhausted before the next document is read."""

_BLOCK = 1 << 20


def read_text(reading: Reading) -> Iterator[Text]:
    if reading.source.document == "file":
        yield _read_as_one_document(reading)
        return
    with open_text(reading) as stream:
        if reading.source.document == "line":
            yield from (line.removesuffix("\n") for line in lines(stream, reading) if not line.isspace())
        else:
            yield from _paragraphs(lines(stream, reading), reading)


def _paragraphs(text: Iterable[str], reading: Reading) -> Iterator[str]:
    paragraph: list[str] = []
    size = 0
    for line in chain(text, "\n"):
        if line.isspace():
            if 0 < size <= limits.RECORD_CHARACTERS:
                yield "".join(paragraph).removesuffix("\n")
            paragraph, size = [], 0
        elif size <= limits.RECORD_CHARACTERS:
            reading.first_line = reading.first_line if paragraph else reading.position
            paragraph.append(line)
            if (size := size + len(line)) > limits.RECORD_CHARACTERS:
                reading.fail_or_skip(too_long_error())


def _read_as_one_document(reading: Reading) -> Text:
    blocks = _blocks(reading)
    first = next(blocks, "")
    if (second := next(blocks, None)) is None:
        return first
    if reading.skip_errors:  # Blocks cannot be withdrawn once tokenized, so check the entire file first.
        for _ in blocks:
            pass
        return _handle_errors(_blocks(Reading(reading.source).start_file(reading.file)), reading)
    return _handle_errors(chain([first, second], blocks), reading)


def _blocks(reading: Reading) -> Iterator[str]:
    line = 1
    with open_text(reading) as stream:
        while block := stream.read(_BLOCK):
            if not is_unicode(block):
                reading.position = line + block.partition("\udcff")[0].count("\n")
                raise decode_error(stream)
            line += block.count("\n")
            yield block


def _handle_errors(blocks: Iterator[str], reading: Reading) -> Iterator[str]:
    with reading.broken_file():
        yield from blocks
