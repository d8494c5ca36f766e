"""A source's `filters`: whether a row meets them, and whether a Parquet row group may hold one that does."""

import operator
from collections.abc import Callable, Iterable, Mapping
from datetime import date, datetime
from decimal import Decimal
from difflib import get_close_matches
from typing import Any

from framework.config.data import Condition, Source
from framework.data.reading import BadRecordError, Reading, Record, find_column, normalize_name

ROWS_KEPT, ROWS_DROPPED = "rows that the filters keep", "rows that the filters leave out"
ROWS_SKIPPED = "rows that the filters leave out unread"
_TELLING_ROWS = 1000
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_NEGATIONS = ("!=", "not in")
_TRUTHS = {"true": True, "false": False, "1": True, "0": False}


def filtered_columns(source: Source, names: Iterable[str]) -> dict[str, str]:
    """Map each column of the filters to the file's name for it. `metadata.score` lies in the column `metadata`."""
    names = list(names)
    return {column: find_column(column, names, "filters") for column in _outer_columns(source, names)}


def _outer_columns(source: Source, names: list[str]) -> list[str]:
    known = set(map(normalize_name, names))
    return [each if normalize_name(each) in known else each.partition(".")[0] for each in source.filter_columns]


def nulls_of(column: str) -> str:
    """The name of a count."""
    return f"rows without '{column}'"


def note_nulls(reading: Reading, record: Record) -> None:
    """JSON has no list of its columns. A key that a thousand rows lack is taken for a slip if they have one like it."""
    for column in reading.source.filter_columns:
        if _cell(record, column) is None:
            reading.notes[name := nulls_of(column)] += 1
            is_lacking = (
                reading.notes[name] == _TELLING_ROWS == reading.notes[ROWS_KEPT] + reading.notes[ROWS_DROPPED] + 1
            )
            if is_lacking and get_close_matches(column, record, cutoff=0.75):
                filtered_columns(reading.source, record)


def lacks_a_field(source: Source, record: Record) -> bool:
    return any("." in column and _cell(record, column) is None for column in source.filter_columns)


def meets(source: Source, record: Record) -> bool:
    return _any_alternative(source, lambda condition: _holds(_cell(record, condition[0]), *condition))


def may_meet(source: Source, bounds: Mapping[str, tuple[Any, Any]]) -> bool:
    """`bounds` has the least and the greatest value of the columns that have no nulls and whose bounds are known."""

    def may_hold(condition: Condition) -> bool:
        column, how, wanted = condition
        least, greatest = bounds.get(column, (None, None))
        values = wanted if isinstance(wanted, tuple) else (wanted,)
        # Text that is compared as numbers has another order than its bounds. They leave out NaN, which `!=` keeps.
        is_text = isinstance(least, str) and not all(isinstance(value, str) for value in values)
        if least is None or is_text or (how in _NEGATIONS and isinstance(least, float)):
            return True
        if how in _NEGATIONS:
            return least != greatest or _holds(least, *condition)
        if how in _ORDERS:
            return _holds(least, *condition) or _holds(greatest, *condition)
        return any(_holds(least, column, "<=", each) and _holds(greatest, column, ">=", each) for each in values)

    return _any_alternative(source, may_hold)


def _any_alternative(source: Source, holds: Callable[[Condition], bool]) -> bool:
    return any(all(map(holds, conditions)) for conditions in source.filters)


def _cell(record: Any, column: str) -> Any:
    if not isinstance(record, dict):
        return None
    if column in record:
        return record[column]
    for name, value in record.items():
        if normalize_name(name) == normalize_name(column):
            return value
    outer, dot, inner = column.partition(".")
    return _cell(_cell(record, outer), inner) if dot else None


def _holds(cell: Any, column: str, how: str, wanted: Any) -> bool:
    """As in Arrow, a null meets no condition but `not in`."""
    if isinstance(wanted, tuple):
        return any(_holds(cell, column, "==", each) for each in wanted) == (how == "in")
    if cell is None or (cell == "" and not isinstance(wanted, str)):
        return False
    try:
        cell, wanted = _alike(cell, wanted)
        return _ORDERS[how](cell, wanted) if how in _ORDERS else (cell == wanted) != (how in _NEGATIONS)
    except (TypeError, ValueError, KeyError):
        raise BadRecordError(f"'{column}' is {cell!r:.40}, which the filters cannot compare with {wanted!r}") from None


def _alike(cell: Any, wanted: Any) -> tuple[Any, Any]:
    """The two as values of one kind. A CSV file has only text, and a config has no dates."""
    if isinstance(cell, str) and not isinstance(wanted, str):
        return _TRUTHS[cell.strip().lower()] if isinstance(wanted, bool) else float(cell), wanted
    if isinstance(cell, datetime):
        moment = datetime.fromisoformat(wanted)
        return cell, moment if moment.tzinfo else moment.replace(tzinfo=cell.tzinfo)
    if isinstance(cell, date):
        return cell, date.fromisoformat(wanted)
    if not isinstance(cell, str if isinstance(wanted, str) else int | float | Decimal):
        raise TypeError
    return float(cell) if isinstance(cell, Decimal) else cell, wanted
