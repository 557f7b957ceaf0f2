"""A run's summary: the one source of the terminal's tables, SUMMARY.md and the site."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from enginecompare.base import figures
from enginecompare.blocks.records import Records
from enginecompare.blocks.results import Results
from enginecompare.display.card import Card
from enginecompare.display.table import NOT_AVAILABLE, NOT_DECLARED, Cell, Table, TableFigures, figure
from enginecompare.report.answer.making import answer_of
from enginecompare.report.answer.record import ANSWER
from enginecompare.report.answer.screen import Screen
from enginecompare.report.run_checks import audit_run
from enginecompare.runs import layout
from enginecompare.runs.artifacts import Artifact, Place
from enginecompare.stats.finding import Audit

FINDINGS = Place(layout.FINDINGS, Audit)
TABLE_FIGURES = Place(layout.TABLE_FIGURES, TableFigures)


@dataclass(frozen=True)
class Summary:
    records: Records
    headline: Table
    audit: Audit
    block_tables: dict[Results, list[Table]]
    """Of each block that the protocol declares."""
    arms: Table
    card: Card | None
    screen: Screen | None
    """The answer. Earlier analyses had none, and opened with the headline."""

    @classmethod
    def of(cls, records: Records) -> "Summary":
        declared = [results for results in records.results if results.parts]
        tables = {results: results.tables() for results in declared}
        if records.is_revised:
            tables = {results: [one for one in own if not one.says_nothing] for results, own in tables.items()}
        card = next(filter(None, (results.card() for results in declared)), None)
        headline, audit = _headline(records, declared), audit_run(records)
        screen = answer_of(records, audit, headline, card) if records.is_revised else None
        return cls(records, headline, audit, tables, _arms(records), card, screen)

    @property
    def title(self) -> str:
        return self.records.protocol.title

    @property
    def exploratory(self) -> bool:
        return bool(self.records.deviations)

    @property
    def caveats(self) -> list[str]:
        """Those of the audit, then the protocol's own notes."""
        return [*self.audit.texts("caveat"), *self.records.protocol.notes]

    @property
    def verdicts_and_caveats(self) -> dict[str, list[str]]:
        """A caveat that the answer has word for word is left to it."""
        verdicts = [verdict.text for verdict in self.audit.verdicts]
        if self.screen is None:
            return {"Verdicts": verdicts, "Caveats": self.caveats}
        rest = [text for text in self.caveats if text not in self.screen.answer.caveats]
        return {"Every verdict": verdicts, "Caveats in detail": rest}

    @property
    def further_lists(self) -> dict[str, list[str]]:
        not_run = [f"{check.id}: {check.reason}." for check in self.audit.not_run]
        return {"Further findings": self.audit.texts("note"), "Checks that could not be run": not_run}

    @property
    def sections(self) -> dict[str, list[Table]]:
        blocks = {results.block.title: tables for results, tables in self.block_tables.items() if tables}
        card = {self.card.table.title: [self.card.table]} if self.card else {}
        return card | blocks | {"Arms": [self.arms]}

    @property
    def tables(self) -> list[Table]:
        answer = [self.screen.table] if self.screen and self.screen.table is not self.headline else []
        return [self.headline, *answer, *(table for tables in self.sections.values() for table in tables)]

    @property
    def beside_the_answer(self) -> list[Table]:
        """The headline, unless it is the answer's own table."""
        return [self.headline] if self.headline.rows and self.screen and self.screen.table is not self.headline else []

    def documents(self) -> dict[str, Artifact]:
        """Each JSON file that follows from the records, by its path in the run."""
        tables = TableFigures(tables=[table.stored() for table in self.tables])
        documents: dict[str, Artifact] = {FINDINGS.path(): self.audit, TABLE_FIGURES.path(): tables}
        if self.screen:
            documents[ANSWER.path()] = self.screen.answer
        for results in self.records.results:
            documents |= results.documents()
        return documents


def _marked(records: Records, part: str, label: str, cell: Cell) -> Cell:
    """A figure of something unfinished says so wherever it is quoted."""
    if part and cell.figures and records.hindrance(part, label):
        return Cell(f"{cell.text} (unfinished)", cell.figures)
    return cell


def _holds_anything(cells: Iterable[Cell]) -> bool:
    return any(cell not in (NOT_AVAILABLE, NOT_DECLARED) for cell in cells)


def _headline(records: Records, declared: Sequence[Results]) -> Table:
    shares = [results.headline() for results in declared]
    columns = {title: (share.part, cell) for share in shares for title, cell in share.columns.items()}
    if records.is_revised:
        columns = {title: one for title, one in columns.items() if _holds_anything(map(one[1], records.labels))}
    heading = "Each arm's own figures" if records.is_revised else "The answer"
    table = Table("headline", heading, ["Arm", *columns], " ".join(share.note for share in shares if share.note))
    for label in records.labels:
        cells = [_marked(records, part, label, cell(label)) for part, cell in columns.values()]
        is_repeat = label in records.protocol.arms and records.protocol.arms[label].relaunch_of
        if any(cell is not NOT_DECLARED for cell in cells) and not is_repeat:
            table.add(label, *cells)
    return table


def _arms(records: Records) -> Table:
    columns = ["Arm", "Description", "Engine", "Checkpoint", "Bits per weight"]
    if records.is_revised:
        columns.append("Served model")
    # Nothing else says what a server that somebody else runs has served.
    is_needed = records.is_revised and any(launch.engine == "url" for launch in records.launches.values())
    table = Table("arms", "What each arm is", columns, detail=not is_needed)
    for name in records.protocol.used_arms:
        arm = records.protocol.arms[name]
        observed = [launch.observed for launch in records.launches_of(name).values()]
        versions = (facts["version"] for facts in observed + records.engine_facts(name) if facts.get("version"))
        checkpoint = records.sources.get(arm.model or "")
        bits = checkpoint.facts.bits_per_weight if checkpoint else None
        table.add(
            name,
            arm.about,
            str(next(versions, arm.engine)),
            arm.model or "",
            figure(bits, figures.fixed(2)) if bits else "",
            *([records.served_models(name)] if records.is_revised else []),
        )
    for label in records.labels if records.is_revised else ():
        if label not in records.protocol.used_arms and (models := records.served_models(label)):
            table.add(label, "", "url", "", "", models)
    return table
