"""Tables and lists on a terminal."""

import sys
import textwrap
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table as Grid
from rich.text import Text

from enginecompare.base.text import printable
from enginecompare.display.table import Table

# In a pipe or a log there is no width to respect, and a wrapped cell only hinders grep.
_UNWRAPPED = 200


def terminal(*, stderr: bool = False) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    return Console(
        file=stream, width=None if stream.isatty() else _UNWRAPPED, highlight=False, markup=False, emoji=False
    )


def print_tables(tables: Iterable[Table], console: Console) -> None:
    for table in tables:
        grid = Grid(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for index, column in enumerate(table.columns):
            grid.add_column(
                Text(printable(column)), justify="right" if table.is_numeric(index) else "left", overflow="fold"
            )
        for row in table.rows:
            grid.add_row(*(Text(printable(cell.text)) for cell in row))
        console.print(Text(f"\n{printable(table.title)}", "bold"))
        for line in console.render_lines(grid, pad=False):
            text = Text.assemble(*((segment.text, segment.style or "") for segment in line))
            text.rstrip()
            console.print(text, no_wrap=True)
        if table.note:
            console.print(Text(printable(table.note), "dim"))


def print_list(title: str, texts: Sequence[str], console: Console) -> None:
    if texts:
        console.print(Text(f"\n{title}", "bold"))
    for text in texts:
        width = console.width if console.is_terminal else len(text) + 2
        console.print(
            textwrap.fill(printable(text), width, initial_indent="- ", subsequent_indent="  "), soft_wrap=True
        )
