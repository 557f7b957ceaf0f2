"""Tables as Markdown. Text from a protocol, a server or a model stays text."""

import re

from enginecompare.base.text import printable
from enginecompare.report.table import Table


def escaped(text: str) -> str:
    # A bracket makes a link only before another bracket or a parenthesis, so an interval needs no escape.
    return re.sub(r"[\\`*|<>&~#]|(?<!\w)_|_(?!\w)|(?<=\])[(\[:]|!(?=\[)", r"\\\g<0>", printable(" ".join(text.split())))


def markdown_row(texts: list[str]) -> str:
    return f"| {' | '.join(map(escaped, texts))} |"


def markdown_table(table: Table) -> str:
    rule = "".join("|--:" if table.is_numeric(index) else "|---" for index in range(len(table.columns))) + "|"
    lines = [markdown_row(table.columns), rule, *(markdown_row([cell.text for cell in row]) for row in table.rows)]
    return "\n".join([*lines, *(["", escaped(table.note)] if table.note else [])])
