"""A summary on a terminal."""

from rich.console import Console
from rich.text import Text

from enginecompare.base.text import printable
from enginecompare.display.terminal import print_list, print_tables
from enginecompare.report.summary import EXPLORATORY, Summary


def print_summary(summary: Summary, console: Console, *, everything: bool) -> None:
    """The answer comes last, where it stays on the screen. Of a study of one block, that is its card if it has one."""
    tables = [table for tables in summary.sections.values() for table in tables if everything or not table.detail]
    card, is_one_block = summary.card, len(summary.block_tables) == 1
    if card and (is_one_block or not everything):
        tables.remove(card.table)
    print_tables(tables, console)
    if everything:
        for title, texts in summary.further_lists.items():
            print_list(title, texts, console)
    console.print(Text(f"\n{printable(summary.title)}", "bold underline"))
    if summary.exploratory:
        console.print(Text(EXPLORATORY, "bold red"))
    if summary.headline.rows and not (card and is_one_block):
        print_tables([summary.headline], console)
    for title, texts in summary.answer_lists.items():
        print_list(title, texts, console)
    if card and is_one_block:
        print_list("Measured", [f"{term}: {text}" for term, text in card.facts], console)
        print_tables([card.table], console)
        print_list("What it shows", card.conclusions, console)
