"""Counts, sizes, durations and tables, formatted for people to read."""

import io

from rich.console import Console
from rich.table import Column, Table


def count(number: float) -> str:
    """A count in the notation of a config, such as 2.5B."""
    return _scaled(number, 1000, ["", "k", "M", "B", "T"])


def size(number: float) -> str:
    return _scaled(number, 1024, [" B", " KiB", " MiB", " GiB", " TiB"])


def duration(seconds: float) -> str:
    unit, length = ("h", 3600) if seconds >= 3600 else ("min", 60) if seconds >= 60 else ("s", 1)
    return f"{three_digits(seconds / length)} {unit}"


def three_digits(number: float) -> str:
    """Three significant digits, or more for a number that would otherwise need an exponent."""
    return f"{number:,.0f}" if abs(number) >= 100 else f"{number:.3g}"


def _scaled(number: float, base: int, units: list[str]) -> str:
    while abs(number) >= 999.5 and len(units) > 1:
        number, units = number / base, units[1:]
    return three_digits(number) + units[0]


def table(header: list[str], rows: list[list[str]], left: set[int]) -> str:
    """A table as plain text. The columns in `left` are aligned to the left, and the others to the right."""
    columns = (Column(name, justify="left" if index in left else "right") for index, name in enumerate(header))
    laid_out = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        laid_out.add_row(*row)
    text = io.StringIO()  # Wider than any terminal, so that no figure is cut short.
    Console(file=text, width=1000, markup=False, emoji=False, color_system=None).print(laid_out)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
