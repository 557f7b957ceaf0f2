"""A summary on a terminal."""

from rich.console import Console
from rich.text import Text

from enginecompare.display.terminal import print_list, print_tables
from enginecompare.report.answer.screen import WIDTH
from enginecompare.report.summary import Summary


def print_summary(summary: Summary, console: Console, *, everything: bool) -> None:
    """The answer comes last, where it stays on the screen."""
    if everything:
        _print_details(summary, summary.screen.answer.found, console)
    console.print()
    for line in summary.screen.lines(min(WIDTH, console.width), with_caveats=not everything):
        text = Text.assemble(*line)
        text.rstrip()
        console.print(text, soft_wrap=True)


def _print_details(summary: Summary, found: str, console: Console) -> None:
    print_tables((table for tables in summary.sections.values() for table in tables), console)
    if summary.card:
        further = [text for text in summary.card.conclusions if text not in found]
        print_list("What the model card shows", further, console)
    print_tables(summary.beside_the_answer, console)
    for title, texts in summary.further_lists.items():
        print_list(title, texts, console)
    print_list("Every verdict", [decision.text for decision in summary.audit.decisions], console)
    print_list("Every caveat", summary.caveats, console)
