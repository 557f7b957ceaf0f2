"""A run's summary and pages, held against what today's ec makes of its records."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import zip_longest

from enginecompare.base.earlier import OtherSummary, other_summary
from enginecompare.base.figures import with_interval
from enginecompare.base.jsonio import Json, strict
from enginecompare.base.text import counted, listing
from enginecompare.blocks.records import Records
from enginecompare.inspection.inspection import Check, Folder, Inspection
from enginecompare.inspection.tolerance import Comparer, csv_differences, wording
from enginecompare.report.exports import table_csv
from enginecompare.report.summary import FINDINGS, TABLE_FIGURES, Summary
from enginecompare.runs import layout
from enginecompare.verify.scan import ParsedPage, active_content

_LISTS_BY_ID = ("verdicts", "findings", "not_run", "tables")
_SHOWN_CHARACTERS = 200
_SHOWN_BY_BROWSERS = (".html", ".htm", ".xhtml", ".svg", ".xml")
Render = Callable[[Summary], Mapping[str, bytes]]


def check_summary(inspection: Inspection, records: Records, render: Render) -> None:
    result, artifacts = inspection.result, inspection.artifacts
    names = list(filter(layout.is_summary, inspection.folder.sizes))
    with result.check("summary") as check:
        summary = Summary.of(records)
        inspection.covered |= records.files.keys()  # with those of its searches
        result.answer = [*(f"- {one.text}" for one in summary.audit.decisions), "", *summary.screen.plain_lines()]
        if summary.amendment and not summary.amendment.only_adds_arms:
            result.reservations.append("its protocol was amended after measuring had begun, as the answer says")
        if not names:
            result.needs_summary = True
            result.not_checked.append("findings and tables: the run has not been summarised")
            result.reservations.append("it has not been summarised")
        elif absent := [name for name in (layout.FINDINGS, layout.TABLE_FIGURES) if name not in artifacts]:
            check.fail(f"{listing(absent)}: missing or unreadable, though other parts of a summary are there")
        elif other := other_summary(artifacts[layout.FINDINGS], artifacts.get(layout.ANSWER)):
            inspection.covered.update(names)
            check_pages_are_inert(check, inspection.folder, names)
            check.detail = f"written by ec {other.release}, and so not recomputed"
            result.differences = list(_differences(other, summary))
            result.not_checked.append(f"the stored answer, tables and pages, which are those of ec {other.release}")
            result.reservations.append(f"its pages are those of ec {other.release}: go by the answer above")
        elif _check_documents(check, inspection, summary):
            _check_csv_files(inspection)
            if result.ok:
                _check_pages(inspection, render(summary))
            else:
                result.not_checked.append(f"{layout.SUMMARY} and the site, since what they are made from has failed")


def check_pages_are_inert(check: Check, folder: Folder, names: Iterable[str]) -> None:
    for name in (name for name in names if name.lower().endswith(_SHOWN_BY_BROWSERS)):
        check.fail_each(name, active_content(folder.text(name)))


def _differences(stored: OtherSummary, summary: Summary) -> Iterator[str]:
    decisions = {one.id: one for one in summary.records.decisions}
    for id_ in decisions | stored.outcomes:
        if (now := decisions.get(id_)) is None:
            yield f"{id_}: stored as {stored.outcomes[id_]}; no longer in the answer"
            continue
        old, spell = stored.figures.get(id_, {}), now.measure.scale.spell
        if id_ not in stored.outcomes:
            yield f"{now.subject}: not stored; now {now.outcome}, {now.change or now.reason}"
        elif stored.outcomes[id_] != now.outcome or any(Comparer(unknown=[]).differences(old, strict(now.figures))):
            values = [float(old[key]) for key in ("estimate", "low", "high") if old.get(key) is not None]
            then = ", ".join([stored.outcomes[id_], *([with_interval(values[0], values[1:], spell)] if values else [])])
            yield f"{now.subject}: stored as {then}; now {now.outcome}, {now.change or now.reason}"
    favoured = summary.screen.answer.favoured
    if stored.favoured not in (None, favoured):
        then, today = (listing(arms or ["no arm"]) for arms in (stored.favoured, favoured))
        yield f"the stored answer favours {then}, and today's {today}"


def _check_documents(check: Check, inspection: Inspection, summary: Summary) -> bool:
    """Gives whether the summary is of these records at all."""
    origin = inspection.record(FINDINGS).provenance
    then, now = origin.hashes, {name: inspection.folder.hashes[name] for name in summary.records.files}
    newer = [name for name in then | now if then.get(name) != now.get(name)]
    if newer := newer + ["the protocol"] * (origin.protocol_sha256 != inspection.run.protocol_sha256):
        check.fail(f"The summary is older than its records ({listing(newer)})")
        inspection.result.needs_summary = True
        return False
    for name, document in summary.documents().items():
        inspection.compare(check, name, document, _by_id)
    check.count(len(summary.audit.decisions), "verdict")
    check.count(len(summary.audit.findings), "finding")
    check.count(len(summary.tables), "table")
    return True


def _by_id(document: Json) -> None:
    for key in (key for key in _LISTS_BY_ID if key in document):
        entries = document[key]
        document[key] = {entry["id"]: entry for entry in entries}
        if len(document[key]) != len(entries):
            raise ValueError("an id is there twice")


def _check_csv_files(inspection: Inspection) -> None:
    """Against the stored figures, whose last bits may be those of another processor."""
    with inspection.check("exports") as check:
        folder = inspection.folder
        files = {layout.table_csv(one.id): table_csv(one.table()) for one in inspection.record(TABLE_FIGURES).tables}
        for name, data in files.items():
            with check.on(name):
                check.fail_each(name, csv_differences(folder.bytes(name), data))
        for name in sorted({*folder.below(f"{layout.TABLES}/")} - {*files, layout.TABLE_FIGURES}):
            check.fail(f"{name}: not one of the tables in {layout.TABLE_FIGURES}")
        check.detail = counted(len(files), "CSV file")


def _check_pages(inspection: Inspection, fresh: Mapping[str, bytes]) -> None:
    folder, result = inspection.folder, inspection.result
    site = folder.below(f"{layout.SITE}/")
    if not site:
        result.reservations.append("its site is missing")
    card = [name for name in (layout.CARD, layout.CARD_PLOT) if name in folder.sizes or name in fresh]
    names = dict.fromkeys([layout.SUMMARY, *card, *site, *(fresh if site else ())])
    differing = [name for name in names if name not in folder.sizes or folder.bytes(name) != fresh.get(name)]
    redrawn = [name for name in differing if name.endswith(".svg") and name in folder.sizes and name in fresh]
    with result.check("site") as check:
        check.detail = f"{len(names) - len(differing)} of {counted(len(names), 'file')} equal a fresh rendering"
        if differing and inspection.comparer.respelt:
            check_pages_are_inert(check, folder, filter(folder.sizes.__contains__, differing))
            result.reservations.append(
                "a figure is rounded otherwise here, so its pages differ: go by the answer above"
            )
            return
        for name in differing:
            if name in redrawn:
                check.fail_each(name, _faults_of_plot(folder.text(name), fresh[name].decode()))
            else:
                check.fail(
                    f"{name}: {_difference(folder.text(name), fresh.get(name)) if name in folder.sizes else 'missing'}"
                )
    if redrawn:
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
    old, new = (ParsedPage(text).texts for text in (stored, fresh))
    if list(map(wording, old)) == list(map(wording, new)):
        yield from (
            f"{one[:300]!r} follows as {other[:300]!r}" for one, other in zip(old, new, strict=True) if one != other
        )
