"""JSON Lines and JSON. The content tells which, since either comes under both suffixes."""

import io
import json
import re
from collections.abc import Iterator
from typing import Any

from framework.data.readers import reading as limits
from framework.data.readers.reading import MAX_NESTING, Broken, Reading, Record, is_unicode, plain, too_long
from framework.data.readers.streams import HEAD, FileSpan, lines, not_text, open_text

_BLOCK = 1 << 20
_SPACE = re.compile(r"[\s\ufeff]*")
_ARRAY_OR_OPEN_OBJECT = re.compile(r"[\s\ufeff]*(\[|\{[ \t]*[\r\n])")
TOO_DEEP = f"a record is nested deeper than the limit of {MAX_NESTING} levels"


class _Doubled:
    """Stands for the values of a key that an object has twice."""

    def __repr__(self) -> str:
        return "given twice"


def _object(pairs: list[tuple[str, Any]]) -> Record:
    record: Record = {}
    for key, value in pairs:
        record[key] = _Doubled() if key in record and record[key] != value else value
    return record


_decoder = json.JSONDecoder(object_pairs_hook=_object, strict=False)


def is_by_line(head: str) -> bool:
    return not _ARRAY_OR_OPEN_OBJECT.match(head)


def read_json_records(url: str, span: FileSpan, reading: Reading) -> Iterator[Record]:
    with open_text(url, span, reading) as stream:
        head = stream.buffer.peek(HEAD)[:HEAD].decode(stream.encoding, "replace")  # type: ignore[attr-defined]
        for value in _by_line(stream, reading) if span or is_by_line(head) else _Values(stream, reading):
            if is_too_deep(value):
                reading.problem(TOO_DEEP)
                continue
            for record in _unwrapped(value, reading.source.columns):
                if isinstance(record, dict):
                    yield record
                else:
                    reading.problem(f"expected an object with a key '{reading.source.columns[0]}', not {record!r:.40}")


def _by_line(stream: io.TextIOWrapper, reading: Reading) -> Iterator[Any]:
    for line in lines(stream, reading):
        if line := line.strip().removeprefix("\ufeff"):
            try:
                value = _decoder.decode(line)
            except (ValueError, RecursionError) as error:
                reading.problem(_cause(error))
            else:
                yield value


def _cause(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return TOO_DEEP
    return (
        f"it is not valid JSON ({error.msg.removesuffix(' at') if isinstance(error, json.JSONDecodeError) else error})"
    )


def is_too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_NESTING):
        inner = (item for outer in level for item in (outer.values() if isinstance(outer, dict) else outer))
        if not (level := [item for item in inner if isinstance(item, dict | list)]):
            return False
    return True


def _unwrapped(value: Any, columns: list[str]) -> list[Any]:
    """The records of `{"data": [...]}`, if that is their only possible place. Anything else is one record."""
    if isinstance(value, dict) and columns[0] not in value and plain(columns[0]) not in map(plain, value):
        lists = [item for item in value.values() if isinstance(item, list) and item and isinstance(item[0], dict)]
        holding = [items for items in lists if plain(columns[0]) in map(plain, items[0])]
        if len(holding) == 1:
            return holding[0]
    return [value]


class _Values:
    """The items of top-level arrays, and other top-level values, with only one in memory at a time."""

    def __init__(self, stream: io.TextIOWrapper, reading: Reading) -> None:
        self._stream, self._reading, self._text, self._at = stream, reading, "", 0
        self._line = 1

    def __iter__(self) -> Iterator[Any]:
        while mark := self._peek():
            if mark != "[":
                yield from self._value()
                continue
            self._move(self._at + 1)
            while (mark := self._peek()) != "]":
                if not mark:
                    raise Broken("the JSON ends before its closing bracket: the file is cut short")
                yield from self._value()
                if (mark := self._peek()) == ",":
                    self._move(self._at + 1)
                elif mark not in ("]", ""):
                    raise Broken("it is not valid JSON (Expecting ',' delimiter)")
            self._move(self._at + 1)

    def _peek(self) -> str:
        while True:
            self._move(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._fill():
                self._reading.at = self._line
                return self._text[self._at : self._at + 1]

    def _value(self) -> Iterator[Any]:
        while True:
            try:
                value, end = _decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                ran_out = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if ran_out and self._fill():
                    continue
                self._reading.at += self._text.count("\n", self._at, error.pos)
                raise Broken(_cause(error)) from None
            except (ValueError, RecursionError) as error:
                raise Broken(_cause(error)) from None
            if is_unicode(self._text[self._at : end]):
                yield value
            else:
                self._reading.problem(not_text(self._stream))
            self._move(end)
            return

    def _move(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _fill(self) -> bool:
        held = len(self._text) - self._at
        if held > limits.MAX_RECORD:
            raise too_long()
        if more := self._stream.read(min(max(_BLOCK, held), limits.MAX_RECORD + 1 - held)):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)
