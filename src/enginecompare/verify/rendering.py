"""SUMMARY.md, the model card, the tables' CSV files and the site, held against a fresh rendering."""

from collections.abc import Iterator, Mapping
from itertools import zip_longest

from enginecompare.base.text import counted, listing
from enginecompare.base.version import __version__
from enginecompare.inspection.compare import wording
from enginecompare.inspection.inspection import Inspection
from enginecompare.inspection.outcome import Check
from enginecompare.report.exports import table_csv
from enginecompare.report.summary import FINDINGS
from enginecompare.runs import layout
from enginecompare.verify.earlier_pages import check_card, check_markdown, check_site, stored_tables
from enginecompare.verify.pages import ParsedPage, active_content

_SHOWN_CHARACTERS = 200


def check_csv_files(check: Check, inspection: Inspection) -> None:
    """Against the stored figures, whose last bits may be those of another processor."""
    folder, comparer = inspection.folder, inspection.comparer(layout.TABLE_FIGURES)
    files = {layout.table_csv(table.id): table for table in stored_tables(inspection)}
    for name, table in files.items():
        with check.on(name):
            check.fail_each(name, comparer.of_csv(folder.bytes(name), table_csv(table)))
    for name in sorted({*folder.below(f"{layout.TABLES}/")} - {*files, layout.TABLE_FIGURES}):
        check.fail(f"{name}: not one of the tables in {layout.TABLE_FIGURES}")
    check.detail = f"{layout.SUMMARY} and {counted(len(files), 'CSV file')}"


def _why_pages_may_differ(inspection: Inspection) -> str | None:
    origin = inspection.record(FINDINGS).provenance
    if origin.ec_version != __version__:
        return f"they are said to be those of ec {origin.ec_version}"
    if origin.protocol_sha256 != inspection.run.protocol_sha256:
        return "the protocol was amended since"
    if any(comparer.respelt for comparer in inspection.comparers.values()):
        return "a figure is rounded otherwise on this machine"
    return None


def check_pages(inspection: Inspection, fresh: Mapping[str, bytes]) -> None:
    """Where a difference has an excuse, the pages are searched for false figures instead, which proves far less."""
    folder, result = inspection.folder, inspection.result
    site = folder.below(f"{layout.SITE}/")
    if not site:
        result.reservations.append("its site is missing")
    card = [name for name in (layout.CARD, layout.CARD_PLOT) if name in folder.sizes or name in fresh]
    names = dict.fromkeys([layout.SUMMARY, *card, *site, *(fresh if site else ())])
    differing = [name for name in names if name not in folder.sizes or folder.bytes(name) != fresh.get(name)]
    redrawn = [name for name in differing if name.endswith(".svg") and name in folder.sizes and name in fresh]
    rewritten, excuse = [name for name in differing if name not in redrawn], _why_pages_may_differ(inspection)
    if rewritten and excuse:
        with result.check("exports") as check:
            check_markdown(check, inspection)
            check_card(check, inspection)
        if site:
            with result.check("site") as check:
                check_site(check, inspection)
        result.reservations.append(f"its pages are not what this ec renders, and {excuse}: go by the answer above")
    with result.check("site") as check:
        for name in () if excuse else rewritten:
            check.fail(
                f"{name}: {_difference(folder.text(name), fresh.get(name)) if name in folder.sizes else 'missing'}"
            )
        for name in redrawn:
            check.fail_each(name, _faults_of_plot(folder.text(name), fresh[name].decode()))
        check.detail = f"{len(names) - len(differing)} of {counted(len(names), 'file')} equal a fresh rendering"
    if redrawn and not (rewritten and excuse):
        result.reservations.append(f"{listing(redrawn, 2)}: drawn otherwise here, as by another matplotlib")


def _difference(stored: str, fresh: bytes | None) -> str:
    if fresh is None:
        return "follows from no record of the run"
    lines = enumerate(zip_longest(stored.split("\n"), fresh.decode().split("\n"), fillvalue=""), 1)
    number, (old, new) = next(((number, pair) for number, pair in lines if pair[0] != pair[1]), (0, ("", "")))
    start = max(0, next((at for at, both in enumerate(zip_longest(old, new)) if both[0] != both[1]), 0) - 40)
    shown = slice(start, start + _SHOWN_CHARACTERS)
    return f"line {number} reads {old[shown]!r}, but a fresh rendering has {new[shown]!r}"


def _faults_of_plot(stored: str, fresh: str) -> Iterator[str]:
    """Its shapes depend on the version of matplotlib. Its numbers do not."""
    yield from active_content(stored)
    old, new = (ParsedPage.parse(text).texts for text in (stored, fresh))
    if list(map(wording, old)) == list(map(wording, new)):
        yield from (
            f"{one[:300]!r} follows as {other[:300]!r}" for one, other in zip(old, new, strict=True) if one != other
        )
