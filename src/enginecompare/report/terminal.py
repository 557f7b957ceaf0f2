"""A summary on a terminal."""

from rich.console import Console
from rich.text import Text

from enginecompare.display.terminal import print_list, print_tables
from enginecompare.report.answer.screen import WIDTH
from enginecompare.report.summary import Summary


def print_summary(summary: Summary, console: Console, *, everything: bool) -> None:
    """The answer comes last, where it stays on the screen."""
    assert summary.screen, "only a verification applies an earlier analysis"
    if everything:
        _print_details(summary, console)
    console.print()
    for line in summary.screen.lines(min(WIDTH, console.width)):
        text = Text.assemble(*line)
        text.rstrip()
        console.print(text, soft_wrap=True)


def _print_details(summary: Summary, console: Console) -> None:
    print_tables((table for tables in summary.sections.values() for table in tables), console)
    if summary.card:
        print_list("What the model card shows", summary.card.conclusions, console)
    print_tables(summary.beside_the_answer, console)
    for title, texts in (summary.further_lists | summary.verdicts_and_caveats).items():
        print_list(title, texts, console)
