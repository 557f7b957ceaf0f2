"""The part of a reply that is graded, and the part that a result may quote."""

from enginecompare.base.text import printable

THINK_CLOSE = "</think>"


def final_text(content: str) -> str:
    """What follows the reasoning. A reply that is still reasoning at its end has given no answer."""
    text = content.rpartition(THINK_CLOSE)[2]
    return "" if text.lstrip().startswith("<think>") else text


def excerpt(text: str, most: int = 100) -> str:
    return printable(text if len(text) <= most else text[: most - 1] + "…")
