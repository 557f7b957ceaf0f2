"""What `ec show` prints, on a terminal or as one page. Every text stays as it is, and is never read as markup."""

import json
from bisect import bisect

from rich import box
from rich.console import Console
from rich.table import Table as Grid
from rich.text import Text

from enginecompare.base import figures
from enginecompare.base.secrets import for_terminal, mask
from enginecompare.base.text import printable
from enginecompare.display.exhibits import HEADINGS, Case, Exhibits, Passage
from enginecompare.display.table import Table, figure
from enginecompare.display.terminal import print_tables
from enginecompare.report.site.pages import page_templates

_MOST_CHARACTERS, _MOST_LINES = 420, 10
_CONTEXT_CHARACTERS = 40
_WIDEST = 120


def _abridged(text: str) -> str:
    """Its start and its end, which is where an answer or a loop is."""
    lines = text.strip().split("\n")
    if len(lines) > _MOST_LINES:
        lines = [*lines[: _MOST_LINES // 2], "[...]", *lines[-_MOST_LINES // 2 :]]
    text, half = "\n".join(lines), _MOST_CHARACTERS // 2
    if len(text) > _MOST_CHARACTERS:
        text = f"{text[:half].rsplit(' ', 1)[0]} [...] {text[-half:].split(' ', 1)[-1]}"
    return for_terminal(text).expandtabs(4)


def _print_case(case: Case, console: Console) -> None:
    console.print(Text(f"\n{printable(case.title)}", "bold"))
    console.print(Text(_abridged(case.prompt)))
    if case.wanted:
        console.print(Text.assemble(("Wanted: ", "dim"), _abridged(case.wanted)))
    grid = Grid(box=box.SQUARE, width=min(console.width, _WIDEST))
    for reply in case.replies:
        heading = Text(printable(f"{reply.arm}: {reply.outcome}"), "green" if reply.is_good else "red")
        grid.add_column(heading, ratio=1, overflow="fold")
    grid.add_row(*(Text(_abridged(reply.text)) for reply in case.replies))
    console.print(grid)


def quoted(token: str) -> str:
    """So that white space can be seen."""
    return json.dumps(token, ensure_ascii=False)


def _token_table(measure: str, passages: list[Passage]) -> Table:
    own = "The arm expected" if measure == "KL" else "The arm sent"
    next_token = ["The text goes on"] if measure == "KL" else []
    table = Table(
        "", f"{HEADINGS['tokens']} by {measure}", ["Arm", "Nats", "After", "The teacher expected", own, *next_token]
    )
    for passage in passages:
        token, before = passage.tokens[passage.worst], "".join(one.text for one in passage.tokens[: passage.worst])
        texts = [before[-_CONTEXT_CHARACTERS:], token.teachers, token.arms, *([token.text] if next_token else [])]
        table.add(passage.arm, figure(token.value, figures.nats), *map(quoted, texts))
    return table


def print_exhibits(exhibits: Exhibits, console: Console) -> None:
    for kind, total in exhibits.totals.items():
        cases = [case for case in exhibits.cases if case.kind == kind]
        share = f"{len(cases)} of {total:,}" if len(cases) < total else str(total)
        console.print(Text(f"\n{HEADINGS[kind]}: {share}", "bold underline"))
        for case in cases:
            _print_case(case, console)
    for measure in dict.fromkeys(passage.measure for passage in exhibits.passages):
        print_tables([_token_table(measure, [one for one in exhibits.passages if one.measure == measure])], console)


# A token's shade deepens at each of these, in nats. They are fixed, so that two arms can be compared by eye.
_SHADES = (0.01, 0.1, 0.3, 1, 3)


def show_page(title: str, exhibits: Exhibits) -> bytes:
    templates = page_templates()
    templates.filters |= {"nats": figures.nats, "quoted": quoted, "shade": lambda value: bisect(_SHADES, value)}
    text = templates.get_template("show.html.jinja").render(
        title=title, exhibits=exhibits, headings=HEADINGS, shades=_SHADES
    )
    return printable(mask(text)).encode()
