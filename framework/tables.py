"""Tables for the terminal."""

import io

from rich.console import Console
from rich.table import Column, Table


def table(header: list[str], rows: list[list[str]], left: set[int]) -> str:
    """The columns in `left` are aligned to the left."""
    columns = (Column(name, justify="left" if index in left else "right") for index, name in enumerate(header))
    laid_out = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        laid_out.add_row(*row)
    text = io.StringIO()  # Wider than any terminal, so that no figure is cut short.
    Console(file=text, width=1000, markup=False, emoji=False, color_system=None).print(laid_out)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
