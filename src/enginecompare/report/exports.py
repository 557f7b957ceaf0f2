"""A summary on a terminal, and as files: SUMMARY.md, the model card, CSV tables and a section for a README."""

import csv
import io
import re
from collections.abc import Mapping
from dataclasses import replace

from rich.console import Console
from rich.text import Text

from enginecompare.base.errors import InputError
from enginecompare.base.text import spreadsheet_text
from enginecompare.compare.decision import SIGNS
from enginecompare.display.page import Card, Plot
from enginecompare.display.screen import WIDTH
from enginecompare.display.table import LINE_BREAK, NOT_DECLARED, Table, escaped, markdown_table
from enginecompare.display.terminal import print_list, print_tables
from enginecompare.report.answer import EXPLORATORY
from enginecompare.report.site.pages import site_files
from enginecompare.report.summary import Summary
from enginecompare.runs import layout

SECTION_START, SECTION_END = "<!-- results:start -->", "<!-- results:end -->"


def _as_shown(text: str, is_figure: bool) -> str:
    """Without those of our signs that a spreadsheet takes for a formula. Users' text gets an apostrophe for that."""
    text = "" if text == NOT_DECLARED.text else text.replace(f"{SIGNS['within margin']} within margin", "within margin")
    return spreadsheet_text(re.sub(r"^-(?=\d)", "\N{MINUS SIGN}", text.removeprefix("+")) if is_figure else text)


def table_csv(table: Table) -> bytes:
    """Each figure in a column of its own, at full precision, and then the cell as it is shown."""
    header, keys_by_column = [], []
    for index, column in enumerate(table.columns):
        keys = list(dict.fromkeys(key for row in table.rows for key in row[index].figures))
        header += [column if key == "value" else f"{column}: {key}" for key in keys]
        header.append(f"{column}: as shown" if keys else column)
        keys_by_column.append(keys)
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(spreadsheet_text, header))
    for row in table.rows:
        cells = zip(row, keys_by_column, strict=True)
        writer.writerow(
            value for cell, keys in cells for value in (*map(cell.figures.get, keys), _as_shown(cell.text, bool(keys)))
        )
    return text.getvalue().encode(errors="replace")


def _list(texts: list[str]) -> str:
    return "\n".join(f"- {escaped(text)}" for text in texts)


def _facts(facts: Mapping[str, str]) -> str:
    return "\n".join(f"- **{term}:** {escaped(text)}" for term, text in facts.items())


def _bullets(lists: Mapping[str, list[str]]) -> list[str]:
    return [f"## {title}\n\n{_list(texts)}" for title, texts in lists.items() if texts]


def _in_single_lines(table: Table) -> Table:
    rows = [[replace(cell, text=cell.text.replace("\n", f" {LINE_BREAK} ")) for cell in row] for row in table.rows]
    return replace(table, rows=rows)


def _answer(summary: Summary) -> list[str]:
    banner = [f"**{EXPLORATORY}**"] if summary.exploratory else []
    answer, table = summary.screen.answer, _in_single_lines(summary.screen.table)
    paragraphs = [*banner, escaped(answer.found), escaped(answer.amended)]
    paragraphs += [markdown_table(table) if table.rows else "", _facts(answer.measured)]
    if answer.caveats:
        paragraphs += ["Caveats:", _list(answer.caveats), answer.remark_on_more]
    for one in summary.explanations:
        told = "\n".join(_facts({term: text}) for term, text in one.lines())
        paragraphs += [f"From `ec explain`: {escaped(one.found)}", told]
    paragraphs += [f"From `ec recipe`: {escaped(summary.recipe.choice[1])}"] if summary.recipe else []
    return list(filter(None, paragraphs))


def summary_markdown(summary: Summary) -> str:
    paragraphs = [f"# {escaped(summary.title)}", *_answer(summary)]
    for table in summary.beside_the_answer:
        paragraphs += [f"## {table.title}", markdown_table(table)]
    paragraphs += _bullets(summary.verdicts_and_caveats)
    for name, tables in summary.sections.items():
        paragraphs.append(f"## {name}")
        for table in tables:
            paragraphs += [*[f"### {escaped(table.title)}"] * (table.title != name), markdown_table(table)]
    return "\n\n".join(paragraphs + _bullets(summary.further_lists)) + "\n"


def card_markdown(summary: Summary, card: Card, plot: Plot | None) -> str:
    """It is pasted elsewhere, so it holds the caveats too."""
    paragraphs = [f"## {escaped(summary.title)}", *[f"**{EXPLORATORY}**"] * summary.exploratory]
    if plot:
        paragraphs += [f"![Plot of mean KL]({layout.CARD_PLOT})", escaped(plot.caption)]
    paragraphs += [markdown_table(card.table), _list(summary.card_conclusions)]
    if summary.card_caveats:
        paragraphs += ["Caveats:", _list(summary.card_caveats)]
    for table in card.further:
        paragraphs += [f"### {table.title}", markdown_table(table)]
    paragraphs += ["### How it was measured", _facts(dict(card.facts))]
    return "\n\n".join([*paragraphs, "Measured with `ec` (enginecompare)."]) + "\n"


def page_files(summary: Summary) -> dict[str, bytes]:
    """SUMMARY.md, the model card and the site, by their paths in the run."""
    # Imported here, since matplotlib takes half a second to load and most commands draw nothing.
    from enginecompare.display.canvas import plot_settings

    with plot_settings():
        plot = summary.card.draw() if summary.card else None
    texts = {layout.SUMMARY: summary_markdown(summary)}
    if summary.card:
        texts[layout.CARD] = card_markdown(summary, summary.card, plot)
    files = {name: text.encode(errors="replace") for name, text in texts.items()}
    site = site_files(summary, plot)
    files |= {layout.CARD_PLOT: plot.svg} if plot else {}
    return files | {f"{layout.SITE}/{name}": data for name, data in site.items()}


def with_results_section(readme: str, summary: Summary, link: str, where: object) -> str:
    """The README with the answer between its markers, and all else as it was, line ends included."""
    before, start, rest = readme.partition(SECTION_START)
    _, end, after = rest.partition(SECTION_END)
    if not (start and end) or SECTION_START in rest:
        raise InputError(f"{where} needs one line {SECTION_START}, and after it one line {SECTION_END}.")
    section = "\n\n".join(["", *_answer(summary), f"In full: [SUMMARY.md]({link}).", ""])[1:-1]
    return before + start + section.replace("\n", "\r\n" if "\r\n" in readme else "\n") + end + after


def print_summary(summary: Summary, console: Console, *, everything: bool) -> None:
    """The answer comes last, where it stays on the screen."""
    if everything:
        _print_details(summary, console)
    console.print()
    for line in summary.screen.lines(min(WIDTH, console.width), with_caveats=not everything):
        text = Text.assemble(*line)
        text.rstrip()
        console.print(text, soft_wrap=True)


def _print_details(summary: Summary, console: Console) -> None:
    print_tables((table for tables in summary.sections.values() for table in tables), console)
    if summary.card:
        further = [text for text in summary.card.conclusions if text not in summary.screen.answer.found]
        print_list("What the model card shows", further, console)
    print_tables(summary.beside_the_answer, console)
    for title, texts in summary.further_lists.items():
        print_list(title, texts, console)
    print_list("Every verdict", [decision.text for decision in summary.audit.decisions], console)
    print_list("Every caveat", summary.caveats, console)
