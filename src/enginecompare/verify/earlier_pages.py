"""Pages that cannot be rendered again, such as another release's, held against the run's JSON files."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, zip_longest

from enginecompare.base.text import counted, printable
from enginecompare.display.card import CARD_TABLE
from enginecompare.display.markdown import LINE_BREAK
from enginecompare.display.table import Cell, StoredCell, Table
from enginecompare.inspection.compare import has_number, wording
from enginecompare.inspection.folder import Folder
from enginecompare.inspection.inspection import Inspection
from enginecompare.inspection.outcome import Check
from enginecompare.report.answer.grid import ANSWER_TABLE
from enginecompare.report.answer.record import ANSWER
from enginecompare.report.summary import FINDINGS, TABLE_FIGURES
from enginecompare.runs import layout
from enginecompare.stats.finding import Audit
from enginecompare.verify.pages import ParsedPage, active_content, forbidden_in, has_scheme, link_target

SITE_INDEX = f"{layout.SITE}/index.html"
_FINDINGS_PAGE = f"{layout.SITE}/findings.html"
_MARKDOWN_CELL = re.compile(r"((?:\\.|[^\\|])*)\|")


def _plain(text: str) -> str:
    return printable(" ".join(text.split()))


def _unspaced(text: str) -> str:
    return _plain(text).replace(" ", "").replace(LINE_BREAK, "")


def _unescaped(markdown: str) -> str:
    return _plain(re.sub(r"\\(.)", r"\1", markdown))


def _cell(stored: StoredCell) -> Cell:
    return Cell(
        stored.text,
        {
            key: math.nan if value is None else value
            for key, value in stored.model_dump(exclude_unset=True, exclude={"text"}).items()
        },
    )


def stored_tables(inspection: Inspection) -> list[Table]:
    return [
        Table(one.id, one.title, one.columns, one.note, rows=[list(map(_cell, row)) for row in one.rows])
        for one in inspection.record(TABLE_FIGURES).tables
    ]


def _sentences(audit: Audit) -> list[str]:
    return [_plain(entry.text) for entries in (audit.verdicts, audit.findings) for entry in entries]


def _table_differences(shown: Sequence[Sequence[str]], table: Table) -> Iterator[str]:
    expected = [table.columns, *([cell.text for cell in row] for row in table.rows)]
    for number, (row, texts) in enumerate(zip_longest(shown, expected, fillvalue=())):
        if list(map(_unspaced, row)) != list(map(_unspaced, texts)):
            yield f"row {number} of table {table.id} reads {list(row)}, but {layout.TABLE_FIGURES} has {list(texts)}"


def _is_table_line(line: str) -> bool:
    return line.startswith("|")


def _differences_of_tables(text: str, expected: list[Table]) -> Iterator[str]:
    blocks = [list(lines) for is_table, lines in groupby(text.split("\n"), _is_table_line) if is_table]
    shown = [
        [list(map(_unescaped, _MARKDOWN_CELL.findall(line[1:]))) for line in (lines[0], *lines[2:])] for lines in blocks
    ]
    if len(shown) != len(expected):
        yield f"has {counted(len(shown), 'table')}, but {layout.TABLE_FIGURES} has {len(expected)}"
    else:
        for rows, table in zip(shown, expected, strict=True):
            yield from _table_differences(rows, table)


def _answer_sentences(inspection: Inspection) -> list[str]:
    if ANSWER.path() not in inspection.artifacts:
        return []
    answer = inspection.record(ANSWER)
    return [_plain(text) for text in (answer.found, *answer.caveats, answer.remark_on_more) if text]


def _markdown_differences(text: str, inspection: Inspection) -> Iterator[str]:
    tables, audit, protocol = stored_tables(inspection), inspection.record(FINDINGS), inspection.protocol
    expected = tables if tables[0].rows else tables[1:]  # an empty headline is left out
    expected = sorted(expected, key=lambda table: table.id != ANSWER_TABLE)
    yield from _differences_of_tables(text, expected)
    prose = [_unescaped(re.sub(r"^(#+|-) ", "", line)) for line in text.split("\n") if not _is_table_line(line)]
    needed = {*_sentences(audit), *_answer_sentences(inspection), *(_plain(one.note) for one in expected if one.note)}
    if ANSWER.path() in inspection.artifacts:
        needed |= {_plain(f"**{term}:** {fact}") for term, fact in inspection.record(ANSWER).measured.items()}
    others = [protocol.title, *protocol.notes, *(table.title for table in tables)]
    others += [f"{entry.id}: {entry.reason}." for entry in audit.not_run]
    known = needed | set(map(_plain, others))
    yield from (f"lacks {sentence!r}" for sentence in sorted(needed - set(prose)))
    yield from (
        f"{line[:300]!r} is in neither the findings nor the tables"
        for line in prose
        if has_number(line) and line not in known
    )


def check_markdown(check: Check, inspection: Inspection) -> None:
    with check.on(layout.SUMMARY):
        check.fail_each(layout.SUMMARY, _markdown_differences(inspection.folder.text(layout.SUMMARY), inspection))


def check_card(check: Check, inspection: Inspection) -> None:
    """Its sentences are stored nowhere else, so only its table can be held against anything."""
    folder = inspection.folder
    if layout.CARD in folder.sizes:
        tables = [table for table in stored_tables(inspection) if table.id == CARD_TABLE]
        check.fail_each(layout.CARD, _differences_of_tables(folder.text(layout.CARD), tables))
        inspection.result.not_checked.append(f"the sentences and the plot of {layout.CARD}")
    if layout.CARD_PLOT in folder.sizes:
        check.fail_each(layout.CARD_PLOT, active_content(folder.text(layout.CARD_PLOT)))


def _broken_links(name: str, pages: Mapping[str, ParsedPage], folder: Folder) -> Iterator[str]:
    for link in pages[name].links:
        target, fragment = link_target(name, link)
        if has_scheme(link):
            if not link.startswith(("https:", "http:", "data:")):
                yield f"links to {link}, which is not a web address"
        elif target not in folder.sizes:
            yield f"links to {link}, which is not in the run"
        elif fragment and target in pages and fragment not in pages[target].ids:
            yield f"links to {link}, but that page has no such id"


def _altered_copies(page: ParsedPage, sentences: Sequence[str]) -> Iterator[str]:
    """A sentence may be repeated on any page, and must have its own numbers there too."""
    known, wordings = set(sentences), {wording(sentence) for sentence in sentences if " " in sentence}
    for text in map(_plain, page.texts):
        if text not in known and wording(text) in wordings:
            yield f"{text[:300]!r} has other numbers than the findings and tables"


def check_site(check: Check, inspection: Inspection) -> None:
    folder = inspection.folder
    names = folder.below(f"{layout.SITE}/")
    for name in names:
        check.fail_each(name, forbidden_in(folder.text(name)))
    pages = {name: ParsedPage.parse(folder.text(name)) for name in names if name.endswith(".html")}
    tables = {table.id: table for table in stored_tables(inspection)}
    sentences = _sentences(inspection.record(FINDINGS))
    opening = _answer_sentences(inspection)
    captions = [_plain(text) for table in tables.values() for text in (table.title, table.note)]
    cells = {_plain(cell.text) for table in tables.values() for row in table.rows for cell in row}
    for name, page in pages.items():
        check.fail_each(name, (f"holds active content ({what})" for what in sorted(page.active)))
        check.fail_each(name, _broken_links(name, pages, folder))
        prose = ParsedPage(texts=[text for text in page.texts if _plain(text) not in cells])
        check.fail_each(name, _altered_copies(prose, sentences + opening + captions))
        for table_id, rows in page.tables:
            if table_id in tables:
                check.fail_each(name, _table_differences(rows, tables[table_id]))
    shown = {table_id for page in pages.values() for table_id, _ in page.tables}
    check.fail_each(
        layout.SITE, (f"no page shows table {t.id}" for t in tables.values() if t.rows and t.id not in shown)
    )
    for name in sorted({SITE_INDEX, _FINDINGS_PAGE} - pages.keys()):
        check.fail(f"{name}: missing")
    for name, needed in ((SITE_INDEX, opening), (_FINDINGS_PAGE, sentences)):
        if name in pages:
            text = _plain("".join(pages[name].texts))
            check.fail_each(name, (f"lacks {sentence!r}" for sentence in needed if sentence not in text))
    check.detail = f"{counted(len(pages), 'page')}, {counted(sum(len(page.links) for page in pages.values()), 'link')}"
