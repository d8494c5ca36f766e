"""JSON Lines and JSON. The content decides which one a file is, since both occur under either suffix."""

import io
import json
import re
from collections.abc import Iterator
from typing import Any

from framework.data.sources.readers.reading import BadRecordError, Reading, is_unicode, normalize_name, too_long_error
from framework.data.sources.readers.streams import HEAD_BYTES, decode_error, lines, open_text
from framework.system import limits

_BLOCK = 1 << 20
_SPACE = re.compile(r"[\s\ufeff]*")
_ARRAY_OR_OPEN_OBJECT = re.compile(r"[\s\ufeff]*(\[|\{[ \t]*[\r\n])")
TOO_DEEP = f"a record is nested deeper than the limit of {limits.RECORD_DEPTH} levels"


class _DuplicateKey:
    """Replaces the value of a key that an object has twice, so that it is an error only if the key is used."""

    def __repr__(self) -> str:
        return "given twice"


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in pairs:
        record[key] = _DuplicateKey() if key in record and record[key] != value else value
    return record


_decoder = json.JSONDecoder(object_pairs_hook=_build_object, strict=False)


def is_json_lines(head: str) -> bool:
    return not _ARRAY_OR_OPEN_OBJECT.match(head)


def read_json_records(reading: Reading) -> Iterator[Any]:
    column = reading.source.columns[0]
    with open_text(reading) as stream:
        head = stream.buffer.peek(HEAD_BYTES)[:HEAD_BYTES].decode(stream.encoding, "replace")  # type: ignore[attr-defined]
        parse = _parse_lines if reading.span or is_json_lines(head) else _StreamingParser
        for value in parse(stream, reading):
            if is_too_deep(value):
                reading.fail_or_skip(TOO_DEEP)
                continue
            for record in _unwrap(value, column):
                if isinstance(record, dict):
                    yield record
                else:
                    reading.fail_or_skip(f"expected an object with a key '{column}', not {record!r:.40}")


def _parse_lines(stream: io.TextIOWrapper, reading: Reading) -> Iterator[Any]:
    for line in lines(stream, reading):
        if line := line.strip().removeprefix("\ufeff"):
            try:
                yield _decoder.decode(line)
            except (ValueError, RecursionError) as error:
                reading.fail_or_skip(_error_message(error))


def _error_message(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return TOO_DEEP
    detail = error.msg.removesuffix(" at") if isinstance(error, json.JSONDecodeError) else error
    return f"it is not valid JSON ({detail})"


def is_too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(limits.RECORD_DEPTH):
        inner = (item for outer in level for item in (outer.values() if isinstance(outer, dict) else outer))
        if not (level := [item for item in inner if isinstance(item, dict | list)]):
            return False
    return True


def _unwrap(value: Any, column: str) -> list[Any]:
    """The records in a wrapper such as `{"data": [...]}` if only one list has the column, or else `[value]`."""
    if isinstance(value, dict) and column not in value and normalize_name(column) not in map(normalize_name, value):
        lists = [item for item in value.values() if isinstance(item, list) and item and isinstance(item[0], dict)]
        candidates = [items for items in lists if normalize_name(column) in map(normalize_name, items[0])]
        if len(candidates) == 1:
            return candidates[0]
    return [value]


# ijson is not used: its errors have no line number, it cannot resume after invalid bytes, it silently takes the last
# of two equal keys, and it rejects what `json` accepts here (NaN, raw line breaks in strings).
class _StreamingParser:
    """Yields the items of top-level arrays, and any other top-level values, with only one in memory at a time."""

    def __init__(self, stream: io.TextIOWrapper, reading: Reading) -> None:
        self._stream, self._reading, self._text, self._at = stream, reading, "", 0
        reading.position = 1

    def __iter__(self) -> Iterator[Any]:
        while char := self._peek():
            if char != "[":
                yield from self._value()
                continue
            self._move(self._at + 1)
            while (char := self._peek()) != "]":
                if not char:
                    raise BadRecordError("the JSON ends before its closing bracket: the file is cut short")
                yield from self._value()
                if (char := self._peek()) == ",":
                    self._move(self._at + 1)
                elif char not in ("]", ""):
                    raise BadRecordError("it is not valid JSON (Expecting ',' delimiter)")
            self._move(self._at + 1)

    def _peek(self) -> str:
        while True:
            self._move(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._fill():
                return self._text[self._at : self._at + 1]

    def _value(self) -> Iterator[Any]:
        while True:
            try:
                value, end = _decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                needs_more = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if needs_more and self._fill():
                    continue
                self._move(error.pos)
                raise BadRecordError(_error_message(error)) from None
            except (ValueError, RecursionError) as error:
                raise BadRecordError(_error_message(error)) from None
            if is_unicode(self._text[self._at : end]):
                yield value
            else:
                self._reading.fail_or_skip(decode_error(self._stream))
            self._move(end)
            return

    def _move(self, to: int) -> None:
        self._reading.position += self._text.count("\n", self._at, to)
        self._at = to

    def _fill(self) -> bool:
        buffered = len(self._text) - self._at
        if buffered > limits.RECORD_CHARACTERS:
            raise too_long_error()
        if more := self._stream.read(min(max(_BLOCK, buffered), limits.RECORD_CHARACTERS + 1 - buffered)):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)
