"""Tables as Markdown. Text from a protocol, a server or a model stays text."""

import re

from enginecompare.base.text import printable
from enginecompare.display.table import Table

CODE_SPAN = re.compile(r"`([\w-][\w ./=-]*)`", re.ASCII)
"""A command or key that a sentence names. No character in it means anything to Markdown or HTML."""

LINE_BREAK = "·"
"""Stands between the lines of a cell, which Markdown cannot break without HTML."""

# A bracket makes a link only before another bracket or a parenthesis, so an interval needs no escape.
_MARKUP = re.compile(rf"{CODE_SPAN.pattern}|[\\`*|<>&~#]|(?<!\w)_|_(?!\w)|(?<=\])[(\[:]|!(?=\[)")


def escaped(text: str) -> str:
    return _MARKUP.sub(lambda match: match[0] if match[1] else f"\\{match[0]}", printable(" ".join(text.split())))


def markdown_row(texts: list[str]) -> str:
    return f"| {' | '.join(map(escaped, texts))} |"


def markdown_table(table: Table) -> str:
    rule = "".join("|--:" if table.is_numeric(index) else "|---" for index in range(len(table.columns))) + "|"
    lines = [markdown_row(table.columns), rule, *(markdown_row([cell.text for cell in row]) for row in table.rows)]
    return "\n".join([*lines, *(["", escaped(table.note)] if table.note else [])])
