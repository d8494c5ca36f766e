"""Plain text, with the file, a line or a paragraph as a document."""

from collections.abc import Iterable, Iterator
from itertools import chain

from framework.data.readers import reading as limits
from framework.data.readers.reading import Broken, Reading, is_unicode, too_long
from framework.data.readers.streams import FileSpan, lines, not_text, open_text

Text = str | Iterator[str]
"""A document. A long one comes in blocks, which must all be taken before the next document is."""

_BLOCK = 1 << 20


def read_text(url: str, span: FileSpan, reading: Reading) -> Iterator[Text]:
    if reading.source.document == "file":
        yield _whole(url, reading)
        return
    with open_text(url, span, reading) as stream:
        if reading.source.document == "line":
            yield from (line.removesuffix("\n") for line in lines(stream, reading) if not line.isspace())
        else:
            yield from _paragraphs(lines(stream, reading), reading)


def _paragraphs(text: Iterable[str], reading: Reading) -> Iterator[str]:
    held: list[str] = []
    size = 0
    for line in chain(text, "\n"):
        if line.isspace():
            if 0 < size <= limits.MAX_RECORD:
                yield "".join(held).removesuffix("\n")
            held, size = [], 0
        elif size <= limits.MAX_RECORD:
            held.append(line)
            if (size := size + len(line)) > limits.MAX_RECORD:
                reading.problem(too_long())


def _whole(url: str, reading: Reading) -> Text:
    blocks = _blocks(url, reading)
    first = next(blocks, "")
    if (second := next(blocks, None)) is None:
        return first
    if reading.skips:  # Part of a document cannot be taken back, so a fault further on has to be found now.
        for _ in blocks:
            pass
        return _reported(_blocks(url, Reading(reading.source)), reading)
    return _reported(chain([first, second], blocks), reading)


def _blocks(url: str, reading: Reading) -> Iterator[str]:
    line = 1
    with open_text(url, None, reading) as stream:
        while block := stream.read(_BLOCK):
            if not is_unicode(block):
                reading.at = line + block.partition("\udcff")[0].count("\n")
                raise not_text(stream)
            line += block.count("\n")
            yield block


def _reported(blocks: Iterator[str], reading: Reading) -> Iterator[str]:
    try:
        yield from blocks
    except Broken as cause:
        reading.problem(cause, "broken files read up to the fault")
